import io.pushmesh.Exchange;
import io.pushmesh.Request;
import io.pushmesh.Server;
import io.pushmesh.Tensor;
import io.pushmesh.Trace;
import io.pushmesh.Worker;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.BiConsumer;

final class ExchangeVerbs {
  private ExchangeVerbs() {}

  static void addTo(Map<String, Driver.Verb> verbs) {
    verbs.put("push_pull", ExchangeVerbs::pushPull);
    verbs.put("push_pull_many", ExchangeVerbs::pushPullMany);
    verbs.put("receive", c -> received(c, c.on(Server.class).receive(c.options())));
    verbs.put("respond_and_receive", ExchangeVerbs::respondAndReceive);
    verbs.put("get_batch", ExchangeVerbs::getBatch);
    verbs.put("respond", ExchangeVerbs::respond);
    verbs.put("echo", ExchangeVerbs::echo);
    verbs.put("fail", c -> c.on(Request.class).fail(c.text("message")));
    verbs.put("register_buffer", ExchangeVerbs::registerBuffer);
    verbs.put("unregister_buffer", ExchangeVerbs::unregisterBuffer);
  }

  private static Exchange exchange(Command command, int server, List<Operand> pulls) {
    Exchange exchange = Exchange.with(server).meta(command.bytes("meta"));
    addAll(command.operands("push"), command.longs("push_keys"), exchange::push);
    addAll(pulls, command.longs("pull_keys"), exchange::pull);
    return exchange;
  }

  private static void addAll(List<Operand> operands, long[] keys, BiConsumer<Long, Tensor> add) {
    for (int i = 0; i < operands.size(); i++) {
      add.accept(keys.length == 0 ? i : keys[i], operands.get(i).tensor());
    }
  }

  private static void pushPull(Command command) throws Exception {
    Worker worker = command.on(Worker.class);
    List<Operand> pulls = command.operands("pull");
    Exchange exchange = exchange(command, command.integer("server", 0), pulls);
    command.submit(
        () -> worker.pushPull(exchange, command.options()),
        () -> worker.pushPullAsync(exchange, command.options()),
        () -> worker.preparePushPull(exchange, command.options()),
        (c, reply) ->
            c.say("pull", Words.listed(pulls, Operand::contents))
                .say("rows", Words.listed(reply.rows()))
                .say("meta", Words.hex(reply.meta()))
                .say("trace", reply.trace().map(ExchangeVerbs::times).orElse("")));
  }

  private static String times(Trace trace) {
    return Words.listed(List.of(Trace.Point.values()), trace::nanos);
  }

  private static void pushPullMany(Command command) throws Exception {
    List<Exchange> exchanges = new ArrayList<>();
    List<Operand> pulls = new ArrayList<>();
    for (int server : command.ints("servers")) {
      List<Operand> own = command.operands("pull");
      pulls.addAll(own);
      exchanges.add(exchange(command, server, own));
    }
    Worker worker = command.on(Worker.class);
    command.submit(
        () -> worker.pushPullMany(exchanges, command.options()),
        () -> worker.pushPullManyAsync(exchanges, command.options()),
        () -> worker.preparePushPullMany(exchanges, command.options()),
        (c, replies) ->
            c.say("pull", Words.listed(pulls, Operand::contents))
                .say("meta", Words.listed(replies, reply -> Words.hex(reply.meta()))));
  }

  private static void respondAndReceive(Command command) throws InterruptedException {
    Request request = (Request) command.objects.get(command.words.get("request"));
    List<Tensor> tensors = command.isOn("echo") ? request.tensors() : answer(command);
    byte[] meta = command.isOn("echo") ? request.meta() : command.bytes("meta");
    received(
        command,
        command.on(Server.class).respondAndReceive(request, tensors, meta, command.options()));
  }

  private static List<Tensor> answer(Command command) {
    return command.operands("tensors").stream().map(Operand::tensor).toList();
  }

  private static void received(Command command, Request request) {
    command.keep(request);
    command
        .say("worker", request.worker())
        .say("tag", Long.toUnsignedString(request.tag()))
        .say("priority", request.priority())
        .say("allow_short", request.allowsShort() ? 1 : 0)
        .say("meta", Words.hex(request.meta()))
        .say("push", Words.listed(request.tensors(), Words::tensor))
        .say("push_keys", Words.listed(request.keys()))
        .say("pull", Words.listed(request.pulls(), p -> Words.describe(p.dtype(), p.shape())))
        .say("pull_keys", Words.listed(request.pulls(), p -> Long.toUnsignedString(p.key())));
  }

  private static void getBatch(Command command) throws InterruptedException {
    List<Request> batch = command.on(Server.class).getBatch(command.options());
    for (int i = 0; i < batch.size(); i++) {
      command.objects.put(command.list("as").get(i), batch.get(i));
    }
    command.say("workers", Words.listed(batch, Request::worker));
  }

  private static void respond(Command command) throws InterruptedException {
    command.on(Request.class).respond(answer(command), command.bytes("meta"));
  }

  private static void echo(Command command) throws InterruptedException {
    Request request = command.on(Request.class);
    request.respond(request.tensors(), request.meta());
  }

  private static void registerBuffer(Command command) {
    Tensor tensor = command.keep(command.operand("tensor")).tensor();
    command.on(Server.class).registerBuffer(tensor, command.ints("workers"), command.longs("keys"));
  }

  private static void unregisterBuffer(Command command) {
    Operand buffer = (Operand) command.objects.get(command.words.get("buffer"));
    command.on(Server.class).unregisterBuffer(buffer.tensor());
    command.say("bytes", buffer.contents());
  }
}
