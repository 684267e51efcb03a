"""torch.distributed's calls on the pushmesh backend."""

import queue
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

import pushmesh
from torch_jobs import DEADLINE, on_workers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def sample(rank, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 6, shape or (4, 3), generator=generator).to(dtype)


def collectives(group, asynchronous, in_backend):
    """Makes every call that Gloo has too, and returns the results."""
    rank, size, results = dist.get_rank(group), dist.get_world_size(group), []

    def call(function, result, *arguments, **keywords):
        work = function(*arguments, **keywords, group=group, async_op=asynchronous)
        assert not asynchronous or work.wait() is not False
        results.append(result)

    def zeros(*shape):
        return [torch.zeros(shape) for _ in range(size)]

    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT):
            call(dist.all_reduce, x := sample(rank, dtype=dtype), x, op)
    for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        call(dist.all_reduce, x := sample(rank, dtype=torch.int32), x, op)
    for x in (
        sample(rank, 300_000),
        sample(rank, 0),
        sample(rank)[0, 0].clone(),
        sample(rank) * 1j,
    ):
        call(dist.all_reduce, x, x)
    call(dist.all_reduce, x := sample(rank) > 4, x)
    call(dist.all_reduce_coalesced, x := [sample(rank), sample(rank, 2)], x)
    call(dist.broadcast, x := sample(rank), x, group_src=1)
    x = sample(rank)
    call(dist.reduce, x if rank == 1 else None, x, group_dst=1, op=ReduceOp.MAX)
    call(dist.all_gather, out := zeros(4, 3), out, sample(rank))
    call(dist.all_gather_into_tensor, out := torch.zeros(4 * size, 3), out, sample(rank))
    out = [[torch.zeros(4, 3), torch.zeros(2)] for _ in range(size)]
    call(dist.all_gather_coalesced, out, out, [sample(rank), sample(rank, 2)])
    call(dist.gather, out := zeros(4, 3) if rank == 1 else None, sample(rank), out, group_dst=1)
    pieces = list(sample(rank, size, 2, 3))
    call(dist.scatter, out := torch.zeros(2, 3), out, pieces if rank == 1 else None, group_src=1)
    call(dist.reduce_scatter, out := torch.zeros(2, 3), out, pieces)
    call(dist.reduce_scatter_tensor, out := torch.zeros(2, 3), out, sample(rank, 2 * size, 3))
    call(dist.all_to_all_single, out := torch.zeros(size, 2), out, sample(rank, size, 2))
    sent, taken = list(range(size)), [rank] * size
    out = torch.zeros(sum(taken), 2)
    call(dist.all_to_all_single, out, out, sample(rank, sum(sent), 2), taken, sent)
    call(dist.barrier, None)
    assert dist.get_backend(group) == in_backend
    return results


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@on_workers(3)
def test_results_are_those_of_gloo(rank, transport):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUSHMESH_TRANSPORT", transport)
        dist.init_process_group("pushmesh")
    for ranks in ([0, 1, 2], [0, 2]):
        ours = dist.group.WORLD if len(ranks) == 3 else dist.new_group(ranks)
        gloo = dist.new_group(ranks, backend="gloo")
        if rank in ranks:
            expected = collectives(gloo, False, "gloo")
            for asynchronous in (False, True):
                assert_close(collectives(ours, asynchronous, "pushmesh"), expected, rtol=0, atol=0)
    dist.destroy_process_group()


@on_workers(3, "pushmesh")
def test_what_only_nccl_has(rank):
    total = sum(map(sample, range(3)))
    dist.all_reduce(x := sample(rank), ReduceOp.AVG)
    assert_close(x, total / 3)
    dist.all_reduce(x := sample(rank), dist._make_nccl_premul_sum(0.5))
    assert_close(x, total / 2)

    dist.all_gather(out := [torch.zeros(each, 2) for each in range(3)], sample(rank, rank, 2))
    assert_close(out, [sample(each, each, 2) for each in range(3)])
    sent = [torch.full((each + 1, rank), 10.0 * rank + each) for each in range(3)]
    dist.all_to_all(out := [torch.zeros(rank + 1, each) for each in range(3)], sent)
    assert_close(out, [torch.full((rank + 1, each), 10.0 * each + rank) for each in range(3)])

    whole = sample(rank, 3, 5)
    dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
    dist.all_gather_into_tensor(whole, whole[rank])
    assert_close(whole, sum(sample(each, 3, 5) for each in range(3)))
    dist.all_gather_into_tensor(stacked := torch.zeros(3, 4, 3), sample(rank))
    assert_close(stacked.sum(0), total)

    # As dist.gather_single calls it, which not every release of torch has.
    options = dist.GatherOptions()
    options.rootRank = 1
    stacked = torch.zeros(3, 4, 3) if rank == 1 else torch.zeros(0)
    dist.group.WORLD.gather_single(stacked, sample(rank), options).wait()
    assert_close(list(stacked), [sample(each) for each in range(3) if rank == 1])


@on_workers(2, "pushmesh")
def test_kinds_of_tensor(rank):
    total = sample(0) + sample(1)
    dist.all_reduce((x := sample(rank))[:, 1])
    assert_close(x, torch.stack([sample(rank)[:, 0], total[:, 1], sample(rank)[:, 2]], dim=1))
    dist.all_reduce(x := torch.nn.Parameter(sample(rank)))
    assert_close(x.data, total)
    with torch.inference_mode():
        work = dist.all_gather(out := [sample(7), sample(7)], x.t().t(), async_op=True)
    work.get_future().wait()
    assert_close(out, [total, total])

    gone = weakref.ref(x := sample(rank))
    dist.broadcast(x, 0)
    del x
    assert gone() is None


