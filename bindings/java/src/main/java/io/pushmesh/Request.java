package io.pushmesh;

import java.util.List;
import java.util.Objects;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Supplier;
import java.util.stream.IntStream;

/**
 * A worker's request. Answer it once, with {@code respond} or {@link #fail}, and close it. It may
 * be kept, and answered later from any thread. It stays valid after its server is closed.
 */
public final class Request implements AutoCloseable {
  /** About what the library holds for a request besides its tensors. */
  private static final long OVERHEAD = 1024;

  private static final byte[] NO_META = {};

  private final Server server;
  private final Handle handle;

  /** What {@link #handle} is to release: the request, or 0 once it has been surrendered. */
  private final AtomicLong owned;

  private final long info;
  private final int worker;
  private final long tag;
  private final List<Tensor> tensors;
  private volatile boolean answered;

  /** What the worker expects in one place of the answer. */
  public static final class Pull {
    private final long key;
    private final Layout layout;

    private Pull(long key, Layout layout) {
      this.key = key;
      this.layout = layout;
    }

    /** Returns the worker's label for it. */
    public long key() {
      return key;
    }

    /** Returns the type of its elements. */
    public DType dtype() {
      return layout.dtype();
    }

    /** Returns the size of each dimension. */
    public long[] shape() {
      return layout.shape().clone();
    }

    @Override
    public String toString() {
      return Long.toUnsignedString(key) + ": " + layout;
    }
  }

  /** The caller has pinned the server, so that its registered tensors are still listed. */
  Request(Server server, long request, Slots slots) {
    this.server = server;
    info = Native.request_describe(request);
    worker = Native.request_info_worker_get(info);
    tag = Native.request_info_tag_get(info);
    long push = Native.request_info_push_get(info);
    Layout[] layouts = new Layout[(int) Native.request_info_push_count_get(info)];
    long bytes = OVERHEAD;
    for (int i = 0; i < layouts.length; i++) {
      layouts[i] = Structs.layout(push, i);
      bytes += layouts[i].bytes();
    }
    AtomicLong unreleased = new AtomicLong(request);
    owned = unreleased;
    handle =
        new Handle("request", request, bytes, unused -> Native.request_release(unreleased.get()));
    Tensor[] views = new Tensor[layouts.length];
    for (int i = 0; i < views.length; i++) {
      long data = Structs.data(push, i);
      Tensor slot = slots.find(data);
      Memory memory = slot == null ? handle : slot.memory;
      views[i] = new Tensor(memory, data, Structs.device(push, i), layouts[i], false);
    }
    tensors = List.of(views);
  }

  /** Returns the sender's rank. */
  public int worker() {
    return worker;
  }

  /** Returns the sender's {@link Option#tag}. */
  public long tag() {
    return tag;
  }

  /** Returns the sender's {@link Option#priority}. */
  public int priority() {
    return read(() -> Native.request_info_priority_get(info));
  }

  /** Returns whether the sender gave {@link Option#allowShort}. */
  public boolean allowsShort() {
    return read(() -> (Native.request_info_flags_get(info) & Native.OP_ALLOW_SHORT) != 0);
  }

  /** Returns the sender's {@link Exchange#meta}. */
  public byte[] meta() {
    return read(
        () ->
            Structs.bytes(
                Native.request_info_meta_get(info), Native.request_info_meta_size_get(info)));
  }

  /**
   * Returns what was pushed: contiguous, writable, and unchanged until the request is closed. A
   * tensor in a registered buffer lasts only until the answer, and may be part of it.
   */
  public List<Tensor> tensors() {
    return tensors;
  }

  /** Returns one of the {@link #tensors}. */
  public Tensor tensor(int index) {
    return tensors.get(index);
  }

  /** Returns the key of each of the {@link #tensors}. */
  public long[] keys() {
    return read(() -> Structs.longs(Native.request_info_push_keys_get(info), tensors.size()));
  }

