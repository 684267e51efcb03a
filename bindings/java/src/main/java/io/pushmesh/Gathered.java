package io.pushmesh;

import io.pushmesh.Setting.Kind;

/** The result of allgather, gather or alltoall. */
public final class Gathered implements AutoCloseable {
  private final Tensor tensor;
  private final long[] rows;

  /** Null unless the tensor is the library's. */
  private final Handle memory;

  /** A tensor that the library allocated lives as long as its operation. */
  Gathered(Handle op, Settings settings) {
    long result = Native.op_result(op.address);
    rows = Structs.longs(Native.result_rows_get(result), Native.result_row_count_get(result));
    if (settings.get(Kind.INTO) instanceof Tensor given) {
      tensor = given;
      memory = null;
    } else {
      long made = Native.result_tensor_get(result);
      Layout layout = Structs.layout(made, 0);
      op.pin();
      memory = new Handle("result", made, layout.bytes(), unused -> op.unpin());
      tensor = new Tensor(memory, Structs.data(made, 0), Structs.device(made, 0), layout, false);
    }
  }

  private Gathered(Tensor tensor, long[] rows) {
    this.tensor = tensor;
    this.rows = rows;
    memory = null;
  }

  /** Closes this, and returns the same with a copy of any tensor that the library allocated. */
  Gathered detached() {
    if (memory == null) {
      return this;
    }
    try (this) {
      Tensor copy = Tensor.allocate(tensor.dtype(), tensor.shape());
      tensor.copyTo(copy.buffer());
      return new Gathered(copy, rows);
    }
  }

  /** Returns the members' rows, joined: the tensor of {@link Option#into}, or else a new one. */
  public Tensor tensor() {
    return tensor;
  }

  /** Returns the number of rows that came from each member. */
  public long[] rows() {
    return rows.clone();
  }

  /** Frees a new tensor, as {@link OwnedTensor#close} does. It leaves the caller's own alone. */
  @Override
  public void close() {
    if (memory != null) {
      memory.close();
    }
  }
}
