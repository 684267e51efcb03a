"""Prepared exchanges, for a program that pushes and pulls the same tensors again and again.

They are prepared on aliases of the program's tensors, and are forgotten when one of those goes. So
the cache keeps no memory alive that the program has dropped.
"""

import contextlib
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import pushmesh
from pushmesh._streams import read_stream

Replies: TypeAlias = dict[int, pushmesh.Reply]
Prepare: TypeAlias = Callable[[list[Any]], pushmesh.Prepared[Replies]]

#: How many prepared exchanges are kept, and how many calls that have come only once.
CAPACITY = 256

# Tensors go on any thread and at any moment, so there is no lock: each change is one call of a
# dict. An exchange is not in `_idle` while it is in flight. The oldest entries come first.
_idle: OrderedDict[Hashable, "Reusable"] = OrderedDict()
_seen: OrderedDict[Hashable, list[weakref.ref[Any]]] = OrderedDict()


def _insert(cache: OrderedDict[Hashable, Any], key: Hashable, value: object) -> None:
    cache[key] = value
    if len(cache) > CAPACITY:
        with contextlib.suppress(KeyError):
            cache.popitem(last=False)


class Reusable:
    """A prepared exchange, and the tensors that it stands for."""

    __slots__ = ("_aliases", "_key", "_tensors", "op")

    def __init__(self, key: Hashable, tensors: Sequence[Any], prepare: Prepare) -> None:
        self._key = key
        self._tensors = [weakref.ref(tensor, lambda _: _idle.pop(key, None)) for tensor in tensors]
        self._aliases = [tensor.detach() for tensor in tensors]
        self.op = prepare(self._aliases)

    def start(self, tensors: Sequence[Any]) -> bool:
        """Returns False, having sent nothing, if a tensor has changed in more than its values."""
        for tensor, alias in zip(tensors, self._aliases, strict=True):
            if tensor.dtype is not alias.dtype or not tensor.is_set_to(alias):
                return False
        try:
            self.op.start()
        except pushmesh.InvalidArgument:
            return False
        return True

    def put_back(self) -> None:
        """For an exchange that has succeeded, and that nobody is waiting for."""
        held = list(map(operator.call, self._tensors))  # So that none goes meanwhile.
        for tensor in held:
            if tensor is None:
                return
        _insert(_idle, self._key, self)


def key_of(tensors: Sequence[Any], keys: Sequence[int], need_event: bool) -> Hashable | None:
    """What calls have in common if one can stand for another; None if there is no telling."""
    plain = getattr(sys.modules.get("torch"), "Tensor", None)
    stream = None
    for tensor in tensors:
        if type(tensor) is not plain:
            return None
        if need_event and stream is None and tensor.is_cuda:
            stream = read_stream(None, tensor.get_device())
    return *map(id, tensors), tuple(keys), stream


def restart(key: Hashable | None, tensors: Sequence[Any]) -> Reusable | None:
    """Starts the exchange that was prepared for such a call, if there is one."""
    reusable = _idle.pop(key, None)
    return reusable if reusable and reusable.start(tensors) else None


def start_if_repeated(key: Hashable, tensors: Sequence[Any], prepare: Prepare) -> Reusable | None:
    """Prepares and starts a call that has come before. Otherwise it notes it, and sends nothing."""
    # New tensors often have the identities of dead ones, but not their references.
    earlier = _seen.pop(key, None)
    references = list(map(weakref.ref, tensors))
    if earlier is None or not all(map(operator.is_, earlier, references)):
        _insert(_seen, key, references)
        return None
    try:
        reusable = Reusable(key, tensors, prepare)
    except pushmesh.InvalidArgument:
        return None
    return reusable if reusable.start(tensors) else None


def forget_all() -> None:
    _idle.clear()
    _seen.clear()
