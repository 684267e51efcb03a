package io.pushmesh;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.ForkJoinPool;

/** Completes a node's futures. A thread polls its queue, but only while one of them is pending. */
final class Completions {
  private static final int BATCH = 64;

  private static final Executor POLLERS =
      Executors.newCachedThreadPool(
          task -> {
            Thread thread = new Thread(task, "pushmesh-completions");
            thread.setDaemon(true);
            return thread;
          });

  /**
   * Runs users' callbacks, so that one that blocks holds up no poller. The pool adds a thread for a
   * callback that waits for another future.
   */
  private static final Executor CALLBACKS =
      new ForkJoinPool(
          Math.max(2, Runtime.getRuntime().availableProcessors()),
          ForkJoinPool.defaultForkJoinWorkerThreadFactory,
          null,
          true);

  private final Map<Long, Operation<?>> pending = new HashMap<>();
  private Handle queue;
  private long nextTag;
  private boolean polling;
  private boolean hasDelivered;

  /** The operation is still the caller's alone, so it and its node are pinned. */
  synchronized void watch(long node, long op, Operation<?> operation) {
    if (queue == null) {
      queue = new Handle("node", Native.queue_create(node), Native::queue_release);
    }
    Native.queue_watch(queue.address, op, nextTag);
    pending.put(nextTag++, operation);
    if (operation.isUnawaitedDelivery() && !hasDelivered) {
      hasDelivered = true;
      Deliveries.finishAtExit(this);
    }
    if (!polling) {
      polling = true;
      Handle polled = queue;
      polled.pin();
      POLLERS.execute(() -> poll(polled));
    }
  }

  /** Returns the pending {@link Deliveries} that nobody has waited for. */
  synchronized List<Operation<?>> deliveries() {
    return pending.values().stream().filter(Operation::isUnawaitedDelivery).toList();
  }

  private void poll(Handle polled) {
    try (Scratch scratch = Scratch.take()) {
      long batch = scratch.zeros((long) BATCH * Native.SIZEOF_COMPLETION);
      long count;
      do {
        count = Native.queue_poll(polled.address, Waiting.NO_LIMIT, batch, BATCH);
      } while (deliver(batch, count));
    } catch (PushmeshException closed) {
      abandon().forEach(Operation::abort);
    } finally {
      polled.unpin();
    }
  }

  /** Returns whether more are pending. */
  private synchronized boolean deliver(long batch, long count) {
    for (long i = 0; i < count; i++) {
      long tag = Native.completion_tag_get(batch + i * Native.SIZEOF_COMPLETION);
      Operation<?> operation = pending.remove(tag);
      if (operation != null && !operation.isSettled()) {
        CALLBACKS.execute(operation::finish);
      }
    }
    polling = !pending.isEmpty();
    return polling;
  }

  private synchronized List<Operation<?>> abandon() {
    List<Operation<?>> left = List.copyOf(pending.values());
    pending.clear();
    polling = false;
    return left;
  }

  /** Called when the node is freed, after which nothing is watched. */
  synchronized void close() {
    if (queue != null) {
      queue.close();
    }
  }
}
