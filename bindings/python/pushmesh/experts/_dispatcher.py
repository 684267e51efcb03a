"""The worker's side. It has no thread: whoever starts or waits for a call advances all of them."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Generator, Iterable
from typing import Any

from .. import _native
from .._errors import Cancelled, Error, InvalidArgument, Timeout
from .._op import Op, wait_any
from .._types import TensorLike
from .._worker import Worker
from ._batch import Batch
from ._hedging import Hedging
from ._messages import ExpertId
from ._placement import Placement
from ._requests import Requests


def _seconds(value: float | None, name: str = "timeout") -> float:
    try:
        seconds = _native.seconds(value)
    except InvalidArgument as error:
        raise InvalidArgument(str(error).replace("timeout", name, 1)) from None
    return math.inf if seconds < 0 else seconds


class Dispatcher:
    """Sends rows to the servers that `serve` their experts, and combines the outputs.

    If a server fails, its share goes to others that have those experts. Several threads may share
    a dispatcher.

    Args:
        worker: Each of its servers is asked which experts it has.
        server_timeout: Seconds for which a call waits if an expert has no live server, before it
            raises PeerLost. None waits for ever.
        hedge_after: If a request takes this many seconds, and twice as long as recent ones of its
            size, other copies are asked too, and the first answer counts. None never does that.
    """

    def __init__(
        self, worker: Worker, *, server_timeout: float | None = 30, hedge_after: float | None = 0.03
    ) -> None:
        if not isinstance(worker, Worker):
            raise InvalidArgument(f"a Dispatcher needs a Worker, not {type(worker).__name__}")
        self._worker = worker
        self._server_timeout = _seconds(server_timeout, "server_timeout")
        self._hedging = Hedging(_seconds(hedge_after, "hedge_after"))
        self._lock = threading.Lock()
        self._in_flight: dict[Requests, weakref.ref[Call]] = {}
        self._placement = Placement(worker)
        weakref.finalize(self, self._placement.close).atexit = False

    @property
    def placement(self) -> dict[int, frozenset[ExpertId]]:
        """For each live server that has said which experts it has, its (layer, expert) pairs."""
        with self._lock:
            self._placement.poll()
            servers = self._placement.servers.values()
            return {server.rank: server.experts for server in servers if not server.listing}

    def dispatch(
        self,
        rows: TensorLike,
        experts: TensorLike,
        weights: TensorLike,
        layer: int = 0,
        *,
        timeout: float | None = None,
    ) -> TensorLike:
        """Returns new rows: row i is the sum over j of `weights[i, j] * experts[i, j](rows[i])`.

        Args:
            rows: A NumPy array or torch tensor of shape (n, width), with a floating dtype.
            experts: The router's choices for each row, as integers of shape (n, k).
            weights: Their weights, of shape (n, k).
            layer: The layer to which those experts belong.
            timeout: Seconds until the call is cancelled.
        """
        _seconds(timeout)
        call = self.dispatch_async(rows, experts, weights, layer)
        try:
            return call.wait(timeout)
        except BaseException:
            call.cancel()
            raise

    def dispatch_async(
        self, rows: TensorLike, experts: TensorLike, weights: TensorLike, layer: int = 0
    ) -> "Call":
        """Like `dispatch`, but returns at once. The arguments may then be overwritten."""
        batch = Batch(rows, experts, weights, layer)
        requests = Requests(self._worker, self._placement, self._hedging, batch)
        call = Call(self, batch, requests)
        with self._lock:
            self._in_flight[requests] = weakref.ref(call)
            self._advance(time.monotonic())
        return call

    def wait_any(self, calls: Iterable["Call"], timeout: float | None = None) -> "Call":
        """Waits until one of `calls` has ended, well or badly, and returns the first such."""
        given = tuple(calls) if isinstance(calls, Iterable) else ()
        if not given or not all(isinstance(c, Call) and c._dispatcher is self for c in given):
            raise InvalidArgument(
                f"wait_any takes one or more calls of this dispatcher, not {calls!r:.200}"
            )
        return self._first_to_end(given, timeout)

    def _first_to_end(self, calls: tuple["Call", ...], timeout: float | None) -> "Call":
        deadline = time.monotonic() + _seconds(timeout)
        while True:
            ended, ops, seconds = self._poll(calls)
            if ended:
                return ended
            left = deadline - time.monotonic()
            if left <= 0:
                raise Timeout(f"the experts did not answer within {timeout:g} s")
            with contextlib.suppress(Timeout):
                wait_any(ops, min(seconds, left))

    def _poll(self, calls: tuple["Call", ...]) -> tuple["Call | None", list[Op[Any]], float]:
        """Returns the first of `calls` that has ended; or else what to wait for, and how long."""
        with self._lock:
            now = time.monotonic()
            self._advance(now)
            ops: list[Op[Any]] = []
            # No operation ends when another thread cancels a call that has sent nothing.
            seconds = _native.SLICE_SECONDS
            for call in calls:
                requests = call._requests
                requests.limit_wait(self._server_timeout, now)
                if requests.ended():
                    return call, [], 0
                ops += requests.ops()
                seconds = min(seconds, max(requests.next_time() - now, 0))
            return None, ops, seconds

    def _advance(self, now: float) -> None:
        try:
            self._placement.poll()
        except Error as error:
            for requests in self._in_flight:
                if not requests.ended():
                    requests.fail(error)
        for requests, call in list(self._in_flight.items()):
            if call() is None and not requests.ended():  # It might wait for a server for ever.
                requests.fail(Cancelled("the call was dropped"))
            requests.advance(now)
            if requests.idle():
                del self._in_flight[requests]


class Call:
    """A dispatch in flight, or its result."""

    def __init__(self, dispatcher: Dispatcher, batch: Batch, requests: Requests) -> None:
        self._dispatcher = dispatcher
        self._batch = batch
        self._requests = requests
        self._combining = threading.Lock()
        self._result: TensorLike = None

    @property
    def servers(self) -> tuple[int, ...]:
        """The ranks of the servers whose answers have been taken, ascending."""
        return tuple(sorted(self._requests.servers))

    def done(self) -> bool:
        """Whether the call has ended, well or badly. It does not wait."""
        return self._dispatcher._poll((self,))[0] is self

    def wait(self, timeout: float | None = None) -> TensorLike:
        """Returns what `dispatch` would have, or raises its error. It may be repeated.

        If `timeout` passes first, or the wait is interrupted, the call goes on.
        """
        self._dispatcher._first_to_end((self,), timeout)
        if self._requests.error:
            raise self._requests.error
        with self._combining:
            if self._result is None:
                self._result = self._batch.combine()
                self._batch.release()
        return self._result

    def cancel(self) -> None:
        """Ends the call, unless it has ended. `wait` then raises Cancelled."""
        with self._dispatcher._lock:
            if self._requests.ended():
                return
            self._requests.fail(Cancelled("the dispatch was cancelled"))
            ops = self._requests.ops()
        for op in ops:  # Without the lock, since this can wait for a frozen server.
            op.cancel()

    def __await__(self) -> Generator[Any, None, TensorLike]:
        """Like `wait`, for asyncio. Cancelling the task cancels the call."""
        return self._wait_async().__await__()

    async def _wait_async(self) -> TensorLike:
        import asyncio  # It is slow to import, and loaded already if this runs.

        from .._awaiting import end_of_any

        try:
            while True:
                ended, ops, seconds = self._dispatcher._poll((self,))
                if ended:
                    return self.wait()
                await end_of_any(ops, seconds)
        except asyncio.CancelledError:
            await asyncio.to_thread(self.cancel)
            raise
