package io.pushmesh;

import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.locks.Lock;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;
import java.util.function.Function;
import java.util.function.Supplier;

/**
 * An operation that was checked once and can be started any number of times, with the options, keys
 * and metadata that it was prepared with. It keeps its tensors alive until it is closed. They are
 * the caller's from the end of one start until the next.
 *
 * <pre>{@code
 * try (Prepared<Void> sum = worker.prepareAllreduce(gradient)) {
 *   while (computeInto(gradient)) {
 *     sum.run();
 *   }
 * }
 * }</pre>
 *
 * @param <T> what the blocking form returns
 */
public final class Prepared<T> implements AutoCloseable {
  /** For this many seconds {@link #run} waits within its start, which keeps other threads out. */
  private static final double FIRST_WAIT = 0.001;

  private final Handle op;
  private final Function<Handle, T> reader;

  /** A start takes it to write, since no other thread may use the operation meanwhile. */
  private final ReadWriteLock lock = new ReentrantReadWriteLock();

  private boolean started;

  Prepared(long address, Pins pins, Function<Handle, T> reader) {
    this.reader = reader;
    op =
        new Handle(
            "prepared operation",
            address,
            0,
            released -> {
              Native.op_release(released);
              pins.release();
            });
  }

  /**
   * Starts the operation on what its tensors hold now, and returns at once. It can follow a start
   * that failed or was cancelled.
   *
   * @param rows the first dimensions for this start, from 0 up to those that were prepared: none
   *     for those, one for all tensors, or one for each. Pushes come before pulls, and an input
   *     before an output. An alltoall that was prepared with splits may have new ones after those.
   * @throws InvalidArgumentException if the rows do not fit, or the last start has not ended
   */
  public void start(long... rows) {
    Objects.requireNonNull(rows, "rows");
    holding(
        lock.writeLock(),
        () -> {
          try (Scratch scratch = Scratch.take()) {
            Native.op_start(op.address, scratch.longs(rows), rows.length);
          }
          started = true;
          return null;
        });
  }

  /**
   * Does a {@link #start} and an {@link #await()}, at less cost than the two. As in any blocking
   * call, an interrupt cancels the operation.
   */
  public T run(long... rows) throws InterruptedException {
    Objects.requireNonNull(rows, "rows");
    Waiting.checkInterrupt();
    try {
      return holding(
          lock.writeLock(),
          () -> {
            try (Scratch scratch = Scratch.take()) {
              Native.op_start_and_wait(op.address, scratch.longs(rows), rows.length, FIRST_WAIT);
            } catch (TimedOutException slow) {
              started = true;
              throw slow;
            }
            started = true;
            return reader.apply(op);
          });
    } catch (TimedOutException slow) {
      return awaitOrCancel(); // If that was the operation's own time-out, this throws it again.
    }
  }

  private T awaitOrCancel() throws InterruptedException {
    try {
      return await();
    } catch (InterruptedException interrupt) {
      cancel();
      throw interrupt;
    }
  }

  /**
   * Waits for the latest start, and returns or throws as the blocking form would. The result stays
   * valid after later starts. After an interrupt the operation goes on.
   */
  public T await() throws InterruptedException {
    return awaitFor(Waiting.NO_LIMIT);
  }

  /**
   * Like {@link #await()}, but gives up with {@link TimedOutException}. {@link #isDone} tells that
   * from a start that ended by its own time-out.
   */
  public T await(Duration timeout) throws InterruptedException {
    return awaitFor(Waiting.seconds(timeout));
  }

  private T awaitFor(double timeout) throws InterruptedException {
    // The lock is free between slices, so a waiter never keeps another thread from cancelling.
    Waiting.sliced(
        timeout,
        slice -> holding(lock.readLock(), () -> Waiting.succeeded(op.address, slice) ? 1 : 0));
    return holding(
        lock.readLock(),
        () -> {
          Native.op_wait(op.address, 0);
          if (!started) {
            throw Errors.invalid("the operation has no result, since it has not been started");
          }
          return reader.apply(op);
        });
  }

  /** Returns whether no start is in flight. */
  public boolean isDone() {
    return holding(lock.readLock(), () -> Native.op_done(op.address) != 0);
  }

  /** Ends the start that is in flight, if any, and returns when the tensors are free. */
  public void cancel() {
    end(false);
  }

  /**
   * Cancels the operation and frees it. Threads that wait for it get {@link ClosedException}. One
   * that is only dropped is closed when it is collected.
   */
  @Override
  public void close() {
    end(true);
  }

  private void end(boolean closing) {
    if (op.tryPin()) {
      if (closing) {
        op.close();
      }
      lock.readLock().lock();
      try {
        Native.op_cancel(op.address);
      } finally {
        lock.readLock().unlock();
        op.unpin();
      }
    }
  }

  /** It pins under the lock, so nothing starts once {@link #close} has cancelled. */
  private <R> R holding(Lock held, Supplier<R> call) {
    held.lock();
    try {
      op.pin();
      try {
        return call.get();
      } finally {
        op.unpin();
      }
    } finally {
      held.unlock();
    }
  }
}
