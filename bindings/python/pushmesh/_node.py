"""What workers, servers and endpoints have in common."""

import contextlib
import os
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary, WeakSet

from . import _delivery, _native
from ._adapt import dtype_name
from ._callbacks import Callbacks
from ._devices import read_device
from ._op import CompletionQueue
from ._types import Device

if TYPE_CHECKING:
    from ._awaiting import Bell


class Node:
    """A node's methods may be called from any thread, and from several at once."""

    def __init__(self, handle: "_native.Handle", close: Callable[["_native.Handle"], None]) -> None:
        self._handle = handle
        self._close = close
        self._before_close: list[Callable[[], None]] = []  # Called once each, last first.
        # Called with its time-out before each blocking regroup, which would cut their work short.
        self._before_regroup: list[Callable[[float | None], None]] = []
        self._callbacks = Callbacks(handle)
        self._bells: WeakKeyDictionary[object, Bell] = WeakKeyDictionary()  # By event loop.
        self._queues: WeakSet[CompletionQueue] = WeakSet()
        self._pid = os.getpid()
        self._exited = False  # Whether a `with` block has ended, and dealt with the deliveries.
        self._finisher = _delivery.Finisher(handle)

    def alloc(
        self, shape: int | Iterable[int], dtype: object, device: Device = "cpu"
    ) -> _native.Tensor:
        """Returns zeroed memory that peers on this host can map, so that it moves in one copy.

        `dtype` is a name such as "bfloat16", or a NumPy or torch dtype. Views of the tensor are as
        fast as the whole, and it stays valid after the node has closed. `device` may also be a GPU,
        such as "cuda:0", or "pinned" for host memory that GPUs can reach. A forked child shares it.
        """
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        return _native.alloc(self._handle, sizes, dtype_name(dtype), read_device(device))

    def completion_queue(self) -> CompletionQueue:
        """Returns a new queue, to pass as `queue` to this node's asynchronous calls."""
        queue = CompletionQueue(_native.queue_create(self._handle))
        self._queues.add(queue)
        return queue

    def close(self) -> None:
        """Leaves its job or peers. Pending operations and later calls raise Closed.

        It may be repeated. It first finishes the sends, pushes, answers, writes and notifications
        whose Op was dropped, has a callback or is in a queue. The end of a `with` block finishes
        all of them.

        It gives up if 30 seconds pass in which none of them ends. That limit is 2 seconds if
        another thread is blocked in a call on this node, or a KeyboardInterrupt is being handled.
        """
        with contextlib.ExitStack() as steps:
            steps.callback(_native.free_orphans)
            steps.callback(self._close, self._handle)
            steps.callback(_delivery.finish_unwaited, self)
            hooks, self._before_close = self._before_close, []
            for hook in hooks:
                steps.callback(hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            _delivery.finish_all(self._handle, exception)
        finally:
            self._exited = True
            self.close()
