"""The parameter store beside a server on torch.distributed.rpc: memory, speed, and scaling.

Each side has one worker and one server on this host, and is called from Python with torch tensors.
A round pulls 4,096 random rows of 64 floats, and then pushes SGD gradients for them.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from rpc_peer import BATCH, LEARNING_RATE, WIDTH, measure

import pushmesh

FILL_BATCH = 16384


def resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+) kB", status)[0]) * 1024


@contextlib.contextmanager
def job(rows: int) -> Iterator[tuple[pushmesh.Worker, int]]:
    """Gives a worker, and the process id of its server."""
    options = {"workers": "1", "servers": "1", "memory_limit": str(8 * rows * WIDTH + 2**30)}
    with pushmesh.Scheduler(scheduler="127.0.0.1:0", **options) as scheduler:
        options["scheduler"] = scheduler.address
        variables = {f"PUSHMESH_{name.upper()}": value for name, value in options.items()}
        command = [sys.executable, "-m", "pushmesh", "server"]
        with (
            subprocess.Popen(command, env=os.environ | variables) as server,
            pushmesh.Worker(**options) as worker,
        ):
            yield worker, server.pid


def ours(rows: int, seconds: float) -> tuple[float, int]:
    """Returns a round's median microseconds, and all the memory of the server's process."""
    with job(rows) as (worker, server):
        table = worker.table("rows", WIDTH, update="sgd", lr=LEARNING_RATE)
        for keys in torch.arange(rows).split(FILL_BATCH):
            table.assign(keys, table.pull(keys))
        if table.stats().rows != rows:
            sys.exit(f"the table has {table.stats().rows} rows, not {rows}")
        # As from the peer, each pull gives a new tensor.
        median = measure(
            rows, seconds, lambda keys: table.pull(keys, out=torch.empty(BATCH, WIDTH)), table.push
        )
        return median, resident_bytes(server)


def theirs(rows: int, seconds: float) -> float:
    peer = Path(__file__).with_name("rpc_peer.py")
    command = [sys.executable, str(peer), f"--rows={rows}", f"--seconds={seconds}"]
    return float(json.loads(subprocess.check_output(command))["p50_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="the larger table's size")
    parser.add_argument("--seconds", type=float, default=3, help="how long to measure each case")
    arguments = parser.parse_args()
    if arguments.rows < 10:
        parser.error("--rows must be at least 10")
    large, small, seconds = arguments.rows, arguments.rows // 10, arguments.seconds

    at_small, _ = ours(small, seconds)
    at_large, memory = ours(large, seconds)
    peer = theirs(large, seconds)
    own_size = large * WIDTH * 4
    print(
        f"memory:  {memory / own_size:.2f} times that of {large:,} rows (target: at most 1.25): "
        f"{memory / 2**20:,.0f} MiB in the server's process, for {own_size / 2**20:,.0f} MiB\n"
        f"speed:   {peer / at_large:.2f} times that of torch.distributed.rpc (target: at least 4): "
        f"{at_large:,.0f} us a round, against {peer:,.0f} us\n"
        f"scaling: {at_large / at_small:.2f} times the time at {small:,} rows (target: at most 2): "
        f"{at_large * 1000 / BATCH:.0f} ns a row, against {at_small * 1000 / BATCH:.0f} ns"
    )


if __name__ == "__main__":
    main()
