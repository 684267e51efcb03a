"""Broadcasts of parameters, of an optimizer's state and of Python objects."""

import array
import pickle
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import InvalidArgument, Mismatch, RemoteError
from .._group import Group
from .._worker import Worker
from . import _lazy
from ._gradients import is_summed
from ._job import worker_or_default
from ._layouts import dense_parts
from ._regroups import senior
from ._sums import wait_all

T = TypeVar("T")

_UNPICKLABLE = -1


def broadcast_parameters(
    parameters: torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[Any],
    root: int | None = None,
    *,
    worker: Worker | None = None,
    group: Group | None = None,
) -> None:
    """Gives every worker the values that `root` has, in place.

    `parameters` is a module (with its buffers), a `state_dict()`, pairs of a name and a tensor, or
    tensors. Those with names are matched by them, and others by position.

    `root` is by default worker 0, and after a `regroup` its senior member, as in the other
    broadcasts. So a newcomer that has taken rank 0 does not overwrite what the others have learnt.

    What `root` has initialized of a lazy module is initialized everywhere. The rest gets one value
    when a DistributedOptimizer or a CrossBarrier first finds it initialized.

    A sparse tensor must have the same number of entries on all workers.
    """
    named = name_tensors(parameters)
    worker = worker_or_default(worker)
    root = senior(worker) if root is None else root
    # Broadcasts under different names would wait for each other until the time-out.
    digest = zlib.crc32("\0".join(sorted(name for name, _ in named)).encode())
    lazy = {name for name, tensor in named if is_lazy(tensor)}
    told = allgather_object(((len(named), digest), lazy), name="names", worker=worker, group=group)
    ranks = _ranks(worker, group)
    if root not in ranks:
        raise InvalidArgument(f"root is {root!r}, but the members are {list(ranks)}")
    first = told[0][0]
    for rank, (summary, _) in zip(ranks, told, strict=True):
        if summary != first:
            raise Mismatch(
                f"the {first[0]} tensors of worker {ranks[0]} and the {summary[0]} of "
                f"worker {rank} do not have the same names"
            )
    lacking = {rank: names for rank, (_, names) in zip(ranks, told, strict=True)}
    if any(lacking.values()):
        named = _initialize_like_root(named, lacking, root, worker, group)
    _broadcast_all(named, root, worker, group)
    for _, tensor in named:
        _lazy.unmark(tensor)


def _initialize_like_root(
    named: list[tuple[str, torch.Tensor]],
    lacking: dict[int, set[str]],
    root: int,
    worker: Worker,
    group: Group | None,
) -> list[tuple[str, torch.Tensor]]:
    """Returns the tensors that `root` has initialized, now with a shape on every worker."""
    shapes, trainable = broadcast_object(
        (
            {name: tensor.shape for name, tensor in named if not is_lazy(tensor)},
            {name for name, tensor in named if isinstance(tensor, torch.nn.Parameter)},
        ),
        root,
        name="shapes",
        worker=worker,
        group=group,
    )
    for rank, names in lacking.items():
        if only_there := (lacking[root] & trainable) - names:
            raise Mismatch(
                f'"{min(only_there)}" is initialized on worker {rank}, but not on the root, '
                f"worker {root}: run a forward pass there first"
            )
    for name, tensor in named:
        if name not in shapes:
            _lazy.mark(tensor)
        elif is_lazy(tensor):
            tensor.materialize(shapes[name])
    unwatched = [
        name for name, each in named if name in lacking[root] & trainable and not is_summed(each)
    ]
    if unwatched:
        warnings.warn(
            f'"{unwatched[0]}" is uninitialized, so it was not broadcast. Unless a '
            "DistributedOptimizer or a CrossBarrier is to train it, run a forward pass first",
            stacklevel=3,
        )
    return [(name, tensor) for name, tensor in named if name in shapes]


