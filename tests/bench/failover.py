"""How long serving pauses when a server of experts is killed, over shared memory and TCP.

One worker dispatches micro-batches to 3 servers, each expert being on two. A server is killed with
SIGKILL, and later replaced. The pause is the longest gap between two finished calls, from the last
one before the kill. Calls are taken in order, so no other call hides the one that had to be sent
again, and each result is checked.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import random
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from multiprocessing.process import BaseProcess

import numpy as np

import pushmesh
from pushmesh.experts import Dispatcher, serve

TARGET_SECONDS = 0.1
SERVERS, EXPERTS, CHOSEN, WIDTH = 3, 32, 8, 1024


def run_server(options: dict[str, str], rank: int, mebibytes: int) -> None:
    _weights = b"w" * (mebibytes << 20)  # The kernel frees these before it closes any connection.
    numbers = [number for number in range(EXPERTS) if number % SERVERS != rank]
    with pushmesh.Server(rank=rank, **options) as server:
        serve(server, {(0, number): partial(np.multiply, number) for number in numbers})


def finishes(dispatcher: Dispatcher, rows: int, depth: int) -> Iterator[float]:
    """Keeps `depth` calls in flight, and yields the time at which each has finished."""
    generator = np.random.default_rng(0)
    x = generator.integers(0, 100, (rows, WIDTH)).astype(np.float32)
    choices = generator.random((rows, EXPERTS)).argsort()[:, :CHOSEN]
    expected = x * choices.sum(1, keepdims=True)
    start = partial(dispatcher.dispatch_async, x, choices, np.ones(choices.shape, np.float32))
    calls = deque(start() for _ in range(depth))
    while True:
        if not np.array_equal(calls.popleft().wait(), expected):
            sys.exit("a call gave a wrong result")
        yield time.perf_counter()
        calls.append(start())


def gaps_for(seconds: float, times: Iterator[float]) -> list[float]:
    gaps: list[float] = []
    for earlier, later in itertools.pairwise(times):
        gaps.append(later - earlier)
        if (seconds := seconds - gaps[-1]) <= 0:
            break
    return gaps


def measure(transport: str, arguments: argparse.Namespace) -> tuple[list[float], list[float]]:
    """Returns the gaps while all servers live, and the longest one around each kill."""
    options = {"workers": "1", "servers": str(SERVERS), "elastic": "1", "transport": transport}
    options["log_level"] = "error"
    with contextlib.ExitStack() as job:
        scheduler = job.enter_context(pushmesh.Scheduler(scheduler="127.0.0.1:0", **options))
        options["scheduler"] = scheduler.address

        def start_server(rank: int) -> BaseProcess:
            spawn = multiprocessing.get_context("spawn")
            server = spawn.Process(target=run_server, args=(options, rank, arguments.memory))
            server.start()
            job.callback(server.kill)
            return server

        servers = [start_server(rank) for rank in range(SERVERS)]
        dispatcher = Dispatcher(job.enter_context(pushmesh.Worker(**options)))
        times = finishes(dispatcher, arguments.rows, arguments.depth)
        usual, pauses = [], []
        for kill in range(arguments.kills):
            rank = kill % SERVERS
            while len(dispatcher.placement) < SERVERS:
                next(times)
            usual += gaps_for(arguments.seconds, times)
            # Another thread kills it, so that the moment is any in a call's life.
            killer = threading.Timer(random.uniform(0.005, 0.01), servers[rank].kill)
            around = [next(times)]
            killer.start()
            while rank in dispatcher.placement:
                around.append(next(times))
            around += itertools.islice(times, 2 * arguments.depth)
            pauses.append(max(later - earlier for earlier, later in itertools.pairwise(around)))
            servers[rank].join()
            if kill + 1 < arguments.kills:
                servers[rank] = start_server(rank)
        return usual, pauses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20, help="for each transport")
    parser.add_argument("--seconds", type=float, default=0.2, help="of serving before each kill")
    parser.add_argument("--rows", type=int, default=16, help=f"of {WIDTH} floats, in a micro-batch")
    parser.add_argument("--depth", type=int, default=3, help="micro-batches in flight")
    parser.add_argument("--memory", type=int, default=1024, help="MiB that each server holds")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) <= 0:
        parser.error("every number must be above 0")
    for transport in ("shm", "tcp"):
        usual, pauses = measure(transport, arguments)
        print(
            f"{transport}: over {len(pauses)} kills, the longest pause {max(pauses) * 1e3:.1f} ms "
            f"(target: at most {TARGET_SECONDS * 1e3:.0f}), the median "
            f"{statistics.median(pauses) * 1e3:.1f} ms; otherwise a call finishes every "
            f"{statistics.mean(usual) * 1e3:.2f} ms, and {max(usual) * 1e3:.1f} ms at most"
        )


if __name__ == "__main__":
    main()
