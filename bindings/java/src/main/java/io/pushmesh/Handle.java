package io.pushmesh;

import java.lang.ref.Cleaner;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.LongConsumer;
import java.util.function.LongSupplier;

/** A native object. It is freed once it is closed and unpinned, or when it is collected. */
final class Handle implements Memory {
  /** The state is twice the number of pins, plus this bit until the handle is closed. */
  private static final int OPEN = 1;

  private static final int PIN = 2;

  /** Valid while pinned. */
  final long address;

  private final String noun;
  private final Runnable free;
  private final AtomicInteger state = new AtomicInteger(OPEN);

  /** A handle that its maker always closes, so the collector need not watch it. */
  Handle(String noun, long address, LongConsumer release) {
    this.noun = noun;
    this.address = address;
    this.free = () -> release.accept(address);
  }

  /** A handle for users, which holds about {@code bytes}. {@code release} must not refer to it. */
  Handle(String noun, long address, long bytes, LongConsumer release) {
    this.noun = noun;
    this.address = address;
    Cleaner.Cleanable cleanable = Reclaimer.watch(this, bytes, () -> release.accept(address));
    this.free = cleanable::clean;
  }

  boolean tryPin() {
    for (int seen = state.get(); (seen & OPEN) != 0; seen = state.get()) {
      if (state.compareAndSet(seen, seen + PIN)) {
        return true;
      }
    }
    return false;
  }

  @Override
  public void pin() {
    if (!tryPin()) {
      throw new ClosedException("the " + noun + " is closed", null);
    }
  }

  @Override
  public void unpin() {
    if (state.addAndGet(-PIN) == 0) {
      free.run();
    }
  }

  /** Refuses further pins. */
  void close() {
    if (state.getAndUpdate(seen -> seen & ~OPEN) == OPEN) {
      free.run();
    }
  }

  /**
   * If the handle is open and nothing has pinned it, closes it, and returns what {@code take} gives
   * just before it is freed. Otherwise it returns 0.
   */
  long closeIfUnpinned(LongSupplier take) {
    if (!state.compareAndSet(OPEN, 0)) {
      return 0;
    }
    long taken = take.getAsLong();
    free.run();
    return taken;
  }

  /** Closes the handle after {@code stop}, which wakes the threads that hold pins on it. */
  void close(LongConsumer stop) {
    if (tryPin()) {
      try {
        stop.accept(address);
        close();
      } finally {
        unpin();
      }
    }
  }
}
