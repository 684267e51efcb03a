"""One call's requests: a server for each expert, and another if that one fails or is late."""

import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._errors import Error, PeerLost
from .._native import Reply
from .._op import Op
from .._worker import Worker
from ._batch import Batch, Share
from ._hedging import Hedging
from ._messages import RUN_EXPERTS
from ._placement import KnownServer, Placement

_numbers = itertools.count(1)


@dataclass(slots=True)
class _Sent:
    server: KnownServer
    share: Share
    started: float
    due: float
    overdue: bool = False


class Requests:
    """It is not thread-safe, and never blocks.

    All rows of one expert go to one server, so the expert sees the same batch wherever it runs.
    """

    def __init__(
        self, worker: Worker, placement: Placement, hedging: Hedging, batch: Batch
    ) -> None:
        self._worker = worker
        self._placement = placement
        self._hedging = hedging
        self._batch = batch
        self._unanswered = set(batch.positions)
        self._unsent = set(batch.positions)
        self._hedged: set[int] = set()
        self._sent: dict[Op[Reply], _Sent] = {}
        self._failures: dict[KnownServer, Error] = {}
        self._deadline = math.inf  # Of the wait for a server that has the unsent experts.
        self.servers: set[int] = set()
        self.error: Exception | None = None

    def ended(self) -> bool:
        return not self._unanswered

    def idle(self) -> bool:
        """A request that was overtaken runs on, since cancelling can wait for a frozen server."""
        return not self._unanswered and not self._sent

    def ops(self) -> list[Op[Any]]:
        """When one of these ends, `advance` has something to do."""
        return [*self._sent, *self._placement.ops()] if self._unsent else [*self._sent]

    def next_time(self) -> float:
        """When `advance` or `limit_wait` has something to do, if no operation ends."""
        return min([self._deadline, *(s.due for s in self._sent.values() if not s.overdue)])

    def advance(self, now: float) -> None:
        """Takes the answers that have come, and sends whatever has a server to go to."""
        try:
            for op, sent in list(self._sent.items()):
                if op.done():
                    self._take_answer(op, sent, now)
                elif now >= sent.due:
                    self._hedge(sent)
            if self._unsent:
                self._send(self._unsent, self._untried)
        except Exception as error:  # Such as a full GPU. The caller may be another call's.
            if self._unanswered:
                self.fail(error)

    def limit_wait(self, seconds: float, now: float) -> None:
        """Fails if some expert has had no server for `seconds` since this first found so."""
        self._deadline = min(self._deadline, now + seconds) if self._unsent else math.inf
        if now >= self._deadline:
            self.fail(self._no_server(seconds))

    def fail(self, error: Exception) -> None:
        """Ends the call. The requests in flight run on."""
        self.error = error
        self._unanswered.clear()
        self._unsent.clear()
        self._batch.release()

    def _forget(self, op: Op[Reply]) -> None:
        sent = self._sent.pop(op)
        sent.server.load -= sent.share.size
        sent.server.overdue -= sent.overdue

    def _take_answer(self, op: Op[Reply], sent: _Sent, now: float) -> None:
        wanted = self._unanswered.intersection(sent.share.experts)
        try:
            op.wait()
        except Error as error:
            # Its traceback would keep this call's tensors until the next garbage collection.
            self._failures[sent.server] = error.with_traceback(None)
            others = (other.share.experts for other in self._sent.values() if other is not sent)
            self._unsent |= wanted.difference(*others)
            self._hedged -= wanted
            self._forget(op)
            self._placement.read_servers()
            return
        if wanted:
            self._batch.accept(sent.share)
            self._hedging.record(sent.share.size, now - sent.started)
            self.servers.add(sent.server.rank)
            self._unanswered -= wanted
        self._forget(op)

    def _hedge(self, sent: _Sent) -> None:
        """Two servers at most have an expert's rows at once, so a slow pool is not swamped."""
        if not sent.overdue:
            sent.overdue = True
            sent.server.overdue += 1
        waiting = self._unanswered.intersection(sent.share.experts) - self._hedged
        if experts := [expert for expert in waiting if self._punctual(expert)]:
            self._hedged.update(experts)
            self._send(experts, self._punctual)

    def _send(self, experts: Iterable[int], candidates: Callable[[int], list[KnownServer]]) -> None:
        assignments = self._assign(experts, candidates)
        if not assignments:
            return
        with self._batch.stream:
            shares = self._batch.divide(assignments.values())
            for server, share in zip(assignments, shares, strict=True):
                op = self._worker.push_pull_async(
                    [share.push], [share.pull], server.rank, share.meta, tag=RUN_EXPERTS
                )
                now = time.monotonic()
                self._sent[op] = _Sent(server, share, now, now + self._hedging.delay(share.size))
                self._unsent.difference_update(share.experts)
                server.load += share.size
                server.last_used = next(_numbers)

    def _assign(
        self, experts: Iterable[int], candidates: Callable[[int], list[KnownServer]]
    ) -> dict[KnownServer, list[int]]:
        """Gives each expert to the least busy of its candidates, or of equals the least recent."""
        assignments: dict[KnownServer, list[int]] = {}
        busyness = {s: [s.overdue, s.load, s.last_used] for s in self._placement.servers.values()}
        sizes = [(len(self._batch.positions[expert]), expert) for expert in experts]
        for size, expert in sorted(sizes, reverse=True):  # The small ones then even out the load.
            if servers := candidates(expert):
                server = min(servers, key=busyness.__getitem__)
                busyness[server][1] += size
                assignments.setdefault(server, []).append(expert)
        return assignments

    def _punctual(self, expert: int) -> list[KnownServer]:
        holders = self._placement.holders.get((self._batch.layer, expert), [])
        return [server for server in holders if not server.overdue and server not in self._failures]

    def _untried(self, expert: int) -> list[KnownServer]:
        """Its live servers that have not failed this call. If all refused it, that is raised."""
        holders = self._placement.holders.get((self._batch.layer, expert), [])
        if not self._failures:
            return holders
        untried = [server for server in holders if server not in self._failures]
        if not untried:
            for server in holders:
                if not isinstance(self._failures[server], PeerLost):
                    raise self._failures[server]
        return untried

    def _no_server(self, seconds: float) -> PeerLost:
        layer, servers = self._batch.layer, self._placement.servers.values()
        missing = sorted(self._unsent)
        message = (
            f"no live server has expert{'s' * (len(missing) > 1)} {str(missing)[1:-1]} of layer "
            f"{layer}, and none came within {seconds:g} s (server_timeout); "
            f"the live servers are {[server.rank for server in servers]}"
        )
        if unlisted := [server.rank for server in servers if server.listing]:
            message += f", of which {unlisted} have yet to call serve()"
        error = PeerLost(message)
        error.role = "server"
        for server, failure in self._failures.items():
            if any((layer, expert) in server.experts for expert in missing):
                error.rank, error.__cause__ = server.rank, failure
        return error