  /** Returns what the answer must hold. */
  public List<Pull> pulls() {
    return read(
        () -> {
          long pull = Native.request_info_pull_get(info);
          long keys = Native.request_info_pull_keys_get(info);
          return IntStream.range(0, (int) Native.request_info_pull_count_get(info))
              .mapToObj(i -> new Pull(Native.long_at(keys, i), Structs.layout(pull, i)))
              .toList();
        });
  }

  private <T> T read(Supplier<T> reader) {
    handle.pin();
    try {
      return reader.get();
    } finally {
      handle.unpin();
    }
  }

  /**
   * Answers with one tensor for each pull, of its dtype and number of elements, or of fewer rows if
   * the worker {@link #allowsShort}. It returns when the tensors are free again.
   *
   * @throws MismatchException if they do not fit; the worker gets it too
   * @throws PeerLostException if the worker is gone
   */
  public void respond(Tensor... answer) throws InterruptedException {
    respondCall(answer.clone(), NO_META).await();
  }

  /** Like {@link #respond(Tensor...)}, with bytes for {@link Reply#meta}, and options. */
  public void respond(List<Tensor> answer, byte[] meta, Option... options)
      throws InterruptedException {
    respondCall(answer.toArray(new Tensor[0]), meta, options).await();
  }

  /** Starts a {@link #respond(Tensor...)}. The request may be closed meanwhile. */
  public Operation<Void> respondAsync(Tensor... answer) {
    return respondCall(answer.clone(), NO_META).deliver();
  }

  /** Starts a {@link #respond(List, byte[], Option...)}. The request may be closed meanwhile. */
  public Operation<Void> respondAsync(List<Tensor> answer, byte[] meta, Option... options) {
    return respondCall(answer.toArray(new Tensor[0]), meta, options).deliver();
  }

  private Call<Void> respondCall(Tensor[] answer, byte[] meta, Option... options) {
    return Call.withoutResult(
        server,
        Settings.of("respond", Node.COMMON, options),
        a -> {
          long op =
              Native.request_respond(
                  a.use(handle),
                  a.sources(answer),
                  answer.length,
                  a.scratch.bytes(meta),
                  meta.length,
                  a.options);
          answered = true;
          return op;
        });
  }

  /**
   * Answers with a {@link RemoteErrorException} that carries {@code message}. It does not block.
   */
  public void fail(String message) {
    refuse(Text.visible(Objects.requireNonNull(message, "message")));
  }

  private void refuse(String text) {
    read(() -> Native.request_fail(handle.address, text));
    answered = true;
  }

  /**
   * Closes this, and gives the native request to a call that will answer with {@code answer} and
   * release it. Returns 0 if something still uses it, as a buffer that views its tensors does.
   */
  long surrender(Server to, Tensor[] answer, Pins pins) {
    if (to != server) {
      throw Errors.invalid("the request belongs to another server");
    }
    for (Tensor tensor : answer) {
      // The library keeps the request's own tensors until the answer has ended.
      if (Objects.requireNonNull(tensor, "a tensor").memory != handle) {
        pins.add(tensor.memory);
      }
    }
    return handle.closeIfUnpinned(
        () -> {
          answered = true;
          return owned.getAndSet(0);
        });
  }

  /** Fails the request, or with null drops it, unless it has an answer or cannot get one. */
  void abandon(String message) {
    if (!answered) {
      try {
        refuse(message == null ? null : Text.visible(message));
      } catch (InvalidArgumentException | ClosedException tooLate) {
        // The worker knows already.
      }
    }
  }

  /**
   * Frees the request, as {@link OwnedTensor#close} frees a tensor. If it has no answer, its worker
   * gets {@link RemoteErrorException} at once. A request that is only dropped waits for the
   * collector.
   */
  @Override
  public void close() {
    // Freeing it would tell the worker too, but whatever still uses its tensors puts that off.
    abandon(null);
    handle.close();
  }

  @Override
  public String toString() {
    return "request from worker " + worker + " with " + tensors;
  }
}
