"""Operations in flight, and ways to wait for several."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from . import _native
from ._callbacks import POLL_CAPACITY, call_back
from ._errors import InvalidArgument
from ._reply import path_names
from ._streams import read_stream
from ._types import OpOptions, StreamLike

if TYPE_CHECKING:
    from ._node import Node

T = TypeVar("T")


class Op(Generic[T]):
    """An operation in flight, or its result.

    Leave its tensors alone until it has ended. If it is dropped it runs on, and keeps them alive.
    A node finishes a dropped send, push, answer or write before it closes, and logs one that fails.
    """

    __slots__ = ("__weakref__", "_delivers", "_handle", "_make_result", "_node", "_results")

    def __init__(
        self, node: "Node", handle: "_native.Handle", make_result: Callable[["_native.Handle"], T]
    ) -> None:
        self._node = node  # Collecting the node would close it.
        self._handle = handle
        self._make_result = make_result
        self._results: list[T] = []
        self._delivers = False

    def done(self) -> bool:
        """Whether the operation has ended, well or badly. It does not block."""
        return _native.op_done(self._handle)

    def wait(self, timeout: float | None = None) -> T:
        """Returns what the blocking call would have, or raises its error. It may be repeated.

        If `timeout` passes first, or the wait is interrupted, the operation goes on.
        """
        _native.op_wait(self._handle, timeout)
        if not self._results:
            self._results.append(self._make_result(self._handle))
        return self._results[0]

    def cancel(self) -> None:
        """Ends the operation, unless it has ended, and returns when its tensors are free.

        `wait` then raises Cancelled. A server that has the request already may still act on it.
        """
        _native.op_cancel(self._handle)

    def hold_stream(self, stream: StreamLike = None) -> None:
        """Makes work that is queued on a CUDA stream from now on wait for the end, good or bad.

        None is torch's current stream, or else the one that the operation follows. Call `wait`
        later, to learn of a failure. The host goes on, unless the library allocates the result or
        a peer on the same GPU is in this process.
        """
        handle, device = _native.op_stream(self._handle) or (0, None)
        _native.op_hold_stream(self._handle, read_stream(stream, device, handle))

    @property
    def paths(self) -> frozenset[str]:
        """How bytes left or reached a GPU, once it has ended: "ipc", "gpudirect", "staged"."""
        return path_names(_native.op_paths(self._handle))

    def add_done_callback(self, callback: Callable[["Op[T]"], object]) -> None:
        """Calls `callback(op)` when the operation ends, or here and now if it has ended.

        A node's callbacks run in turn on one thread. What they raise is logged.
        """
        if not callable(callback):
            raise InvalidArgument(f"callback must be a function, not {callback!r:.80}")
        if self.done():
            call_back(callback, self)
        else:
            self._node._callbacks.add(self, callback)

    def __await__(self) -> Generator[Any, None, T]:
        """Like `wait`, for asyncio. Cancelling the task cancels the operation."""
        if not self.done():
            from ._awaiting import end_of

            yield from end_of(self).__await__()
        return self.wait()

    def __repr__(self) -> str:
        return f"<pushmesh.Op {'done' if self.done() else 'pending'}>"


def wait_any(ops: Iterable[Op[T]], timeout: float | None = None) -> Op[T]:
    """Waits until one of a node's operations has ended, well or badly, and returns the first such.

    Its `wait` gives the result. If `timeout` passes first, all of them go on.
    """
    candidates = tuple(ops) if isinstance(ops, Iterable) else ()
    if not candidates or not all(isinstance(op, Op) for op in candidates):
        raise InvalidArgument(f"wait_any takes a collection of one or more Ops, not {ops!r:.200}")
    return candidates[_native.op_wait_any(tuple(op._handle for op in candidates), timeout)]


class CompletionQueue:
    """Reports operations as they end. It comes from a node's `completion_queue`."""

    def __init__(self, handle: "_native.Handle") -> None:
        self._handle = handle
        self._tags = itertools.count()
        self._ops: dict[int, Op[Any]] = {}
        # An operation can end before its submitter has filed it.
        self._filing = threading.RLock()
        self._woken = threading.Semaphore(0)

    def poll(self, timeout: float | None = None) -> list[Op[Any]]:
        """Waits for operations to end and returns them, oldest first, each only once.

        The list is empty if `timeout` passed or `wake` was called.
        """
        left = _native.seconds(timeout)
        deadline = math.inf if left < 0 else time.monotonic() + left
        while True:
            left = max(deadline - time.monotonic(), 0)
            tags = _native.queue_poll(self._handle, min(left, _native.SLICE_SECONDS), POLL_CAPACITY)
            if tags:
                with self._filing:
                    return [self._ops.pop(tag) for tag in tags if tag in self._ops]
            if self._woken.acquire(blocking=False) or time.monotonic() >= deadline:
                return []

    def wake(self) -> None:
        """Makes one current or later `poll` return without waiting."""
        self._woken.release()
        _native.queue_wake(self._handle)

    def fileno(self) -> int:
        """A descriptor that is readable while `poll` would not wait. Do not read or close it."""
        return _native.queue_descriptor(self._handle)


class Substitute(NamedTuple):
    """As the `queue` of an asynchronous call, it has `make` deal with the checked arguments."""

    make: Callable[..., Op[Any]]


def no_result(_: "_native.Handle") -> None:
    """Makes the result of an operation that has none."""


def submit(
    node: "Node",
    start: Callable[[OpOptions], "_native.Handle"],
    options: OpOptions,
    make_result: Callable[["_native.Handle"], T],
    queue: CompletionQueue | Substitute | None,
    delivers: bool = False,
) -> Op[T]:
    """Starts an asynchronous operation, and files it with `queue` if there is one.

    One that `delivers` is there for its effect on another node, so nobody need wait for it.
    """
    if queue is None:
        op = Op(node, start(options), make_result)
    elif isinstance(queue, CompletionQueue):
        with queue._filing:
            tag = next(queue._tags)
            op = queue._ops[tag] = Op(node, start((*options, queue._handle, tag)), make_result)
    elif isinstance(queue, Substitute):
        op = queue.make(node, start, options, make_result)
    else:
        raise InvalidArgument(f"queue must come from completion_queue(), not {queue!r:.80}")
    if delivers:
        op._delivers = True
        _native.op_mark_delivery(op._handle, node._handle)
    return op
