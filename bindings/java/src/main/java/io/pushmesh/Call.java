package io.pushmesh;

import io.pushmesh.Setting.Kind;
import java.util.function.Function;
import java.util.function.ToLongFunction;

/**
 * An operation that is yet to be submitted, from which both of its public forms are made.
 *
 * @param submit makes the C call, and returns its {@code pushmesh_op}
 * @param result reads the result of an operation that has succeeded
 */
record Call<T>(
    Node node, Settings settings, ToLongFunction<Arguments> submit, Function<Handle, T> result) {

  static Call<Void> withoutResult(Node node, Settings settings, ToLongFunction<Arguments> submit) {
    return new Call<>(node, settings, submit, op -> null);
  }

  T await() throws InterruptedException {
    Waiting.checkInterrupt();
    Arguments arguments = new Arguments(settings);
    try {
      arguments.use(node.handle);
      Handle op = launch(arguments, Native.OP_WILL_WAIT);
      try {
        if (!Waiting.untilEnded(op.address, Waiting.NO_LIMIT)) {
          Native.op_wait(op.address, 0);
        }
        return result.apply(op);
      } finally {
        op.close(); // After an interrupt this cancels it, and waits for its tensors.
      }
    } finally {
      arguments.pins.release();
    }
  }

  Operation<T> start() {
    return start(false);
  }

  /** Starts one of the {@link Deliveries}. */
  Operation<T> deliver() {
    return start(true);
  }

  Operation<T> start(boolean delivers) {
    Arguments arguments = new Arguments(settings);
    Handle op;
    try {
      arguments.use(node.handle);
      op = launch(arguments, 0);
    } catch (RuntimeException refusal) {
      arguments.pins.release();
      throw refusal;
    }
    Operation<T> operation = new Operation<>(op, arguments.pins, result, delivers);
    try {
      node.completions.watch(node.handle.address, op.address, operation);
    } catch (PushmeshException closedMeanwhile) {
      operation.abort();
    }
    return operation;
  }

  private Handle launch(Arguments arguments, int flags) {
    try (Scratch scratch = Scratch.take()) {
      long options = settings.opOptions(scratch, flags);
      if (settings.get(Kind.GROUP) instanceof Group group) {
        Native.op_options_group_set(options, arguments.use(group.handle));
      }
      arguments.scratch = scratch;
      arguments.options = options;
      return new Handle("operation", submit.applyAsLong(arguments), Native::op_release);
    }
  }
}
