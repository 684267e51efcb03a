package io.pushmesh;

import static io.pushmesh.Checks.assertClosed;
import static io.pushmesh.Checks.assertRefused;
import static io.pushmesh.Checks.direct;
import static io.pushmesh.Checks.floats;
import static io.pushmesh.DType.BFLOAT16;
import static io.pushmesh.DType.INT32;
import static io.pushmesh.DType.INT64;
import static io.pushmesh.DType.UINT8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;

class CollectiveTest {
  @AutoClose private final Job job = new Job(3, 0);

  CollectiveTest() throws InterruptedException {}

  @Test
  void reductions() throws Exception {
    job.onEachWorker(
        worker -> {
          Tensor own = Tensor.ofFloats(worker.rank(), 1, 2);
          Tensor out = floats(3);
          worker.allreduce(own, Option.into(out), Option.prescale(2), Option.postscale(0.25));
          assertArrayEquals(new float[] {1.5f, 1.5f, 3}, out.toFloatArray());
          worker.allreduce(own, Option.into(out), Reduction.MAX, Option.ring());
          assertArrayEquals(new float[] {2, 1, 2}, out.toFloatArray());
          worker.reduceScatter(own, out.rows(0, 1), Reduction.PRODUCT);
          assertEquals(new float[] {0, 1, 8}[worker.rank()], out.toFloatArray()[0]);
          worker.reduceAsync(own, 1, Reduction.MIN).await();
          assertEquals(worker.rank() == 2 ? 2 : 0, own.toFloatArray()[0]);
        });
  }

  @Test
  void distributions() throws Exception {
    job.onEachWorker(
        worker -> {
          int rank = worker.rank();
          Tensor own = Tensor.ofInts(10 * rank, 10 * rank + 1, 10 * rank + 2);
          Tensor kept;
          try (Gathered all = worker.allgatherAsync(own.rows(0, rank)).get()) {
            kept = all.tensor();
            assertArrayEquals(new int[] {10, 20, 21}, kept.toIntArray());
            assertArrayEquals(new long[] {0, 1, 2}, all.rows());
          }
          assertClosed(kept::toIntArray);
          assertEquals(
              rank == 2 ? Optional.of(9L) : Optional.empty(),
              worker.gather(own, 2).map(all -> all.tensor().size()));

          Tensor out = Tensor.allocate(INT32, 3);
          assertSame(out, worker.alltoall(own, Option.into(out)).tensor());
          assertArrayEquals(new int[] {rank, 10 + rank, 20 + rank}, out.toIntArray());
          assertEquals(3L * rank, worker.alltoall(own, Option.splits(0, 1, 2)).tensor().size());
          worker.scatter(rank == 1 ? own : null, out.rows(0, 1), 1);
          assertEquals(10 + rank, out.toIntArray()[0]);
          worker.broadcast(own, 2);
          assertArrayEquals(new int[] {20, 21, 22}, own.toIntArray());
        });
  }

  @Test
  void manyAreInFlightTogether() throws Exception {
    job.onEachWorker(
        worker -> {
          int rank = worker.rank();
          Tensor own = Tensor.ofInts(10 * rank, 10 * rank + 1, 10 * rank + 2);
          Tensor parts = Tensor.ofInts(-1, -1, rank);
          var summed = worker.reduceScatterAsync(own, parts.rows(0, 1));
          var scattered = worker.scatterAsync(rank == 1 ? own : null, parts.rows(1, 2), 1);
          var copied = worker.broadcastAsync(parts.rows(2, 3), 2);
          var gathered = worker.gatherAsync(own, 0);
          var swapped = worker.alltoallAsync(own);
          assertArrayEquals(
              new int[] {rank, 10 + rank, 20 + rank}, swapped.get().tensor().toIntArray());
          assertEquals(rank == 0, gathered.get().isPresent());
          copied.await();
          scattered.await();
          summed.await();
          assertArrayEquals(new int[] {30 + 3 * rank, 10 + rank, 2}, parts.toIntArray());
          if (rank == 2) {
            worker.allreduce(floats(1));
          }
          assertEquals(2, worker.joinAsync().get());
        });
  }

