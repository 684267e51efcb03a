"""A communication hook, by which DistributedDataParallel on any backend sums through Pushmesh."""

import zlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import Mismatch
from .._group import Group
from .._op import Op
from .._worker import Worker
from ._communicator import Communicator
from ._job import worker_or_default
from ._regroups import has_regrouped
from ._sums import Compression, make_recipe, start_sum
from ._work import Work

#: Each parameter's bucket and position in the first pass, which follow from the model alone.
_first_places = WeakIdKeyDictionary()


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
    worker, name = worker_or_default(state.worker), f"DDP bucket {bucket.index()}"
    if isinstance(world := getattr(dist.group.WORLD, "communicator", None), Communicator):
        world.refuse_stale_backward()
    started = start_sum(
        worker,
        bucket.buffer(),
        "mean",
        name=name,
        group=state.group,
        compression=state.compression,
    )

    def result(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        done.value()
        return started.wait()

    parameters = bucket.parameters()
    if parameters[0] not in _first_places:
        _first_places.update((each, (bucket.index(), i)) for i, each in enumerate(parameters))
    if has_regrouped(worker):
        layout = zlib.crc32(repr(list(map(_first_places.get, parameters))).encode())
        both = torch.tensor([layout, -layout], device="cpu")
        bounds = worker.allreduce_async(both, "max", name=f"layout of {name}", group=state.group)
        work = Work([bucket.buffer()], (bounds, *started.ops))
        work.check(lambda: _check_layouts(bounds))
    else:
        work = Work([bucket.buffer()], started.ops)
    work.then(started.wait)
    return work.get_future().then(result)


def _check_layouts(bounds: Op[torch.Tensor]) -> None:
    """DDP reorders its buckets after its first pass, so a newcomer's differ from the members'."""
    if bounds.wait().sum() != 0:
        raise Mismatch(
            "the workers' DDP buckets hold different parameters: after a regroup() that admits a "
            "newcomer, every worker must wrap its model in a new DistributedDataParallel"
        )
