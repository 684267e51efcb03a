package io.pushmesh;

import static io.pushmesh.Checks.assertClosed;
import static io.pushmesh.Checks.assertFails;
import static io.pushmesh.Checks.assertRefused;
import static io.pushmesh.Checks.collect;
import static io.pushmesh.Checks.collectUntil;
import static io.pushmesh.Checks.floats;
import static io.pushmesh.DType.FLOAT32;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.ref.WeakReference;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;

class PreparedTest {
  /** Too large to ride with a request or its answer. */
  private static final int ROWS = 1 << 20;

  @AutoClose private final Job job = new Job(1, 1);
  private final Worker worker = job.worker();
  private final Server server = job.server();

  PreparedTest() throws InterruptedException {}

  private static Tensor endingIn(float value) {
    Tensor tensor = floats(ROWS);
    tensor.buffer().asFloatBuffer().put(ROWS - 1, value);
    return tensor;
  }

  @Test
  void itKeepsClosedAndDroppedTensorsAlive() throws Exception {
    job.echo();
    Tensor pulled = floats(ROWS);
    OwnedTensor owned = worker.alloc(FLOAT32, ROWS);
    Exchange exchange = Exchange.with(0).push(owned).push(endingIn(7)).pull(floats(ROWS));
    try (Prepared<Reply> op = worker.preparePushPull(exchange.pull(pulled))) {
      exchange = null;
      owned.close();
      collect();
      assertRefused("not been started", op::await);
      assertArrayEquals(new long[] {ROWS, ROWS}, op.run().rows());
      assertEquals(7, pulled.toFloatArray()[ROWS - 1]);
    }
  }

  @Test
  void oneThatIsDroppedLetsGoOfItsTensors() throws Exception {
    Object owner = new Object();
    WeakReference<Object> weak = new WeakReference<>(owner);
    try (OwnedTensor memory = worker.alloc(FLOAT32, 1)) {
      worker.prepareAllreduce(Tensor.unsafeWrap(memory.address(), owner, Device.CPU, FLOAT32, 1));
      owner = null;
      collectUntil(() -> weak.refersTo(null));
    }
    assertTrue(weak.refersTo(null));
  }

  @Test
  void aResultOutlivesLaterStartsAndTheOperation() throws Exception {
    Tensor input = Tensor.ofFloats(1, 2);
    Gathered first;
    try (Prepared<Gathered> op = worker.prepareAllgather(input)) {
      first = op.run();
      input.buffer().asFloatBuffer().put(0, 9);
      assertArrayEquals(new float[] {9}, op.run(1).tensor().toFloatArray());
    }
    assertArrayEquals(new float[] {1, 2}, first.tensor().toFloatArray());
    Tensor onGpu = Tensor.unsafeWrap(input.address(), input, Device.cuda(0), FLOAT32, 2);
    assertRefused("Option.into", () -> worker.prepareAlltoall(onGpu));
  }

  @Test
  void anInterruptCancelsARunButNotAWait() throws Exception {
    try (Prepared<Reply> op = worker.preparePushPull(Exchange.with(0))) {
      Background<Void> running = Background.blockedIn(op::run);
      running.interrupt();
      running.failure(InterruptedException.class);
      assertThrows(CancelledException.class, op::await);
      op.start();
      Thread.currentThread().interrupt();
      assertThrows(InterruptedException.class, op::await);
      assertFalse(op.isDone());
    }
  }

  @Test
  void otherThreadsCanBeRefusedAndCloseWhileOneWaits() throws Exception {
    Prepared<Reply> op = worker.preparePushPull(Exchange.with(0));
    Background<Void> running = Background.blockedIn(op::run);
    assertRefused("started already", op::start);
    op.close();
    op.close();
    running.failure(ClosedException.class);
    assertClosed(op::run);
  }

  @Test
  void eachStartHasItsOwnTimeOut() throws Exception {
    Option soon = Option.timeout(Duration.ofMillis(5));
    try (Prepared<Reply> op = worker.preparePushPull(Exchange.with(0), soon)) {
      for (int turn = 0; turn < 2; turn++) {
        assertThrows(TimedOutException.class, op::run);
        assertTrue(op.isDone());
      }
    }
  }

  @Test
  void respondAndReceiveEchoesAndSparesMemoryThatABufferViews() throws Exception {
    Tensor[] pulled = {floats(ROWS), floats(ROWS)};
    var first = worker.pushPullAsync(0, endingIn(1), pulled[0]);
    var second = worker.pushPullAsync(0, endingIn(2), pulled[1]);
    Request request = server.receive();
    Request viewed = server.respondAndReceive(request, request.tensor(0));
    assertClosed(request::meta);
    first.await();
    ByteBuffer view = viewed.tensor(0).buffer();
    worker.pushPullAsync(0, endingIn(3), floats(1));
    server.respondAndReceive(viewed, viewed.tensor(0)).close();
    second.await();
    assertEquals(1, pulled[0].toFloatArray()[ROWS - 1]);
    assertEquals(2, pulled[1].toFloatArray()[ROWS - 1]);
    assertEquals(2, view.asFloatBuffer().get(ROWS - 1));
  }

  @Test
  void aRequestWhoseAnswerIsRefusedFailsAtItsWorker() throws Exception {
    Operation<Reply> op = worker.pushPullAsync(Exchange.with(0));
    Request request = server.receive();
    byte[] tooMuch = new byte[(16 << 20) + 1];
    assertRefused("meta", () -> server.respondAndReceive(request, List.of(), tooMuch));
    assertFails(RemoteErrorException.class, "", op::await);
    assertClosed(() -> server.respondAndReceive(request));
  }
}
