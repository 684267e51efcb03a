"""Waiting in asyncio. No thread stands between: the event loop watches a completion queue.

Importing asyncio is slow, so this module is loaded by the first `await`.
"""

import asyncio
import contextlib
import itertools
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from . import _native
from ._callbacks import POLL_CAPACITY
from ._errors import Closed, Timeout, from_slice

if TYPE_CHECKING:
    from ._node import Node
    from ._op import Op

T = TypeVar("T")


def _release(waiter: "asyncio.Future[None] | None") -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


class Bell:
    """A node's queue for one event loop, which watches it only while a task is waiting."""

    def __init__(self, node: "_native.Handle") -> None:
        self.queue = _native.queue_create(node)
        self._descriptor = _native.queue_descriptor(self.queue)
        self._tags = itertools.count()
        self._for_ops: dict[int, asyncio.Future[None]] = {}
        self._for_requests: dict[int, asyncio.Future[None]] = {}

    async def ended(self, op: "_native.Handle") -> None:
        tag = next(self._tags)
        _native.queue_watch(self.queue, op, tag)
        await self._wait(self._for_ops, tag, math.inf)

    async def woken(self, deadline: float) -> None:
        await self._wait(self._for_requests, next(self._tags), deadline)

    async def _wait(
        self, waiters: dict[int, "asyncio.Future[None]"], tag: int, deadline: float
    ) -> None:
        loop = asyncio.get_running_loop()
        if not self._for_ops and not self._for_requests:
            loop.add_reader(self._descriptor, self._ring)
        waiter = waiters[tag] = loop.create_future()
        timer = loop.call_at(deadline, _release, waiter) if deadline < math.inf else None
        try:
            await waiter
        finally:
            if timer:
                timer.cancel()
            del waiters[tag]
            if not self._for_ops and not self._for_requests:
                loop.remove_reader(self._descriptor)

    def _ring(self) -> None:
        try:
            tags = _native.queue_poll(self.queue, 0, POLL_CAPACITY)
        except Closed:
            tags = list(self._for_ops)
        for tag in tags:
            _release(self._for_ops.get(tag))
        for waiter in self._for_requests.values():
            _release(waiter)


def _bell(node: "Node") -> Bell:
    loop = asyncio.get_running_loop()
    bell = node._bells.get(loop)
    if bell is None:
        bell = node._bells[loop] = Bell(node._handle)
    return bell


async def end_of(op: "Op[T]") -> None:
    """Waits for an operation. If the task is cancelled, it first gets the tensors back."""
    try:
        bell = _bell(op._node)
    except Closed:
        return  # Which is ending the operation.
    try:
        await bell.ended(op._handle)
    except asyncio.CancelledError:
        # A peer may take up to `cancel_timeout` to let go, for which the loop must not stall.
        cancelling = threading.Thread(target=op.cancel, name="pushmesh cancel", daemon=True)
        cancelling.start()
        while not op.done():
            with contextlib.suppress(asyncio.CancelledError):
                await bell.ended(op._handle)
        cancelling.join()  # Or it might cancel the next start of a prepared operation.
        raise


async def end_of_any(ops: "list[Op[T]]", timeout: float) -> None:
    """Waits until one of a node's operations has ended, or for `timeout`. It cancels none."""
    try:
        bell = _bell(ops[0]._node)
    except Closed:
        return
    waits = [asyncio.ensure_future(bell.ended(op._handle)) for op in ops]
    try:
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


async def taken(node: "Node", take: Callable[["_native.Handle"], T], timeout: float | None) -> T:
    """Repeats `take(queue)`, which does not wait, but has the queue woken if it times out.

    Nothing is awaited once it has succeeded, so a task that is cancelled has taken nothing.
    """
    now = asyncio.get_running_loop().time
    seconds = _native.seconds(timeout)
    deadline = math.inf if seconds < 0 else now() + seconds
    bell = _bell(node)
    while True:
        try:
            return take(bell.queue)
        except Timeout as error:
            if now() >= deadline:
                raise from_slice(str(error).encode(), seconds) from None
        await bell.woken(deadline)
