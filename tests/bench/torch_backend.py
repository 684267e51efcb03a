"""Times torch.distributed's calls on Pushmesh and on Gloo, between two processes on one host.

Every round runs each backend in new processes, so that a change in the machine's speed hits them
alike. A figure is the median over the rounds. The step_* rows are those of torch_netlab.py, and
have one round. A missed target is reported, and is no failure.
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import results
import torch
import torch.distributed as dist
import torch_netlab

from programs import netlab_obstacle, two_cores

BACKENDS = ("pushmesh", "gloo")
MIB = 2**20


def exchange(size: int, turns: int) -> list[int]:
    """Rank 0 sends `size` bytes, and gets 8 back."""
    push, pull = torch.zeros(size // 8, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    first, times = dist.get_rank() == 0, []
    for turn in range(1, turns + 1):
        (push if first else pull).fill_(turn)
        if size > MIB:
            dist.barrier()
        start = time.perf_counter_ns()
        if first:
            dist.send(push, 1)
            dist.recv(pull, 1)
        else:
            dist.recv(push, 0)
            dist.send(pull, 0)
        times.append(time.perf_counter_ns() - start)
        check(pull if first else push, turn)
    return times


def allreduce(size: int, turns: int) -> list[int]:
    tensor, times = torch.empty(size // 4), []
    for turn in range(turns):
        tensor.fill_(turn + dist.get_rank())
        dist.barrier()
        start = time.perf_counter_ns()
        dist.all_reduce(tensor)
        times.append(time.perf_counter_ns() - start)
        check(tensor, 2 * turn + 1)
    return times


def check(tensor: torch.Tensor, expected: int) -> None:
    values = [tensor.item()] if len(tensor) == 1 else [each.item() for each in tensor.aminmax()]
    if any(value != expected for value in values):
        raise SystemExit(f"expected {expected} everywhere, but found {values}")


class Row(NamedTuple):
    run: Callable[[], list[int]]
    target: float


ROWS = {
    "small": Row(partial(exchange, 8, 1000), 0.12),
    "bulk": Row(partial(exchange, 64 * MIB, 8), 0.55),
    "allreduce_4k": Row(partial(allreduce, 4096, 200), 0.1),
    "allreduce_25m": Row(partial(allreduce, 25 * MIB, 12), 0.4),
}


def work(rank: int, backend: str, port: int, names: list[str], parent: Connection) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    runs = [ROWS[name].run() for name in names]
    if rank == 0:
        parent.send([statistics.median(times[1 + len(times) // 10 :]) / 1e3 for times in runs])
    dist.barrier()
    dist.destroy_process_group()


def measure(backend: str, names: list[str]) -> list[float]:
    """Returns each row's median, in microseconds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    reader, writer = multiprocessing.Pipe(duplex=False)
    shared = (backend, port, names, writer)
    torch.multiprocessing.start_processes(work, shared, nprocs=2, start_method="fork")
    return list(reader.recv())


def report(name: str, medians: dict[str, list[float]], as_json: bool) -> str:
    ours, gloo = (statistics.median(medians[backend]) for backend in BACKENDS)
    ratios = [a / b for a, b in zip(medians["pushmesh"], medians["gloo"], strict=True)]
    results.save({name: [ours, gloo]})
    ratio, target = ours / gloo, ROWS[name].target
    if as_json:
        return json.dumps({"row": name, "p50_us": ours, "gloo_p50_us": gloo, "ratio": ratio})
    verdict = f"<= {target:<5} {'met' if ratio <= target else 'MISSED'}"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return line(name, f"{ours:.1f}", f"{gloo:.1f}", f"{ratio:.2f}", spread, verdict)


def line(*cells: str) -> str:
    return "{:<14} {:>12} {:>10} {:>6} {:>13}  {}".format(*cells).rstrip()


def compare_on_one_host(names: list[str], rounds: int, as_json: bool) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    medians: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
    for index in range(rounds):
        for backend in BACKENDS[:: 1 if index % 2 == 0 else -1]:
            for name, median in zip(names, measure(backend, names), strict=True):
                medians[name][backend].append(median)
    if not as_json:
        print(line("row", "Pushmesh, us", "Gloo, us", "ratio", "by round", "target"))
    for name in names:
        print(report(name, medians[name], as_json), flush=True)


def compare_on_netlab(names: list[str], as_json: bool) -> None:
    if obstacle := netlab_obstacle():
        for name in names:
            skipped = {"row": name, "not_run": obstacle}
            print(json.dumps(skipped) if as_json else f"{name} NOT RUN: {obstacle}")
        return
    if not as_json:
        print(torch_netlab.HEADING)
    for name in names:
        for each in torch_netlab.measure(name):
            print(json.dumps(each) if as_json else torch_netlab.describe(each), flush=True)


def main() -> None:
    known = [*ROWS, *torch_netlab.ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(known)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(known):
        parser.error(f"there is no row {unknown.pop()!r}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.sched_setaffinity(0, two_cores())

    names = dict.fromkeys(arguments.rows or known)
    if local := [name for name in names if name in ROWS]:
        compare_on_one_host(local, arguments.rounds, arguments.json)
    if networked := [name for name in names if name not in ROWS]:
        compare_on_netlab(networked, arguments.json)


if __name__ == "__main__":
    main()
