import io.pushmesh.Operation;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletionException;
import java.util.stream.LongStream;

final class AsyncVerbs {
  private AsyncVerbs() {}

  static void addTo(Map<String, Driver.Verb> verbs) {
    verbs.put("start", c -> repeated(c).operation().start(refill(c)));
    verbs.put("start_and_wait", c -> run(c, repeated(c)));
    verbs.put("wait", either(c -> waitFor(c, pending(c)), c -> waitFor(c, repeated(c))));
    verbs.put("await", c -> awaitStage(c, pending(c)));
    verbs.put(
        "done",
        either(
            c -> c.say("done", pending(c).operation().isDone() ? 1 : 0),
            c -> c.say("done", repeated(c).operation().isDone() ? 1 : 0)));
    verbs.put(
        "cancel",
        either(c -> pending(c).operation().cancel(true), c -> repeated(c).operation().cancel()));
    verbs.put("wait_any", AsyncVerbs::waitAny);
  }

  private static Driver.Verb either(Driver.Verb ordinary, Driver.Verb prepared) {
    return c -> (c.on(Object.class) instanceof Command.Pending ? ordinary : prepared).run(c);
  }

  private static Command.Repeated<?> repeated(Command command) {
    return command.on(Command.Repeated.class);
  }

  /** Copies the new contents in, and returns the rows of the start. */
  private static long[] refill(Command command) {
    List<Operand> contents = command.operands("fill");
    for (int i = 0; i < contents.size(); i++) {
      repeated(command).sources().get(i).memory().copyFrom(contents.get(i).memory().buffer());
    }
    return LongStream.concat(
            LongStream.of(command.longs("rows")), LongStream.of(command.longs("splits")))
        .toArray();
  }

  private static <T> void run(Command command, Command.Repeated<T> repeated)
      throws InterruptedException {
    repeated.report().accept(command, repeated.operation().run(refill(command)));
  }

  private static <T> void waitFor(Command command, Command.Repeated<T> repeated)
      throws InterruptedException {
    repeated.report().accept(command, repeated.operation().await(command.timeout()));
  }

  private static Command.Pending<?> pending(Command command) {
    return command.on(Command.Pending.class);
  }

  private static <T> void waitFor(Command command, Command.Pending<T> pending)
      throws InterruptedException {
    pending.report().accept(command, pending.operation().await(command.timeout()));
  }

  /** Waits on a dependent stage, which only the binding's own threads can complete. */
  private static <T> void awaitStage(Command command, Command.Pending<T> pending) {
    try {
      pending.operation().thenAccept(result -> pending.report().accept(command, result)).join();
    } catch (CompletionException wrapper) {
      Throwable cause = wrapper.getCause();
      throw (RuntimeException) (cause instanceof CancellationException ? cause.getCause() : cause);
    }
  }

  private static void waitAny(Command command) throws InterruptedException {
    List<Operation<?>> operations =
        command.list("ops").stream()
            .<Operation<?>>map(name -> ((Command.Pending<?>) command.objects.get(name)).operation())
            .toList();
    command.say("index", operations.indexOf(Operation.awaitAny(operations, command.timeout())));
  }
}
