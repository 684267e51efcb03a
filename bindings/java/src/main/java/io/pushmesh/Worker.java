package io.pushmesh;

import io.pushmesh.Setting.Kind;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.OptionalLong;
import java.util.Set;
import java.util.stream.IntStream;

/**
 * A node that exchanges tensors with servers, uses their tables, and takes part in {@link
 * Collectives}.
 *
 * <pre>{@code
 * try (Worker worker = Worker.open()) {
 *   Tensor x = Tensor.ofFloats(1, 2, 3);
 *   Tensor y = Tensor.allocate(DType.FLOAT32, 3);
 *   worker.pushPull(0, x, y);
 *   worker.allreduce(y, Reduction.MEAN);
 * }
 * }</pre>
 */
public final class Worker extends Collectives {
  private static final Set<Kind> EXCHANGE = Kind.commonAnd(Kind.TAG, Kind.ALLOW_SHORT);

  private Worker(long worker) {
    super(worker);
  }

  /** Joins the job that the environment names. With none, the worker is a job of one. */
  public static Worker open() throws InterruptedException {
    return open(Map.of());
  }

  /**
   * Joins a job, and returns when it has assembled; see {@link #awaitReady()}.
   *
   * @param options strings, numbers, booleans or {@link java.time.Duration}s, under the names of
   *     {@link Pushmesh#nodeOptions}. They take precedence over the environment.
   */
  public static Worker open(Map<String, ?> options) throws InterruptedException {
    return whenReady(start(options));
  }

  /** Like {@link #open(Map)}, but returns at once, so that one thread can start several nodes. */
  public static Worker start(Map<String, ?> options) {
    return new Worker(Config.apply(options, Native::worker_start));
  }

  /** Switches {@link Reply#trace} on or off for later requests. */
  public void setTracing(boolean enabled) {
    handle.pin();
    Native.node_set_tracing(handle.address, enabled ? 1 : 0);
    handle.unpin();
  }

  /** Returns the ranks of the live servers, ascending. A server that drains is not live. */
  public List<Integer> serverRanks() {
    int capacity = Math.max(numServers(), 0);
    handle.pin();
    try (Scratch scratch = Scratch.take()) {
      long array = scratch.zeros((long) capacity * Integer.BYTES);
      long count = Native.worker_server_ranks(self, array, capacity);
      return Structs.ints(array, (int) Math.min(count, capacity));
    } finally {
      handle.unpin();
    }
  }

  /**
   * Returns a number that differs for each server that has had {@code rank}, and so tells a
   * replacement from its predecessor. It is empty unless a server with that rank is live.
   */
  public OptionalLong serverIncarnation(int rank) {
    handle.pin();
    try {
      long incarnation = Native.worker_server_incarnation(self, rank);
      return incarnation == 0 ? OptionalLong.empty() : OptionalLong.of(incarnation);
    } finally {
      handle.unpin();
    }
  }

  /**
   * Waits until {@link #serverRanks} is not {@code known}, and returns it. Pass the last result,
   * and no change is missed. Without {@link Option#timeout} it waits for as long as it takes.
   *
   * @throws PeerLostException if the job has given this worker up
   */
  public List<Integer> watchServers(Collection<Integer> known, Option... options)
      throws InterruptedException {
    return watchCall(known, options).await();
  }

  /** Starts a {@link #watchServers}. */
  public Operation<List<Integer>> watchServersAsync(Collection<Integer> known, Option... options) {
    return watchCall(known, options).start();
  }

  private Call<List<Integer>> watchCall(Collection<Integer> known, Option[] options) {
    int[] ranks = known.stream().mapToInt(Integer::intValue).toArray();
    return new Call<>(
        this,
        Settings.of("watchServers", COMMON, options),
        a -> Native.worker_watch_servers(self, a.scratch.ints(ranks), ranks.length, a.options),
        op -> Structs.ranks(Native.op_result(op.address)));
  }

  /**
   * Sends one tensor to a server, and fills another with its answer. It also takes {@link
   * Option#tag} and {@link Option#allowShort}. After a failure {@code pull} is undefined.
   *
   * @throws RemoteErrorException if the server fails or drops the request
   * @throws MismatchException if the answer does not fit {@code pull}
   * @throws PeerLostException if the server is gone
   */
  public Reply pushPull(int server, Tensor push, Tensor pull, Option... options)
      throws InterruptedException {
    return pairCall(server, push, pull, options).await();
  }

  /** Starts a {@link #pushPull(int, Tensor, Tensor, Option...)}. */
  public Operation<Reply> pushPullAsync(int server, Tensor push, Tensor pull, Option... options) {
    return pairCall(server, push, pull, options).start();
  }

  /** Prepares a {@link #pushPull(int, Tensor, Tensor, Option...)}. */
  public Prepared<Reply> preparePushPull(int server, Tensor push, Tensor pull, Option... options) {
    return pairCall(server, push, pull, options).prepare();
  }

  private Call<Reply> pairCall(int server, Tensor push, Tensor pull, Option[] options) {
    return new Call<>(
        this,
        Settings.of("pushPull", EXCHANGE, options),
        a -> {
          long exchange = a.scratch.zeros(Native.SIZEOF_EXCHANGE);
          Exchange.layOut(exchange, a, server, new Tensor[] {push}, new Tensor[] {pull});
          return Native.worker_push_pull(self, exchange, 1, a.options);
        },
        op -> new Reply(op, 0));
  }

