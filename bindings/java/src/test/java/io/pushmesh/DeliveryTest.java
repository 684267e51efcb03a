package io.pushmesh;

import static io.pushmesh.Checks.assertClosed;
import static io.pushmesh.Checks.floats;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.ByteArrayOutputStream;
import java.io.PrintStream;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;
import java.util.stream.LongStream;
import org.junit.jupiter.api.Test;

/** Sends and pushes that nobody waits for. */
class DeliveryTest {
  /** A worker that exits straight after a send. */
  static final class Hasty {
    public static void main(String[] arguments) throws Exception {
      Worker.open(Map.of("scheduler", arguments[0], "rank", 1)).sendAsync(Tensor.ofFloats(7), 0);
      System.out.close();
    }
  }

  @Test
  void aLastPushIsApplied() throws Exception {
    int rows = 100_000;
    TableSpec spec = TableSpec.keyed(64, TableSpec.Update.ADD);
    try (Job job = new Job(2, 1)) {
      Table table = job.worker().openTable("t", spec);
      table.pushAsync(Tensor.ofLongs(LongStream.range(0, rows).toArray()), floats(rows, 64));
      job.worker().close();
      assertEquals(rows, job.workers.get(1).openTable("t", spec).stats().rows());
    }
  }

  @Test
  void aLastSendArrivesThoughTheJvmIsExiting() throws Exception {
    try (Scheduler scheduler = Job.schedulerFor(2, 0);
        Worker worker = Worker.start(Map.of("scheduler", scheduler.address(), "rank", 0))) {
      String java = Path.of(System.getProperty("java.home"), "bin", "java").toString();
      String classes = System.getProperty("java.class.path");
      Process child =
          new ProcessBuilder(java, "-cp", classes, Hasty.class.getName(), scheduler.address())
              .start();
      try {
        worker.awaitReady();
        child.getInputStream().readAllBytes();
        Option briefly = Option.timeout(Duration.ofSeconds(1));
        assertThrows(TimedOutException.class, () -> worker.barrier(Scope.WORKERS, briefly));
        Tensor received = floats(1);
        worker.recv(received, 1);
        assertArrayEquals(new float[] {7}, received.toFloatArray());
        assertEquals(0, child.waitFor());
      } finally {
        child.destroyForcibly();
      }
    }
  }

  @Test
  void oneThatDoesNotEndIsReported() throws Exception {
    PrintStream standard = System.err;
    Duration linger = Deliveries.linger;
    ByteArrayOutputStream written = new ByteArrayOutputStream();
    try (Job job = new Job(2, 0)) {
      System.setErr(new PrintStream(written));
      Deliveries.linger = Duration.ofMillis(10);
      Operation<Void> send = job.worker().sendAsync(floats(1), 1, Option.name("unwanted"));
      job.worker().close();
      assertClosed(send::await);
    } finally {
      System.setErr(standard);
      Deliveries.linger = linger;
    }
    assertTrue(written.toString().contains("unwanted"), written::toString);
  }
}
