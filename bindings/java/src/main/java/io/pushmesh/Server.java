package io.pushmesh;

import io.pushmesh.Setting.Kind;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.EnumSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * A node that answers workers' requests. While it is open it also adds their gradients and holds
 * their tables, which needs no code.
 *
 * <pre>{@code
 * try (Server server = Server.open()) {
 *   server.serve(request -> request.respond(compute(request.tensor(0))));
 * }
 * }</pre>
 */
public final class Server extends Node {
  private static final Set<Kind> RECEIVE = EnumSet.of(Kind.TIMEOUT, Kind.TAG);
  private static final Set<Kind> BATCH = EnumSet.of(Kind.TIMEOUT, Kind.TAG, Kind.MIN_WORKERS);

  private final Slots slots;

  /** Answers requests for {@link #serve}. */
  @FunctionalInterface
  public interface Handler {
    /** Answers one request, which is closed when this returns. */
    void handle(Request request) throws InterruptedException;
  }

  private Server(long server, Slots slots) {
    super(
        server,
        Native.server_node(server),
        Native::server_close,
        address -> {
          Native.server_release(address);
          slots.clear();
        });
    this.slots = slots;
  }

  /** Joins the job that the environment names. */
  public static Server open() throws InterruptedException {
    return open(Map.of());
  }

  /** Joins a job, as {@link Worker#open(Map)} does. */
  public static Server open(Map<String, ?> options) throws InterruptedException {
    return whenReady(start(options));
  }

  /** Like {@link #open(Map)}, but returns at once, so that one thread can start several nodes. */
  public static Server start(Map<String, ?> options) {
    return new Server(Config.apply(options, Native::server_start), new Slots());
  }

  /**
   * Passes each request to {@code handler}, and returns when no more will come. What the handler
   * throws is sent to the request's worker, and then thrown here, as are the failures of {@link
   * #receive}. The server stays usable, so this can be called again.
   */
  public void serve(Handler handler) throws InterruptedException {
    while (true) {
      Request request;
      try {
        request = receive();
      } catch (FinishedException finished) {
        return;
      }
      try {
        handler.handle(request);
      } catch (Throwable failure) {
        request.abandon(failure.toString());
        throw failure;
      } finally {
        request.close();
      }
    }
  }

  /**
   * Takes the next request: highest priority first, and within a priority in each worker's order.
   * It takes {@link Option#timeout} and {@link Option#tag}.
   *
   * @throws FinishedException when every worker has left, or this server has {@linkplain #drain
   *     drained}
   * @throws PeerLostException once for each worker that went without closing; or with the
   *     scheduler's role, if the job has given this server up
   * @throws MismatchException once for a push that did not fit its registered buffer
   * @throws OutOfMemoryException once for a push beyond the {@code memory_limit} option
   */
  public Request receive(Option... options) throws InterruptedException {
    Settings settings = Settings.of("receive", RECEIVE, options);
    handle.pin();
    try (Scratch scratch = Scratch.take()) {
      long selection = settings.receiveOptions(scratch);
      double timeout = settings.timeoutOr(Waiting.NO_LIMIT);
      long request =
          Waiting.sliced(timeout, slice -> Native.server_receive(self, selection, slice));
      return new Request(this, request, slots);
    } finally {
      handle.unpin();
    }
  }

  /** A {@link #respondAndReceive(Request, List, byte[], Option...)} without metadata or options. */
  public Request respondAndReceive(Request request, Tensor... answer) throws InterruptedException {
    return respondAndReceive(request, Arrays.asList(answer), new byte[0]);
  }

  /**
   * Answers {@code request} as {@link Request#respond} does, and returns the next as {@link
   * #receive} does with {@code options}. It closes {@code request}, whatever happens. It costs less
   * than separate calls, unless a {@link Tensor#buffer} has viewed the request's memory.
   */
  public Request respondAndReceive(
      Request request, List<Tensor> answer, byte[] meta, Option... options)
      throws InterruptedException {
    Pins pins = new Pins();
    try (request) {
      Settings settings = Settings.of("respondAndReceive", RECEIVE, options);
      Tensor[] tensors = answer.toArray(new Tensor[0]);
      pins.add(handle);
      long old = request.surrender(this, tensors, pins);
      if (old == 0) {
        request.respond(answer, meta);
      } else {
        long next = answerAndTake(old, tensors, meta, settings);
        if (next != 0) {
          return new Request(this, next, slots);
        }
      }
    } finally {
      pins.release();
    }
    return receive(options);
  }

