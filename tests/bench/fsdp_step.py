"""Times an FSDP2 training step on the pushmesh backend and on Gloo, and compares their losses.

    netlab.sh HOSTS RATE python fsdp_step.py --per-host 4

The batch is tiny, so that a step is mostly two allgathers and one reduce_scatter of the model.
"""

import argparse
import json
import math
import os
import statistics
import time
from pathlib import Path

import torch
import torch._dynamo  # Once for a host, or each worker would import it at its first step.
import torch.distributed as dist
from gloo_peer import take_largest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

BACKENDS = ("pushmesh", "gloo")
#: 16 MiB of parameters.
LAYERS, WIDTH = 4, 1024
BATCH = 2
WARM_UP = 2


def train(steps: int) -> dict[str, list[float]]:
    """Returns the slowest worker's microseconds and the mean loss of each step."""
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)]
    for layer in layers:
        torch.nn.init.normal_(layer.weight, std=WIDTH**-0.5)
        fully_shard(layer, mesh=mesh)
    model = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))
    fully_shard(model, mesh=mesh)
    # Each step takes much off the loss, so that a wrong gradient shows in the next.
    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    torch.manual_seed(1 + dist.get_rank())
    inputs, targets = torch.randn(2, BATCH, WIDTH)
    times, losses = [], torch.empty(steps)
    for step in range(steps):
        take_largest([0])
        start = time.perf_counter_ns()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter_ns() - start)
        losses[step] = loss.detach() / dist.get_world_size()
    dist.all_reduce(losses)
    return {"us": [each / 1e3 for each in take_largest(times)], "losses": losses.tolist()}


def work(local_rank: int, backend: str, folder: Path, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    rank = int(os.environ["NETLAB_HOST"]) * arguments.per_host + local_rank
    workers = int(os.environ["NETLAB_HOSTS"]) * arguments.per_host
    meeting = f"file://{folder}/{backend}.meeting"
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=workers)
    result = train(WARM_UP + arguments.iterations)
    dist.destroy_process_group()
    if rank == 0:
        (folder / backend).write_text(json.dumps(result))


def report(folder: Path) -> None:
    results = {backend: json.loads((folder / backend).read_text()) for backend in BACKENDS}
    ours, gloo = (results[backend]["losses"] for backend in BACKENDS)
    if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, gloo, strict=True)):
        raise SystemExit(f"the losses are {ours} on Pushmesh, but {gloo} on Gloo")
    for backend, result in results.items():
        median = statistics.median_low(result["us"][WARM_UP:])
        print(json.dumps({"kind": backend, "p50_us": median, "losses": result["losses"]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-host", type=int, default=1, help="workers")
    parser.add_argument("--iterations", type=int, default=3)
    arguments = parser.parse_args()
    if "NETLAB_HOST" not in os.environ:
        parser.error("it runs on the hosts of netlab.sh")
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    folder = Path(os.environ["NETLAB_FOLDER"])
    for backend in BACKENDS:
        torch.multiprocessing.start_processes(
            work, (backend, folder, arguments), nprocs=arguments.per_host, start_method="fork"
        )
    if os.environ["NETLAB_HOST"] == "0":
        report(folder)


if __name__ == "__main__":
    main()
