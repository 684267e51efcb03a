"""Who waits in the PyTorch and StepMesh layers, the stream or the host, on the driver's double.

torch has no GPU here, so its tensors and streams are stand-ins.
"""
# ruff: noqa: PT009, PT027 (as in the other tests of this folder)

import contextlib
import os
import threading
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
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
from python_peers import Peers

import fserver_lib
import pushmesh
from pushmesh import cuda
from pushmesh.torch import _communicator
from pushmesh.torch._process_group import Calls
from pushmesh.torch._work import Work

#: Long enough for something that should be waiting to show that it is not.
A_WHILE = 0.1


class CudaTensor(DlpackArray):
    """As much of a torch tensor on the default stream as those layers use."""

    is_cuda, is_cpu, is_sparse, device, shape, dtype = True, False, False, 0, (COUNT,), torch.uint8
    is_neg = is_conj = is_inference = staticmethod(lambda: False)
    is_contiguous = dim = staticmethod(lambda: 1)

    def __init__(self, node):
        super().__init__(node.alloc(COUNT, "uint8", "cuda:0"))
        self._node, self._address = node, address_of(self.tensor)

    def detach(self):
        return self

    def copy_(self, source):
        call("cuMemcpyAsync", self._address, source._address, COUNT, 0)
        return self

    def clone(self):
        return CudaTensor(self._node).copy_(self)


class OnTheDouble(unittest.TestCase):
    def setUp(self):
        assert open_gpu(), "there is no CUDA driver"
        self.stack = self.enterContext(contextlib.ExitStack())
        self.pool = self.stack.enter_context(ThreadPoolExecutor(3, initializer=open_gpu))
        self.stream = Stream(0)
        self.current = self.patch("torch.cuda.current_stream", return_value=self.stream)
        self.patch("torch.cuda.device")
        self.patch("torch.cuda.stream")
        self.patch("fserver_lib._notify.has_gpu", return_value=True)

    def patch(self, *arguments, **keywords):
        return self.enterContext(mock.patch(*arguments, **keywords))

    def act_as(self, node):
        self.patch("fserver_lib._job._node", node)
        self.addCleanup(lambda: [finish() for finish in fserver_lib._job.before_stop])

    def assert_held(self):
        self.assertRaises(TimeoutError, self.stream.synchronize, A_WHILE)

    def start_waiting(self, wait, *arguments):
        """Checks that the call blocks its thread, and leaves the stream free."""
        waiting = self.pool.submit(wait, *arguments)
        self.assertRaises(TimeoutError, waiting.result, A_WHILE)
        self.stream.synchronize()
        return waiting


