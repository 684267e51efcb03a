"""Connections between endpoints, and the transfers on them."""

from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Self, TypeAlias

from . import _delivery, _native
from ._native import OP_WILL_WAIT, Selection, submit_transfer
from ._op import CompletionQueue, Op, no_result, submit
from ._ranges import Ranges
from ._registration import Registration
from ._streams import for_operation
from ._types import Entries, Meta, StreamLike

if TYPE_CHECKING:
    from ._endpoint import Endpoint

Pages: TypeAlias = Ranges | Selection | Entries


class Peer:
    """A connection to another endpoint. It gives that one no access to this one's memory.

    Dropping this object disconnects, once its transfers have ended.
    """

    def __init__(self, endpoint: "Endpoint", handle: "_native.Handle") -> None:
        self._endpoint = endpoint  # Collecting the endpoint would close it.
        self._on_gpu = endpoint._on_gpu
        self._handle = handle

    @property
    def name(self) -> str:
        """The name of the other endpoint."""
        return _native.peer_name(self._handle)

    @property
    def transport(self) -> str | None:
        """The transport, such as "shm" or "tcp"; None if the two were never connected."""
        return _native.peer_transport(self._handle)

    def wait_ready(self, timeout: float | None = None) -> None:
        """Waits for the connection. Raises PeerLost if it cannot be made, or has failed since."""
        _native.peer_wait_ready(self._handle, timeout)

    def read(
        self,
        local: Pages | Registration,
        remote: Pages,
        *,
        notify: Meta | None = None,
        timeout: float | None = None,
        priority: int = 0,
        name: str | None = None,
        stream: StreamLike = None,
    ) -> None:
        """Copies the peer's pages `remote` into this endpoint's pages `local`.

        The two have the same number of bytes, in pages of any sizes. The peer is given `notify`
        once all the bytes are in place, and only then. `name` labels the transfer in errors.
        """
        if self._on_gpu or type(local) is Registration:
            local, stream = self._resolve(local, stream)
        options = (OP_WILL_WAIT, priority, timeout, 0, name, None, stream)
        submit_transfer(self._handle, False, local, remote, notify, options)

    def write(
        self,
        local: Pages | Registration,
        remote: Pages,
        *,
        notify: Meta | None = None,
        timeout: float | None = None,
        priority: int = 0,
        name: str | None = None,
        stream: StreamLike = None,
    ) -> None:
        """Like `read`, from `local` to `remote`. It returns when the bytes are in place there."""
        if self._on_gpu or type(local) is Registration:
            local, stream = self._resolve(local, stream)
        options = (OP_WILL_WAIT, priority, timeout, 0, name, None, stream)
        submit_transfer(self._handle, True, local, remote, notify, options)

    def read_async(
        self,
        local: Pages | Registration,
        remote: Pages,
        *,
        notify: Meta | None = None,
        timeout: float | None = None,
        priority: int = 0,
        name: str | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `read`, but returns at once."""
        local, stream = self._resolve(local, stream)
        start = partial(submit_transfer, self._handle, False, local, remote, notify)
        options = (0, priority, timeout, 0, name, None, stream)
        return submit(self._endpoint, start, options, no_result, queue, notify is not None)

    def write_async(
        self,
        local: Pages | Registration,
        remote: Pages,
        *,
        notify: Meta | None = None,
        timeout: float | None = None,
        priority: int = 0,
        name: str | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `write`, but returns at once."""
        local, stream = self._resolve(local, stream)
        start = partial(submit_transfer, self._handle, True, local, remote, notify)
        options = (0, priority, timeout, 0, name, None, stream)
        return submit(self._endpoint, start, options, no_result, queue, delivers=True)

    def _resolve(self, local: Pages | Registration, stream: StreamLike) -> tuple[Pages, StreamLike]:
        """Returns the pages, and the stream that a call with their tensors would follow."""
        if isinstance(local, Registration):
            local = local._ranges
        if not self._on_gpu or stream is False:
            return local, stream
        if not isinstance(local, Ranges | Selection):
            local = Ranges(local)
        keys = (local._ranges if isinstance(local, Selection) else local)._keys
        tensors = {(id(pair[0]), pair[1]): pair for key in keys if (pair := self._on_gpu.get(key))}
        return local, for_operation(stream, True, list(tensors.values())) if tensors else stream

    def notify(
        self,
        data: Meta,
        *,
        timeout: float | None = None,
        priority: int = 0,
        name: str | None = None,
    ) -> None:
        """Adds `data` to the peer's `notifications`, and returns when it is there."""
        options = (OP_WILL_WAIT, priority, timeout, 0, name, None, None)
        _native.submit_notification(self._handle, data, options)

    def notify_async(
        self,
        data: Meta,
        *,
        timeout: float | None = None,
        priority: int = 0,
        name: str | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `notify`, but returns at once. Those of one priority arrive in order."""
        start = partial(_native.submit_notification, self._handle, data)
        options = (0, priority, timeout, 0, name, None, None)
        return submit(self._endpoint, start, options, no_result, queue, delivers=True)

    def close(self) -> None:
        """Disconnects. Pending transfers and later calls raise Closed. It may be repeated.

        It first finishes the writes and notifications whose Op was dropped, has a callback or is in
        a queue. The end of a `with` block finishes all of them.
        """
        try:
            _delivery.finish_unwaited(self._endpoint, self)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        _native.peer_close(self._handle)
        _native.free_orphans()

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
            self._disconnect()

    def __repr__(self) -> str:
        return f"<pushmesh.Peer {self.name!r}>"
