package io.pushmesh;

import java.util.Arrays;
import java.util.function.LongConsumer;
import java.util.function.LongFunction;
import java.util.function.LongToDoubleFunction;

/**
 * Declares a {@link Table}. It is immutable: each {@code with} returns a changed copy. By default a
 * table is asynchronous, holds float32 zeros, and has the defaults of torch.optim for its rule.
 *
 * <pre>{@code
 * TableSpec.keyed(64, Update.ADAGRAD).with(Parameter.LEARNING_RATE, 0.05).with(Initializer.NORMAL)
 * }</pre>
 *
 * <p>A restored table takes its learning rate, and all that no {@code with} has set, from its
 * snapshot.
 */
public final class TableSpec {
  // The ordinals of the first three enums are their codes in store.h.

  /** What a step does with the sum of the values that were pushed for a row. */
  public enum Update {
    /** No sum: the last value of the highest rank replaces the row. */
    ASSIGN,
    /** Adds it. */
    ADD,
    /** As torch.optim.SGD. */
    SGD,
    /** As torch.optim.Adagrad. */
    ADAGRAD,
    /** As torch.optim.Adam for a dense table, and SparseAdam for a keyed one. */
    ADAM
  }

  /** How the pushes of different workers make steps. */
  public enum Consistency {
    /** Each push is a step, taken on arrival. */
    ASYNC,
    /** The n-th pushes of all workers are added in rank order, and make one step. */
    SYNC,
    /** As ASYNC, but no worker gets more than {@link TableSpec#staleness} pushes ahead. */
    BOUNDED
  }

  /** The first value of an element. It depends only on the seed, the key and the column. */
  public enum Initializer {
    /** INIT_MEAN. */
    CONSTANT,
    /** Within INIT_SCALE of INIT_MEAN. */
    UNIFORM,
    /** Around INIT_MEAN, with the standard deviation INIT_SCALE. */
    NORMAL
  }

  /** A variant of the update rule. */
  public enum Flag {
    /** A synchronous step divides its sum by its number of workers. */
    MEAN(Native.TABLE_MEAN),
    /** An optimizer ascends. */
    MAXIMIZE(Native.TABLE_MAXIMIZE),
    /** SGD uses Nesterov's momentum. */
    NESTEROV(Native.TABLE_NESTEROV),
    /** Adam is AMSGrad. */
    AMSGRAD(Native.TABLE_AMSGRAD),
    /** Adam decouples its weight decay, as AdamW does. */
    DECOUPLED(Native.TABLE_DECOUPLED);

    private final int bit;

    Flag(int bit) {
      this.bit = bit;
    }
  }

  /** A number of the initializer or the optimizer. One that the table has no use for is ignored. */
  public enum Parameter {
    /** See {@link Initializer}. */
    INIT_MEAN(
        Native.FIELD_INIT_MEAN,
        Native::table_options_init_mean_get,
        Native::table_options_init_mean_set),
    /** See {@link Initializer}. */
    INIT_SCALE(
        Native.FIELD_INIT_SCALE,
        Native::table_options_init_scale_get,
        Native::table_options_init_scale_set),
    /** Of an optimizer, until {@link Table#setLearningRate} or a restore. */
    LEARNING_RATE(
        0, Native::table_options_learning_rate_get, Native::table_options_learning_rate_set),
    /** Of an optimizer. In a keyed table it acts on the pushed rows only. */
    WEIGHT_DECAY(
        Native.FIELD_WEIGHT_DECAY,
        Native::table_options_weight_decay_get,
        Native::table_options_weight_decay_set),
    /** Of SGD. */
    MOMENTUM(
        Native.FIELD_MOMENTUM,
        Native::table_options_momentum_get,
        Native::table_options_momentum_set),
    /** Of SGD. */
    DAMPENING(
        Native.FIELD_DAMPENING,
        Native::table_options_dampening_get,
        Native::table_options_dampening_set),
    /** Of Adagrad. */
    LEARNING_RATE_DECAY(
        Native.FIELD_LEARNING_RATE_DECAY,
        Native::table_options_learning_rate_decay_get,
        Native::table_options_learning_rate_decay_set),
    /** Of Adagrad. */
    INITIAL_ACCUMULATOR(
        Native.FIELD_INITIAL_ACCUMULATOR,
        Native::table_options_initial_accumulator_get,
        Native::table_options_initial_accumulator_set),
    /** Of Adam. */
    BETA1(Native.FIELD_BETA1, Native::table_options_beta1_get, Native::table_options_beta1_set),
    /** Of Adam. */
    BETA2(Native.FIELD_BETA2, Native::table_options_beta2_get, Native::table_options_beta2_set),
    /** Of Adagrad and Adam. */
    EPSILON(
        Native.FIELD_EPSILON, Native::table_options_epsilon_get, Native::table_options_epsilon_set);

