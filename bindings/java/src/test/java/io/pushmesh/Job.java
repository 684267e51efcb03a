package io.pushmesh;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.stream.Stream;

/** A whole job in this process, on loopback. */
final class Job implements AutoCloseable {
  final Scheduler scheduler;
  final List<Worker> workers = new ArrayList<>();
  final List<Server> servers = new ArrayList<>();

  interface Part {
    void run(Worker worker) throws Exception;
  }

  Job(int workerCount, int serverCount) throws InterruptedException {
    this(workerCount, serverCount, Map.of());
  }

  Job(int workerCount, int serverCount, Map<String, ?> extra) throws InterruptedException {
    scheduler = schedulerFor(workerCount, serverCount);
    Map<String, Object> options = new HashMap<>(extra);
    options.put("scheduler", scheduler.address());
    for (int rank = 0; rank < Math.max(workerCount, serverCount); rank++) {
      options.put("rank", rank);
      if (rank < workerCount) {
        workers.add(Worker.start(options));
      }
      if (rank < serverCount) {
        servers.add(Server.start(options));
      }
    }
    for (Node node : nodes()) {
      node.awaitReady();
    }
  }

  static Scheduler schedulerFor(int workers, int servers) {
    return Scheduler.open(
        Map.of("scheduler", "127.0.0.1:0", "workers", workers, "servers", servers));
  }

  Worker worker() {
    return workers.get(0);
  }

  Server server() {
    return servers.get(0);
  }

  /** Has server 0 answer each request with its own tensors and metadata. */
  Background<Void> echo() {
    return Background.run(() -> server().serve(r -> r.respond(r.tensors(), r.meta())));
  }

  /** Runs the part on all workers at once. */
  void onEachWorker(Part part) throws InterruptedException, ExecutionException {
    for (var call : workers.stream().map(w -> Background.run(() -> part.run(w))).toList()) {
      call.result();
    }
  }

  private List<Node> nodes() {
    return Stream.<Node>concat(workers.stream(), servers.stream()).toList();
  }

  @Override
  public void close() {
    Duration linger = Deliveries.linger;
    Deliveries.linger = Duration.ZERO; // Nobody will answer what a test has left.
    nodes().forEach(Node::close);
    Deliveries.linger = linger;
    scheduler.close();
  }
}
