"""A communication hook, by which DistributedDataParallel on any backend sums through Pushmesh."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._group import Group
from .._worker import Worker
from ._job import worker_or_default
from ._sums import Compression, make_recipe, start_sum
from ._work import Work


@dataclass(frozen=True, kw_only=True)
class HookState:
    """Settings of `allreduce_hook`, with the meanings that they have in DistributedOptimizer.

    `group` must have the members of the model's process group.
    """

    worker: Worker | None = None
    group: Group | None = None
    compression: Compression = None

    def __post_init__(self) -> None:
        make_recipe("mean", 1, 1, self.compression)


def allreduce_hook(
    state: HookState | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients: `model.register_comm_hook(None, allreduce_hook)`."""
    state = state or HookState()
    started = start_sum(
        worker_or_default(state.worker),
        bucket.buffer(),
        "mean",
        name=f"DDP bucket {bucket.index()}",
        group=state.group,
        compression=state.compression,
    )

    def result(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        done.value()
        return started.wait()

    work = Work([bucket.buffer()], started.ops)
    work.then(started.wait)
    return work.get_future().then(result)
