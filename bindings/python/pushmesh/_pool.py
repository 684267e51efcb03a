"""A worker's view of the servers that come and go."""

from collections.abc import Iterable
from functools import partial

from . import _native
from ._adapt import in_order
from ._member import Member
from ._op import CompletionQueue, Op, submit
from ._types import OpOptions


def _ranks(op: "_native.Handle") -> tuple[int, ...]:
    return tuple(_native.result_rows(op))


class ServerPool(Member):
    """The part of a worker that knows which servers are live."""

    @property
    def server_ranks(self) -> tuple[int, ...]:
        """The ranks of the live servers, ascending. A server that drains is not live."""
        return tuple(_native.worker_server_ranks(self._handle, self.num_servers))

    def server_incarnation(self, rank: int) -> int | None:
        """A number that differs for each server that has had `rank`; None unless one is live."""
        return _native.worker_server_incarnation(self._handle, rank) or None

    def watch_servers(
        self, known: Iterable[int] | None = None, *, timeout: float | None = None
    ) -> tuple[int, ...]:
        """Waits until `server_ranks` is not `known`, and returns it.

        Pass the last result as `known`, and no change is missed. The default is the present ranks.
        Without `timeout` it waits for as long as it takes.
        """
        options = (_native.OP_WILL_WAIT, 0, timeout, 0, None, None, None)
        return _ranks(self._start_watch(known, options))

    def watch_servers_async(
        self,
        known: Iterable[int] | None = None,
        *,
        timeout: float | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[tuple[int, ...]]:
        """Like `watch_servers`, but returns at once."""
        start = partial(self._start_watch, known)
        return submit(self, start, (0, 0, timeout, 0, None, None, None), _ranks, queue)

    def _start_watch(self, known: Iterable[int] | None, options: OpOptions) -> "_native.Handle":
        if isinstance(known, set | frozenset):
            known = list(known)
        ranks = self.server_ranks if known is None else in_order(known, "known")
        return _native.worker_watch_servers(self._handle, ranks, options)
