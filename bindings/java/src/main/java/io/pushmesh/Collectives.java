package io.pushmesh;

import static io.pushmesh.Setting.Kind.ALLOW_SHORT;
import static io.pushmesh.Setting.Kind.COMPRESSION;
import static io.pushmesh.Setting.Kind.GROUP;
import static io.pushmesh.Setting.Kind.INTO;
import static io.pushmesh.Setting.Kind.POSTSCALE;
import static io.pushmesh.Setting.Kind.PRESCALE;
import static io.pushmesh.Setting.Kind.REDUCTION;
import static io.pushmesh.Setting.Kind.RING;
import static io.pushmesh.Setting.Kind.SPLITS;
import static io.pushmesh.Setting.Kind.TAG;

import io.pushmesh.Setting.Kind;
import java.util.Optional;
import java.util.Set;

/**
 * What a {@link Worker} does with other workers: collectives, and send and receive between two.
 *
 * <p>Every member of the {@link Group}, by default all workers, calls a collective. Calls with an
 * {@link Option#name} match by it, and others in the order of submission. Ranks in arguments are
 * always ranks in the job.
 *
 * <p>A collective that fails, times out or is cancelled on one member fails on all that have not
 * finished, and leaves its output undefined; the job stays usable. Members that disagree get {@link
 * MismatchException}.
 */
public abstract sealed class Collectives extends Node permits Worker {
  /** Stands for any sender in {@link #recv}. */
  public static final int ANY_RANK = Native.ANY_RANK;

  private static final Set<Kind> ALLREDUCE =
      Kind.commonAnd(GROUP, REDUCTION, PRESCALE, POSTSCALE, INTO, COMPRESSION, RING);
  private static final Set<Kind> REDUCE =
      Kind.commonAnd(GROUP, REDUCTION, PRESCALE, POSTSCALE, INTO);
  private static final Set<Kind> REDUCE_SCATTER =
      Kind.commonAnd(GROUP, REDUCTION, PRESCALE, POSTSCALE);
  private static final Set<Kind> GATHER = Kind.commonAnd(GROUP, INTO);
  private static final Set<Kind> ALLTOALL = Kind.commonAnd(GROUP, INTO, SPLITS);
  private static final Set<Kind> SEND = Kind.commonAnd(GROUP, TAG);
  private static final Set<Kind> RECV = Kind.commonAnd(GROUP, TAG, ALLOW_SHORT);

  Collectives(long worker) {
    super(worker, Native.worker_node(worker), Native::worker_close, Native::worker_release);
  }

  /**
   * Describes a group that includes this worker. It sends nothing: members are in one group if they
   * give the same ranks in the same order.
   */
  public Group group(int... ranks) {
    return group(null, ranks);
  }

  /** Describes a group that its {@code name} tells from others of the same ranks. */
  public Group group(String name, int... ranks) {
    int[] members = ranks.clone();
    handle.pin();
    try (Scratch scratch = Scratch.take()) {
      return new Group(
          Native.group_create(self, scratch.ints(members), members.length, name), members);
    } finally {
      handle.unpin();
    }
  }

  /**
   * Reduces the members' tensors, in place or {@link Option#into} another. All get the same bits.
   * It also takes a {@link Reduction}, {@link Option#prescale}, {@link Option#postscale}, {@link
   * Option#compression} and {@link Option#ring}.
   */
  public void allreduce(Tensor tensor, Option... options) throws InterruptedException {
    allreduceCall(tensor, options).await();
  }

  /** Starts an {@link #allreduce}. */
  public Operation<Void> allreduceAsync(Tensor tensor, Option... options) {
    return allreduceCall(tensor, options).start();
  }

  /** Prepares an {@link #allreduce}. */
  public Prepared<Void> prepareAllreduce(Tensor tensor, Option... options) {
    return allreduceCall(tensor, options).prepare();
  }

