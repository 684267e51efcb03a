"""A server, whose sums and tables are the library's, and how a worker reads its clocks."""

import contextlib
import struct
from itertools import pairwise

from .._errors import Finished, Mismatch
from .._native import Reply
from .._op import Op
from .._server import Server
from .._worker import Worker
from .report import Samples

_TOTALS = struct.Struct("<QQ")


def serve() -> None:
    with Server() as server, contextlib.suppress(Finished):
        request = server.receive()
        while True:
            totals = _TOTALS.pack(server.straggler_ns, server.summation_ns)
            request = server.respond_and_receive(request, meta=totals)


class ServerTimes:
    """Readings of all servers' running totals."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._servers = range(worker.num_servers)
        self._readings: list[Op[dict[int, Reply]]] = []

    def take_reading(self) -> None:
        """It waits only for the reading before, so that none is late by more than a step."""
        if self._readings:
            self._readings[-1].wait()
        if self._servers:
            requests = dict.fromkeys(self._servers, (None, None))
            self._readings.append(self._worker.push_pull_many_async(requests))

    def between_readings(self) -> list[Samples]:
        return [self._differences(server) for server in self._servers]

    def _differences(self, server: int) -> Samples:
        answers = [reading.wait()[server].meta for reading in self._readings]
        if any(len(answer) != _TOTALS.size for answer in answers):
            raise Mismatch(f"server {server} does not run `pushmesh bench train --role server`")
        totals = zip(*map(_TOTALS.unpack, answers), strict=True)
        return {
            name: [(after - before) / 1e6 for before, after in pairwise(values)]
            for name, values in zip(("straggler", "summation"), totals, strict=True)
        }
