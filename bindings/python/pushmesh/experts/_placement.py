"""Which live servers have which experts, as one worker knows it."""

import contextlib
from dataclasses import dataclass
from typing import Any

from .._errors import Error, Timeout
from .._native import Reply
from .._op import Op
from .._worker import Worker
from ._messages import LIST_EXPERTS, ExpertId, decode_list


@dataclass(eq=False, slots=True)
class KnownServer:
    """One server, from its joining to its leaving. The next at its rank is another."""

    rank: int
    incarnation: int
    #: The request for its experts, until that is answered.
    listing: Op[Reply] | None
    experts: frozenset[ExpertId] = frozenset()
    #: How many outputs it owes this worker.
    load: int = 0
    #: How many of this worker's requests it is late with.
    overdue: int = 0
    #: The number of the last request that it was sent.
    last_used: int = 0


class Placement:
    """It is not thread-safe, never blocks, and learns only when it is polled."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.servers: dict[int, KnownServer] = {}
        self.holders: dict[ExpertId, list[KnownServer]] = {}
        self._watch = worker.watch_servers_async()
        self._unlisted: list[KnownServer] = []
        self.read_servers()

    def ops(self) -> list[Op[Any]]:
        """When one of these ends, `poll` has something to learn."""
        return [self._watch, *(server.listing for server in self._unlisted if server.listing)]

    def poll(self) -> None:
        """Raises if the worker has closed, or has lost its place in the job."""
        if self._watch.done():
            self._watch.wait()
            # The new watch comes first, or a server could be replaced unseen between the two.
            watch = self._worker.watch_servers_async()
            self.read_servers()
            self._watch = watch
        for server in self._unlisted:
            if server.listing and server.listing.done():
                self._read_experts(server, server.listing)

    def read_servers(self) -> None:
        """Forgets the servers that are no longer live, and asks new ones for their experts."""
        live = {}
        for rank in self._worker.server_ranks:
            incarnation, known = self._worker.server_incarnation(rank), self.servers.get(rank)
            if known and known.incarnation == incarnation:
                live[rank] = known
            elif incarnation is not None:
                live[rank] = KnownServer(rank, incarnation, self._ask(rank))
        if live != self.servers:
            self.servers = live
            self._index()

    def close(self) -> None:
        for op in self.ops():
            with contextlib.suppress(Error):
                op.cancel()

    def _ask(self, rank: int) -> Op[Reply]:
        return self._worker.push_pull_async(
            server=rank, tag=LIST_EXPERTS, priority=1, name="list of experts"
        )

    def _read_experts(self, server: KnownServer, listing: Op[Reply]) -> None:
        try:
            server.experts = decode_list(listing.wait().meta)
        except Timeout:  # It may still be loading them.
            server.listing = self._ask(server.rank)
            return
        except Error:  # It has gone, or serves something else.
            pass
        server.listing = None
        self._index()

    def _index(self) -> None:
        holders: dict[ExpertId, list[KnownServer]] = {}
        for server in self.servers.values():
            for expert in server.experts:
                holders.setdefault(expert, []).append(server)
        self.holders = holders
        self._unlisted = [server for server in self.servers.values() if server.listing]
