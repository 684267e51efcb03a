"""What workers and servers have in common."""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Literal, Self, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from . import _delivery, _native
from ._adapt import dtype_name
from ._callbacks import Callbacks
from ._choices import choose
from ._devices import read_device
from ._op import CompletionQueue, Op, no_result, submit
from ._types import Device

if TYPE_CHECKING:
    from ._awaiting import Bell

Scope: TypeAlias = Literal["workers", "servers", "all"]

_ROLES = {"worker": _native.ROLE_WORKER, "server": _native.ROLE_SERVER}
_SCOPES = {
    "workers": _native.SCOPE_WORKERS,
    "servers": _native.SCOPE_SERVERS,
    "all": _native.SCOPE_ALL,
}


class Node:
    """A member of a job. Its methods may be called from any thread, and from several at once."""

    def __init__(
        self, handle: "_native.Handle", close: Callable[["_native.Handle"], None], own_scope: Scope
    ) -> None:
        self._handle = handle
        self._close = close
        self._own_scope = own_scope
        self._before_close: list[Callable[[], None]] = []  # Called once each, last first.
        try:
            _native.node_wait_ready(handle, None)
        except BaseException:
            close(handle)
            raise
        self._callbacks = Callbacks(handle)
        self._bells: WeakKeyDictionary[object, Bell] = WeakKeyDictionary()  # By event loop.
        self._queues: WeakSet[CompletionQueue] = WeakSet()
        self._pid = os.getpid()
        self._exited = False  # Whether a `with` block has ended, and dealt with the deliveries.
        self._finisher = _delivery.Finisher(handle)

    @property
    def role(self) -> str:
        """Either "worker" or "server"."""
        return _native.role_name(_native.node_role(self._handle))

    @property
    def rank(self) -> int:
        """This node's rank among those of its role."""
        return _native.node_rank(self._handle)

    @property
    def num_workers(self) -> int:
        return _native.node_num_workers(self._handle)

    @property
    def num_servers(self) -> int:
        return _native.node_num_servers(self._handle)

    def transport(self, role: Literal["worker", "server"], rank: int) -> str | None:
        """The transport to a peer, such as "shm" or "tcp"; None if the two were never linked."""
        return _native.node_transport(self._handle, choose("role", role, _ROLES), rank)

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

    def barrier(
        self, scope: Scope | None = None, *, timeout: float | None = None, name: str | None = None
    ) -> None:
        """Waits until every node of `scope`, by default this node's role, has entered a barrier."""
        options = (_native.OP_WILL_WAIT, 0, timeout, 0, name, None, None)
        _native.node_barrier(self._handle, self._scope_code(scope), options)

    def barrier_async(
        self,
        scope: Scope | None = None,
        *,
        timeout: float | None = None,
        name: str | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `barrier`, but returns at once."""
        start = partial(_native.node_barrier, self._handle, self._scope_code(scope))
        return submit(self, start, (0, 0, timeout, 0, name, None, None), no_result, queue)

    def _scope_code(self, scope: Scope | None) -> int:
        return choose("scope", self._own_scope if scope is None else scope, _SCOPES)

    def close(self) -> None:
        """Leaves the job. Pending operations and later calls raise Closed. It may be repeated.

        It first finishes the sends, pushes and answers whose Op was dropped, has a callback or is
        in a queue. The end of a `with` block finishes all of them.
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

    def __repr__(self) -> str:
        return (
            f"<pushmesh.{type(self).__name__} {self.rank} "
            f"(workers={self.num_workers}, servers={self.num_servers})>"
        )