class WithPeers(OnTheDouble):
    @classmethod
    def setUpClass(cls):
        assert open_gpu(), "there is no CUDA driver"
        cls.peers = Peers(cls.enterClassContext(contextlib.ExitStack()))
        cls.worker = cls.peers.worker

    def setUp(self):
        super().setUp()
        self.group = self.new_group()
        self.x, self.y = CudaTensor(self.worker), CudaTensor(self.worker)
        self.stream.fill(self.x.tensor, 2)

    def new_group(self):
        return Calls(self.worker, self.peers.group, DEADLINE, False)

    def allreduce(self, tensor):
        return self.group.allreduce([tensor], dist.AllreduceOptions())

    def test_the_stream_waits_for_calls_and_the_host_does_not(self):
        works = [self.allreduce(self.x)]
        works[0].wait()
        self.y.copy_(self.x)
        works.append(self.allreduce(self.y))
        works[1].wait()
        self.assert_held()
        self.assertFalse(works[0].is_completed())
        self.peers.tell("allreduce 3", "allreduce 10")
        self.assertEqual(self.stream.read_into_pageable(self.y.tensor), {15})
        self.assertTrue(all(work.is_completed() and work.is_success() for work in works))

    def test_a_tensor_lasts_until_its_call_ends_and_no_later_call_is_needed_to_free_it(self):
        freed, x = threading.Event(), CudaTensor(self.worker)
        weakref.finalize(x, freed.set)
        self.group.send([x], 1, 0).wait()
        del x
        self.assert_held()
        self.assertFalse(freed.is_set())
        self.peers.tell("recv")
        self.assertTrue(freed.wait(DEADLINE))

    def test_the_end_of_the_program_waits_for_what_a_stream_waits_for(self):
        for end in (_communicator._finish_held_at_exit, self.group.shutdown):
            self.group.send([self.x], 1, 0).wait()
            ending = self.pool.submit(end)
            self.assertRaises(TimeoutError, ending.result, A_WHILE)
            self.peers.tell("recv")
            ending.result(DEADLINE)

    def copying_work(self):
        work = Work([self.y], [self.worker.allreduce_async(self.x, group=self.group.group)])
        work.on_hold = lambda _: None
        work.then(lambda: self.y.copy_(self.x))
        return work

    def test_a_copy_of_the_result_is_queued_behind_the_hold_and_other_streams_follow_it(self):
        other, work = Stream(), self.copying_work()
        work.wait()
        self.current.return_value = other
        work.wait()
        other.start_reading(self.y.tensor)
        self.assert_held()
        self.peers.tell("allreduce 3")
        self.assertEqual(other.finish_reading(), {5})

    def test_the_host_waits_if_that_copy_belongs_on_another_stream(self):
        other, work = Stream(), self.copying_work()
        self.current.return_value = other
        waiting = self.start_waiting(work.wait)
        self.peers.tell("allreduce 3")
        waiting.result(DEADLINE)
        self.assertEqual(other.read(self.y.tensor), {5})

    def test_the_host_waits_with_a_time_out_or_if_it_is_told_to(self):
        for blocking, arguments in [("0", [timedelta(seconds=DEADLINE)]), ("1", [])]:
            with mock.patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT=blocking):
                self.group = self.new_group()
            self.stream.fill(self.x.tensor, 2)
            waiting = self.start_waiting(self.allreduce(self.x).wait, *arguments)
            self.peers.tell("allreduce 3")
            self.assertTrue(waiting.result(DEADLINE))
            self.assertEqual(self.stream.read(self.x.tensor), {5})

    def test_a_failure_behind_a_hold_is_logged_and_raised_by_all_later_calls(self):
        work = self.group.recv([self.x], 1, 0)
        work.wait()
        with self.assertLogs("pushmesh", "ERROR") as logs:
            work.ops[0].cancel()
            self.stream.synchronize()
            barrier = dist.BarrierOptions()
            barrier.asyncOp = False
            for attempt in (lambda: self.allreduce(self.y), lambda: self.group.barrier(barrier)):
                with self.assertRaises(pushmesh.Cancelled) as raised:
                    attempt()
                self.assertIn("earlier call", raised.exception.__notes__[0])
        self.assertEqual(len(logs.output), 1)
        self.group.shutdown()  # The program has been told.

    def test_stepmesh_holds_the_stream_for_an_exchange_and_reports_its_failure(self):
        self.act_as(self.worker)
        notify = fserver_lib.SimpleNotify()
        notify.stream_wait_event(fserver_lib.push_pull([self.x], [0], [self.y], [0]))
        self.assert_held()
        self.peers.tell("echo")
        self.assertEqual(self.stream.read_into_pageable(self.y.tensor), {2})
        notify.wait_event_done()
        notify.stream_wait_event(fserver_lib.push_pull([self.x], [0], [self.y], [0]))
        self.peers.tell("fail")
        self.assertRaisesRegex(pushmesh.RemoteError, "no model", notify.wait_event_done)


class InOneProcess(OnTheDouble):
    def test_destroying_the_group_raises_a_failure_that_no_call_has(self):
        dist.init_process_group("pushmesh", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD.communicator
        x = CudaTensor(group.worker)
        with self.assertLogs("pushmesh", "ERROR"):
            with cuda.Hold(self.stream):  # As a long kernel would.
                work = group.allreduce([x], dist.AllreduceOptions())
                work.wait()
                work.ops[0].cancel()
            self.assertRaises(pushmesh.Cancelled, dist.destroy_process_group)
        self.assertFalse(dist.is_initialized())

    def test_stepmesh_waits_for_a_batch_and_may_overwrite_its_answers(self):
        *workers, server = start_job(self.stack, self.pool)
        self.act_as(server)
        notify, answer = fserver_lib.SimpleNotify(), CudaTensor(server)
        waiting = self.start_waiting(notify.block_now_stream_and_get_batch)
        pulls = [bytearray(COUNT), bytearray(COUNT)]
        pairs = zip(workers, pulls, strict=True)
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
