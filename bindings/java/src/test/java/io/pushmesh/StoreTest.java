package io.pushmesh;

import static io.pushmesh.Checks.assertClosed;
import static io.pushmesh.Checks.assertRefused;
import static io.pushmesh.Checks.direct;
import static io.pushmesh.Checks.floats;
import static io.pushmesh.DType.FLOAT64;
import static io.pushmesh.DType.INT64;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import io.pushmesh.TableSpec.Consistency;
import io.pushmesh.TableSpec.Flag;
import io.pushmesh.TableSpec.Initializer;
import io.pushmesh.TableSpec.Parameter;
import io.pushmesh.TableSpec.Update;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class StoreTest {
  @TempDir private Path folder;
  @AutoClose private Job job;

  @BeforeEach
  void start() throws InterruptedException {
    job = new Job(2, 2, Map.of("snapshot_dir", folder));
  }

  @Test
  void aKeyedTableTakesSteps() throws Exception {
    TableSpec spec =
        TableSpec.keyed(2, Update.SGD)
            .with(Parameter.LEARNING_RATE, 0.5)
            .with(Parameter.INIT_MEAN, 10);
    Table table = job.worker().openTable("embedding", spec);
    Tensor rows = floats(2, 2);
    table.pushPull(
        Tensor.ofLongs(-1, -1),
        Tensor.ofFloats(1, 2, 3, 4).reshape(2, 2),
        Tensor.ofLongs(5, -1),
        rows);
    assertArrayEquals(new float[] {10, 10, 8, 7}, rows.toFloatArray());
    table.setLearningRate(1);
    table.assignAsync(Tensor.ofInts(5), Tensor.ofFloats(1, 1).reshape(1, 2));
    table.pushAsync(Tensor.ofInts(5), Tensor.ofFloats(1, 2).reshape(1, 2));
    table.pull(Tensor.ofLongs(5, -1), rows);
    assertArrayEquals(new float[] {0, -1, 8, 7}, rows.toFloatArray());

    Table.Stats stats = table.statsAsync().get();
    assertEquals(2, stats.rows());
    assertEquals(2, stats.serverRows().stream().mapToLong(Long::longValue).sum());
    assertEquals(2, job.servers.stream().filter(s -> s.stragglerTime().isZero()).count());
    assertEquals(2, job.servers.stream().filter(s -> !s.summationTime().isZero()).count());
    assertRefused(
        "read-only",
        () ->
            table.pull(
                Tensor.ofInts(5), Tensor.wrap(direct(8).asFloatBuffer().asReadOnlyBuffer())));
    table.close();
    assertClosed(table::stats);
  }

  @Test
  void aDenseTableAveragesItsWorkers() throws Exception {
    TableSpec spec =
        TableSpec.dense(3, Update.ADD).with(FLOAT64).with(Consistency.SYNC).with(Flag.MEAN);
    job.onEachWorker(
        worker -> {
          try (Table table = worker.openTableAsync("weights", spec).get()) {
            Tensor values = Tensor.ofDoubles(worker.rank(), 1, 2);
            table.pushPull(null, values, null, values);
            assertArrayEquals(new double[] {0.5, 1, 2}, values.toDoubleArray());
            if (worker.rank() == 0) {
              table.leaveAsync().await();
            } else {
              table.push(null, values);
              assertEquals(2, table.stats().step());
            }
          }
        });
  }

  @Test
  void aDeclarationComesBackAsItWasMade() throws Exception {
    TableSpec spec =
        TableSpec.keyed(4, Update.ADAM)
            .with(Initializer.NORMAL)
            .withSeed(-3)
            .with(Consistency.BOUNDED)
            .withStaleness(2)
            .with(Parameter.BETA1, 0.5);
    job.worker().openTable("t", spec).close();
    Worker other = job.workers.get(1);
    TableSpec found = other.openTable("t", null).spec();
    assertEquals("keyed float32[4], ADAM, BOUNDED", found.toString());
    assertEquals(
        List.of(Initializer.NORMAL, -3L, 2, 0.5, 0.999, false),
        List.of(
            found.initializer(),
            found.seed(),
            found.staleness(),
            found.get(Parameter.BETA1),
            found.get(Parameter.BETA2),
            found.has(Flag.AMSGRAD)));
    assertThrows(MismatchException.class, () -> other.openTable("t", spec.withSeed(1)));
    assertThrows(PushmeshException.class, () -> other.openTable("absent", null));
  }

  @Test
  void theSeedFollowsFromTheNameUnlessItIsSet() throws Exception {
    TableSpec spec = TableSpec.keyed(4, Update.ADD).with(Initializer.NORMAL);
    Worker worker = job.worker();
    TableSpec first = worker.openTable("first", spec).spec();
    assertNotEquals(first.seed(), worker.openTable("second", spec).spec().seed());
    assertEquals(first, worker.openTable("copy", first).spec());
    assertEquals(0, worker.openTable("zero", spec.withSeed(0)).spec().seed());
  }

  @Test
  void aRestoreFillsInWhatWasNotSet() throws Exception {
    TableSpec plain = TableSpec.keyed(1, Update.SGD);
    TableSpec saved = plain.with(Parameter.WEIGHT_DECAY, 0.5).with(Flag.MAXIMIZE);
    Worker worker = job.worker();
    Table old = worker.openTable("omits", saved);
    old.setLearningRate(3);
    worker.openTable("states", saved).close();
    worker.saveTables("start");
    worker.dropTable("omits");
    worker.dropTableAsync("states").await();
    assertRefused("dropped", old::stats);

    Table omits = worker.openTable("omits", plain);
    Table states =
        worker.openTable("states", saved.with(Parameter.WEIGHT_DECAY, 0).without(Flag.MAXIMIZE));
    assertEquals(1e-3, omits.learningRate());
    worker.restoreTables("start");
    assertEquals(3, omits.learningRate());
    omits.close();
    assertClosed(omits::learningRate);
    assertEquals(
        List.of(0.5, true, 0.0, false),
        List.of(
            omits.spec().get(Parameter.WEIGHT_DECAY),
            omits.spec().has(Flag.MAXIMIZE),
            states.spec().get(Parameter.WEIGHT_DECAY),
            states.spec().has(Flag.MAXIMIZE)));
  }

  @Test
  void enumsHaveTheHeadersCodes() throws ReflectiveOperationException {
    Map<String, Enum<?>[]> prefixes =
        Map.of(
            "UPDATE_",
            Update.values(),
            "CONSISTENCY_",
            Consistency.values(),
            "INIT_",
            Initializer.values(),
            "TRACE_",
            Trace.Point.values());
    for (var entry : prefixes.entrySet()) {
      for (Enum<?> constant : entry.getValue()) {
        assertEquals(
            Native.class.getField(entry.getKey() + constant).getInt(null), constant.ordinal());
      }
    }
  }

  @Test
  void aSnapshotIsRestored() throws Exception {
    Table table = job.worker().openTable("counts", TableSpec.dense(1, Update.ADD).with(INT64));
    Tensor count = Tensor.ofLongs(3);
    table.push(null, count);
    job.worker().saveTables("first");
    table.push(null, count);
    job.worker().restoreTables("first");
    table.pull(null, count);
    assertArrayEquals(new long[] {3}, count.toLongArray());
    assertRefused("absent", () -> job.worker().restoreTables("absent"));

    table.push(null, count);
    job.worker().saveTablesAsync("second").await();
    table.push(null, count);
    job.worker().restoreTablesAsync("second").await();
    table.pullAsync(null, count).await();
    assertArrayEquals(new long[] {6}, count.toLongArray());
  }
}