    private interface Setter {
      void set(long options, double value);
    }

    private final int field;
    private final LongToDoubleFunction getter;
    private final Setter setter;

    Parameter(int field, LongToDoubleFunction getter, Setter setter) {
      this.field = field;
      this.getter = getter;
      this.setter = setter;
    }
  }

  private static final int ALL_FIELDS = 2 * Native.FIELD_COPIES - 1;
  private static final int ALL_FLAGS = 2 * Native.TABLE_DECOUPLED - 1;

  /** The bytes of a {@code pushmesh_table_options}, which has no pointers. */
  private final byte[] struct;

  private TableSpec(byte[] struct) {
    this.struct = struct;
  }

  /** Declares rows of {@code width} elements under any 64-bit keys. */
  public static TableSpec keyed(long width, Update update) {
    if (width < 0) {
      throw Errors.invalid("a table cannot have %d elements", width);
    }
    try (Scratch scratch = Scratch.take()) {
      long options = scratch.zeros(Native.SIZEOF_TABLE_OPTIONS);
      Native.table_options_size_set(options, Native.SIZEOF_TABLE_OPTIONS);
      Native.table_defaults(update.ordinal(), options);
      Native.table_options_width_set(options, width);
      return at(options).withBit(Native.TABLE_DENSE, false);
    }
  }

  /** Declares one vector of {@code size} elements. */
  public static TableSpec dense(long size, Update update) {
    return keyed(size, update).withBit(Native.TABLE_DENSE, true);
  }

  private static TableSpec at(long options) {
    return new TableSpec(Structs.bytes(options, Native.SIZEOF_TABLE_OPTIONS));
  }

  /** Copies an open table's declaration, so that it would declare that very table. */
  static TableSpec described(long options) {
    return at(options)
        .change(
            ALL_FIELDS,
            copy -> {
              // A later library's struct is longer.
              Native.table_options_size_set(copy, Native.SIZEOF_TABLE_OPTIONS);
              Native.table_options_stated_flags_set(copy, ALL_FLAGS);
            });
  }

  long in(Scratch scratch) {
    return scratch.bytes(struct);
  }

  private <T> T read(LongFunction<T> getter) {
    try (Scratch scratch = Scratch.take()) {
      return getter.apply(in(scratch));
    }
  }

  /** Returns a changed copy that states {@code fields}, so they count even with their defaults. */
  private TableSpec change(int fields, LongConsumer setter) {
    return read(
        options -> {
          setter.accept(options);
          Native.table_options_stated_set(
              options, Native.table_options_stated_get(options) | fields);
          return at(options);
        });
  }

  private TableSpec withBit(int bit, boolean on) {
    int flags = read(Native::table_options_flags_get);
    int stated = read(Native::table_options_stated_flags_get);
    return change(
        0,
        options -> {
          Native.table_options_flags_set(options, on ? flags | bit : flags & ~bit);
          Native.table_options_stated_flags_set(options, stated | bit);
        });
  }

