package io.pushmesh;

import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/**
 * One request to one server: tensors to push, tensors for the reply to fill, and metadata.
 *
 * <pre>{@code
 * worker.pushPull(Exchange.with(0).push(x).push(mask).pull(y).meta(header));
 * }</pre>
 *
 * <p>It can be submitted any number of times, and changing it does not affect operations in flight.
 * Like a {@link StringBuilder}, it must not be changed while another thread uses it.
 */
public final class Exchange {
  private static final byte[] NO_META = {};

  private final int server;
  private final List<Keyed> pushes = new ArrayList<>();
  private final List<Keyed> pulls = new ArrayList<>();
  private byte[] meta = NO_META;

  private record Keyed(long key, Tensor tensor) {}

  private Exchange(int server) {
    this.server = server;
  }

  /** Begins an empty exchange with the server of this rank. */
  public static Exchange with(int server) {
    return new Exchange(server);
  }

  /** Adds a tensor to send. Its key is its position. */
  public Exchange push(Tensor tensor) {
    return push(pushes.size(), tensor);
  }

  /** Adds a tensor to send, with a key that labels it for the server. */
  public Exchange push(long key, Tensor tensor) {
    pushes.add(new Keyed(key, Objects.requireNonNull(tensor, "tensor")));
    return this;
  }

  /** Adds a tensor for the reply to fill. Its key is its position. */
  public Exchange pull(Tensor tensor) {
    return pull(pulls.size(), tensor);
  }

  /** Adds a tensor for the reply to fill, with a key that labels it for the server. */
  public Exchange pull(long key, Tensor tensor) {
    pulls.add(new Keyed(key, Objects.requireNonNull(tensor, "tensor")));
    return this;
  }

  /** Sets bytes for the server's application, at most 16 MiB. They are copied. */
  public Exchange meta(byte[] bytes) {
    meta = bytes.clone();
    return this;
  }

  boolean onlySends() {
    return pulls.isEmpty() && !(pushes.isEmpty() && meta.length == 0);
  }

  /** Fills a zeroed {@code pushmesh_exchange}. Counts come from the copies that are laid out. */
  void layOut(long exchange, Arguments arguments) {
    Keyed[] push = pushes.toArray(Keyed[]::new);
    Keyed[] pull = pulls.toArray(Keyed[]::new);
    byte[] bytes = meta;
    layOut(exchange, arguments, server, tensors(push), tensors(pull));
    Native.exchange_push_keys_set(exchange, arguments.scratch.longs(keys(push)));
    Native.exchange_pull_keys_set(exchange, arguments.scratch.longs(keys(pull)));
    if (bytes.length != 0) {
      Native.exchange_meta_set(exchange, arguments.scratch.bytes(bytes));
      Native.exchange_meta_size_set(exchange, bytes.length);
    }
  }

  /** The same without keys or metadata. */
  static void layOut(long exchange, Arguments arguments, int server, Tensor[] push, Tensor[] pull) {
    Native.exchange_server_set(exchange, server);
    Native.exchange_push_set(exchange, arguments.sources(push));
    Native.exchange_push_count_set(exchange, push.length);
    Native.exchange_pull_set(exchange, arguments.destinations(pull));
    Native.exchange_pull_count_set(exchange, pull.length);
  }

  private static Tensor[] tensors(Keyed[] list) {
    Tensor[] tensors = new Tensor[list.length];
    for (int i = 0; i < list.length; i++) {
      tensors[i] = list[i].tensor;
    }
    return tensors;
  }

  private static long[] keys(Keyed[] list) {
    long[] keys = new long[list.length];
    for (int i = 0; i < list.length; i++) {
      keys[i] = list[i].key;
    }
    return keys;
  }
}
