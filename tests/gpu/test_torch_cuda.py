"""torch's CUDA tensors on a real GPU. It needs only torch: `python test_torch_cuda.py`."""
# ruff: noqa: PT009, PT027 (machines with a GPU may have no pytest)

import contextlib
import faulthandler
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import torch
from python_arrays import COUNT, DEADLINE, start_job
from python_peers import Peers

import pushmesh
from pushmesh import cuda

SIZE = 1 << 20


def full(value, dtype=torch.float32):
    return torch.full((SIZE,), value, dtype=dtype, device="cuda")


def dawdle():
    """Keeps the current stream busy for some tens of milliseconds, so that a missing wait shows."""
    torch.cuda._sleep(50_000_000)


@unittest.skipUnless(torch.cuda.is_available(), "torch finds no GPU")
class TorchCuda(unittest.TestCase):
    transport = "shm"

    @classmethod
    def setUpClass(cls):
        faulthandler.dump_traceback_later(5 * DEADLINE, exit=True)
        cls.addClassCleanup(faulthandler.cancel_dump_traceback_later)
        stack = cls.enterClassContext(contextlib.ExitStack())
        cls.pool = stack.enter_context(ThreadPoolExecutor(3))
        cls.worker, cls.other, cls.server = start_job(stack, cls.pool, transport=cls.transport)
        cls.peers = Peers(stack, cls.transport)
        cls.side = torch.cuda.Stream()

    def double(self):
        """Answers one request with twice its tensor, which is still being computed."""
        request = self.server.receive(DEADLINE)
        x = torch.from_dlpack(request.tensors[0])
        self.assertTrue(x.is_cuda)
        dawdle()
        request.respond([x * 2])

    def assert_all(self, tensor, value):
        self.assertEqual(tensor.unique().tolist(), [value])

    def test_an_exchange_follows_the_current_stream(self):
        with torch.cuda.stream(self.side):
            x, y = full(0), full(0)
            dawdle()
            op = self.worker.push_pull_async([x.fill_(3)], [y])
        self.double()
        op.wait()
        self.assert_all(y, 6)
        self.assertTrue(op.paths)
        self.assertEqual(op.paths, op.wait().paths)

    def test_experts_follow_the_stream_on_which_they_were_dispatched(self):
        from pushmesh.experts import Dispatcher, serve  # Only this test needs NumPy.

        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(3))
            worker, _, server = start_job(stack, pool, transport=self.transport)
            pool.submit(serve, server, {(0, 0): torch.neg, (0, 1): torch.square}, framework="torch")
            with torch.cuda.stream(self.side):
                rows = full(0, torch.bfloat16).view(256, -1)
                dawdle()
                work = rows.fill_(3), [[0, 1]] * 256, torch.ones(256, 2, device="cuda")
                call = Dispatcher(worker).dispatch_async(*work)
            sums = call.wait(DEADLINE)
            self.side.synchronize()
            self.assert_all(sums, 6)

    def test_a_stream_waits_for_an_operation_and_the_host_does_not(self):
        with torch.cuda.stream(self.side):
            x, y = full(4), full(0)
            op = self.peers.worker.push_pull_async([x], [y])
            op.hold_stream()
            self.assertFalse(self.side.query())
            threading.Timer(0.2, self.peers.tell, ["echo"]).start()
            # A kernel's first launch and a copy to pageable memory both block in the driver.
            self.assert_all(y.sqrt().cpu(), 2)
        op.wait()

    def test_a_graph_replays_an_exchange_and_an_allreduce(self):
        worker, graph = self.peers.worker, torch.cuda.CUDAGraph()
        state = torch.ones(COUNT, dtype=torch.uint8, device="cuda")
        outside = self.enterContext(worker.prepare_push_pull([state]))
        with torch.cuda.graph(graph):
            self.assertRaisesRegex(pushmesh.InvalidArgument, "another stream", outside.start)
            x, y = state * 2, torch.empty_like(state)
            exchange = self.enterContext(worker.prepare_push_pull([x], [y]))
            exchange.start().hold_stream()
            allreduce = worker.prepare_allreduce(y, group=self.peers.group, name="sum")
            self.enterContext(allreduce)
            allreduce.start().hold_stream()
            state.copy_(y)
        for _ in range(4):
            graph.replay()
        self.peers.tell(*4 * ["echo", "allreduce 1 sum"])
        self.assert_all(state.cpu(), 31)
        exchange.wait()
        allreduce.wait()

    def test_the_caching_allocator_does_not_reuse_a_tensor_in_flight(self):
        x, y = full(5), full(0)
        address = x.data_ptr()
        op = self.worker.send_async(x, dst=1)
        del x
        others = [full(-1) for _ in range(4)]
        self.assertNotIn(address, [other.data_ptr() for other in others])
        self.other.recv(y, src=0)
        self.assert_all(y, 5)
        before = torch.cuda.memory_allocated()
        op.wait()
        self.assertEqual(torch.cuda.memory_allocated(), before - y.nbytes)

    def test_alloc_views_and_results_stay_on_the_gpu(self):
        block = self.worker.alloc((4, 6), torch.float32, "cuda")
        x = torch.from_dlpack(block)
        self.assertEqual(torch.as_tensor(block, device="cuda").data_ptr(), x.data_ptr())
        self.assert_all(x, 0)
        x.copy_(torch.arange(24.0).view(4, 6))
        ops = [worker.allgather_async(x.T) for worker in (self.worker, self.other)]
        for op in ops:
            self.assertTrue(torch.equal(torch.from_dlpack(op.wait()), torch.cat([x.T, x.T])))

    def test_allreduce_has_the_bits_of_the_cpu(self):
        workers = self.worker, self.other
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            with self.subTest(dtype=dtype):
                on_cpu = [torch.randn(SIZE + 3).to(dtype) for _ in workers]
                ready = [x.cuda() for x in on_cpu]
                on_gpu = [torch.zeros_like(x) for x in ready]
                dawdle()
                for x, values in zip(on_gpu, ready, strict=True):
                    x.copy_(values)
                for tensors in (on_gpu, on_cpu):
                    pairs = zip(workers, tensors, strict=True)
                    for op in [worker.allreduce_async(x, "mean") for worker, x in pairs]:
                        op.wait()
                for x in on_gpu:
                    self.assertTrue(torch.equal(x.cpu(), on_cpu[0]))

    def test_a_hold_lasts_until_another_thread_releases_it(self):
        with torch.cuda.stream(self.side):
            x = full(4)
            hold = cuda.Hold()
            self.assertFalse(self.side.query())
            threading.Timer(0.2, hold.release).start()
            self.assert_all(x.rsqrt().cpu(), 0.5)

    def test_a_captured_graph_drives_exchanges_by_flags(self):
        sent, answered = (torch.zeros(1, dtype=torch.int64).pin_memory() for _ in range(2))
        mapped = torch.from_dlpack(cuda.map_pinned(sent, 0))
        sequence = torch.zeros(1, dtype=torch.int64, device="cuda")
        state, x, y = full(1), full(0), full(0)
        op = self.enterContext(self.peers.worker.prepare_push_pull([x], [y], stream=False))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            x.copy_(state)
            cuda.increment(sequence)
            cuda.write_flag(mapped, sequence)
            cuda.wait_flag(answered, sequence, timeout=DEADLINE)
            state.add_(y)
        with torch.cuda.stream(self.side):
            for _ in range(4):
                graph.replay()
        for turn in range(1, 5):
            deadline = time.monotonic() + DEADLINE
            while sent.item() < turn:
                self.assertLess(time.monotonic(), deadline)
            self.peers.tell("echo")
            op.run()
            answered.fill_(turn)
        self.side.synchronize()
        self.assert_all(state, 2**4)


class TorchCudaOverTcp(TorchCuda):
    transport = "tcp"


if __name__ == "__main__":
    unittest.main()
