"""allreduce and reducescatter, in all their forms."""

# ruff: noqa: ANN401

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pushmesh.torch._sums import start_sum
from pushmesh_compat.compression import AnyCompressor, Compression
from pushmesh_compat.handles import only, synchronize

from .basics import ProcessSet, global_process_set, group_of, session
from .names import start_named
from .recipe import Average, Recipe, Tensors, reduction


def _allreduce(
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Recipe:
    """The arguments that follow the tensors in every allreduce without compression."""
    return Recipe(reduction(op, average), name, process_set, prescale_factor, postscale_factor)


def _reducescatter(
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Recipe:
    """The same for reducescatter."""
    return Recipe(reduction(op), name, process_set, prescale_factor, postscale_factor)


def grouped_allreduce(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: AnyCompressor = Compression.none,
    *args: Any,
    **keywords: Any,
) -> list[torch.Tensor]:
    """Averages each tensor over the ranks, unless `op` says otherwise. It has a gradient."""
    return _allreduce(average, name, *args, **keywords).allreduce(tensors, compression)


def allreduce(tensor: torch.Tensor, *args: Any, **keywords: Any) -> torch.Tensor:
    return grouped_allreduce([tensor], *args, **keywords)[0]


def allreduce_async(tensor: torch.Tensor, *args: Any, **keywords: Any) -> int:
    return _allreduce(*args, **keywords).allreduce_async([tensor], only)


def allreduce_async_(tensor: torch.Tensor, *args: Any, **keywords: Any) -> int:
    return _allreduce(*args, **keywords).allreduce_async([tensor], only, in_place=True)


def allreduce_(tensor: torch.Tensor, *args: Any, **keywords: Any) -> torch.Tensor:
    return synchronize(allreduce_async_(tensor, *args, **keywords))


def grouped_allreduce_async(tensors: Tensors, *args: Any, **keywords: Any) -> int:
    return _allreduce(*args, **keywords).allreduce_async(tensors, tuple)


def grouped_allreduce_async_(tensors: Tensors, *args: Any, **keywords: Any) -> int:
    return _allreduce(*args, **keywords).allreduce_async(tensors, tuple, in_place=True)


def grouped_allreduce_(tensors: Tensors, *args: Any, **keywords: Any) -> Any:
    return synchronize(grouped_allreduce_async_(tensors, *args, **keywords))


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Returns a function, not a handle: call it for the sparse result."""
    group = group_of(process_set)
    start = partial(start_sum, session.worker, tensor, reduction(op), name=name, group=group)
    started = start_named("allreduce", name, process_set, lambda: [start()])
    return lambda: only(started.wait())


def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: AnyCompressor = Compression.none,
    *args: Any,
    **keywords: Any,
) -> list[torch.Tensor]:
    """Reduces each tensor, and returns this rank's share of its rows. It has a gradient."""
    return _reducescatter(name, *args, **keywords).reducescatter(tensors, compression)


def reducescatter(tensor: torch.Tensor, *args: Any, **keywords: Any) -> torch.Tensor:
    return grouped_reducescatter([tensor], *args, **keywords)[0]


def reducescatter_async(tensor: torch.Tensor, *args: Any, **keywords: Any) -> int:
    return _reducescatter(*args, **keywords).reducescatter_async([tensor], only)


def grouped_reducescatter_async(tensors: Tensors, *args: Any, **keywords: Any) -> int:
    return _reducescatter(*args, **keywords).reducescatter_async(tensors, tuple)
