"""The broadcasts of state and objects."""

from typing import Any

import cloudpickle
import torch
from torch.nn.parameter import is_lazy

import pushmesh.torch
from pushmesh.torch._layouts import zero_gradient
from pushmesh.torch._state import name_tensors
from pushmesh_compat.training import broadcast_pickled

from .basics import ProcessSet, global_process_set, group_of, session
from .roll_call import RollCall
from .skipped_broadcasts import skips_optimizer, skips_tensors


def broadcast_parameters(
    params: Any,  # noqa: ANN401
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Copies the root's tensors: a `state_dict()`, `named_parameters()` or `parameters()`."""
    named = name_tensors(params)
    if skips_tensors(named):
        return
    group, root = group_of(process_set), session.worker_rank(root_rank)
    RollCall("parameters", process_set).wait()
    pushmesh.torch.broadcast_parameters(named, root, worker=session.worker, group=group)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Copies the root's state and hyperparameters.

    As in Horovod, an optimizer that has no state yet gets gradients of zero. `model` says which of
    SGD's are sparse.
    """
    if skips_optimizer(optimizer):
        return
    worker, group, root = session.worker, group_of(process_set), session.worker_rank(root_rank)
    RollCall("optimizer state", process_set).wait()
    pushmesh.torch.broadcast_optimizer_state(optimizer, root, worker=worker, group=group)
    if not optimizer.state:
        _give_zero_gradients(optimizer, model)


def _give_zero_gradients(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
    plain = getattr(optimizer, "optimizer", optimizer)
    layers = model.modules() if model is not None and isinstance(plain, torch.optim.SGD) else ()
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    sparse = {layer.weight for layer in layers if isinstance(layer, tables) and layer.sparse}
    for each in (parameter for group in plain.param_groups for parameter in group["params"]):
        dense = each.layout == torch.strided and not is_lazy(each)
        if dense and each.requires_grad and each.grad is None:
            by_rows = each in sparse or isinstance(plain, torch.optim.SparseAdam)
            each.grad = zero_gradient(each, 1 if by_rows else None)


def broadcast_object(
    obj: object,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:  # noqa: ANN401
    """Returns the root's object, which may be anything that cloudpickle takes."""
    group, root = group_of(process_set), session.worker_rank(root_rank)
    RollCall(name or "object", process_set).wait()
    return broadcast_pickled(session.worker, obj, root, name, group)


def allgather_object(
    obj: object, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns the ranks' objects in order."""
    pickles = pushmesh.torch.allgather_object(
        cloudpickle.dumps(obj), name=name, worker=session.worker, group=group_of(process_set)
    )
    return list(map(cloudpickle.loads, pickles))
