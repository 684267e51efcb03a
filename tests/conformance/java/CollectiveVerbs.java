import io.pushmesh.Gathered;
import io.pushmesh.Operation;
import io.pushmesh.Option;
import io.pushmesh.Prepared;
import io.pushmesh.Tensor;
import io.pushmesh.Worker;
import java.util.Map;
import java.util.function.Supplier;

/** A command for a collective, with its operands. */
record CollectiveVerbs(Command command, Worker worker, Operand source, Operand out) {
  private interface Verb {
    void run(CollectiveVerbs call) throws Exception;
  }

  static void addTo(Map<String, Driver.Verb> verbs) {
    Map<String, Verb> own =
        Map.of(
            "allreduce", CollectiveVerbs::allreduce,
            "reduce", CollectiveVerbs::reduce,
            "reduce_scatter", CollectiveVerbs::reduceScatter,
            "broadcast", CollectiveVerbs::broadcast,
            "scatter", CollectiveVerbs::scatter,
            "allgather", CollectiveVerbs::allgather,
            "alltoall", CollectiveVerbs::alltoall,
            "gather", CollectiveVerbs::gather,
            "send", CollectiveVerbs::send,
            "recv", CollectiveVerbs::recv);
    own.forEach(
        (name, verb) ->
            verbs.put(
                name,
                c ->
                    verb.run(
                        new CollectiveVerbs(
                            c, c.on(Worker.class), c.operand("in"), c.operand("out")))));
    verbs.put("join", c -> c.say("rank", c.on(Worker.class).join(c.options())));
    verbs.put(
        "regroup",
        c -> {
          var members = c.on(Worker.class).regroup(c.options());
          c.say("rank", members.senior()).say("rows", Words.listed(members.ranks(), rank -> rank));
        });
  }

  private Tensor in() {
    return source == null ? null : source.tensor();
  }

  private int root() {
    return command.integer("root", 0);
  }

  private Option[] intoOut() {
    return out == null ? command.options() : command.options(Option.into(out.tensor()));
  }

  private void sayOut(Command to) {
    to.say("out", (out == null ? source : out).contents());
  }

  private void report(Command to, Gathered gathered) {
    try (gathered) {
      if (out == null) {
        to.say("result", Words.tensor(gathered.tensor()));
      } else {
        sayOut(to);
      }
      to.say("rows", Words.listed(gathered.rows()));
    }
  }

  private interface Blocking {
    void run() throws InterruptedException;
  }

  private void submit(
      Blocking call, Supplier<Operation<Void>> start, Supplier<Prepared<Void>> prepare)
      throws Exception {
    command.submit(
        () -> {
          call.run();
          return null;
        },
        start,
        prepare,
        (to, nothing) -> sayOut(to));
  }

  private void allreduce() throws Exception {
    submit(
        () -> worker.allreduce(in(), intoOut()),
        () -> worker.allreduceAsync(in(), intoOut()),
        () -> worker.prepareAllreduce(in(), intoOut()));
  }

  private void reduce() throws Exception {
    submit(
        () -> worker.reduce(in(), root(), intoOut()),
        () -> worker.reduceAsync(in(), root(), intoOut()),
        () -> worker.prepareReduce(in(), root(), intoOut()));
  }

  private void reduceScatter() throws Exception {
    submit(
        () -> worker.reduceScatter(in(), out.tensor(), command.options()),
        () -> worker.reduceScatterAsync(in(), out.tensor(), command.options()),
        () -> worker.prepareReduceScatter(in(), out.tensor(), command.options()));
  }

  private void broadcast() throws Exception {
    submit(
        () -> worker.broadcast(in(), root(), command.options()),
        () -> worker.broadcastAsync(in(), root(), command.options()),
        () -> worker.prepareBroadcast(in(), root(), command.options()));
  }

  private void scatter() throws Exception {
    submit(
        () -> worker.scatter(in(), out.tensor(), root(), command.options()),
        () -> worker.scatterAsync(in(), out.tensor(), root(), command.options()),
        () -> worker.prepareScatter(in(), out.tensor(), root(), command.options()));
  }

  private void allgather() throws Exception {
    command.submit(
        () -> worker.allgather(in(), intoOut()),
        () -> worker.allgatherAsync(in(), intoOut()),
        () -> worker.prepareAllgather(in(), intoOut()),
        this::report);
  }

  private void alltoall() throws Exception {
    command.submit(
        () -> worker.alltoall(in(), intoOut()),
        () -> worker.alltoallAsync(in(), intoOut()),
        () -> worker.prepareAlltoall(in(), intoOut()),
        this::report);
  }

  private void gather() throws Exception {
    command.submit(
        () -> worker.gather(in(), root(), intoOut()),
        () -> worker.gatherAsync(in(), root(), intoOut()),
        () -> worker.prepareGather(in(), root(), intoOut()),
        (to, result) -> result.ifPresent(gathered -> report(to, gathered)));
  }

  private void send() throws Exception {
    int destination = command.integer("to", 0);
    submit(
        () -> worker.send(in(), destination, command.options()),
        () -> worker.sendAsync(in(), destination, command.options()),
        () -> worker.prepareSend(in(), destination, command.options()));
  }

  private void recv() throws Exception {
    int from = command.integer("from", Worker.ANY_RANK);
    command.submit(
        () -> worker.recv(out.tensor(), from, command.options()),
        () -> worker.recvAsync(out.tensor(), from, command.options()),
        () -> worker.prepareRecv(out.tensor(), from, command.options()),
        (to, got) -> sayOut(to.say("rank", got.source()).say("rows", got.rows())));
  }
}