  private Call<Void> allreduceCall(Tensor tensor, Option[] options) {
    return Call.withoutResult(
        this,
        Settings.of("allreduce", ALLREDUCE, options),
        a -> {
          long input = a.settings.has(INTO) ? a.source(tensor) : a.destination(tensor);
          return Native.worker_allreduce(self, input, a.output(), a.reduceOptions(), a.options);
        });
  }

  /**
   * Like {@link #allreduce}, but only {@code root} gets the result; without compression or ring.
   */
  public void reduce(Tensor tensor, int root, Option... options) throws InterruptedException {
    reduceCall(tensor, root, options).await();
  }

  /** Starts a {@link #reduce}. */
  public Operation<Void> reduceAsync(Tensor tensor, int root, Option... options) {
    return reduceCall(tensor, root, options).start();
  }

  /** Prepares a {@link #reduce}. */
  public Prepared<Void> prepareReduce(Tensor tensor, int root, Option... options) {
    return reduceCall(tensor, root, options).prepare();
  }

  private Call<Void> reduceCall(Tensor tensor, int root, Option[] options) {
    return Call.withoutResult(
        this,
        Settings.of("reduce", REDUCE, options),
        a -> {
          long input =
              isRoot(root) && !a.settings.has(INTO) ? a.destination(tensor) : a.source(tensor);
          return Native.worker_reduce(self, input, a.output(), root, a.reduceOptions(), a.options);
        });
  }

  /** Reduces the inputs, and gives each member the next piece, as large as its {@code output}. */
  public void reduceScatter(Tensor input, Tensor output, Option... options)
      throws InterruptedException {
    reduceScatterCall(input, output, options).await();
  }

  /** Starts a {@link #reduceScatter}. */
  public Operation<Void> reduceScatterAsync(Tensor input, Tensor output, Option... options) {
    return reduceScatterCall(input, output, options).start();
  }

  /** Prepares a {@link #reduceScatter}. */
  public Prepared<Void> prepareReduceScatter(Tensor input, Tensor output, Option... options) {
    return reduceScatterCall(input, output, options).prepare();
  }

  private Call<Void> reduceScatterCall(Tensor input, Tensor output, Option[] options) {
    return Call.withoutResult(
        this,
        Settings.of("reduceScatter", REDUCE_SCATTER, options),
        a ->
            Native.worker_reduce_scatter(
                self, a.source(input), a.destination(output), a.reduceOptions(), a.options));
  }

  /** Copies the tensor of {@code root} into those of the others. */
  public void broadcast(Tensor tensor, int root, Option... options) throws InterruptedException {
    broadcastCall(tensor, root, options).await();
  }

  /** Starts a {@link #broadcast}. */
  public Operation<Void> broadcastAsync(Tensor tensor, int root, Option... options) {
    return broadcastCall(tensor, root, options).start();
  }

  /** Prepares a {@link #broadcast}. */
  public Prepared<Void> prepareBroadcast(Tensor tensor, int root, Option... options) {
    return broadcastCall(tensor, root, options).prepare();
  }

  private Call<Void> broadcastCall(Tensor tensor, int root, Option[] options) {
    return Call.withoutResult(
        this,
        Settings.of("broadcast", GROUPED, options),
        a -> {
          long data = root == rank() ? a.source(tensor) : a.destination(tensor);
          return Native.worker_broadcast(self, data, root, a.options);
        });
  }

  /**
   * Joins the members' rows, whose numbers may differ, {@link Option#into} a tensor or a new one.
   */
  public Gathered allgather(Tensor input, Option... options) throws InterruptedException {
    return allgatherCall(input, options).await();
  }

  /** Starts an {@link #allgather}. */
  public Operation<Gathered> allgatherAsync(Tensor input, Option... options) {
    return allgatherCall(input, options).start();
  }

  /**
   * Prepares an {@link #allgather}. Without {@link Option#into} each result is copied once more,
   * and the input must be in host memory.
   */
  public Prepared<Gathered> prepareAllgather(Tensor input, Option... options) {
    return copyable(allgatherCall(input, options), input, true).prepare(Gathered::detached);
  }

