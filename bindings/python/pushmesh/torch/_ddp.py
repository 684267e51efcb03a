"""Makes DistributedDataParallel follow a reconfiguration of its group.

A reducer keeps two things that are wrong afterwards. One is the divisor of a backward pass that
failed. The other is the order of the gradients in its buckets, which it changes after its first
step, so that a newcomer's gradients would be added to those of other parameters.
"""

import enum
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from _pushmesh_torch import wrap

from .._errors import Mismatch
from ._communicator import Communicator
from ._eager import eager

Original = Callable[..., Any]

#: Stands for the layout of the buckets that DDP's constructor makes.
_FIRST_LAYOUT = 0


class _FirstPass(enum.IntEnum):
    """A static graph's first backward pass, in which the members learn which parameters are used.

    A reducer tries that only once. If it failed, any unused parameter raises its error again.
    """

    TO_COME, DONE, FAILED = range(3)


class _Reduction:
    """What is known of a model's reducer."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.model = weakref.ref(model)
        #: The one that it has last caught up with.
        self.communicator: Callable[[], Communicator | None] = lambda: None
        #: Reducers with the same number have the same buckets.
        self.layout = _FIRST_LAYOUT
        self.first_pass = _FirstPass.TO_COME

    def rebuild(self, original: Callable[[], bool], communicator: Communicator) -> bool:
        if not original():
            return False
        self.layout = 1 + secrets.randbits(62)  # It stays this member's alone if the call fails.
        self.layout = _gather(communicator, self.layout)[0]
        return True

    def catch_up(
        self,
        model: DistributedDataParallel,
        original: Callable[[], bool],
        communicator: Communicator,
    ) -> None:
        """Every member does this in its first forward pass, whether its model is old or new."""
        model._update_process_group(model.process_group)
        if model.static_graph:
            self._check_first_passes(model, communicator)
        if len(set(_gather(communicator, self.layout))) > 1:
            model.reducer._push_all_rebuilt_params()
            self.rebuild(original, communicator)
            model._update_process_group(model.process_group)  # The next step finds a good order.
        model.require_forward_param_sync = True
        self.communicator = weakref.ref(communicator)
        communicator.awaits_forward = False

    def _check_first_passes(
        self, model: DistributedDataParallel, communicator: Communicator
    ) -> None:
        if self.first_pass is _FirstPass.FAILED and model.reducer._get_local_used_map().all():
            self.first_pass = _FirstPass.DONE  # It will never ask what the others use.
        passes = set(_gather(communicator, self.first_pass))
        if len(passes) > 1 or _FirstPass.FAILED in passes:
            raise Mismatch(
                "with static_graph, DDP cannot go on unless all members have finished its first "
                "backward pass: every member must wrap its model in a new DistributedDataParallel"
            )


def _gather(communicator: Communicator, number: int) -> list[int]:
    group = communicator.group
    numbers = torch.full((group.size,), number, device="cpu")
    own = numbers[:1].clone()
    communicator.worker.allgather(own, out=numbers, group=group, timeout=communicator.timeout)
    return list(numbers.tolist())


_reductions: "weakref.WeakKeyDictionary[dist.Reducer, _Reduction]" = weakref.WeakKeyDictionary()


def note_reconfigured(group: dist.ProcessGroup) -> None:
    known = (reduction.model() for reduction in list(_reductions.values()))
    models = [model for model in known if model is not None and model.process_group is group]
    in_python = [model._use_python_reducer for model in models]  # Such a one has no buckets.
    group.communicator.awaits_forward = not all(in_python)
    if any(in_python):
        torch.compiler.reset()  # A compiled backward pass has the group's size as a constant.


def _ddp_init_helper(
    original: Original, model: DistributedDataParallel, *args: object, **named: object
) -> None:
    original(model, *args, **named)
    _reductions[model.reducer] = _Reduction(model)


@eager
def _rebuild_buckets(original: Original, reducer: dist.Reducer) -> bool:
    """DDP calls it before each forward pass that records gradients, also on ranks that joined."""

    def rebuild() -> bool:
        return bool(original(reducer))

    reduction = _reductions.get(reducer)
    model = reduction.model() if reduction else None
    communicator = None if model is None else getattr(model.process_group, "communicator", None)
    if not reduction or not isinstance(communicator, Communicator):
        return rebuild()
    if communicator.reconfigured and reduction.communicator() is not communicator:
        reduction.catch_up(model, rebuild, communicator)
    return reduction.rebuild(rebuild, communicator)


@eager
def _delay_all_reduce(original: Original, reducer: dist.Reducer) -> None:
    """All the sums of a static graph's first backward pass."""
    if reduction := _reductions.get(reducer):
        reduction.first_pass = _FirstPass.FAILED
    original(reducer)
    if reduction:
        reduction.first_pass = _FirstPass.DONE


wrap(DistributedDataParallel, "_ddp_init_helper", _ddp_init_helper)
eager(wrap(dist.Reducer, "_rebuild_buckets", _rebuild_buckets))
eager(wrap(dist.Reducer, "_delay_all_reduce", _delay_all_reduce))
