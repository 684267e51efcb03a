"""torch.compile around DistributedDataParallel and around torch.distributed's calls."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from torch_calls import collectives, sample
from torch_jobs import on_workers
from torch_models import assert_same, mlp, sgd, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def compiled(function, **keywords):
    """Traces as Inductor does, but generates no code, which would take a minute."""
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", **keywords)


@on_workers(2, "pushmesh")
def test_ddp_learns_what_it_does_on_gloo(rank):
    def learn(group, wrap, **keywords):
        model = nn.Sequential(mlp(rank), nn.BatchNorm1d(3, dtype=torch.float64))
        parallel = DistributedDataParallel(model, process_group=group, **keywords)
        train(wrap(parallel), sgd(model), [rank], steps=3)
        return model

    gloo = dist.new_group(backend="gloo")
    for keywords in ({}, {"static_graph": True}):
        assert_same(learn(None, compiled, **keywords), learn(gloo, lambda x: x, **keywords))


@on_workers(2, "pushmesh")
def test_calls_that_become_part_of_the_graph(rank):
    def step(x, group):
        total, whole, turned, piece = x + 1, x.new_empty(8, 3), x * 0, x.new_empty(2, 3)
        dist.all_reduce(total, group=group)
        dist.all_gather_single(whole, total * x, group)
        dist.all_to_all_single(turned, x, group=group)
        dist.reduce_scatter_single(piece, turned, group=group)
        dist.all_gather(pieces := [x * 0, x * 0], x, group)
        return whole, piece, pieces, functional.broadcast(x, 1, group) + dist.get_rank(group)

    expected = step(sample(rank), dist.new_group(backend="gloo"))
    assert_close(compiled(step, fullgraph=True)(sample(rank), dist.group.WORLD), expected)

    def swap(x):
        inbox = torch.empty_like(x)
        pair = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, inbox, 1 - rank)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        return inbox + 1

    with torch._dynamo.config.patch(enable_p2p_compilation=True):
        assert_close(compiled(swap, fullgraph=True)(sample(rank)), sample(1 - rank) + 1)

    # Inductor turns a collective into this where it can reuse a buffer.
    ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    whole = ops.all_gather_into_tensor_out(sample(rank), 2, name, out=torch.zeros(8, 3))
    assert_close(ops.wait_tensor(whole), torch.cat([sample(0), sample(1)]))


@on_workers(2, "pushmesh")
def test_calls_that_break_the_graph(rank):
    def step(x, group):
        x = x * 2
        dist.broadcast(x, 1, group)
        work = dist.all_reduce(x, group=group, async_op=True)
        work.is_completed()
        work.wait()
        dist.reduce(x.clone(), 0, group=group)
        dist.scatter(piece := x * 0, [x + 1, x + 2] if rank else None, 1, group)
        dist.gather(piece, pieces := [x * 0, x * 0] if rank else None, 1, group)
        (dist.send if rank else dist.recv)(piece, 1 - rank, group)
        (dist.isend if rank else dist.irecv)(x, 1 - rank, group).wait()
        dist.barrier(group)
        dist.monitored_barrier(group)
        dist.all_gather_object(objects := [None, None], rank, group)
        dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        return x + 1, piece, pieces, objects

    gloo = dist.new_group(backend="gloo")
    assert_close(compiled(step)(sample(rank), None), step(sample(rank), gloo))
    assert_close(torch.compile(collectives, backend="eager")(None), collectives(gloo))
