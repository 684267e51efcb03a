"""The names by which workers match their gradients.

Two models can both have a "0.weight", so a name that is taken again gets a number. At first that
counts all the optimizers that a worker has made. A newcomer has not made the same ones, so from the
first regroup on only those count that are neither closed nor replaced.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._worker import Worker
from ._regroups import RegroupWatch, has_regrouped

if TYPE_CHECKING:
    from ._gradients import Gradients, Slot

_of_workers: "weakref.WeakKeyDictionary[Worker, Names]" = weakref.WeakKeyDictionary()


class Names:
    """Those of one worker's optimizers."""

    def __init__(self, worker: Worker) -> None:
        self._regroups = RegroupWatch(worker)
        self._taken: Counter[tuple[object, str]] = Counter()
        # An ordered set of the open optimizers.
        self._owners: weakref.WeakKeyDictionary[Gradients, None] = weakref.WeakKeyDictionary()
        self._outdated = False

    def add(self, owner: "Gradients", slots: Iterable["Slot"]) -> None:
        """Names slots that are new to `owner`."""
        self._owners.setdefault(owner)
        self._outdated = has_regrouped(owner.worker)
        for slot in slots:
            key = _scope(owner), slot.label
            self._taken[key] += 1
            slot.name = f"{slot.label}#{self._taken[key]}" if self._taken[key] > 1 else slot.label

    def remove(self, owner: "Gradients") -> None:
        self._owners.pop(owner, None)

    def restart(self) -> None:
        """Counts from 1 again, for a worker that has joined another job."""
        self._taken.clear()

    def refresh(self) -> None:
        """Call it before using a name. By then a newcomer has made its optimizers."""
        if not (self._regroups.changed() or self._outdated):
            return
        self._outdated = False
        holders: defaultdict[tuple[object, str], list[Slot]] = defaultdict(list)
        for owner in self._owners:
            replaced = not any(slot.watched for slot in owner.slots.values())
            for slot in owner.slots.values():
                label = f"{slot.label} (replaced)" if replaced else slot.label
                holders[_scope(owner), label].append(slot)
        # With the total in the name, workers that have different optimizers never mix up two.
        for (_, label), slots in holders.items():
            for number, slot in enumerate(slots, 1):
                which = f" (open optimizer {number} of {len(slots)})" if len(slots) > 1 else ""
                slot.name = label + which


def _scope(owner: "Gradients") -> object:
    return owner.group and (owner.group.ranks, owner.group.name)


def names_of(worker: Worker) -> Names:
    if worker not in _of_workers:
        _of_workers[worker] = Names(worker)
    return _of_workers[worker]
