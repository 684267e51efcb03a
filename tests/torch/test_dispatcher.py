"""What torch's own backends get from its dispatcher and its debugging tools, beside Gloo."""

import json
import pickle
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json, _register_work
from torch._subclasses import FakeTensorMode
from torch.distributed import monitored_barrier
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.flight_recorder.components.types import COLLECTIVES
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import pushmesh
from torch_calls import collectives, sample
from torch_jobs import DEADLINE, on_workers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def with_gloo(observe):
    """Returns what `observe(group)` does on Pushmesh, and on Gloo."""
    return observe(dist.new_group()), observe(dist.new_group(backend="gloo"))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


class Wrapper(torch.Tensor):
    """Has no memory of its own, as DTensor and the tensors of torchao do not."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


def exchange(group, wrap=lambda tensor: tensor):
    rank, inboxes = group.rank(), [torch.zeros(4, 3) for _ in range(2)]
    sends = [dist.isend(wrap(sample(rank + tag)), 1 - rank, group, tag) for tag in range(2)]
    senders = [
        dist.recv(wrap(inboxes[0]), 1 - rank, group),
        dist.recv(wrap(inboxes[1]), None, group, 1),
    ]
    assert all(send.wait() for send in sends)
    return inboxes, senders


def poll(work):
    deadline = time.monotonic() + DEADLINE
    while not work.is_completed():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@on_workers(2, "pushmesh")
def test_modes_see_every_call(rank):
    def observe(group):
        with Operators() as operators:
            results = collectives(group), exchange(group)
        with CommDebugMode() as counter:
            collectives(group)
        return results, operators.seen, dict(counter.get_comm_counts())

    ours, gloo = with_gloo(observe)
    assert_close(ours[0], gloo[0])
    assert ours[1:] == gloo[1:]
    assert len(set(ours[1])) == 16
    with Operators():
        results = collectives(None, poll)
        dist.all_reduce(x := sample(rank), dist._make_nccl_premul_sum(0.5))
        with dist._coalescing_manager():
            dist.all_gather_single(whole := torch.zeros(8, 3), x)
        with dist._coalescing_manager():
            dist.reduce_scatter_single(piece := torch.zeros(4, 3), whole)
    assert_close(results, gloo[0][0])
    assert_close(piece, sample(0) + sample(1))


@on_workers(2, "pushmesh")
def test_tensors_that_only_the_dispatcher_understands(rank):
    def wrapped(group):
        dist.all_reduce(Wrapper(total := sample(rank)), group=group)
        dist.broadcast(Wrapper(copy := sample(rank)), 1, group, async_op=True).wait()
        pieces = [torch.zeros(4, 3) for _ in range(2)]
        dist.all_gather([*map(Wrapper, pieces)], Wrapper(sample(rank)), group)
        return total, copy, pieces, exchange(group, Wrapper)

    assert_close(*with_gloo(wrapped))
    if rank == 0:  # Nothing travels, so nobody else need call.
        dist.all_reduce(torch.ones(2, device="meta"), async_op=True).wait()
        dist.send(torch.ones(2, device="meta"), 1)
        with FakeTensorMode():
            dist.all_gather_single(torch.ones(4), torch.ones(2))
    assert dist.group.WORLD._get_sequence_number_for_group() == 0


@on_workers(2, "pushmesh")
def test_every_form_of_a_method(rank):
    def forms(group):
        rows = [torch.zeros(4, 3) for _ in range(4)]
        works = [
            group.allreduce(total := sample(rank), dist.ReduceOp.MAX, timedelta(seconds=DEADLINE)),
            group.reduce(reduced := sample(rank), 1),
            group.broadcast(tensor=(copy := sample(rank)), root=1),
            group.allgather(rows[:2], sample(rank)),
            group.gather(rows[2:] if rank else [], sample(rank), 1),
            group.scatter(piece := sample(7), [sample(2), sample(3)] if rank else [], 1),
            group._allgather_base(whole := torch.zeros(8, 3), sample(rank)),
            group.alltoall_base(turned := sample(7), sample(rank), [], []),
            group.barrier(),
        ]
        for work in works:
            poll(work)
        return total, reduced * rank, copy, rows, piece, whole, turned

    ours, gloo = with_gloo(forms)
    assert_close(ours, gloo)
    with Operators():
        assert_close(forms(dist.group.WORLD), gloo)


@on_workers(2, "pushmesh")
def test_cpp_may_keep_a_work_that_python_has_dropped(rank):
    total, world = sample(0) + sample(1), dist.group.WORLD
    boxed = dist.all_reduce(x := sample(rank), async_op=True).boxed()
    assert dist.Work.unbox(boxed).wait()
    assert_close(x, total)
    _register_work(x := sample(rank), dist.all_reduce(x, async_op=True))
    assert_close(torch.ops._c10d_functional.wait_tensor(x), total)
    _, boxed = torch.ops.c10d.broadcast_([x := sample(rank)], world.boxed(), 1, 0)
    assert_close(dist.Work.unbox(boxed).get_future().wait(), [sample(1)])
    with dist._functional_collectives.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := sample(rank), async_op=True)
        assert_close(torch.ops._c10d_functional.wait_tensor(x), total)
        dist.all_reduce(x := sample(rank), async_op=True).wait()
        dist.all_reduce(x)
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


@on_workers(2, "pushmesh")
def test_the_profiler_has_an_event_for_each_call(rank):
    def events(group):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(sample(rank), group=group)
            dist.broadcast(sample(rank), 0, group, async_op=True).wait()
            dist.all_gather([sample(0), sample(1)], sample(rank), group)
            (dist.send if rank else dist.recv)(sample(rank), 1 - rank, group)
            dist.barrier(group)
        assert profile.key_averages().table()
        own = [each for each in profile.events() if each.name.startswith((group.name(), "c10d:"))]
        assert all(each.time_range.end > each.time_range.start for each in own)
        return sorted(each.name.removeprefix(group.name()) for each in own)

    ours, gloo = with_gloo(events)
    assert ours == gloo
    assert {":all_reduce", "c10d::allreduce_"} < set(ours)


def recorded(group, dump=None):
    entries = (dump or pickle.loads(_dump_fr_trace()))["entries"]
    return [each for each in entries if each["process_group"][0] == group.group_name]


def functions(entry):
    return [frame["name"] for frame in entry["frames"]]


@on_workers(2, "pushmesh")
def test_the_flight_recorder_and_sequence_numbers(rank):
    def observe(group):
        dist.all_reduce(sample(rank, dtype=torch.int64), group=group)
        dist.broadcast(sample(rank), 0, group, async_op=True).wait()
        dist.barrier(group)
        fields = ("collective_seq_id", "input_sizes", "input_dtypes", "output_sizes", "is_p2p")
        entries = recorded(group)
        assert "observe" in functions(entries[1])
        described = [[each[field] for field in fields] for each in entries]
        names = [each["profiling_name"].removeprefix(group.name()) for each in entries]
        exchange(group)
        return described, names, set(entries[0]), group._get_sequence_number_for_group()

    ours, gloo = with_gloo(observe)
    assert ours == gloo
    collectives(world := dist.group.WORLD)
    assert {each["profiling_name"].split(":")[1] for each in recorded(world)} <= COLLECTIVES
    assert {each["state"] for each in recorded(world)} == {"completed"}

    stuck = threading.Thread(target=dist.all_reduce, args=[torch.ones(5)])
    signals = dist.new_group()
    if rank == 0:
        stuck.start()
        while not (active := recorded(world, json.loads(_dump_fr_trace_json(onlyActive=True)))):
            time.sleep(0.001)
        assert [(each["input_sizes"], each["retired"]) for each in active] == [([[5]], False)]
        assert "all_reduce" in functions(recorded(world)[-1])
    dist.barrier(signals)
    stuck.run() if rank else stuck.join()
    with pytest.raises(pushmesh.Mismatch):
        dist.all_reduce(torch.ones(1 + rank))
    failed = recorded(world)[-1]
    assert (failed["state"], failed["retired"]) == ("started", True)
    assert "test_the_flight_recorder_and_sequence_numbers" in functions(failed)


@on_workers(3, "pushmesh")
def test_time_outs_and_the_monitored_barrier(rank):
    monitored_barrier()
    group, short = dist.new_group(), timedelta(milliseconds=50)
    _set_pg_timeout(short, group)
    if rank == 0:
        with pytest.raises(pushmesh.Timeout, match=r"after 0\.05 s"):
            dist.all_reduce(torch.ones(1), group=group)
        with pytest.raises(pushmesh.Timeout, match="waiting for workers 1-2"):
            monitored_barrier(timeout=short)
    dist.barrier()
    monitored_barrier(dist.new_group(backend="gloo"))


@on_workers(2, "gloo")
def test_a_group_under_another_default_backend(rank):
    group, ops = dist.new_group(backend="pushmesh"), torch.ops._c10d_functional
    whole = ops.all_gather_into_tensor_out(sample(rank), 2, group.group_name, out=torch.zeros(8, 3))
    assert_close(ops.wait_tensor(whole), torch.cat([sample(0), sample(1)]))
    with Operators():
        assert_close(collectives(group), collectives(None))
