"""The PyTorch and StepMesh layers hold no stream, against the driver's double.

A held stream deadlocks a real driver, which the double cannot show. So these tests check that the
host waits and the stream is free. torch has no GPU here, and its tensors are stand-ins.
"""
# ruff: noqa: PT009, PT027 (as in the other tests of this folder)

import contextlib
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from python_arrays import (
    COUNT,
    DEADLINE,
    DlpackArray,
    Stream,
    address_of,
    call,
    open_gpu,
    start_job,
)

import fserver_lib
import pushmesh
from pushmesh import cuda
from pushmesh.torch._work import Work

#: Long enough for something that should be waiting to show that it is not.
A_WHILE = 0.1


class CudaTensor(DlpackArray):
    """As much of a torch tensor on the default stream as those layers use."""

    is_cuda, is_sparse, device = True, False, 0

    def __init__(self, node):
        super().__init__(node.alloc(COUNT, "uint8", "cuda:0"))
        self._node = node

    def detach(self):
        return self

    def clone(self):
        copy = CudaTensor(self._node)
        call("cuMemcpyAsync", address_of(copy.tensor), address_of(self.tensor), COUNT, 0)
        return copy


class HostWaits(unittest.TestCase):
    def setUp(self):
        assert open_gpu(), "there is no CUDA driver"
        stack = self.enterContext(contextlib.ExitStack())
        self.pool = stack.enter_context(ThreadPoolExecutor(3))
        self.worker, self.other, self.server = start_job(stack, self.pool, trace=True)
        self.stream = Stream(0)
        self.enterContext(mock.patch.object(torch.cuda, "current_stream", return_value=self.stream))
        self.enterContext(mock.patch("fserver_lib._notify.has_gpu", return_value=True))

    def act_as(self, node):
        self.enterContext(mock.patch("fserver_lib._job._node", node))
        self.addCleanup(lambda: [finish() for finish in fserver_lib._job.before_stop])

    def start_waiting(self, wait, *arguments):
        """Checks that the call blocks its thread, and leaves the stream free."""
        waiting = self.pool.submit(wait, *arguments)
        self.assertRaises(TimeoutError, waiting.result, A_WHILE)
        self.stream.synchronize()
        return waiting

    def test_the_work_of_a_collective(self):
        x, y = CudaTensor(self.worker), CudaTensor(self.other)
        self.stream.fill(x.tensor, 2)
        self.stream.fill(y.tensor, 3)
        waiting = self.start_waiting(Work([x], [self.worker.allreduce_async(x)]).wait)
        self.other.allreduce(y)
        self.assertTrue(waiting.result(DEADLINE))
        self.assertEqual(self.stream.read(x.tensor), {5})

    def test_work_that_fails_raises_in_its_own_wait(self):
        x = CudaTensor(self.worker)
        waiting = self.start_waiting(Work([x], [self.worker.recv_async(x, src=1)]).wait)
        self.other.close()
        self.assertRaises(pushmesh.PeerLost, waiting.result, DEADLINE)

    def test_stepmesh_waits_for_an_exchange(self):
        self.act_as(self.worker)
        notify, x, y = fserver_lib.SimpleNotify(), CudaTensor(self.worker), CudaTensor(self.worker)
        self.stream.fill(x.tensor, 4)
        handler = fserver_lib.push_pull([x], [0], [y], [0])
        waiting = self.start_waiting(notify.stream_wait_event, handler)
        request = self.server.receive(DEADLINE)
        request.respond(request.tensors)
        waiting.result(DEADLINE)
        self.assertEqual(self.stream.read(y.tensor), {4})
        notify.wait_event_done()

    def test_stepmesh_waits_for_a_batch_and_may_overwrite_its_answers(self):
        self.act_as(self.server)
        notify, answer = fserver_lib.SimpleNotify(), CudaTensor(self.server)
        waiting = self.start_waiting(notify.block_now_stream_and_get_batch)
        pulls = [bytearray(COUNT), bytearray(COUNT)]
        pairs = zip((self.worker, self.other), pulls, strict=True)
        ops = [worker.push_pull_async(None, [pull]) for worker, pull in pairs]
        waiting.result(DEADLINE)
        (first, _, _), (second, _, _) = notify.get_future_batch_data()

        with cuda.Hold(self.stream):  # As a long kernel would.
            self.stream.fill(answer.tensor, 6)
            fserver_lib.respond([answer], first, need_event=True)
            self.stream.fill(answer.tensor, 7)
        self.stream.synchronize()
        fserver_lib.respond([answer], second)
        self.stream.fill(answer.tensor, 8)
        for op in ops:
            op.wait(DEADLINE)
        self.assertEqual([set(pull) for pull in pulls], [{6}, {7}])


if __name__ == "__main__":
    unittest.main()
