"""torch.distributed's calls on the pushmesh backend."""

import queue
import sys
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

import pushmesh
from torch_calls import collectives, sample
from torch_jobs import DEADLINE, on_workers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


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
            assert (dist.get_backend(ours), dist.get_backend(gloo)) == ("pushmesh", "gloo")
            expected = collectives(gloo)
            for wait in (None, lambda work: work.wait(), lambda work: work.get_future().wait()):
                assert_close(collectives(ours, wait), expected, rtol=0, atol=0)
    dist.destroy_process_group()


@on_workers(3, "pushmesh")
def test_results_do_not_depend_on_who_waits(rank):
    def forget(work):
        pass

    expected = collectives(dist.new_group(backend="gloo"))
    for finish in (
        dist.barrier,
        lambda group: dist.barrier(group, async_op=True).get_future().wait(),
        dist.destroy_process_group,
    ):
        results = collectives(group := dist.new_group(), forget, barrier=False)
        finish(group)
        assert_close(results, expected, rtol=0, atol=0)

    dist.all_gather(out := [torch.zeros(1) for _ in range(3)], torch.ones(1), async_op=True)
    deadline = time.monotonic() + DEADLINE
    while not all(out):
        assert time.monotonic() < deadline, "nobody has filled the outputs"
        time.sleep(0.001)


@on_workers(2, "pushmesh")
def test_a_barrier_raises_the_error_that_nobody_has_seen(rank):
    for has_ended in (False, True):
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        while has_ended and not work.is_completed():
            time.sleep(0.001)
        with pytest.raises(pushmesh.Mismatch):
            dist.barrier()
        dist.barrier()


@on_workers(2, "pushmesh")
def test_shapes_of_equal_size_pass(rank):
    def results(group):
        def shaped(factor=1):
            return sample(rank, 6 * factor).view([(-1,), (factor, 3, 2)][rank])

        dist.all_reduce(scalar := torch.ones([1] * rank), group=group)
        dist.broadcast(copied := shaped(), 0, group)
        dist.reduce(total := shaped(), 1, group=group)
        dist.all_gather(pieces := [shaped(), shaped()], shaped(), group)
        dist.scatter(piece := shaped(), [shaped(), shaped()] if rank else None, 1, group)
        dist.all_to_all_single(turned := shaped(2), shaped(2), group=group)
        (dist.send if rank else dist.recv)(message := shaped(), 1 - rank, group)
        return scalar, copied, total * rank, pieces, piece, turned, message

    assert_close(results(None), results(dist.new_group(backend="gloo")))
    dist.all_reduce(x := sample(0, 3, 2).t() if rank else sample(0, 3, 2).t().flatten())
    assert_close(x.flatten(), 2 * sample(0, 3, 2).t().flatten())


@on_workers(2, "pushmesh")
def test_sends_to_oneself(rank):
    inboxes = [torch.zeros(3, 4).t() for _ in range(2)]
    ops = [dist.P2POp(dist.irecv, inbox, peer) for peer, inbox in enumerate(inboxes)]
    ops += [dist.P2POp(dist.isend, sample(rank) + peer, peer) for peer in range(2)]
    assert all(work.wait() for work in dist.batch_isend_irecv(ops))
    assert_close(inboxes, [sample(peer) + rank for peer in range(2)])

    for value, tag in ((1, 7), (2, 8), (3, 7)):
        dist.isend(x := torch.tensor(value), rank, tag=tag).wait()
    for value, tag in ((2, 8), (1, 7), (3, 7)):
        assert (dist.recv(x, rank, tag=tag), x) == (rank, value)
    dist.isend(x, rank)
    with pytest.raises(pushmesh.Mismatch, match=r"sent itself 1 of torch\.int64"):
        dist.recv(torch.zeros(2), rank)
    with pytest.raises(pushmesh.Timeout, match="has sent itself nothing with tag 0"):
        dist.recv(x, rank, dist.new_group(timeout=timedelta(milliseconds=10)))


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


@on_workers(2, "pushmesh")
def test_works_end_while_others_start(rank):
    sys.setswitchinterval(1e-6)
    outputs = [[torch.zeros(1), torch.zeros(1)] for _ in range(1500)]
    for step, pieces in enumerate(outputs):
        dist.all_gather(pieces, torch.tensor([step + rank / 2]), async_op=True)
    dist.barrier()
    assert_close(torch.tensor(outputs).flatten(), torch.arange(3000) / 2)


@on_workers(2, "pushmesh")
def test_autograd_does_not_notice_a_collective(rank):
    y = (weight := torch.zeros(2, 3, requires_grad=True)).t().exp()
    dist.all_reduce(y)
    y.sum().backward()
    assert weight.grad.unique() == 2


@on_workers(2, "pushmesh")
def test_abort_ends_what_is_pending(rank):
    group = dist.new_group()
    if rank == 0:
        works = [dist.irecv(torch.ones(1), source, group) for source in (0, 1)]
        works.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))
        group.abort()
        assert [type(work.exception()) for work in works] == [pushmesh.Cancelled] * 3
    dist.barrier()
