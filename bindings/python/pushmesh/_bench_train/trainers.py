"""The ways to train. All take the same steps of plain SGD on the mean gradient."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._declaration import Declaration
from .._op import Op
from .._table import Table
from .._worker import Worker
from ..torch import CrossBarrier, DistributedOptimizer, EmbeddingBag
from ..torch._sums import wait_all
from .arguments import BASELINES
from .stopwatch import Phase, Stopwatch

LEARNING_RATE = 1e-3

_SGD: Declaration = {"update": "sgd", "lr": LEARNING_RATE, "consistency": "sync", "mean": True}
_DENSE_SGD: Declaration = {**_SGD, "dense": True}


class _ServerSGD(torch.optim.Optimizer):
    """Pushes each gradient to a dense table as it comes, and pulls the updated parameter."""

    def __init__(self, model: nn.Module, worker: Worker, prefix: str, watch: Stopwatch) -> None:
        super().__init__(model.parameters(), {})
        self._watch = watch
        self._ops: list[Op[Any]] = []
        for name, parameter in model.named_parameters():
            table = worker.table(f"{prefix} {name}", parameter.numel(), **_DENSE_SGD)
            if worker.rank == 0:
                table.assign(None, parameter.detach())
            parameter.register_post_accumulate_grad_hook(partial(self._send, table))

    def _send(self, table: Table, parameter: torch.Tensor) -> None:
        # A parameter has its gradient only when the pass has no more use for its value.
        self._ops.append(table.push_pull_async(None, parameter.grad, out=parameter.detach()))

    def step(self) -> None:
        with self._watch.during("communication"):
            wait_all(self._ops)
        self._ops.clear()


class _TimedBag(EmbeddingBag):
    """Takes the place of `bag`, with its rows on the servers."""

    def __init__(self, bag: nn.EmbeddingBag, worker: Worker, name: str, watch: Stopwatch) -> None:
        super().__init__(worker.table(name, bag.embedding_dim, **_SGD), bag.mode)
        self._watch = watch
        if worker.rank == 0:
            self.table.assign(range(bag.num_embeddings), bag.weight.detach())

    def _look_up(self, keys: torch.Tensor) -> torch.Tensor:
        with self._watch.during("communication"):
            rows = super()._look_up(keys)
        rows.register_hook(self._watch.note_gradient)
        return rows


def _charge(watch: Stopwatch, owner: object, method: str, phase: Phase) -> None:
    setattr(owner, method, watch.during(phase)(getattr(owner, method)))


@contextlib.contextmanager
def training(
    trainer: str, model: nn.Module, worker: Worker, watch: Stopwatch
) -> Iterator[tuple[nn.Module, torch.optim.Optimizer]]:
    """Gives what to call in place of `model`, and its optimizer. A barrier must follow."""
    for parameter in model.parameters():
        parameter.register_hook(watch.note_gradient)
    plain = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    if trainer == "ddp" or trainer in BASELINES:
        group = dist.new_group(backend="pushmesh" if trainer == "ddp" else trainer)
        # The other trainers also leave BatchNorm's statistics alone, and copy no gradient back.
        wrapped = DistributedDataParallel(
            model, process_group=group, init_sync=False, gradient_as_bucket_view=True
        )
        wrapped.broadcast_buffers = False
        yield wrapped, plain
        # These must not be the last to hold a Gloo group. They would join its threads with the GIL
        # held, and one of those may need the GIL to drop a tensor.
        del wrapped.logger, wrapped.reducer
        dist.destroy_process_group(group)
    elif trainer == "optimizer":
        with DistributedOptimizer(plain, model.named_parameters(), worker=worker) as optimizer:
            yield model, optimizer
    elif trainer == "cross-barrier":
        with CrossBarrier(model, plain, worker=worker) as crossing:
            # It waits and updates in the middle of the forward pass.
            _charge(watch, crossing._gradients, "settle", "communication")
            _charge(watch, crossing._gradients, "drain", "communication")
            _charge(watch, crossing._gradients, "_apply", "update")
            yield model, crossing
    else:
        prefix = f"{type(model).__name__} {trainer}"
        if trainer == "sparse":
            model.bag = _TimedBag(model.bag, worker, f"{prefix} bag", watch)
        yield model, _ServerSGD(model, worker, prefix, watch)