  /**
   * Answers and releases the native request {@code old}. Returns the next, or 0 if it has only
   * waited for an answer that took a while.
   */
  private long answerAndTake(long old, Tensor[] answer, byte[] meta, Settings settings)
      throws InterruptedException {
    try (Scratch scratch = Scratch.take()) {
      long slot = scratch.longs(old);
      long op;
      try {
        long views = Structs.tensors(scratch, answer);
        long bytes = scratch.bytes(meta);
        long selection = settings.receiveOptions(scratch);
        // After the first slice the slot is empty, so the call only receives.
        op =
            Waiting.sliced(
                settings.timeoutOr(Waiting.NO_LIMIT),
                slice ->
                    Native.respond_and_receive_at(
                        self, slot, views, answer.length, bytes, meta.length, selection, slice));
      } catch (InterruptedException | RuntimeException failure) {
        Native.request_release(Native.long_at(slot, 0)); // The old one, if it has no answer.
        throw failure;
      }
      if (op != 0) {
        try {
          Waiting.untilSucceeded(op);
        } finally {
          Native.op_release(op);
        }
      }
      return Native.long_at(slot, 0);
    }
  }

  /**
   * Takes one request from each worker that is still in the job, in rank order; otherwise as {@link
   * #receive}. It also takes {@link Option#minWorkers}. A call that fails takes nothing.
   */
  public List<Request> getBatch(Option... options) throws InterruptedException {
    Settings settings = Settings.of("getBatch", BATCH, options);
    handle.pin();
    try (Scratch scratch = Scratch.take()) {
      int capacity = Math.max(numWorkers(), 1);
      long array = scratch.zeros((long) capacity * Long.BYTES);
      long selection = settings.receiveOptions(scratch);
      long count =
          Waiting.sliced(
              settings.timeoutOr(Waiting.NO_LIMIT),
              slice -> Native.server_get_batch(self, selection, slice, array, capacity));
      List<Request> batch = new ArrayList<>((int) count);
      for (long request : Structs.longs(array, count)) {
        batch.add(new Request(this, request, slots));
      }
      return batch;
    } finally {
      handle.unpin();
    }
  }

  /**
   * Cuts a contiguous tensor into equal slots, and has pushes of {@code keys[i]} from {@code
   * workers[i]} land in slot i. A push has the tensor's dtype, and may be smaller than its slot. It
   * holds the slot until its request is answered, and the next push waits. The tensor is in use
   * until it is unregistered or the server is closed.
   */
  public void registerBuffer(Tensor tensor, int[] workers, long[] keys) {
    Arguments.requireWritable(tensor);
    if (workers.length != keys.length) {
      throw Errors.invalid(
          "each slot needs a worker and a key, but there are %d workers and %d keys",
          workers.length, keys.length);
    }
    handle.pin();
    try (Scratch scratch = Scratch.take()) {
      slots.add(tensor); // First, as a push may land in it before the call returns.
      try {
        long view = Structs.tensors(scratch, tensor);
        Native.server_register_buffer(
            self, view, scratch.ints(workers), scratch.longs(keys), keys.length);
      } catch (RuntimeException refusal) {
        slots.remove(tensor);
        throw refusal;
      }
    } finally {
      handle.unpin();
    }
  }

  /**
   * Removes the slots that were cut from a tensor.
   *
   * @throws InvalidArgumentException if it is not registered, or an unanswered request holds a slot
   */
  public void unregisterBuffer(Tensor tensor) {
    handle.pin();
    try (Scratch scratch = Scratch.take()) {
      Tensor registered = slots.match(tensor);
      if (registered == null) {
        throw Errors.invalid("%s is not registered", tensor);
      }
      Native.server_unregister_buffer(self, Structs.tensors(scratch, registered));
      slots.remove(registered);
    } finally {
      handle.unpin();
    }
  }

  /**
   * Begins to leave the job without failing any request. It does not block, and any thread may call
   * it. Workers take this server off their {@link Worker#serverRanks} at once, and may still send
   * to it for the {@code drain_grace} option's time. When all their requests have been answered,
   * {@link #serve} returns and {@link #receive} throws {@link FinishedException}; close the server
   * then.
   *
   * @throws InvalidArgumentException if it holds the only copy of a table's rows
   */
  public void drain() {
    handle.pin();
    try {
      Native.server_drain(self);
    } finally {
      handle.unpin();
    }
  }

  /** How long sums have had some workers' parts here, and waited for the rest. */
  public Duration stragglerTime() {
    handle.pin();
    try {
      return Duration.ofNanos(Native.server_straggler_ns(self));
    } finally {
      handle.unpin();
    }
  }

  /** How long the server has spent adding, for allreduce and for tables. */
  public Duration summationTime() {
    handle.pin();
    try {
      return Duration.ofNanos(Native.server_summation_ns(self));
    } finally {
      handle.unpin();
    }
  }
}
