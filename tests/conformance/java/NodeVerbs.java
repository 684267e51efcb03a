import io.pushmesh.Device;
import io.pushmesh.Node;
import io.pushmesh.Pushmesh;
import io.pushmesh.Role;
import io.pushmesh.Scheduler;
import io.pushmesh.Scope;
import io.pushmesh.Server;
import io.pushmesh.Tensor;
import io.pushmesh.Worker;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

final class NodeVerbs {
  private NodeVerbs() {}

  static void addTo(Map<String, Driver.Verb> verbs) {
    verbs.put("about", c -> c.say("version", Pushmesh.version()));
    verbs.put("scheduler", c -> c.say("address", c.keep(Scheduler.open(config(c))).address()));
    verbs.put("worker", c -> opened(c, Worker.open(config(c))));
    verbs.put("server", c -> opened(c, Server.open(config(c))));
    verbs.put("scheduler_wait", c -> c.on(Scheduler.class).await(c.timeout()));
    verbs.put("transport", NodeVerbs::transport);
    verbs.put("tracing", c -> c.on(Worker.class).setTracing(c.isOn("enabled")));
    verbs.put("barrier", NodeVerbs::barrier);
    verbs.put("alloc", NodeVerbs::alloc);
    verbs.put("read", c -> c.say("bytes", Words.hex(c.on(Tensor.class).toByteArray())));
    verbs.put("close", c -> c.on(AutoCloseable.class).close());
    verbs.put("drop", NodeVerbs::drop);
    verbs.put("hold_stream", c -> c.keep(c.stream().hold()));
    verbs.put("server_ranks", c -> sayRanks(c, c.on(Worker.class).serverRanks()));
    verbs.put("server_incarnation", NodeVerbs::incarnation);
    verbs.put("watch_servers", NodeVerbs::watch);
    verbs.put("drain", c -> c.on(Server.class).drain());
  }

  private static void sayRanks(Command command, List<Integer> ranks) {
    command.say("ranks", Words.listed(ranks, rank -> rank));
  }

  private static void incarnation(Command command) {
    long number = command.on(Worker.class).serverIncarnation(command.integer("rank", 0)).orElse(0);
    command.say("incarnation", Long.toUnsignedString(number));
  }

  private static void watch(Command command) throws Exception {
    Worker worker = command.on(Worker.class);
    List<Integer> known = command.list("known").stream().map(Integer::valueOf).toList();
    command.submit(
        () -> worker.watchServers(known, command.options()),
        () -> worker.watchServersAsync(known, command.options()),
        null,
        NodeVerbs::sayRanks);
  }

  private static Map<String, String> config(Command command) {
    Map<String, String> options = new HashMap<>(command.words);
    options.remove("as");
    return options;
  }

  private static void opened(Command command, Node node) {
    command.keep(node);
    command
        .say("rank", node.rank())
        .say("workers", node.numWorkers())
        .say("servers", node.numServers());
  }

  private static void transport(Command command) {
    Role role = command.choice("role", Role.class);
    command.say(
        "name", command.on(Node.class).transport(role, command.integer("rank", 0)).orElse("none"));
  }

  private static void barrier(Command command) throws InterruptedException {
    Node node = command.on(Node.class);
    Scope own = node.role() == Role.WORKER ? Scope.WORKERS : Scope.SERVERS;
    node.barrier(
        command.has("scope") ? command.choice("scope", Scope.class) : own, command.options());
  }

  private static void alloc(Command command) {
    Tensor given = command.tensor("tensor");
    Device device = command.has("device") ? Device.cuda(0) : Device.CPU;
    Tensor made = command.keep(command.on(Node.class).alloc(device, given.dtype(), given.shape()));
    if (!device.isCuda()) {
      made.copyFrom(given.buffer());
    }
  }

  private static void drop(Command command) throws Exception {
    if (command.objects.remove(command.words.get("on")) instanceof AutoCloseable closeable) {
      closeable.close();
    }
  }
}
