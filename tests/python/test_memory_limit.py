"""A server's tables, requests and replies together stay within `memory_limit`."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from pushmesh import OutOfMemory, Worker

MIB = 1 << 20
LIMIT = 128 * MIB

SERVER = """
with pushmesh.Server() as server:
    while True:
        try:
            server.receive().respond()
        except pushmesh.OutOfMemory:
            pass
        except pushmesh.Finished:
            break
"""


def peak_memory(pid: int) -> int:
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) << 10


def test_a_server_stays_within_its_limit(job: Any) -> None:
    team = job(1, 1, memory_limit=LIMIT)
    server = team.run(SERVER)
    worker = team.join(Worker)
    data = np.ones(LIMIT + 1, np.uint8)
    worker.push_pull([], [])
    at_rest = peak_memory(server.pid)

    for size in range(LIMIT // 2, LIMIT + 1, LIMIT // 8):
        worker.push_pull([data[:size]], [])
    with pytest.raises(OutOfMemory, match=f"memory_limit is {LIMIT}"):
        worker.push_pull([data], [])

    table = worker.table("t", 256)
    rows = np.ones((1024, 256), np.float32)

    def fill() -> None:
        for first in itertools.count(0, len(rows)):
            table.push(np.arange(first, first + len(rows), dtype=np.uint64), rows)

    with pytest.raises(OutOfMemory, match="in tables"):
        fill()
    with pytest.raises(OutOfMemory, match="tables hold"):
        worker.push_pull([data[: LIMIT // 2]], [])
    worker.push_pull([data[: LIMIT // 16]], [])
    assert (np.from_dlpack(table.pull(np.arange(len(rows), dtype=np.uint64))) == 1).all()
    assert peak_memory(server.pid) - at_rest < LIMIT + LIMIT // 8
