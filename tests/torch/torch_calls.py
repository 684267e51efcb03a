"""Calls that both Gloo and Pushmesh have, for comparing their results."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp


def sample(rank, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 6, shape or (4, 3), generator=generator).to(dtype)


def collectives(group, wait=None, barrier=True):
    """Returns the results of every collective. With `wait`, they are asynchronous."""
    rank, size, results = dist.get_rank(group), dist.get_world_size(group), []

    def call(function, result, *arguments, **keywords):
        work = function(*arguments, **keywords, group=group, async_op=bool(wait))
        if isinstance(work, torch.Future):  # As the coalesced calls return.
            work.wait()
        elif wait:
            wait(work)
        results.append(result)

    def zeros(*shape):
        return [torch.zeros(shape) for _ in range(size)]

    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT):
            call(dist.all_reduce, x := sample(rank, dtype=dtype), x, op)
    for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        call(dist.all_reduce, x := sample(rank, dtype=torch.int32), x, op)
        x = sample(rank, dtype=torch.int32)
        call(dist.reduce, x if rank == 1 else None, x, group_dst=1, op=op)
        whole = sample(rank, 4 * size, 3, dtype=torch.int32)
        call(dist.reduce_scatter_single, out := torch.zeros_like(x), out, whole, op)
    call(dist.all_reduce, x := (sample(rank) - 1).to_sparse(), x)
    call(dist.all_reduce, x := sample(rank).t(), x)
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
    call(dist.all_gather_single, out := torch.zeros(4 * size, 3), out, sample(rank))
    out = [[torch.zeros(4, 3), torch.zeros(2)] for _ in range(size)]
    call(dist.all_gather_coalesced, out, out, [sample(rank), sample(rank, 2)])
    call(dist.gather, out := zeros(4, 3) if rank == 1 else None, sample(rank), out, group_dst=1)
    pieces = list(sample(rank, size, 2, 3))
    call(dist.scatter, out := torch.zeros(2, 3), out, pieces if rank == 1 else None, group_src=1)
    call(dist.reduce_scatter, out := torch.zeros(2, 3), out, pieces)
    call(dist.reduce_scatter_single, out := torch.zeros(2, 3), out, sample(rank, 2 * size, 3))
    call(dist.all_to_all_single, out := torch.zeros(size, 2), out, sample(rank, size, 2))
    sent, taken = list(range(size)), [rank] * size
    out = torch.zeros(sum(taken), 2)
    call(dist.all_to_all_single, out, out, sample(rank, sum(sent), 2), taken, sent)
    if barrier:
        dist.barrier(group)
    return results
