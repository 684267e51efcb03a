"""A collective of float32 by torch.distributed on Gloo, timed as `pushmesh bench` does.

On a host of netlab.sh it starts that host's workers. Elsewhere it starts all, on loopback.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

COLLECTIVES = ("allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall")
PERIOD = 4099


def resnet50() -> list[int]:
    """The elements of each parameter, in forward order."""

    def normalized(inputs: int, outputs: int, kernel: int) -> list[int]:
        return [outputs * inputs * kernel**2, outputs, outputs]

    counts, channels = normalized(3, 64, 7), 64
    for narrow, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        wide = 4 * narrow
        for block in range(blocks):
            counts += normalized(channels, narrow, 1) + normalized(narrow, narrow, 3)
            counts += normalized(narrow, wide, 1)
            if block == 0:
                counts += normalized(channels, wide, 1)
            channels = wide
    return [*counts, 1000 * channels, 1000]


def take_largest(values: list[int]) -> list[int]:
    tensor = torch.tensor(values)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return [int(value) for value in tensor]


def timed(call: Callable[[], object]) -> int:
    take_largest([0])
    start = time.perf_counter_ns()
    call()
    took = time.perf_counter_ns() - start
    take_largest([0])
    return took


def measure_allreduce(counts: list[int], rounds: int) -> list[int]:
    """Returns the slowest worker's nanoseconds in each round."""
    rank, workers, total = dist.get_rank(), dist.get_world_size(), sum(counts)
    # Rows of one period, so that filling and checking need no second copy.
    rows = torch.empty(-(-total // PERIOD), PERIOD)
    tensors = rows.view(-1)[:total].split(counts)[::-1]

    def add_up() -> None:
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()

    times = []
    for turn in range(rounds):
        base = torch.arange(PERIOD, dtype=torch.float32) + turn
        rows.copy_(base + rank)
        times.append(timed(add_up))
        sums = workers * base + sum(range(workers))
        last = total - (len(rows) - 1) * PERIOD
        if not (rows[:-1].equal(sums.expand_as(rows[:-1])) and rows[-1, :last].equal(sums[:last])):
            raise SystemExit(f"wrong sum in round {turn}")
    return take_largest(times)


def measure_other(name: str, count: int, rounds: int) -> list[int]:
    """Likewise. Each worker starts from the same numbers, plus its rank."""
    rank, workers = dist.get_rank(), dist.get_world_size()
    base = (torch.arange(count - count % workers) % PERIOD).float().view(workers, -1)
    ranks = torch.arange(workers).view(-1, 1)
    whole, piece = torch.empty_like(base), torch.empty_like(base[0])
    times = []
    for turn in range(rounds):
        base += 1
        own = base + rank
        if name == "allgather":
            call = partial(dist.all_gather_single, whole.view(-1), own[rank])
            result, expected = whole, base + ranks
        elif name == "reduce_scatter":
            call = partial(dist.reduce_scatter_single, piece, own.view(-1))
            result, expected = piece, workers * base[rank] + ranks.sum()
        elif name == "broadcast":
            call = partial(dist.broadcast, own, 0)
            result, expected = own, base
        else:
            call = partial(dist.all_to_all_single, whole, own)
            result, expected = whole, base[rank] + ranks
        times.append(timed(call))
        if not result.equal(expected):
            raise SystemExit(f"wrong result in round {turn}")
    return take_largest(times)


def work(local_rank: int, folder: str, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    rank = int(os.getenv("NETLAB_HOST", "0")) * arguments.per_host + local_rank
    workers = int(os.getenv("NETLAB_HOSTS", "1")) * arguments.per_host
    meeting = f"file://{folder}/meeting"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=workers)
    counts = resnet50() if arguments.preset else [arguments.size // 4]
    warm_up = 1 + arguments.iterations // 10
    if arguments.collective == "allreduce":
        times = measure_allreduce(counts, warm_up + arguments.iterations)
    else:
        times = measure_other(arguments.collective, sum(counts), warm_up + arguments.iterations)
    dist.destroy_process_group()
    if rank == 0:
        report = {"peer": "gloo", "size": 4 * sum(counts), "tensors": len(counts)}
        median = statistics.median_low(times[warm_up:])
        print(json.dumps(report | {"p50_us": median / 1e3}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--size", type=int, help="bytes")
    what.add_argument("--preset", choices=["resnet50"])
    parser.add_argument("--collective", choices=COLLECTIVES, default="allreduce")
    parser.add_argument("--iterations", type=int, required=True)
    parser.add_argument("--per-host", type=int, default=1, help="workers")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if "NETLAB_HOST" in os.environ else "lo"
    with tempfile.TemporaryDirectory() as folder:
        shared = (os.getenv("NETLAB_FOLDER", folder), arguments)
        torch.multiprocessing.start_processes(
            work, shared, nprocs=arguments.per_host, start_method="fork"
        )


if __name__ == "__main__":
    main()
