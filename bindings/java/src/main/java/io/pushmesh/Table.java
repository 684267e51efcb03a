package io.pushmesh;

import java.util.Arrays;
import java.util.List;
import java.util.Objects;

/**
 * A worker's handle of a table that lives on the servers, from {@link Worker#openTable}. Its
 * operations take effect in the order of submission.
 *
 * <p>Keys are a tensor of int64, uint64 or int32, in any order and with repeats. Values have the
 * table's dtype, and one row of its width for each key. For a dense table the keys are null, and
 * the values are the whole table. A push that is cancelled, interrupted or timed out is still
 * applied.
 */
public final class Table implements AutoCloseable {
  private final Worker worker;
  private final String name;
  private final Handle handle;
  private volatile TableSpec lastSpec;

  /**
   * A table's size and age.
   *
   * @param rows the rows that were pushed or assigned; 0 for a dense table
   * @param bytes the servers' memory for values, optimizer state and index
   * @param step the steps that every server has taken
   * @param serverRows the rows, by the rank of the server that they began on
   * @param copies the fewest up-to-date copies that any row has at present
   */
  public record Stats(long rows, long bytes, long step, List<Long> serverRows, int copies) {}

  private Table(Worker worker, String name, Handle handle) {
    this.worker = worker;
    this.name = name;
    this.handle = handle;
    readSpec();
  }

  private void readSpec() {
    if (handle.tryPin()) {
      try {
        lastSpec = TableSpec.described(Native.table_describe(handle.address));
      } finally {
        handle.unpin();
      }
    }
  }

  static Call<Table> opening(Worker worker, String name, TableSpec spec, Option[] options) {
    Objects.requireNonNull(name, "name");
    Handle[] opened = new Handle[1]; // If the operation fails, the collector frees it.
    return new Call<>(
        worker,
        Settings.of("openTable", Node.COMMON, options),
        a -> {
          long table = a.scratch.zeros(Long.BYTES);
          long declaration = spec == null ? 0 : spec.in(a.scratch);
          long op = Native.worker_open_table(worker.self, name, declaration, table, a.options);
          opened[0] = new Handle("table", Native.long_at(table, 0), 0, Native::table_release);
          return op;
        },
        op -> new Table(worker, name, opened[0]));
  }

  /** Returns the table's name. */
  public String name() {
    return name;
  }

  /**
   * Returns the table's declaration, with everything set. A restore may change all but the width,
   * the dtype and whether it is dense.
   */
  public TableSpec spec() {
    readSpec();
    return lastSpec;
  }

  /**
   * Pushes values to the table's update rule, and returns when their step has been taken. A worker
   * with nothing for a synchronous step pushes no keys.
   */
  public void push(Tensor keys, Tensor values, Option... options) throws InterruptedException {
    pushCall(keys, values, options).await();
  }

  /** Starts a {@link #push}. */
  public Operation<Void> pushAsync(Tensor keys, Tensor values, Option... options) {
    return pushCall(keys, values, options).deliver();
  }

  private Call<Void> pushCall(Tensor keys, Tensor values, Option[] options) {
    return Call.withoutResult(
        worker,
        Settings.of("push", Node.COMMON, options),
        a -> Native.table_push(a.use(handle), a.sourceOrNull(keys), a.source(values), a.options));
  }

  /** Fills {@code output} with the rows of {@code keys}. It stores nothing. */
  public void pull(Tensor keys, Tensor output, Option... options) throws InterruptedException {
    pullCall(keys, output, options).await();
  }

  /** Starts a {@link #pull}. */
  public Operation<Void> pullAsync(Tensor keys, Tensor output, Option... options) {
    return pullCall(keys, output, options).start();
  }

  private Call<Void> pullCall(Tensor keys, Tensor output, Option[] options) {
    return Call.withoutResult(
        worker,
        Settings.of("pull", Node.COMMON, options),
        a ->
            Native.table_pull(
                a.use(handle), a.sourceOrNull(keys), a.destination(output), a.options));
  }