@on_workers(3, "pushmesh")
def test_sparse_allreduce(rank):
    def sparse(rank, dimensions):
        dense = sample(rank, 6, 5, 2) * (sample(rank + 9, 6, 1, 1) > 3) * rank
        return dense.to_sparse(dimensions)

    for dimensions in (1, 2, 3):
        dist.all_reduce(x := sparse(rank, dimensions))
        assert x.is_sparse
        assert_close(x.to_dense(), sum(sparse(each, 1).to_dense() for each in range(3)))
    dist.all_reduce(x := sparse(0, 1), ReduceOp.AVG)
    assert x._nnz() == 0
    with pytest.raises(pushmesh.InvalidArgument, match="summed or averaged"):
        dist.all_reduce(x, ReduceOp.MAX)
    with pytest.raises(pushmesh.Mismatch, match=r"\[4\] and \[5\]"):
        dist.all_reduce(torch.ones(4 + (rank == 2)).to_sparse())
    dist.barrier()


@on_workers(3, "pushmesh")
def test_messages(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    inbox = torch.zeros(4, 3)
    ring = [dist.P2POp(dist.isend, sample(rank), after), dist.P2POp(dist.irecv, inbox, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_close(inbox, sample(before))

    pair = dist.new_group([1, 2])
    if rank == 2:
        works = [dist.isend(sample(tag), 1, pair, tag) for tag in (5, 6, 7)]
        dist.barrier()  # It does not wait for messages.
        assert all(work.wait() for work in works)
        dist.send_object_list([{"a": 1}, "b"], 0)
        return
    dist.barrier()
    if rank == 1:
        for tag, source in ((6, None), (5, 2)):
            assert dist.recv(inbox, source, pair, tag) == 2
            assert_close(inbox, sample(tag))
        work = dist.irecv(inbox, group=pair, tag=7)
        assert (work.wait(), work._source_rank()) == (True, 1)
    else:
        dist.recv_object_list(objects := [None, None], 2)
        assert objects == [{"a": 1}, "b"]


@on_workers(2, "pushmesh")
def test_objects_and_other_ways_to_call(rank):
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    dist.broadcast_object_list(objects := [rank, "x" * rank], 1)
    assert objects == [1, "x"]

    world, total = dist.group.WORLD, sample(0) + sample(1)
    assert (world.name(), world.group_name, world.group_desc) == ("pushmesh", "0", "default_pg")
    world.allreduce(x := sample(rank)).wait()
    world.allreduce([x], ReduceOp.SUM).wait()
    assert_close(x, 2 * total)
    world.broadcast(x := sample(rank), 1).wait()
    assert_close(x, sample(1))
    assert_close(functional.all_reduce(sample(rank), "sum", world).wait(), total)
    gathered = functional.all_gather_tensor(sample(rank), 0, world).wait()
    assert_close(gathered, torch.cat([sample(0), sample(1)]))


@on_workers(2, "pushmesh")
def test_work_and_futures(rank):
    signals, results = dist.new_group(), queue.SimpleQueue()
    if rank == 1:
        dist.barrier(signals)
    work = dist.all_gather(out := [sample(7), sample(7)], sample(rank), async_op=True)
    work.get_future().then(lambda done: results.put(done.value()))
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(pushmesh.Timeout):
            work.wait(timedelta(milliseconds=10))
        dist.barrier(signals)
    assert_close(results.get(timeout=DEADLINE), [sample(0), sample(1)])
    assert (work.is_completed(), work.is_success(), work.result()) == (True, True, out)

    dist.all_reduce(x := sample(rank, 3_000_000), async_op=True)
    dist.barrier()
    assert_close(x, sample(0, 3_000_000) + sample(1, 3_000_000))


@on_workers(2, "pushmesh")
def test_errors_leave_the_group_usable(rank):
    work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="Mismatch"):
        work.get_future().wait()
    with pytest.raises(pushmesh.Mismatch):
        work.wait()
    assert isinstance(work.exception(), pushmesh.Mismatch)
    with pytest.raises(pushmesh.Mismatch, match=r"sent \[1, 2\] elements"):
        dist.all_gather([torch.ones(2), torch.ones(1)], torch.ones(1 + rank))
    with pytest.raises(pushmesh.InvalidArgument, match="2 members, but has 1"):
        dist.all_gather([torch.ones(2)], torch.ones(2))
    with pytest.raises(pushmesh.InvalidArgument, match="rank -1 is not in this group"):
        dist.broadcast(torch.ones(1), -1)
    with pytest.raises(pushmesh.InvalidArgument, match=r"BOR is not for torch\.float32"):
        dist.reduce(torch.ones(1), 0, ReduceOp.BOR)

    impatient = dist.new_group(timeout=timedelta(milliseconds=50))
    if rank == 0:
        with pytest.raises(pushmesh.Timeout):
            dist.all_reduce(torch.ones(1), group=impatient)
    dist.destroy_process_group(impatient)
    dist.all_reduce(x := torch.ones(1))
    assert x == 2
