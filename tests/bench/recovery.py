"""Times how long DDP pauses when one of 4 ranks is killed, for each rank as the victim.

A figure is the time from SIGKILL until every rank that is left has finished a step, as the median
over the rounds. With reconfiguration, this process is the coordinator: it sees the victim end and
tells the others, which reconfigure, take rank 0's parameters and step. torchrun starts all four
again, and they load no checkpoint. Gloo's row needs torch 2.14. A missed target is no failure.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import results
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

RANKS = 4
TARGET_SECONDS = 0.1
WARM_STEPS = 20
#: Of each call. A rank of Gloo that waits for a living one needs all of it, even after `abort`.
TIMEOUT = timedelta(seconds=5)
PATIENCE = timedelta(minutes=5)
HAS_RECONFIGURE = hasattr(dist, "_reconfigure")


class Trial(NamedTuple):
    step: float
    pause: float


class Training:
    """A million parameters."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        layers = [each for _ in range(4) for each in (torch.nn.Linear(512, 512), torch.nn.Tanh())]
        self.model = DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self) -> float:
        began = time.monotonic()
        self.optimizer.zero_grad()
        self.model(torch.randn(16, 512)).square().mean().backward()
        self.optimizer.step()
        return time.monotonic() - began

    def warm_up(self) -> float:
        return statistics.median(self.step() for _ in range(WARM_STEPS))

    def resume(self) -> None:
        """The failed step may have succeeded on some ranks."""
        self.model._update_process_group(dist.group.WORLD)
        dist.broadcast(flat := parameters_to_vector(self.model.parameters()).detach(), 0)
        vector_to_parameters(flat, self.model.parameters())

    def checksum(self) -> float:
        return float(parameters_to_vector(self.model.parameters()).detach().double().sum())


def reconfigure(uuid: int, handles: list[str]) -> None:
    if HAS_RECONFIGURE:
        dist._reconfigure(uuid, handles, timeout=PATIENCE).wait()
    else:
        from pushmesh.torch import ReconfigureOptions

        dist.group.WORLD.reconfigure(ReconfigureOptions(uuid, handles, PATIENCE)).wait()


def member(backend: str, port: int, number: int, coordinator: Connection) -> None:
    store = dist.TCPStore("127.0.0.1", port, timeout=PATIENCE)
    place: dict[str, Any] = {"rank": 0, "world_size": 1}
    if HAS_RECONFIGURE:
        place = {"rank": number, "world_size": number + 1, "enable_reconfigure": True}
    dist.init_process_group(backend, store=store, timeout=TIMEOUT, **place)
    group = dist.group.WORLD
    torch.optim.SGD([torch.zeros(1)])  # The first one imports for longer than TIMEOUT allows.
    while True:
        coordinator.send(group.get_reconfigure_handle())
        reconfigure(*coordinator.recv())
        training = Training()
        coordinator.send((training.warm_up(), group.get_reconfigure_handle()))
        with contextlib.suppress(RuntimeError):
            while True:
                training.step()
        reconfigure(*coordinator.recv())
        training.resume()
        training.step()
        coordinator.send((time.monotonic(), training.checksum()))


def receive(connection: Connection) -> Any:
    if not connection.poll(PATIENCE.total_seconds()):
        raise SystemExit("a rank has not answered")
    return connection.recv()


def by_reconfiguring(backend: str, victims: list[int]) -> Iterator[Trial]:
    """A new process takes the victim's place before the next trial."""
    spawn, numbers = multiprocessing.get_context("spawn"), itertools.count()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    members: list[tuple[Any, Connection]] = []

    def tell(handles: list[str]) -> list[Any]:
        uuid = next(numbers)
        for _, connection in members:
            connection.send((uuid, handles))
        return [receive(connection) for _, connection in members]

    try:
        for victim in victims:
            while len(members) < RANKS:
                ours, theirs = spawn.Pipe()
                arguments = backend, store.port, next(numbers), theirs
                members.append((spawn.Process(target=member, args=arguments), ours))
                members[-1][0].start()
                theirs.close()
            steps, handles = zip(*tell([receive(each) for _, each in members]), strict=True)
            time.sleep(random.uniform(0, 3 * max(steps)))
            process, _ = members.pop(victim)
            killed = time.monotonic()
            process.kill()
            process.join()
            ends, checksums = zip(*tell([*handles[:victim], *handles[victim + 1 :]]), strict=True)
            if len(set(checksums)) != 1:
                raise SystemExit(f"the ranks' parameters differ on {backend}: {checksums}")
            yield Trial(statistics.median(steps), max(ends) - killed)
    finally:
        for process, _ in members:
            process.kill()
            process.join()


def under_torchrun() -> None:
    dist.init_process_group("pushmesh")
    training = Training()
    training.step()
    first = time.monotonic()
    os.write(1, f"{dist.get_rank()} {os.getpid()} {first} {training.warm_up()}\n".encode())
    while True:
        training.step()


def by_restarting(victims: list[int]) -> Iterator[Trial]:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={RANKS}", f"--max-restarts={len(victims)}", __file__, "--worker"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as torchrun:

        def reports() -> list[list[float]]:
            assert torchrun.stdout
            lines = [torchrun.stdout.readline().split() for _ in range(RANKS)]
            if not all(lines):
                raise SystemExit(f"this has ended early: {' '.join(command)}")
            return sorted([*map(float, line)] for line in lines)

        try:
            ranks = reports()
            for victim in victims:
                killed = time.monotonic()
                os.kill(int(ranks[victim][1]), signal.SIGKILL)
                _, _, firsts, steps = zip(*(ranks := reports()), strict=True)
                yield Trial(statistics.median(steps), max(firsts) - killed)
        finally:
            torchrun.terminate()


ROUTES: dict[str, Callable[[list[int]], Iterator[Trial]]] = {
    "pushmesh": partial(by_reconfiguring, "pushmesh"),
    "gloo": partial(by_reconfiguring, "gloo"),
    "torchrun": by_restarting,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--rounds", type=int, default=3, help="torchrun has one (default: 3)")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        under_torchrun()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PUSHMESH_INTERFACE="lo")
    os.environ.update(PUSHMESH_LOG_LEVEL="error", TORCH_CPP_LOG_LEVEL="ERROR")
    print(f"From the kill of a rank to the next DDP step, in ms, with torch {torch.__version__}")
    print(f"Calls time out after {TIMEOUT.seconds} s.")
    headings = ["a step", *(f"rank {rank}" for rank in range(RANKS)), "longest"]
    print(" " * 10 + "".join(f"{each:>10}" for each in headings))
    typical = {}
    for route in arguments.routes:
        if route == "gloo" and not HAS_RECONFIGURE:
            print(f"{route:10}needs torch 2.14")
            continue
        rounds = 1 if route == "torchrun" else arguments.rounds
        steps, pauses = zip(*ROUTES[route]([*range(RANKS)] * rounds), strict=True)
        step = statistics.median(steps)
        medians = [statistics.median(pauses[rank::RANKS]) for rank in range(RANKS)]
        typical[route] = statistics.median(pauses)
        line = f"{route:10}" + "".join(f"{1e3 * s:10.1f}" for s in (step, *medians, max(pauses)))
        if route == "pushmesh":
            verdict = "met" if max(medians) <= step + TARGET_SECONDS else "MISSED"
            line += f"   target {1e3 * (step + TARGET_SECONDS):.1f}: {verdict}"
        print(line, flush=True)
    if len(typical) == len(ROUTES):
        results.save({"recovery": [typical[route] for route in ROUTES]})


if __name__ == "__main__":
    main()
