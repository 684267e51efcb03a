"""Horovod's optimizer."""

from collections import Counter
from collections.abc import Iterable

import torch

from pushmesh import InvalidArgument
from pushmesh.torch._wrapper import check_optimizer, read_pairs
from pushmesh_compat.compression import AnyCompressor, Compression, for_gradients
from pushmesh_compat.training import Optimizer

from .basics import (
    ProcessSet,
    follow_resets,
    global_process_set,
    session,
    training_group,
)
from .recipe import Average, reduction


class _DistributedOptimizer(Optimizer):
    _keeps_sparse = True


def _check_names(optimizer: torch.optim.Optimizer, pairs: list[tuple[str, torch.Tensor]]) -> None:
    check_optimizer(optimizer)
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise InvalidArgument(
            f"the names in named_parameters must be unique, but it repeats {', '.join(repeated)}"
        )
    named = {parameter for _, parameter in pairs}
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            if parameter not in named:
                raise InvalidArgument(
                    f"named_parameters lacks parameter {index} of the optimizer's group {number}: "
                    "name them all, or leave named_parameters out"
                )


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: AnyCompressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> torch.optim.Optimizer:
    """Wraps `optimizer` so that it steps with the ranks' average gradients.

    `groups` and `num_groups` steer Horovod's fusion, and change nothing here. A rank outside
    `process_set` trains by itself.
    """
    how = reduction(op)
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    worker = session.worker
    if named_parameters is not None:
        named_parameters = read_pairs(named_parameters)
        _check_names(optimizer, named_parameters)
    wrapper = _DistributedOptimizer(
        optimizer,
        named_parameters,
        worker=worker,
        group=training_group(process_set),
        op=how,
        prescale=1 / gradient_predivide_factor,
        postscale=gradient_predivide_factor,
        compression=for_gradients(compression),
        backward_passes_per_step=backward_passes_per_step,
        sparse_as_dense=sparse_as_dense,
    )
    follow_resets(wrapper._gradients.owner, process_set)
    return wrapper
