"""Gives the parameters of lazy modules one value on all workers.

A lazy module draws its values in its first forward pass, which may come after
`broadcast_parameters`. So such tensors are marked, and an optimizer's census carries each worker's
claim to supply them. The highest claim wins.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from .._group import Group
from .._worker import Worker
from ._sums import wait_all

# A worker that has no mark is not expecting a broadcast, so its claim calls that off. In between
# these two, a claim names a rank.
_UNINITIALIZED, _UNMARKED = 0, 2**31 - 1
_MAX_DIMENSIONS = 64

_marked = WeakIdKeyDictionary()


def mark(tensor: torch.Tensor) -> None:
    """Notes that the workers may come to have different values of it."""
    _marked[tensor] = True


def unmark(tensor: torch.Tensor) -> None:
    _marked.pop(tensor, None)


def is_marked(tensor: torch.Tensor) -> bool:
    return bool(_marked) and tensor in _marked


def claims(tensors: Iterable[torch.Tensor], rank: int) -> list[int]:
    if not _marked:
        return [_UNMARKED for _ in tensors]
    own = _UNMARKED - 1 - rank
    return [
        _UNMARKED if each not in _marked else _UNINITIALIZED if is_lazy(each) else own
        for each in tensors
    ]


def equalize(
    won: Iterable[tuple[str, torch.Tensor, int]], worker: Worker, group: Group | None
) -> Iterator[bool]:
    """Broadcasts each named tensor from the worker whose claim has won. It yields before it waits.

    Workers on which it is still uninitialized get its shape too.
    """
    due = []
    for name, tensor, claim in won:
        if claim == _UNMARKED:
            unmark(tensor)
        elif claim != _UNINITIALIZED:
            start = partial(worker.broadcast_async, root=_UNMARKED - 1 - claim, group=group)
            due.append((tensor, partial(start, name=f"first value of {name}")))
    if not due:
        return
    shapes = [start(_padded_shape(tensor)) for tensor, start in due]
    yield True
    wait_all(shapes)
    for (tensor, _), shape in zip(due, shapes, strict=True):
        if is_lazy(tensor):
            tensor.materialize([size for size in shape.wait().tolist() if size >= 0])
    values = [start(tensor.detach()) for tensor, start in due]
    yield True
    wait_all(values)
    for tensor, _ in due:
        unmark(tensor)


def _padded_shape(tensor: torch.Tensor) -> torch.Tensor:
    sizes = [] if is_lazy(tensor) else list(tensor.shape)
    return torch.tensor(sizes + [-1] * (_MAX_DIMENSIONS - len(sizes)), device="cpu")
