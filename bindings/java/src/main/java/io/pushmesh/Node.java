package io.pushmesh;

import io.pushmesh.Setting.Kind;
import java.time.Duration;
import java.util.Optional;
import java.util.Set;
import java.util.function.LongConsumer;

/** What workers and servers have in common. A process can hold any number of nodes. */
public abstract sealed class Node implements AutoCloseable
    permits Collectives, EndpointNode, Server {
  static final Set<Kind> COMMON = Kind.commonAnd();
  static final Set<Kind> GROUPED = Kind.commonAnd(Kind.GROUP);

  /** Its address is the {@code pushmesh_node}. */
  final Handle handle;

  /** The {@code pushmesh_worker} or {@code pushmesh_server}, valid while the handle is pinned. */
  final long self;

  final Completions completions;

  private final Role role;
  private final Runnable leave;
  private volatile Place place = new Place(-1, -1, -1);

  private record Place(int rank, int workers, int servers) {}

  Node(long self, long node, LongConsumer close, LongConsumer release) {
    Completions futures = new Completions();
    this.self = self;
    completions = futures;
    role = Role.of(Native.node_role(node));
    leave = () -> close.accept(self);
    handle =
        new Handle(
            Native.role_name(role.code),
            node,
            0,
            unused -> {
              release.accept(self);
              futures.close();
            });
  }

  /** Waits for a node that has just started, and closes it if that fails. */
  static <N extends Node> N whenReady(N node) throws InterruptedException {
    try {
      node.awaitReady();
      return node;
    } catch (InterruptedException | RuntimeException failure) {
      node.close();
      throw failure;
    }
  }

  /**
   * Waits until a node from {@code start} has joined its job and linked to its peers.
   *
   * @throws PeerLostException if nodes are missing at {@code join_timeout}
   * @throws MismatchException if the job refuses this node
   */
  public void awaitReady() throws InterruptedException {
    awaitReadyFor(Waiting.NO_LIMIT);
  }

  /**
   * Like {@link #awaitReady()}, but gives up with {@link TimedOutException}. It may be repeated.
   */
  public void awaitReady(Duration timeout) throws InterruptedException {
    awaitReadyFor(Waiting.seconds(timeout));
  }

  private void awaitReadyFor(double timeout) throws InterruptedException {
    handle.pin();
    try {
      Waiting.sliced(timeout, slice -> Native.node_wait_ready(handle.address, slice));
      place();
    } finally {
      handle.unpin();
    }
  }

  /** Remembered, so that it can still be told after the close. */
  private Place place() {
    if (place.rank < 0 && handle.tryPin()) {
      long node = handle.address;
      int rank = Native.node_rank(node);
      if (rank >= 0) {
        place = new Place(rank, Native.node_num_workers(node), Native.node_num_servers(node));
      }
      handle.unpin();
    }
    return place;
  }

  /** Returns what this node does. */
  public Role role() {
    return role;
  }

  /** Returns this node's rank among those of its role, or -1 until it is ready. */
  public int rank() {
    return place().rank;
  }

  /** Returns the number of workers, or -1 until this node is ready. */
  public int numWorkers() {
    return place().workers;
  }

  /** Returns the number of servers' ranks, vacant ones too, or -1 until this node is ready. */
  public int numServers() {
    return place().servers;
  }

  /**
   * Returns the transport to a peer, such as "shm" or "tcp", unless it has gone or is not linked
   * yet.
   */
  public Optional<String> transport(Role peerRole, int peerRank) {
    handle.pin();
    try {
      return Optional.ofNullable(Native.node_transport(handle.address, peerRole.code, peerRank));
    } finally {
      handle.unpin();
    }
  }

  /** Returns zeros in memory that peers on this host can map, so that it moves in one copy. */
  public OwnedTensor alloc(DType dtype, long... shape) {
    return alloc(Device.CPU, dtype, shape);
  }

  /** Returns zeros on a GPU, in pinned memory, or as {@link #alloc(DType, long...)} does. */
  public OwnedTensor alloc(Device device, DType dtype, long... shape) {
    Layout layout = Layout.checked(dtype, shape);
    handle.pin();
    try (Scratch scratch = Scratch.take()) {
      long buffer = Native.node_alloc(handle.address, layout.bytes(), scratch.longs(device.word()));
      long data = Native.buffer_data(buffer);
      Handle memory =
          new Handle("tensor", buffer, Native.buffer_size(buffer), Native::buffer_release);
      return new OwnedTensor(memory, data, device, layout);
    } finally {
      handle.unpin();
    }
  }

  /**
   * Waits until every node of {@code scope}, which includes this one, has entered a barrier. One of
   * workers also takes a {@link Group}.
   */
  public void barrier(Scope scope, Option... options) throws InterruptedException {
    barrierCall(scope, options).await();
  }

  /** Starts a {@link #barrier}. */
  public Operation<Void> barrierAsync(Scope scope, Option... options) {
    return barrierCall(scope, options).start();
  }

  private Call<Void> barrierCall(Scope scope, Option[] options) {
    return Call.withoutResult(
        this,
        Settings.of("barrier", GROUPED, options),
        a -> Native.node_barrier(handle.address, scope.code, a.options));
  }

  /**
   * Leaves the job. It first finishes the sends, pushes and answers that nobody has waited for,
   * unless none of them ends for 30 seconds. Other pending operations, waits and later calls get
   * {@link ClosedException}.
   */
  @Override
  public void close() {
    place();
    Deliveries.finish(completions);
    handle.close(unused -> leave.run());
  }

  /** Returns a name such as "worker 3". */
  @Override
  public String toString() {
    return new Peer(role, rank()).toString();
  }
}
