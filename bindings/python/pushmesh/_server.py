"""The server, and its side of an exchange."""

import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from types import TracebackType

from . import _native
from ._adapt import in_order
from ._config import make_config
from ._errors import InvalidArgument
from ._loop import AsyncRequestLoop, RequestLoop
from ._member import Member
from ._request import Request, abandon
from ._types import Meta, Option, ReceiveOptions, StreamLike, TensorLike, Tensors


def _quorum(min_workers: int | None) -> int:
    if min_workers == 0:
        raise InvalidArgument("min_workers must be at least 1, or None for all the workers")
    return 0 if min_workers is None else min_workers


class Server(Member):
    """Joins a job as a server, and returns when the job has assembled. Options are as for Worker.

    `for` and `async for` yield requests until every worker has left, or it has drained. If an
    exception ends a `with` block, the workers of all unanswered requests get RemoteError with its
    text.
    """

    def __init__(self, **options: Option) -> None:
        handle = _native.server_start(make_config(options))
        self._unanswered: set[_native.Handle] = set()
        # The library writes to registered memory until the handle is released. Requests may point
        # into it for longer, so each takes the snapshot in `_slots`.
        self._registered: list[_native.Tensor] = _native.kept_alive(handle)
        self._slots: tuple[_native.Tensor, ...] = ()
        self._registering = threading.RLock()
        super().__init__(handle, _native.server_close, "servers")

    @property
    def straggler_ns(self) -> int:
        """How long sums have had some workers' parts here, and waited for the rest."""
        return _native.server_straggler_ns(self._handle)

    @property
    def summation_ns(self) -> int:
        """How long the server has spent adding, for allreduce and for tables."""
        return _native.server_summation_ns(self._handle)

    def __iter__(self) -> Iterator[Request]:
        return RequestLoop(self)

    def __aiter__(self) -> AsyncIterator[Request]:
        return AsyncRequestLoop(self)

    def receive(self, timeout: float | None = None, *, tag: int | None = None) -> Request:
        """Takes the next request: highest priority first, then in each worker's order.

        With `tag`, other requests stay queued. Raises Finished when every worker has left, and
        PeerLost, once, for a worker that went without closing.
        """
        options = None if tag is None else (tag, 0)
        return Request(self, _native.server_receive(self._handle, options, timeout))

    def respond_and_receive(
        self,
        request: Request,
        tensors: Tensors = None,
        meta: Meta = b"",
        *,
        timeout: float | None = None,
        tag: int | None = None,
        stream: StreamLike = None,
    ) -> Request:
        """Does `request.respond(tensors, meta)` and `receive(timeout, tag=tag)`, at less cost.

        Once answered, `request` cannot be used any more. Tensors taken from it stay valid. If this
        raises Timeout or PeerLost after it has answered, continue with `receive`.
        """
        if type(tensors) is not list and type(request) is Request:
            tensors = request._in_pull_order(tensors)
        options = None if tag is None else (tag, 0)
        return _native.respond_and_receive(
            self, self._handle, request, tensors, meta, stream, options, timeout
        )

    async def receive_async(
        self, timeout: float | None = None, *, tag: int | None = None
    ) -> Request:
        """Like `receive`, for asyncio. A task that is cancelled has taken nothing."""
        from ._awaiting import taken

        handle = await taken(
            self, lambda queue: _native.server_receive(self._handle, (tag, 0, queue), 0), timeout
        )
        return Request(self, handle)

    def get_batch(
        self,
        timeout: float | None = None,
        *,
        tag: int | None = None,
        min_workers: int | None = None,
    ) -> list[Request]:
        """Takes one request from each worker that has one, in rank order.

        It waits for every worker that is still in the job, or for `min_workers` of them, and takes
        nothing if it fails. Otherwise it is like `receive`.
        """
        return self._take_batch((tag, _quorum(min_workers)), timeout)

    async def get_batch_async(
        self,
        timeout: float | None = None,
        *,
        tag: int | None = None,
        min_workers: int | None = None,
    ) -> list[Request]:
        """Like `get_batch`, for asyncio. A task that is cancelled has taken nothing."""
        from ._awaiting import taken

        quorum = _quorum(min_workers)
        return await taken(self, lambda queue: self._take_batch((tag, quorum, queue), 0), timeout)

    def _take_batch(self, selection: ReceiveOptions, timeout: float | None) -> list[Request]:
        handles = _native.server_get_batch(self._handle, selection, timeout, self.num_workers)
        return [Request(self, handle) for handle in handles]

    def drain(self) -> None:
        """Begins to leave the job without failing any request, and returns at once.

        Workers take this server off their `server_ranks`. It answers what they had sent or chosen
        it for, and then its loop ends. Any thread or a signal handler may call this.
        """
        _native.server_drain(self._handle)

    def register_buffer(
        self, tensor: TensorLike, workers: Iterable[int], keys: Iterable[int]
    ) -> None:
        """Cuts a contiguous tensor into equal slots: slot i receives `keys[i]` from `workers[i]`.

        A push must have the tensor's dtype and may be smaller than its slot. It holds the slot
        until its request has been answered; the next push waits.
        """
        loan = _native.borrow(tensor, "the buffer", True)
        ranks, labels = in_order(workers, "workers"), in_order(keys, "keys")
        with self._registering:
            self._registered.append(loan)
            self._slots = tuple(self._registered)
            try:
                _native.server_register_buffer(self._handle, loan, ranks, labels)
            except Exception:
                self._forget(loan)
                raise

    def unregister_buffer(self, tensor: TensorLike) -> None:
        """Removes a tensor's slots, none of which may be held by an unanswered request."""
        loan = _native.borrow(tensor, "the buffer", True)
        with self._registering:
            _native.server_unregister_buffer(self._handle, loan)
            for held in self._registered:
                if (held._address, held.nbytes) == (loan._address, loan.nbytes):
                    self._forget(held)
                    break

    def _forget(self, loan: _native.Tensor) -> None:
        self._registered.remove(loan)
        self._slots = tuple(self._registered)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exception is not None:
            for handle in self._unanswered.copy():
                abandon(handle, exception)
        super().__exit__(kind, exception, traceback)
