"""The broadcasts with which an elastic program starts, on a worker that joins the running job.

The members have passed them. So the newcomer skips them, and its first sync must make up for that.
"""

from collections.abc import Iterable

import torch
from torch.nn.parameter import is_lazy

from pushmesh.torch._layouts import dense_parts

from .basics import session

# Descriptions by address. The objects are kept, so that no others get their addresses.
_skipped: dict[int, tuple[str, object]] = {}


def skips_tensors(named: Iterable[tuple[str, torch.Tensor]]) -> bool:
    if not (session.worker.refusal or _skipped):
        return False
    parts = (
        (name, part) for name, each in named if not is_lazy(each) for part in dense_parts(each)
    )
    return _skips({part.data_ptr(): (f'the tensor "{name}"', part) for name, part in parts})


def skips_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    plain = getattr(optimizer, "optimizer", optimizer)
    return _skips({id(plain): (f"an optimizer ({type(plain).__name__})", plain)})


def _skips(objects: dict[int, tuple[str, object]]) -> bool:
    if session.worker.refusal:
        _skipped.update(objects)
        return True
    for address in objects:
        _skipped.pop(address, None)
    return False


def check_made_up() -> None:
    if _skipped:
        what, _ = next(iter(_skipped.values()))
        raise RuntimeError(
            f"this worker has joined a running job too late for the broadcast of {what}, which the "
            "state does not hold: add it to the TorchState, or broadcast it in the function of "
            "hvd.elastic.run"
        )