def _ranks(worker: Worker, group: Group | None) -> Sequence[int]:
    return group.ranks if group else worker.member_ranks


def name_tensors(parameters: object) -> list[tuple[str, torch.Tensor]]:
    if isinstance(parameters, torch.nn.Module):
        return list(chain(parameters.named_parameters(), parameters.named_buffers()))
    if isinstance(parameters, Mapping):
        parameters = parameters.items()
    if torch.is_tensor(parameters) or not isinstance(parameters, Iterable):
        parameters = [parameters]
    named = []
    for index, item in enumerate(parameters):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (index, item)
        if not torch.is_tensor(tensor):
            raise InvalidArgument(
                f"parameters[{name!r}] is a {type(tensor).__name__}, not a tensor: "
                "use broadcast_object for it"
            )
        named.append((str(name), tensor))
    return named


def _broadcast_all(
    named: Iterable[tuple[str, torch.Tensor]], root: int, worker: Worker, group: Group | None
) -> None:
    ops = [
        worker.broadcast_async(part, root, name=f"value of {name}", group=group)
        for name, tensor in named
        for part in dense_parts(tensor)
    ]
    wait_all(ops)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root: int | None = None,
    *,
    worker: Worker | None = None,
    group: Group | None = None,
) -> None:
    """Gives every worker's optimizer the state and settings that it has on `root`.

    The others need no state beforehand, so only `root` has to load a checkpoint.
    """
    worker = worker_or_default(worker)
    root = senior(worker) if root is None else root
    is_root = worker.rank == root
    state = tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict() if is_root else {})
    # Dense tensors stay out of the pickle, which would copy them twice.
    outline = tree_map_only(torch.Tensor, lambda t: t.to("meta") if _is_dense(t) else t, state)
    outline = broadcast_object(outline, root, name="optimizer", worker=worker, group=group)
    if not is_root:
        state = tree_map_only(
            torch.Tensor, lambda t: torch.empty_like(t, device="cpu") if t.is_meta else t, outline
        )
    dense = [leaf for leaf in tree_leaves(state) if torch.is_tensor(leaf) and _is_dense(leaf)]
    _broadcast_all((("optimizer state", tensor) for tensor in dense), root, worker, group)
    if not is_root:
        optimizer.load_state_dict(state)


def _is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.layout == torch.strided)


def broadcast_object(
    obj: T,
    root: int | None = None,
    *,
    name: str | None = None,
    worker: Worker | None = None,
    group: Group | None = None,
) -> T:
    """Returns the `obj` of `root`. It travels as a pickle, so the workers must trust each other."""
    worker = worker_or_default(worker)
    root = senior(worker) if root is None else root
    where: dict[str, Any] = {"name": name or "object", "group": group}
    if worker.rank == root:
        size = array.array("q", [_UNPICKLABLE])
        try:
            data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
            size[0] = len(data)
        finally:
            worker.broadcast(size, root, **where)
        worker.broadcast(data, root, **where)
        return obj
    size = worker.broadcast(array.array("q", [0]), root, **where)
    if size[0] == _UNPICKLABLE:
        raise RemoteError(f"worker {root} could not pickle its object")
    received: T = pickle.loads(worker.broadcast(bytearray(size[0]), root, **where))
    return received


def allgather_object(
    obj: T, *, name: str | None = None, worker: Worker | None = None, group: Group | None = None
) -> list[T]:
    """Returns every worker's `obj`, in the order of their ranks. They travel as pickles."""
    worker = worker_or_default(worker)
    data = b""
    try:
        data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    finally:
        joined, sizes = worker.allgather(
            data, return_splits=True, name=name or "objects", group=group
        )
    if 0 in sizes:
        rank = _ranks(worker, group)[sizes.index(0)]
        raise RemoteError(f"worker {rank} could not pickle its object")
    view = memoryview(joined)
    return [pickle.loads(view[start:end]) for start, end in pairwise([0, *accumulate(sizes)])]