  /** Pushes and pulls any number of tensors, with keys and metadata. */
  public Reply pushPull(Exchange exchange, Option... options) throws InterruptedException {
    return exchangeCall(exchange, options).await();
  }

  /** Starts a {@link #pushPull(Exchange, Option...)}. */
  public Operation<Reply> pushPullAsync(Exchange exchange, Option... options) {
    return exchangeCall(exchange, options).start(exchange.onlySends());
  }

  /** Prepares a {@link #pushPull(Exchange, Option...)}. */
  public Prepared<Reply> preparePushPull(Exchange exchange, Option... options) {
    return exchangeCall(exchange, options).prepare();
  }

  private Call<Reply> exchangeCall(Exchange exchange, Option[] options) {
    Settings settings = Settings.of("pushPull", EXCHANGE, options);
    return new Call<>(this, settings, a -> submit(List.of(exchange), a), op -> new Reply(op, 0));
  }

  /** Makes several exchanges as one operation, and returns their replies in the same order. */
  public List<Reply> pushPullMany(List<Exchange> exchanges, Option... options)
      throws InterruptedException {
    return manyCall(List.copyOf(exchanges), options).await();
  }

  /** Starts a {@link #pushPullMany}. */
  public Operation<List<Reply>> pushPullManyAsync(List<Exchange> exchanges, Option... options) {
    List<Exchange> all = List.copyOf(exchanges);
    return manyCall(all, options).start(all.stream().anyMatch(Exchange::onlySends));
  }

  /** Prepares a {@link #pushPullMany}. */
  public Prepared<List<Reply>> preparePushPullMany(List<Exchange> exchanges, Option... options) {
    return manyCall(List.copyOf(exchanges), options).prepare();
  }

  private Call<List<Reply>> manyCall(List<Exchange> exchanges, Option[] options) {
    int count = exchanges.size();
    return new Call<>(
        this,
        Settings.of("pushPullMany", EXCHANGE, options),
        a -> submit(exchanges, a),
        op -> IntStream.range(0, count).mapToObj(i -> new Reply(op, i)).toList());
  }

  private long submit(List<Exchange> exchanges, Arguments arguments) {
    long size = Native.SIZEOF_EXCHANGE;
    long array = arguments.scratch.zeros(exchanges.size() * size);
    for (int i = 0; i < exchanges.size(); i++) {
      exchanges.get(i).layOut(array + i * size, arguments);
    }
    return Native.worker_push_pull(self, array, exchanges.size(), arguments.options);
  }

  /**
   * Opens a table on the servers, and creates it unless it exists. It waits for no other worker.
   *
   * @param spec its declaration, or null for a table that exists, which is taken as it is
   * @throws MismatchException if it was declared otherwise
   */
  public Table openTable(String name, TableSpec spec, Option... options)
      throws InterruptedException {
    return Table.opening(this, name, spec, options).await();
  }

  /** Starts an {@link #openTable}. */
  public Operation<Table> openTableAsync(String name, TableSpec spec, Option... options) {
    return Table.opening(this, name, spec, options).start();
  }

  /**
   * Removes a table, lost or not, from the servers. One worker calls it. Every worker's handles of
   * it stop working, and the name can be declared anew. It succeeds if there is no such table.
   */
  public void dropTable(String name, Option... options) throws InterruptedException {
    dropCall(name, options).await();
  }

  /** Starts a {@link #dropTable}. */
  public Operation<Void> dropTableAsync(String name, Option... options) {
    return dropCall(name, options).deliver();
  }

  private Call<Void> dropCall(String name, Option[] options) {
    Objects.requireNonNull(name, "name");
    Settings settings = Settings.of("dropTable", COMMON, options);
    return Call.withoutResult(this, settings, a -> Native.worker_drop_table(self, name, a.options));
  }

  /**
   * Writes all tables, with their optimizers' state, to the folder {@code name} in the servers'
   * {@code snapshot_dir}. One worker calls it. It is refused while a table is lost, and if the job
   * has no tables but that snapshot has some.
   */
  public void saveTables(String name, Option... options) throws InterruptedException {
    saveCall(name, options).await();
  }

  /** Starts a {@link #saveTables}. */
  public Operation<Void> saveTablesAsync(String name, Option... options) {
    return saveCall(name, options).deliver();
  }

  private Call<Void> saveCall(String name, Option[] options) {
    Objects.requireNonNull(name, "name");
    Settings settings = Settings.of("saveTables", COMMON, options);
    return Call.withoutResult(
        this, settings, a -> Native.worker_save_tables(self, name, a.options));
  }

  /**
   * Restores a snapshot, which any number of servers may have written. One worker calls it, while
   * the others wait at a barrier. Every handle then has the snapshot's learning rate, and whatever
   * its declaration left out.
   *
   * @throws MismatchException if it is damaged, or at odds with a declaration
   */
  public void restoreTables(String name, Option... options) throws InterruptedException {
    restoreCall(name, options).await();
  }

  /** Starts a {@link #restoreTables}. */
  public Operation<Void> restoreTablesAsync(String name, Option... options) {
    return restoreCall(name, options).deliver();
  }

  private Call<Void> restoreCall(String name, Option[] options) {
    Objects.requireNonNull(name, "name");
    Settings settings = Settings.of("restoreTables", COMMON, options);
    return Call.withoutResult(
        this, settings, a -> Native.worker_restore_tables(self, name, a.options));
  }
}
