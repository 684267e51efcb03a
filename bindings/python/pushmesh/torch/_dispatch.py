"""The way of a call from a process group's method to its communicator.

On torch's own backends every call is a `c10d` operator, which dispatch modes, subclasses of Tensor,
meta tensors and the profiler act on. Here a call that none of those would notice goes straight to
the communicator, which saves some 70 us. Any other passes the dispatcher, and comes out at a
kernel that is registered from Python.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from .._errors import InvalidArgument
from ._communicator import Communicator
from ._eager import eager
from ._work import Work, for_cpp


class Route(NamedTuple):
    operator: str
    #: The type of the last argument in the method's full form. torch completes the other forms.
    last: type


ROUTES = {
    "all_gather_single": Route("_allgather_base_", c10d.AllgatherOptions),
    "all_gather_single_coalesced": Route("allgather_into_tensor_coalesced_", c10d.AllgatherOptions),
    "all_to_all_single": Route("alltoall_base_", c10d.AllToAllOptions),
    "allgather": Route("allgather_", c10d.AllgatherOptions),
    "allgather_coalesced": Route("allgather_coalesced_", c10d.AllgatherOptions),
    "allreduce": Route("allreduce_", c10d.AllreduceOptions),
    "allreduce_coalesced": Route("allreduce_coalesced_", c10d.AllreduceCoalescedOptions),
    "alltoall": Route("alltoall_", c10d.AllToAllOptions),
    "barrier": Route("barrier", c10d.BarrierOptions),
    "broadcast": Route("broadcast_", c10d.BroadcastOptions),
    "gather": Route("gather_", c10d.GatherOptions),
    "gather_single": Route("gather_into_tensor_", c10d.GatherOptions),
    "recv": Route("recv_", int),
    "recv_anysource": Route("recv_any_source_", int),
    "reduce": Route("reduce_", c10d.ReduceOptions),
    "reduce_scatter": Route("reduce_scatter_", c10d.ReduceScatterOptions),
    "reduce_scatter_single": Route("_reduce_scatter_base_", c10d.ReduceScatterOptions),
    "reduce_scatter_single_coalesced": Route(
        "reduce_scatter_tensor_coalesced_", c10d.ReduceScatterOptions
    ),
    "scatter": Route("scatter_", c10d.ScatterOptions),
    "send": Route("send", int),
}

#: torch's other names for some of them.
ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "gather_into_tensor": "gather_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
}

# Compiled code reaches the first two from C++, past the group's methods. The placeholder backend
# would ignore the others, and not refuse them.
_ALWAYS = ("all_gather_single", "reduce_scatter_single", "send", "recv", "recv_anysource")

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_NO_TENSOR = frozenset(route.last for route in ROUTES.values())


class _Passage:
    """What a call in the dispatcher shares with the kernel, besides the operator's arguments."""

    def __init__(self, arguments: Iterable[object]) -> None:
        # A boxed ReduceOp does not give its factor away.
        found = (getattr(each, "reduceOp", each) for each in arguments)
        self.reduce_op = next((each for each in found if type(each) is dist.ReduceOp), None)
        # Of what C++ may hold, only `wait` and `get_future` work, so the caller gets the original.
        self.works: dict[dist.Work, Work] = {}


class _Thread(threading.local):
    passage: _Passage | None = None


_thread = _Thread()
_registering = threading.Lock()


def _are_plain(arguments: Iterable[Any]) -> bool:
    for each in arguments:
        kind = type(each)
        if kind in _PLAIN:
            if each.is_meta:
                return False
        elif kind not in _NO_TENSOR and (kind is not list or not _are_plain(each)):
            return False
    return True