  private Call<Gathered> allgatherCall(Tensor input, Option[] options) {
    Settings settings = Settings.of("allgather", GATHER, options);
    return new Call<>(
        this,
        settings,
        a -> Native.worker_allgather(self, a.source(input), a.output(), a.options),
        op -> new Gathered(op, settings));
  }

  /** Like {@link #allgather}, but only {@code root} gets a result. */
  public Optional<Gathered> gather(Tensor input, int root, Option... options)
      throws InterruptedException {
    return gatherCall(input, root, options).await();
  }

  /** Starts a {@link #gather}. */
  public Operation<Optional<Gathered>> gatherAsync(Tensor input, int root, Option... options) {
    return gatherCall(input, root, options).start();
  }

  /** Prepares a {@link #gather}. Its result is as for {@link #prepareAllgather}. */
  public Prepared<Optional<Gathered>> prepareGather(Tensor input, int root, Option... options) {
    return copyable(gatherCall(input, root, options), input, isRoot(root))
        .prepare(result -> result.map(Gathered::detached));
  }

  private Call<Optional<Gathered>> gatherCall(Tensor input, int root, Option[] options) {
    Settings settings = Settings.of("gather", GATHER, options);
    return new Call<>(
        this,
        settings,
        a -> Native.worker_gather(self, a.source(input), a.output(), root, a.options),
        op -> root == rank() ? Optional.of(new Gathered(op, settings)) : Optional.empty());
  }

  /**
   * Gives each member the next piece of the input of {@code root}, as large as its {@code output}.
   * The others' {@code input} may be null.
   */
  public void scatter(Tensor input, Tensor output, int root, Option... options)
      throws InterruptedException {
    scatterCall(input, output, root, options).await();
  }

  /** Starts a {@link #scatter}. */
  public Operation<Void> scatterAsync(Tensor input, Tensor output, int root, Option... options) {
    return scatterCall(input, output, root, options).start();
  }

  /** Prepares a {@link #scatter}. */
  public Prepared<Void> prepareScatter(Tensor input, Tensor output, int root, Option... options) {
    return scatterCall(input, output, root, options).prepare();
  }

  private Call<Void> scatterCall(Tensor input, Tensor output, int root, Option[] options) {
    return Call.withoutResult(
        this,
        Settings.of("scatter", GROUPED, options),
        a ->
            Native.worker_scatter(
                self, a.sourceOrNull(input), a.destination(output), root, a.options));
  }

  /**
   * Sends each member an equal share of the rows, or as {@link Option#splits} says, and joins what
   * arrives as {@link #allgather} does.
   */
  public Gathered alltoall(Tensor input, Option... options) throws InterruptedException {
    return alltoallCall(input, options).await();
  }

  /** Starts an {@link #alltoall}. */
  public Operation<Gathered> alltoallAsync(Tensor input, Option... options) {
    return alltoallCall(input, options).start();
  }

  /** Prepares an {@link #alltoall}. Its result is as for {@link #prepareAllgather}. */
  public Prepared<Gathered> prepareAlltoall(Tensor input, Option... options) {
    return copyable(alltoallCall(input, options), input, true).prepare(Gathered::detached);
  }

  private Call<Gathered> alltoallCall(Tensor input, Option[] options) {
    Settings settings = Settings.of("alltoall", ALLTOALL, options);
    long[] splits = settings.get(SPLITS) instanceof long[] given ? given : new long[0];
    return new Call<>(
        this,
        settings,
        a ->
            Native.worker_alltoall(
                self,
                a.source(input),
                a.output(),
                a.scratch.longs(splits),
                splits.length,
                a.options),
        op -> new Gathered(op, settings));
  }

  /**
   * Says that this worker has run out of work, and waits until all members have. Meanwhile the
   * others' allreduce, reduce, broadcast and group barrier go on without it.
   *
   * @return the rank of the member that had called the most collectives
   */
  public int join(Option... options) throws InterruptedException {
    return joinCall(options).await();
  }

  /** Starts a {@link #join}. */
  public Operation<Integer> joinAsync(Option... options) {
    return joinCall(options).start();
  }

