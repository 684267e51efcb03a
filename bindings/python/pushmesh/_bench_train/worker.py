"""A worker, which trains each model by each trainer."""

import os
import socket
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from .._errors import Mismatch, Unavailable
from .._worker import Worker
from ..torch import allgather_object, broadcast_object, default_worker
from ..torch._meeting import host_towards
from . import models, report
from .arguments import BASELINES, Settings, variable
from .report import Result
from .server import ServerTimes
from .stopwatch import Stopwatch
from .trainers import training


def train(settings: Settings, announce: bool) -> Iterator[Result]:
    """Only worker 0 has results. With `announce`, every worker prints its throughput."""
    with default_worker() as worker:
        _check_agreement(replace(settings, device=settings.device.partition(":")[0]))
        runs = settings.runs(worker.num_servers)
        device = _choose_device(settings.device, worker.rank)
        if any(trainer in BASELINES for _, trainer in runs):
            place = {"rank": worker.rank, "world_size": worker.num_workers}
            dist.init_process_group("pushmesh", store=_make_store(worker), **place)
        else:
            dist.init_process_group("pushmesh", "pushmesh://")
        for model, trainer in runs:
            if result := _measure(worker, device, settings, model, trainer, announce):
                yield result
        worker.barrier()
        dist.destroy_process_group()


def _check_agreement(settings: Settings) -> None:
    first, *others = (repr(each) for each in allgather_object(settings))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise Mismatch(f"worker 0 was started with {first}, and worker {rank} with {other}")


def _choose_device(name: str, rank: int) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise Unavailable(f"there is no device {name}: torch finds {count} GPUs")
        device = torch.device("cuda", rank % count if device.index is None else device.index)
        torch.cuda.set_device(device)
    return device


def _make_store(worker: Worker) -> dist.Store:
    """Where Gloo and NCCL meet. They use the job's network interface, if that has been named."""
    if (interface := variable("interface")) in {name for _, name in socket.if_nameindex()}:
        for library in BASELINES:
            os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", str(interface))
    if worker.rank != 0:
        return dist.TCPStore(*broadcast_object(("", 0)))
    scheduler = str(variable("scheduler")).rpartition(":")[0]
    host = host_towards(scheduler.strip("[]")).strip("[]")
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    broadcast_object((host, store.port))
    return store


def _measure(
    worker: Worker,
    device: torch.device,
    settings: Settings,
    name: str,
    trainer: str,
    announce: bool,
) -> Result | None:
    torch.manual_seed(0)
    model = models.BY_NAME[name](settings.shrink).to(device)
    size = sum(parameter.numel() for parameter in model.parameters())
    torch.manual_seed(1 + worker.rank)
    batch = [tensor.to(device) for tensor in model.make_batch(settings.batch)]

    watch, server_times = Stopwatch(device), ServerTimes(worker)
    with training(trainer, model, worker, watch) as (forward, optimizer):
        worker.barrier()
        # Nothing separates the warm-up from the rest. So under cross barrier each timed step waits
        # for the sums of the one before, as in the middle of a long run.
        for step in range(1, settings.warm_up + settings.iterations + 1):
            watch.begin_step()
            loss = forward(*batch)
            watch.switch("backward")
            loss.backward()
            watch.switch("update")
            optimizer.step()
            optimizer.zero_grad()
            if worker.rank == 0 and step >= settings.warm_up:
                with watch.during("communication"):
                    server_times.take_reading()
        times = watch.stop(settings.warm_up)

    if announce:
        rate = report.throughput(times, settings.batch)
        report.write(f"worker {worker.rank}: {name} by {trainer}, {rate:.1f} samples/s")
    _check_parameters(worker, model, f"{name} by {trainer}")
    transports = _transports(worker)  # After the next call, the others may have closed.
    all_times = allgather_object(times)
    if worker.rank != 0:
        return None
    return {
        "benchmark": "train",
        "model": name,
        "trainer": trainer,
        "transport": transports,
        "device": device.type,
        "workers": worker.num_workers,
        "servers": worker.num_servers,
        "batch": settings.batch,
        "iterations": settings.iterations,
        "parameters": size,
        "loss": loss.item() if loss.isfinite() else None,
        **report.summarize(all_times, server_times.between_readings(), settings.batch),
    }


def _check_parameters(worker: Worker, model: torch.nn.Module, run: str) -> None:
    """Each worker has its own data, so one that has missed a sum has other parameters."""
    sums = torch.stack([each.detach().sum(dtype=torch.float64) for each in model.parameters()])
    first, *others = torch.from_dlpack(worker.allgather(sums.cpu().unsqueeze(0)))
    for rank, other in enumerate(others, 1):
        # Processors may round the same update differently.
        if not other.allclose(first, rtol=1e-6, atol=1e-5, equal_nan=True):
            raise Mismatch(f"after {run}, workers 0 and {rank} have different parameters")


def _transports(worker: Worker) -> str:
    names = {worker.transport("worker", rank) for rank in range(1, worker.num_workers)}
    names |= {worker.transport("server", rank) for rank in range(worker.num_servers)}
    return "+".join(sorted(filter(None, names))) or report.NO_TRANSPORT