  @Test
  void namesGroupsAndJoin() throws Exception {
    job.onEachWorker(
        worker -> {
          if (worker.rank() != 1) {
            try (Group pair = worker.group("pair", 2, 0)) {
              List<String> names = worker.rank() == 0 ? List.of("a", "b") : List.of("b", "a");
              Map<String, Tensor> sums = Map.of("a", Tensor.ofInts(1), "b", Tensor.ofInts(10));
              for (var op :
                  names.stream()
                      .map(n -> worker.allreduceAsync(sums.get(n), pair, Option.name(n)))
                      .toList()) {
                op.join();
              }
              assertArrayEquals(new int[] {20}, sums.get("b").toIntArray());
              worker.barrier(Scope.WORKERS, pair);
            }
          } else {
            worker.allreduce(floats(1));
          }
          assertEquals(1, worker.join());
        });
  }

  @Test
  void sendAndRecv() throws Exception {
    var sent = job.workers.get(2).sendAsync(Tensor.ofLongs(7, 8), 0, Option.tag(4));
    Tensor room = Tensor.allocate(INT64, 3);
    assertEquals(
        new Received(2, 2),
        job.worker().recv(room, Worker.ANY_RANK, Option.tag(4), Option.allowShort()));
    assertArrayEquals(new long[] {7, 8, 0}, room.toLongArray());
    sent.await();
    var received = job.worker().recvAsync(room, 1);
    job.workers.get(1).send(Tensor.ofLongs(1, 2, 3), 0);
    assertEquals(new Received(1, 3), received.get());
  }

  @Test
  void onlySourcesMayBeReadOnly() throws Exception {
    Tensor readOnly = Tensor.wrap(direct(3).put(0, (byte) 1).asReadOnlyBuffer());
    job.onEachWorker(
        worker -> {
          int next = (worker.rank() + 1) % 3;
          Tensor out = Tensor.allocate(UINT8, 3);
          assertRefused("read-only", () -> worker.allreduce(readOnly));
          assertRefused("read-only", () -> worker.allreduce(out, Option.into(readOnly)));
          assertRefused("read-only", () -> worker.reduce(readOnly, worker.rank()));
          assertRefused("read-only", () -> worker.reduceScatter(out, readOnly));
          assertRefused("read-only", () -> worker.broadcast(readOnly, next));
          assertRefused("read-only", () -> worker.allgather(out, Option.into(readOnly)));
          assertRefused("read-only", () -> worker.scatter(out, readOnly, 0));
          assertRefused("read-only", () -> worker.recv(readOnly, next));
          worker.allreduce(readOnly, Option.into(out));
          assertArrayEquals(new byte[] {3, 0, 0}, out.toByteArray());
          worker.broadcast(worker.rank() == 0 ? readOnly : out, 0);
          worker.reduce(worker.rank() == 1 ? out : readOnly, 1);
          assertEquals(3 - (worker.rank() == 2 ? 2 : 0), out.toByteArray()[0]);
        });
  }

  @Test
  void aMismatchLeavesTheJobUsable() throws Exception {
    job.onEachWorker(
        worker -> {
          assertThrows(MismatchException.class, () -> worker.allreduce(floats(1 + worker.rank())));
          Tensor one = Tensor.ofFloats(1);
          worker.allreduce(one, Option.compression(BFLOAT16));
          assertArrayEquals(new float[] {3}, one.toFloatArray());
        });
  }

  @Test
  void thoseWhoAreLeftRegroup() throws Exception {
    job.workers.remove(1).close();
    job.onEachWorker(
        worker -> {
          assertEquals(List.of(0, 2), worker.regroupAsync().await().ranks());
          Tensor rank = Tensor.ofFloats(worker.rank() + 1);
          worker.allreduce(rank);
          assertArrayEquals(new float[] {4}, rank.toFloatArray());
        });
  }
}
