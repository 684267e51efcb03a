"""The collectives that change no values, and those by which ranks wait for each other."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from pushmesh_compat.autograd import differentiable
from pushmesh_compat.handles import Waitable, synchronize

from .basics import ProcessSet, global_process_set, group_of, rank, session
from .names import Call, start_named
from .recipe import Recipe, Tensors
from .roll_call import RollCall


def _gather(tensors: Tensors, name: str | None, process_set: ProcessSet) -> Call:
    group = group_of(process_set)
    start = partial(session.worker.allgather_async, return_splits=True, name=name, group=group)
    return start_named("allgather", name, process_set, lambda: map(start, tensors))


def _joined(results: list[Any]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_dlpack(tensor) for tensor, _ in results)


def grouped_allgather(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[torch.Tensor, ...]:
    """Joins each tensor's rows from all ranks, whose numbers may differ. It has a gradient."""
    shapes = [tensor.shape for tensor in tensors]
    splits: list[list[int]] = []

    def run(given: Tensors) -> Tensors:
        results = _gather(given, name, process_set).wait()
        splits.extend(rows for _, rows in results)
        return _joined(results)

    def gradient(grads: Tensors) -> Tensors:
        means = Recipe("mean", name, process_set).allreduce(grads)
        return [
            mean.split(rows)[process_set.rank()].reshape(shape)
            for mean, rows, shape in zip(means, splits, shapes, strict=True)
        ]

    return tuple(differentiable(tensors, run, gradient))


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    return grouped_allgather([tensor], name, process_set)[0]


def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _gather([tensor], name, process_set).file(lambda results: _joined(results)[0])


def grouped_allgather_async(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _gather(tensors, name, process_set).file(_joined)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    group = group_of(process_set)
    root = session.worker_rank(root_rank)

    def start() -> list[Waitable]:
        op = session.worker.broadcast_async(tensor, root, name=name, group=group)
        return [op, RollCall(name, process_set)]

    return start_named("broadcast", name, process_set, start).file(lambda _: tensor)


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return broadcast_async_(_copy(tensor), root_rank, name, process_set)


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    group = group_of(process_set)
    root = session.worker_rank(root_rank)
    start = partial(session.worker.broadcast_async, tensor, root, name=name, group=group)
    start_named("broadcast", name, process_set, lambda: [start()]).wait()
    # Only now: a rank that called another collective by mistake makes no roll call.
    RollCall(name, process_set).wait()
    return tensor


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns a copy of the root's tensor. Only the root's input has a gradient."""

    def run(given: Tensors) -> Tensors:
        return [broadcast_(_copy(given[0]), root_rank, name, process_set)]

    def gradient(grads: Tensors) -> Tensors:
        (mean,) = Recipe("mean", name, process_set).allreduce(grads)
        return [mean if rank() == root_rank else torch.zeros_like(mean)]

    return differentiable([tensor], run, gradient)[0]


def alltoall_async(
    tensor: torch.Tensor,
    splits: Sequence[int] | torch.Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """The handle's result is the output, and the number of rows that came from each rank."""
    device = splits.device if isinstance(splits, torch.Tensor) else "cpu"
    rows = splits.tolist() if isinstance(splits, torch.Tensor) else splits
    group = group_of(process_set)
    start = partial(session.worker.alltoall_async, return_splits=True, name=name, group=group)

    def finish(results: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        return _joined(results)[0], torch.tensor(results[0][1], dtype=torch.int32, device=device)

    return start_named("alltoall", name, process_set, lambda: [start(tensor, rows)]).file(finish)


def alltoall(
    tensor: torch.Tensor,
    splits: Sequence[int] | torch.Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Sends each rank its rows. With `splits`, also returns how many came from each."""
    received: list[torch.Tensor] = []

    def run(given: Tensors) -> Tensors:
        output, rows = synchronize(alltoall_async(given[0], splits, name, process_set))
        received.append(rows)
        return [output]

    def gradient(grads: Tensors) -> Tensors:
        return [alltoall(grads[0], received[0], name, process_set)[0]]

    (output,) = differentiable([tensor], run, gradient)
    return output if splits is None else (output, received[0])


def barrier(process_set: ProcessSet = global_process_set) -> None:
    if not session.worker.refusal:  # Or the members passed it before this worker joined them.
        session.worker.barrier(group=group_of(process_set))


def join(device: int = -1) -> int:
    """Lets the others allreduce without this rank. Returns the last to join."""
    return session.worker_ranks.index(session.worker.join(group=session.world))