  /** Sets the dtype: float32, float64, float16, bfloat16, int32 or int64. */
  public TableSpec with(DType dtype) {
    try (Scratch scratch = Scratch.take()) {
      long word = scratch.longs(dtype.word());
      return change(Native.FIELD_DTYPE, options -> Native.table_options_dtype_set(options, word));
    }
  }

  /** Sets how pushes make steps. */
  public TableSpec with(Consistency consistency) {
    return change(
        Native.FIELD_CONSISTENCY,
        options -> Native.table_options_consistency_set(options, consistency.ordinal()));
  }

  /** Sets how rows start out. */
  public TableSpec with(Initializer initializer) {
    return change(
        Native.FIELD_INITIALIZER,
        options -> Native.table_options_initializer_set(options, initializer.ordinal()));
  }

  /** Switches a flag on. */
  public TableSpec with(Flag flag) {
    return withBit(flag.bit, true);
  }

  /** Switches a flag off, also if a snapshot has it on. */
  public TableSpec without(Flag flag) {
    return withBit(flag.bit, false);
  }

  /** Sets a number. */
  public TableSpec with(Parameter parameter, double value) {
    return change(parameter.field, options -> parameter.setter.set(options, value));
  }

  /** Sets how many pushes a worker may be ahead of the slowest, for {@link Consistency#BOUNDED}. */
  public TableSpec withStaleness(int pushes) {
    return change(
        Native.FIELD_STALENESS, options -> Native.table_options_staleness_set(options, pushes));
  }

  /**
   * Sets the initializer's seed, which otherwise follows from the table's name. Tables with one
   * seed start out alike.
   */
  public TableSpec withSeed(long seed) {
    return change(Native.FIELD_SEED, options -> Native.table_options_seed_set(options, seed));
  }

  /** Sets how many servers hold each row: 1, or 2 for a table that outlives the loss of one. */
  public TableSpec withCopies(int copies) {
    if (copies < 1) {
      throw Errors.invalid("a table cannot have %d copies", copies);
    }
    return change(Native.FIELD_COPIES, options -> Native.table_options_copies_set(options, copies));
  }

  /** Returns whether the table is dense, not keyed. */
  public boolean isDense() {
    return (read(Native::table_options_flags_get) & Native.TABLE_DENSE) != 0;
  }

  /** Returns the number of elements in a row, or in all of a dense table. */
  public long width() {
    return read(Native::table_options_width_get);
  }

  /** Returns the type of the values. */
  public DType dtype() {
    return read(options -> DType.at(Native.table_options_dtype_get(options)));
  }

  /** Returns the update rule. */
  public Update update() {
    return Update.values()[read(Native::table_options_update_get)];
  }

  /** Returns how pushes make steps. */
  public Consistency consistency() {
    return Consistency.values()[read(Native::table_options_consistency_get)];
  }

  /** Returns how rows start out. */
  public Initializer initializer() {
    return Initializer.values()[read(Native::table_options_initializer_get)];
  }

  /** Returns whether a flag is on. */
  public boolean has(Flag flag) {
    return (read(Native::table_options_flags_get) & flag.bit) != 0;
  }

  /** Returns a number. */
  public double get(Parameter parameter) {
    return read(parameter.getter::applyAsDouble);
  }

  /** Returns how many pushes a worker may be ahead of the slowest. */
  public int staleness() {
    return read(Native::table_options_staleness_get);
  }

  /**
   * Returns the initializer's seed. One that follows from the name shows only in {@link
   * Table#spec}.
   */
  public long seed() {
    return read(Native::table_options_seed_get);
  }

  /** Returns how many servers hold each row. */
  public int copies() {
    return Math.max(read(Native::table_options_copies_get).intValue(), 1);
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof TableSpec spec && Arrays.equals(struct, spec.struct);
  }

  @Override
  public int hashCode() {
    return Arrays.hashCode(struct);
  }

  @Override
  public String toString() {
    return "%s %s[%s], %s, %s"
        .formatted(isDense() ? "dense" : "keyed", dtype(), width(), update(), consistency());
  }
}