  /** Pushes and then pulls, in one trip. {@code output} may be {@code values}. */
  public void pushPull(
      Tensor pushKeys, Tensor values, Tensor pullKeys, Tensor output, Option... options)
      throws InterruptedException {
    pushPullCall(pushKeys, values, pullKeys, output, options).await();
  }

  /** Starts a {@link #pushPull}. */
  public Operation<Void> pushPullAsync(
      Tensor pushKeys, Tensor values, Tensor pullKeys, Tensor output, Option... options) {
    return pushPullCall(pushKeys, values, pullKeys, output, options).deliver();
  }

  private Call<Void> pushPullCall(
      Tensor pushKeys, Tensor values, Tensor pullKeys, Tensor output, Option[] options) {
    return Call.withoutResult(
        worker,
        Settings.of("pushPull", Node.COMMON, options),
        a ->
            Native.table_push_pull(
                a.use(handle),
                a.sourceOrNull(pushKeys),
                a.source(values),
                a.sourceOrNull(pullKeys),
                a.destination(output),
                a.options));
  }

  /** Replaces values, whatever the update rule. It is no step, and leaves the optimizer alone. */
  public void assign(Tensor keys, Tensor values, Option... options) throws InterruptedException {
    assignCall(keys, values, options).await();
  }

  /** Starts an {@link #assign}. */
  public Operation<Void> assignAsync(Tensor keys, Tensor values, Option... options) {
    return assignCall(keys, values, options).deliver();
  }

  private Call<Void> assignCall(Tensor keys, Tensor values, Option[] options) {
    return Call.withoutResult(
        worker,
        Settings.of("assign", Node.COMMON, options),
        a -> Native.table_assign(a.use(handle), a.sourceOrNull(keys), a.source(values), a.options));
  }

  /**
   * Returns the learning rate that pushes through this handle carry: the declared one, then the
   * last that was set or restored. It is 0 for a table without an optimizer.
   */
  public double learningRate() {
    handle.pin();
    try {
      return Native.table_learning_rate(handle.address);
    } finally {
      handle.unpin();
    }
  }

  /** Sets the learning rate that later pushes through this handle carry. It sends nothing. */
  public void setLearningRate(double learningRate) {
    handle.pin();
    try {
      Native.table_set_learning_rate(handle.address, learningRate);
    } finally {
      handle.unpin();
    }
  }

  /** Says that this worker will push no more, so that the others go on. It may still pull. */
  public void leave(Option... options) throws InterruptedException {
    leaveCall(options).await();
  }

  /** Starts a {@link #leave}. */
  public Operation<Void> leaveAsync(Option... options) {
    return leaveCall(options).deliver();
  }

  private Call<Void> leaveCall(Option[] options) {
    Settings settings = Settings.of("leave", Node.COMMON, options);
    return Call.withoutResult(worker, settings, a -> Native.table_leave(a.use(handle), a.options));
  }

  /** Asks the servers for the table's size and age. */
  public Stats stats(Option... options) throws InterruptedException {
    return statsCall(options).await();
  }

  /** Starts a {@link #stats}. */
  public Operation<Stats> statsAsync(Option... options) {
    return statsCall(options).start();
  }

  private Call<Stats> statsCall(Option[] options) {
    Settings settings = Settings.of("stats", Node.COMMON, options);
    return new Call<>(
        worker, settings, a -> Native.table_query(a.use(handle), a.options), Table::statsOf);
  }

  private static Stats statsOf(Handle op) {
    long stats = Native.op_table_stats(op.address);
    long[] serverRows =
        Structs.longs(
            Native.table_stats_server_rows_get(stats), Native.table_stats_server_count_get(stats));
    return new Stats(
        Native.table_stats_rows_get(stats),
        Native.table_stats_bytes_get(stats),
        Native.table_stats_step_get(stats),
        Arrays.stream(serverRows).boxed().toList(),
        (int) Native.table_stats_copies_get(stats));
  }

  /** Frees the handle. The table stays on the servers, and operations on it go on. */
  @Override
  public void close() {
    readSpec();
    handle.close();
  }

  @Override
  public String toString() {
    return "table \"" + name + "\"";
  }
}