  private Call<Integer> joinCall(Option[] options) {
    return new Call<>(
        this,
        Settings.of("join", GROUPED, options),
        a -> Native.worker_join(self, a.options),
        op -> Native.result_rank_get(Native.op_result(op.address)));
  }

  /**
   * Agrees on a new membership: the workers that are left, and the newcomers that call this too. It
   * waits until every member that lives has called it, and they make any {@link Option#minWorkers}.
   * Collectives with no group are then among the new members, who keep their ranks. This worker's
   * pending collectives fail with {@link PeerLostException}, and so do those that wait for it.
   */
  public Members regroup(Option... options) throws InterruptedException {
    return regroupCall(options).await();
  }

  /** Starts a {@link #regroup}. */
  public Operation<Members> regroupAsync(Option... options) {
    return regroupCall(options).start();
  }

  private Call<Members> regroupCall(Option[] options) {
    Settings settings = Settings.of("regroup", Kind.commonAnd(Kind.MIN_WORKERS), options);
    int minWorkers = settings.get(Kind.MIN_WORKERS) instanceof Integer count ? count : 0;
    return new Call<>(
        this,
        settings,
        a -> Native.worker_regroup(self, minWorkers, a.options),
        op -> {
          long result = Native.op_result(op.address);
          return new Members(Structs.ranks(result), Native.result_rank_get(result));
        });
  }

  /**
   * Sends a tensor under an {@link Option#tag}, by default 0, and returns when a {@link #recv} has
   * taken it. So of two workers that send to each other, at least one must use {@link #sendAsync}.
   */
  public void send(Tensor tensor, int destination, Option... options) throws InterruptedException {
    sendCall(tensor, destination, options).await();
  }

  /** Starts a {@link #send}. */
  public Operation<Void> sendAsync(Tensor tensor, int destination, Option... options) {
    return sendCall(tensor, destination, options).deliver();
  }

  /** Prepares a {@link #send}. */
  public Prepared<Void> prepareSend(Tensor tensor, int destination, Option... options) {
    return sendCall(tensor, destination, options).prepare();
  }

  private Call<Void> sendCall(Tensor tensor, int destination, Option[] options) {
    return Call.withoutResult(
        this,
        Settings.of("send", SEND, options),
        a -> Native.worker_send(self, a.source(tensor), destination, a.options));
  }

  /**
   * Fills a tensor with a send of the same {@link Option#tag} from {@code source}, or from {@link
   * #ANY_RANK}. It also takes {@link Option#allowShort}.
   */
  public Received recv(Tensor tensor, int source, Option... options) throws InterruptedException {
    return recvCall(tensor, source, options).await();
  }

  /** Starts a {@link #recv}. */
  public Operation<Received> recvAsync(Tensor tensor, int source, Option... options) {
    return recvCall(tensor, source, options).start();
  }

  /** Prepares a {@link #recv}. */
  public Prepared<Received> prepareRecv(Tensor tensor, int source, Option... options) {
    return recvCall(tensor, source, options).prepare();
  }

  private Call<Received> recvCall(Tensor tensor, int source, Option[] options) {
    return new Call<>(
        this,
        Settings.of("recv", RECV, options),
        a -> Native.worker_recv(self, a.destination(tensor), source, a.options),
        op -> {
          long result = Native.op_result(op.address);
          long rows = Native.long_at(Native.result_rows_get(result), 0);
          return new Received(Native.result_rank_get(result), rows);
        });
  }

  /** The next start reuses a result that the library allocated, so Java must be able to copy it. */
  private static <T> Call<T> copyable(Call<T> call, Tensor input, boolean hasResult) {
    if (hasResult && input != null && input.device().isCuda() && !call.settings().has(INTO)) {
      throw Errors.invalid("a prepared collective that gathers on a GPU needs Option.into");
    }
    return call;
  }

  /** A worker that is not ready yet could turn out to be the root. */
  private boolean isRoot(int root) {
    int rank = rank();
    return rank == root || rank < 0;
  }
}
