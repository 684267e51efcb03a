"""Starts each gradient's allreduce as the backward pass produces it.

Workers may use different parameters in a step. So a round of sums ends with a census, one more
allreduce, of the gradients that anyone has. A worker that lacks one of those contributes zeros, and
a parameter that nobody used gets no gradient, as in a single process.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import InvalidArgument
from .._group import Group
from .._op import Op
from .._worker import Worker
from . import _layouts, _lazy
from ._backward import BackwardEnd
from ._names import Name, Owner, names_of
from ._regroups import RegroupWatch, stale_step
from ._sums import Pending, Sum, start_sum

# In the census, which keeps the greatest: as in autograd, a dense gradient plus a sparse one is
# dense. A sparse gradient is SPARSE plus its number of sparse dimensions.
_ABSENT, _SPARSE, _DENSE = 0, 1, 255
_CENSUS_PRIORITY = 2**30

# The Name and hooks of each parameter. A later optimizer takes over, so nothing is summed twice.
_hooks = WeakIdKeyDictionary()


@dataclass(eq=False, slots=True)
class Slot:
    """A parameter, and its part in the current round."""

    parameter: torch.Tensor
    naming: Name
    layout: torch.layout
    hooks: tuple[RemovableHandle, ...] = ()
    #: What the hook after accumulation calls.
    on_arrival: Callable[[torch.Tensor], None] | None = None
    priority: int = 0
    fresh: bool = False
    kind: int = _ABSENT
    sum: Sum | None = None
    #: Whether `grad` was None before this round's passes, so that autograd has chosen its memory.
    installed: bool = False

    @property
    def name(self) -> str:
        return self.naming.unique

    @property
    def watched(self) -> bool:
        return self.naming.watched


class Gradients:
    """The gradients of one optimizer. Subclasses decide when a round ends, and use its sums."""

    def __init__(
        self, worker: Worker, group: Group | None, sparse_as_dense: bool, recipe: dict[str, Any]
    ) -> None:
        self.worker = worker
        self.passes_per_round = 1
        self.paused = False
        #: Whether a sparse gradient that travels as a dense one becomes sparse again.
        self.keeps_sparse = False
        self.slots: dict[torch.Tensor, Slot] = {}
        self.owner = Owner(group)
        self._names = names_of(worker)
        self._regroups = RegroupWatch(worker)
        # Whether there are gradients that a step has yet to use.
        self._unused = False
        self._sparse_as_dense = sparse_as_dense
        self._start_sum = partial(start_sum, worker, **recipe)
        self._backward_end = BackwardEnd(self._end_pass)
        self._passes = 0
        self._started = 0

    @property
    def group(self) -> Group | None:
        return self.owner.group

    def adopt(self, parameters: Iterable[torch.Tensor], names: dict[torch.Tensor, str]) -> None:
        """Watches those of `parameters` that are new."""
        added = []
        for parameter in parameters:
            if parameter in self.slots:
                continue
            name = Name(names.get(parameter) or f"parameter {len(self.slots)}")
            slot = self.slots[parameter] = Slot(parameter, name, parameter.layout)
            added.append(name)
            if is_lazy(parameter):
                _lazy.mark(parameter)
            if parameter.is_floating_point() or parameter.is_complex():
                self._watch(slot)
        if added:
            self._names.add(self.worker, self.owner, added)

    def _watch(self, slot: Slot) -> None:
        parameter = slot.parameter
        if parameter in _hooks:
            _unwatch(*_hooks[parameter])
        # The garbage collector sees what the first hook refers to, but not what the second does.
        slot.on_arrival = partial(self._arrive, slot)
        after = weakref.proxy(slot.on_arrival)
        # Frozen and uninitialized parameters refuse hooks, but may be trained later.
        with torch._C.DisableTorchFunctionSubclass():
            trained = parameter.requires_grad
            parameter.requires_grad_(True)
            before = unserializable_hook(partial(self._before_accumulating, slot))
            first = parameter.register_hook(before)
            second = parameter.register_post_accumulate_grad_hook(after)
            parameter.requires_grad_(trained)
        slot.naming.watched, slot.hooks = True, (first, second)
        _hooks[parameter] = slot.naming, slot.hooks

    def close(self) -> None:
        """Stops watching, and gives up a round that is under way."""
        for slot in self.slots.values():
            _unwatch(slot.naming, slot.hooks)
        self._names.remove(self.owner)
        cancel(self._take_sums().values())

    def follow_regroup(self) -> None:
        """Discards all gradients if the worker has regrouped: newcomers have no part in them."""
        if self._regroups.changed():
            self._leave_old_members()
            self._drop_round()

    def follow_regroup_in_step(self) -> None:
        """The same where gradients may have been assigned, and must not be lost unnoticed."""
        if self._regroups.changed():
            self._leave_old_members()
            if self._unused:
                self._drop_round()
                raise stale_step()

    def _leave_old_members(self) -> None:
        """Ends what remains of steps that were taken before a regroup."""

    def _drop_round(self) -> None:
        """A sum that has failed leaves its gradient part summed, so none is kept."""
        cancel(self._take_sums().values())
        self._unused = False
        with torch._C.DisableTorchFunctionSubclass():
            for slot in self.slots.values():
                if slot.watched:
                    slot.parameter.grad = None

    @property
    def under_way(self) -> bool:
        """Whether other workers may be waiting for the rest of a round."""
        return self._started > 0

    @property
    def accumulating(self) -> bool:
        return self._passes > 0

    def forget_passes(self) -> None:
        """Forgets gradients that were only accumulated."""
        self._take_sums()
        self._unused = False

    @property
    def _is_last_pass(self) -> bool:
        return not self.paused and self._passes + 1 >= self.passes_per_round

    def _before_accumulating(self, slot: Slot, _: torch.Tensor) -> None:
        self.follow_regroup()
        if not slot.fresh:
            self._names.refresh()
            with torch._C.DisableTorchFunctionSubclass():
                slot.installed = slot.parameter.grad is None

    def _arrive(self, slot: Slot, _: torch.Tensor) -> None:
        if slot.sum is not None:
            raise InvalidArgument(
                f'"{slot.name}" got a gradient while its last one was being summed. To accumulate '
                "gradients, set backward_passes_per_step or use no_sync(); to use a parameter in "
                "several checkpoints, pass them use_reentrant=False"
            )
        self._backward_end.arm()
        slot.fresh = self._unused = True
        if self._is_last_pass:
            # The later a gradient comes, the sooner the next forward pass needs its parameter.
            slot.priority = self._started
            self._start(slot, self._take_gradient(slot))

    def _end_pass(self) -> Iterator[bool]:
        last = self._is_last_pass
        self._passes += 1
        return self._after_last_pass() if last else iter(())

    def _after_last_pass(self) -> Iterator[bool]:
        return iter(())

    def _take_gradient(self, slot: Slot) -> torch.Tensor:
        return slot.parameter.grad

    def _start(self, slot: Slot, gradient: torch.Tensor) -> None:
        begin = partial(self._start_sum, name=slot.name, priority=slot.priority, group=self.group)
        if gradient.layout == torch.strided:
            slot.kind = _DENSE
            gradient = _layouts.materialized(gradient)
            if slot.fresh and slot.installed and _layouts.shares_memory(gradient):
                gradient = gradient.clone()
        else:
            gradient = gradient.to_sparse_coo()
            slot.kind = _SPARSE + gradient.sparse_dim()
            if self._sparse_as_dense:
                gradient = gradient.to_dense()
        if gradient.is_sparse:
            slot.sum = begin(gradient)
        else:
            slot.sum = _layouts.in_memory_order(gradient, slot.parameter, begin)
        self._started += 1

    def start_census(self, assigned: bool) -> Op[torch.Tensor]:
        """Starts the sums that are left. `assigned` includes gradients that no pass produced."""
        self._names.refresh()
        slots = self.slots.values()
        for slot in slots:
            due = slot.sum is None and (slot.fresh or (assigned and slot.watched))
            if due and slot.parameter.grad is not None:
                self._start(slot, self._take_gradient(slot))
        rows = [slot.kind for slot in slots], _lazy.claims(self.slots, self.worker.rank)
        return self.worker.allreduce_async(
            torch.tensor(rows, dtype=torch.int32, device="cpu"),
            "max",
            name=f"census of {next(iter(slots)).name} and the rest",
            priority=_CENSUS_PRIORITY,
            group=self.group,
        )

    def equalize_lazy(self, census: Op[torch.Tensor]) -> Iterator[bool]:
        """Gives all workers the same values of the lazy parameters that one has initialized."""
        if any(map(_lazy.is_marked, self.slots)):
            with self._giving_up_on_error(census):
                pairs = zip(self.slots.values(), census.wait()[1].tolist(), strict=True)
                won = [(slot.name, slot.parameter, claim) for slot, claim in pairs]
                yield from _lazy.equalize(won, self.worker, self.group)

    def end_round(self, census: Op[torch.Tensor]) -> dict[Slot, Sum]:
        """Returns every sum of the round. It waits for `census` only if a gradient is lacking."""
        slots = list(self.slots.values())
        with self._giving_up_on_error(census):
            if any(s.sum is None and s.watched and s.parameter.requires_grad for s in slots):
                for slot, kind in zip(slots, census.wait()[0].tolist(), strict=True):
                    if slot.sum is None and kind != _ABSENT:
                        self._start(slot, self._stand_in(slot, kind))
            for index, slot in enumerate(slots):
                if slot.sum is not None:
                    slot.sum = self._in_final_layout(slot, slot.sum, census, index)
        return self._take_sums()

    @contextlib.contextmanager
    def _giving_up_on_error(self, census: Op[torch.Tensor]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            census.cancel()
            self._drop_round()
            raise

    def _stand_in(self, slot: Slot, kind: int) -> torch.Tensor:
        """This worker's part of a gradient that only the others' passes have produced."""
        if is_lazy(slot.parameter):
            raise InvalidArgument(
                f'"{slot.name}" is uninitialized on this worker, but not on one that has used it: '
                "call broadcast_parameters() before training"
            )
        sparse_dim = None if kind == _DENSE else kind - _SPARSE
        if slot.parameter.grad is None:
            return _layouts.zero_gradient(slot.parameter, sparse_dim)
        earlier = self._take_gradient(slot)
        if sparse_dim is None:
            return earlier.to_dense()
        return earlier.to_sparse(sparse_dim) if earlier.layout == torch.strided else earlier

    def _in_final_layout(
        self, slot: Slot, started: Sum, census: Op[torch.Tensor], index: int
    ) -> Sum:
        if slot.layout != torch.strided:
            convert = _layouts.to_layout_of(slot.parameter)
            return Pending(started.ops, lambda: convert(started.wait()))
        if slot.kind == _DENSE or not (self._sparse_as_dense and self.keeps_sparse):
            return started

        def finish() -> torch.Tensor:
            kind = int(census.wait()[0, index])
            return started.wait() if kind == _DENSE else started.wait().to_sparse(kind - _SPARSE)

        return Pending((*started.ops, census), finish)

    def _take_sums(self) -> dict[Slot, Sum]:
        sums = {slot: slot.sum for slot in self.slots.values() if slot.sum is not None}
        for slot in self.slots.values():
            slot.sum, slot.kind, slot.fresh = None, _ABSENT, False
        self._passes = self._started = 0
        return sums

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before


def _unwatch(name: Name, hooks: Iterable[RemovableHandle]) -> None:
    name.watched = False
    for hook in hooks:
        hook.remove()


def is_summed(parameter: torch.Tensor) -> bool:
    """Whether a DistributedOptimizer or a CrossBarrier has taken it on."""
    return parameter in _hooks


def cancel(sums: Iterable[Sum]) -> None:
    for each in sums:
        each.cancel()
