"""BYTEPS_ENABLE_ASYNC: workers push their weights' changes and pull the weights."""

import contextlib
import itertools

import torch
from torch.nn.parameter import is_lazy

import pushmesh

_numbers = itertools.count()


class _Exchange:
    """Keeps each of an optimizer's parameters in a table that adds what is pushed."""

    def __init__(self, worker: pushmesh.Worker) -> None:
        self._worker = worker
        self._prefix = f"byteps {next(_numbers)}"
        self._tables: dict[torch.Tensor, pushmesh.Table] = {}
        self._before: dict[torch.Tensor, torch.Tensor] = {}

    @torch.no_grad()
    def remember(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        ready = (each for each in parameters if not is_lazy(each))
        trained = [each for each in ready if each.requires_grad and each.numel()]
        # Not before the first step, since programs load and broadcast weights after wrapping.
        if new := [each for each in trained if each not in self._tables]:
            for parameter in new:
                self._open(parameter)
            self._worker.barrier(name="the first asynchronous step")
        self._before = {parameter: parameter.clone() for parameter in trained}

    @torch.no_grad()
    def exchange(self, *_: object) -> None:
        ops = [
            self._tables[parameter].push_pull_async(
                None, before.neg_().add_(parameter), out=parameter
            )
            for parameter, before in self._before.items()
        ]
        self._before = {}
        for op in ops:
            op.wait()

    def _open(self, parameter: torch.Tensor) -> None:
        name = f"{self._prefix}.{len(self._tables)}"
        table = self._tables[parameter] = self._worker.table(
            name, parameter.numel(), dense=True, update="add", dtype=parameter.dtype
        )
        if self._worker.rank == 0:
            table.assign(None, parameter)


def make_asynchronous(
    optimizer: torch.optim.Optimizer, worker: pushmesh.Worker
) -> torch.optim.Optimizer:
    """Returns `optimizer`, whose steps now wait for no other worker, but for the first."""
    if worker.num_servers == 0:
        raise pushmesh.InvalidArgument(
            "BYTEPS_ENABLE_ASYNC needs a job with servers; on one host, also set "
            "BYTEPS_FORCE_DISTRIBUTED=1"
        )
    exchange = _Exchange(worker)
    optimizer.register_step_pre_hook(exchange.remember)
    optimizer.register_step_post_hook(exchange.exchange)
    # Gradients stay with their worker, so there is nothing to wait for or to count.
    optimizer.synchronize = optimizer.set_backward_passes_per_step = lambda *_: None
    optimizer.skip_synchronize = contextlib.nullcontext
    return optimizer
