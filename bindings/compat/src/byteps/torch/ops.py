"""Starting and stopping, ranks, and push_pull."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from byteps import _options
from pushmesh_compat import variables
from pushmesh_compat.autograd import differentiable
from pushmesh_compat.compression import AnyCompressor, Compression
from pushmesh_compat.handles import file
from pushmesh_compat.handles import poll as poll
from pushmesh_compat.handles import synchronize as synchronize
from pushmesh_compat.session import Session
from pushmesh_compat.timeline import Timeline

session = Session(
    "BytePS has not been initialized; use bps.init(), or bps.resume() after bps.suspend()."
)


def init(lazy: bool = True) -> None:
    """Joins the job, and returns when it has assembled, whatever `lazy` is."""
    if session.started:
        return
    options = _options.options()
    if _options.stands_alone() and not variables.text("PUSHMESH_SCHEDULER"):
        # Processes that were started by hand share only their variables. The root's own port may
        # belong to a scheduler that was started needlessly.
        port = 10000 + (variables.count("DMLC_PS_ROOT_PORT", 1234) + 1) % 20000
        several = variables.count("BYTEPS_LOCAL_SIZE", 1) > 1
        address = f"127.0.0.1:{port if several else 0}"
        options |= {"scheduler": address, "host_scheduler": True, "servers": 0}
    session.start(options)
    if local_rank() == 0:
        _options.report()
    if variables.switch("BYTEPS_TRACE_ON"):
        first = variables.count("BYTEPS_TRACE_START_STEP", 10)
        last = variables.count("BYTEPS_TRACE_END_STEP", 20)
        path = Path(variables.text("BYTEPS_TRACE_DIR") or "trace", str(local_rank()), "comm.json")
        session.worker.record_to(Timeline(path, rank(), range(first, last + 1)))


def shutdown() -> None:
    session.stop()


def suspend() -> None:
    """Leaves the job, and keeps its ranks and sizes. Its other nodes end when all workers have."""
    session.stop()


def resume(num_workers: int, num_servers: int, global_rank: int, context: object = None) -> None:
    """Joins a new job of `num_workers` hosts, as the process `global_rank`."""
    session.stop()
    host, local = divmod(global_rank, variables.count("BYTEPS_LOCAL_SIZE", 1))
    if local != variables.count("BYTEPS_LOCAL_RANK", 0):
        raise ValueError(
            f"global_rank {global_rank} belongs to local rank {local}, "
            f"not to BYTEPS_LOCAL_RANK={variables.text('BYTEPS_LOCAL_RANK')}"
        )
    os.environ["DMLC_NUM_WORKER"] = str(num_workers)
    os.environ["DMLC_NUM_SERVER"] = str(num_servers)
    os.environ["DMLC_WORKER_ID"] = str(host)
    init()


def rank() -> int:
    return session.last_place.rank


def size() -> int:
    return session.last_place.size


def local_rank() -> int:
    return variables.count("BYTEPS_LOCAL_RANK", session.last_place.local_rank)


def local_size() -> int:
    return variables.count("BYTEPS_LOCAL_SIZE", session.last_place.local_size)


def declare(name: str, **options: object) -> int:
    """Needless here: calls match by name, in any order."""
    return 0


def _start(
    tensor: torch.Tensor, output: torch.Tensor, average: bool, name: str | None, priority: int
) -> int:
    op = "mean" if average else "sum"
    return file(
        [session.worker.allreduce_async(tensor, op, out=output, name=name, priority=priority)]
    )


def push_pull_async(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    return _start(tensor, tensor.new_empty(tensor.shape), average, name, priority)


def push_pull_async_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    return _start(tensor, tensor, average, name, priority)


def push_pull_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> torch.Tensor:
    return synchronize(_start(tensor, tensor, average, name, priority))


def push_pull(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: AnyCompressor = Compression.none,
) -> torch.Tensor:
    """Returns the mean, or the sum, of all workers' tensors. It has a gradient."""

    def run(given: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [synchronize(push_pull_async(given[0], average, name, version, priority))]

    def gradient(grads: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [push_pull(grads[0], average, name, version, priority)]

    compressed, ctx = compression.compress(tensor)
    return compression.decompress(differentiable([compressed], run, gradient)[0], ctx)
