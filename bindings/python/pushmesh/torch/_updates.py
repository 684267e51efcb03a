"""The updates that a cross barrier owes: each is applied when its parameter is next needed."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from .._errors import Error, InvalidArgument
from .._group import Group
from .._op import Op
from .._worker import Worker
from . import _guard
from ._gradients import Gradients, Slot, cancel
from ._last_step import LastStep, free_ended
from ._regroups import RegroupWatch
from ._sums import Sum


class _Update(NamedTuple):
    sum: Sum
    group: int


class Updates(Gradients):
    """Takes gradients away from their parameters, and ends a round in `step` without waiting.

    It has no thread. Whoever needs a parameter applies its update, on that thread's own stream.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        worker: Worker,
        group: Group | None,
        sparse_as_dense: bool,
        recipe: dict[str, Any],
    ) -> None:
        super().__init__(worker, group, sparse_as_dense, recipe)
        self._optimizer = optimizer
        # Without the hooks, which CrossBarrier.step runs once for all parameters.
        step = type(optimizer).step
        self._plain_step = step.__wrapped__ if getattr(step, "hooked", False) else step
        self._owed: dict[torch.Tensor, _Update] = {}
        self._settings: list[dict[str, Any]] = []
        self._census: Op[torch.Tensor] | None = None
        self._failure: Error | None = None
        self._applying = False
        # Its own, since an update may be needed where gradients must not be discarded.
        self._regroups_of_updates = RegroupWatch(worker)
        self._last_step = LastStep(self)
        free_ended()

    def __del__(self) -> None:
        self._last_step.take_over(self.operations())

    def operations(self) -> list[Op[Any]]:
        """Those of the last round that nothing has waited for."""
        ops = [op for update in self._owed.values() for op in update.sum.ops]
        return [*ops, self._census] if self._census else ops

    def _take_gradient(self, slot: Slot) -> torch.Tensor:
        parameter = slot.parameter
        if parameter in self._owed:
            raise InvalidArgument(
                f'"{slot.name}" was used before its update, by code that CrossBarrier cannot see: '
                "call synchronize() before that code"
            )
        gradient, parameter.grad = parameter.grad, None
        _guard.guard(parameter, None, self.follow_regroup)
        return gradient

    def step(self) -> None:
        """Owes the update of every parameter with a gradient, under today's settings."""
        self.follow_regroup_in_step()
        if self._failure:
            raise self._failure
        self.drain()
        free_ended()
        sums = self._end()
        self._unused = False
        groups = self._optimizer.param_groups
        self._settings = [_frozen(group) for group in groups]
        group_of = {each: index for index, group in enumerate(groups) for each in group["params"]}
        viewed = _with_views(self.slots)
        for slot in sorted(sums, key=lambda slot: -slot.priority):
            if slot.parameter in group_of:
                self._owed[slot.parameter] = _Update(sums[slot], group_of[slot.parameter])
                _guard.guard(slot.parameter, self.settle)
        if due := [each for each in viewed if each in self._owed]:
            self.settle(due)

    def discard(self) -> None:
        """Drops the gradients since the last step. Sums that have begun end first."""
        self.follow_regroup()
        if self.under_way:
            self.drain()
            for started in self._end().values():
                started.wait()
        self.forget_passes()

    def _drop_round(self) -> None:
        super()._drop_round()
        self._release_all()

    def _leave_old_members(self) -> None:
        """Applies the updates that had arrived, and drops those that the regroup has cut short."""
        if not self._regroups_of_updates.changed():
            return
        self._failure = self._census = None
        failures = {each: _failure_of(update.sum) for each, update in self._owed.items()}
        cut = {each: error for each, error in failures.items() if error}
        for parameter in cut:
            self._owed.pop(parameter).sum.cancel()
            _guard.release(parameter)
        self.settle(list(self._owed))
        if cut:
            warnings.warn(
                f"{len(cut)} of the last step's {len(failures)} updates are lost, so the workers' "
                f"parameters may differ until they are broadcast ({next(iter(cut.values()))})",
                stacklevel=2,
            )

    def _end(self) -> dict[Slot, Sum]:
        try:
            census = self.start_census(assigned=not (self.under_way or self.accumulating))
            for _ in self.equalize_lazy(census):
                pass
            sums = self.end_round(census)
        finally:
            self._release_all()
        self._census = census
        return sums

    def drain(self) -> None:
        """Applies every update that is owed."""
        if self._applying:
            return
        self.settle(list(self._owed))
        census, self._census = self._census, None
        if census:
            census.wait()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            super().close()
            self._release_all()

    def _release_all(self) -> None:
        for parameter in self.slots:
            if parameter not in self._owed:
                _guard.release(parameter)

    def settle(self, needed: Iterable[torch.Tensor]) -> None:
        """Applies the updates of `needed`, and with them the next ones that have arrived."""
        self._leave_old_members()
        try:
            # If this is in an evaluation, the optimizer's new state must still be fit for training.
            with torch.inference_mode(False), torch.no_grad():
                ready = {each: self._owed[each].sum.wait() for each in needed if each in self._owed}
                for parameter, update in self._owed.items():
                    if not update.sum.done():
                        break
                    ready[parameter] = update.sum.wait()
                if ready:
                    self._apply(ready)
        except Error as error:
            # Some workers may have applied what this one cannot, so no step before a regroup.
            self._failure, self._census = error, None
            cancel(update.sum for update in self._owed.values())
            for parameter in self._owed:
                _guard.release(parameter)
            self._owed.clear()
            raise

    def _apply(self, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
        groups: dict[int, dict[str, Any]] = {}
        for parameter, gradient in gradients.items():
            index = self._owed.pop(parameter).group
            if index not in groups:
                groups[index] = {**self._settings[index], "params": []}
            groups[index]["params"].append(parameter)
            _guard.release(parameter)
            parameter.grad = gradient
        real, self._optimizer.param_groups = self._optimizer.param_groups, list(groups.values())
        self._applying = True
        try:
            with torch._C._DisableAutocast():
                self._plain_step(self._optimizer)
        finally:
            self._applying = False
            self._optimizer.param_groups = real
            for parameter in gradients:
                parameter.grad = None
        # Some optimizers count their steps in the group.
        for index, group in groups.items():
            before = self._settings[index]
            changed = (key for key in group if key not in before or group[key] is not before[key])
            real[index].update({key: group[key] for key in changed if key != "params"})


def _failure_of(started: Sum) -> Error | None:
    try:
        started.wait()
    except Error as error:
        return error
    return None


def _with_views(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose memory can be read past their guards, as through an earlier `state_dict()`."""
    dense = (each for each in parameters if each.layout == torch.strided and not is_lazy(each))
    storages = {each: each.untyped_storage() for each in dense}
    # cuDNN keeps a recurrent layer's parameters in one storage. Python's object is one more user.
    sharers = Counter(storage._cdata for storage in storages.values())
    return [
        parameter
        for parameter, storage in storages.items()
        if torch._C._storage_Use_Count(storage._cdata) > sharers[storage._cdata] + 1
    ]


def _frozen(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, safe from a scheduler, which fills a tensor in place."""
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in group.items()}