def make_method(name: str, start: Callable[..., Work]) -> Callable[..., dist.Work]:
    """Returns a group's method, which ends up in `start(group.communicator, ...)`."""
    last, count = ROUTES[name].last, _count_arguments(start)

    @eager
    def method(group: dist.ProcessGroup, *args: object, **named: object) -> dist.Work:
        if named and [*named] == ["opts"]:
            args = (*args, named.pop("opts"))
        if (
            len(args) == count
            and type(args[-1]) is last
            and not named
            and not profiler._is_profiler_enabled
            and not _len_torch_dispatch_stack()
            and not _are_functorch_transforms_active()
            and not c10d._allow_inflight_collective_as_graph_input()
            and _are_plain(args)
        ):
            return start(group.communicator, *args)
        register_kernels(every=True)
        outer, passage = _thread.passage, _Passage([*args, *named.values()])
        _thread.passage = passage
        try:
            result = call_base(group, *args, **named)
        finally:
            _thread.passage = outer
        work = passage.works.get(result)
        if work is None:
            return result
        if c10d._allow_inflight_collective_as_graph_input():
            # C++ has listed it for `wait_tensor`, and this is the one call that strikes it off.
            work.after_wait = functools.partial(dist.Work.synchronize, result)
        return work

    def call_base(group: dist.ProcessGroup, *args: object, **named: object) -> dist.Work:
        return getattr(dist.ProcessGroup, name)(group, *args, **named)

    # pybind11 knows by the caller's name that it must not turn to the override again.
    call_base.__code__ = call_base.__code__.replace(co_name=name)
    return method


def _count_arguments(method: Callable[..., Work]) -> int:
    return method.__code__.co_argcount - len(method.__defaults__ or ()) - 1


def make_alias(alias: str) -> property:
    """It hides from a call that is on its way to the dispatcher, which C++ would hand to it."""
    inherited = getattr(dist.ProcessGroup, alias, None)

    def get(group: dist.ProcessGroup) -> object:
        if inherited and _thread.passage:
            return inherited.__get__(group)
        return getattr(group, ALIASES[alias])

    return property(get)


@functools.cache
def register_kernels(every: bool) -> None:
    """A kernel costs every backend's calls some 15 us, so most can wait until a call needs one."""
    for name in ROUTES if every else _ALWAYS:
        with _registering:
            _register_kernel(name)


@functools.cache
def _register_kernel(name: str) -> torch.library.Library:
    """It comes just before torch's own, to which it passes other groups' calls."""
    library = torch.library.Library("c10d", "IMPL")
    if operator := getattr(torch.ops.c10d, ROUTES[name].operator, None):
        kernel = _make_kernel(name, operator.default)
        library.impl(ROUTES[name].operator, kernel, "BackendSelect", with_keyset=True)
    return library


def _make_kernel(name: str, operator: Any) -> Callable[..., object]:  # noqa: ANN401
    schema = operator._schema
    names = [argument.name for argument in schema.arguments]
    split = names.index("process_group")

    @eager
    def kernel(keys: torch.DispatchKeySet, *args: Any) -> object:  # noqa: ANN401
        communicator = getattr(dist.ProcessGroup.unbox(args[split]), "communicator", None)
        if not isinstance(communicator, Communicator) or keys.has(torch.DispatchKey.Meta):
            return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)
        given = dict(zip(names, args, strict=False))  # Defaults at the end are left out.
        tensors = () if name == "barrier" else args[:split]
        if ROUTES[name].last is int:
            rest = args[split + 1 :]
        else:
            splits = [given[each] for each in names if each.endswith("_split_sizes")]
            rest = (*splits, _options(given))
        work = getattr(communicator, name)(*tensors, *rest)
        held = for_cpp(work)
        if _thread.passage:
            _thread.passage.works[held] = work
        return (args[0], held.boxed()) if len(schema.returns) == 2 else held.boxed()

    return kernel


def _options(given: dict[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(
        asyncOp=given.get("async_op", True),
        timeout=timedelta(milliseconds=given.get("timeout", -1)),
        rootRank=given.get("root_rank"),
        reduceOp=_unbox_reduce_op(given["reduce_op"]) if "reduce_op" in given else None,
    )


def _unbox_reduce_op(boxed: torch.ScriptObject) -> dist.ReduceOp:
    kind = dist.ReduceOp.RedOpType(boxed.op())
    if kind != dist.ReduceOp.RedOpType.PREMUL_SUM:
        return dist.ReduceOp(kind)
    if not _thread.passage or _thread.passage.reduce_op is None:
        raise InvalidArgument("a recorded c10d operator does not tell the factor of PREMUL_SUM")
    return _thread.passage.reduce_op
