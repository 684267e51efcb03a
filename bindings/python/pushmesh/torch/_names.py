"""The names by which workers match their gradients.

Two models can both have a "0.weight", so a name that is taken again gets a number. At first that
counts all the optimizers that a worker has made. A newcomer has not made the same ones, so from the
first regroup on only those count that are neither closed nor replaced.

Workers collect their garbage at different times, so an optimizer that was dropped without `close`
still counts. Its `Owner` outlives it for that, and refers to none of its tensors.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._group import Group
from .._worker import Worker
from ._regroups import RegroupWatch, has_regrouped

_of_workers: "weakref.WeakKeyDictionary[Worker, Names]" = weakref.WeakKeyDictionary()


@dataclass(eq=False, slots=True)
class Name:
    """That of one parameter of one optimizer."""

    #: The parameter's name in its model.
    label: str
    #: The label, made unique among the worker's optimizers.
    unique: str = ""
    #: Whether the parameter's gradients go to this optimizer, and not to a later one.
    watched: bool = False


@dataclass(eq=False)
class Owner:
    """An optimizer, as far as names depend on it."""

    group: Group | None
    names: list[Name] = field(default_factory=list)

    @property
    def scope(self) -> object:
        return self.group and (self.group.ranks, self.group.name)

    @property
    def replaced(self) -> bool:
        return not any(name.watched for name in self.names)


class Names:
    """Those of one worker's optimizers."""

    def __init__(self, worker: Worker) -> None:
        self._regroups = RegroupWatch(worker)
        self._taken: Counter[tuple[object, str]] = Counter()
        # An ordered set of the open optimizers. Only those that are replaced may vanish from it.
        self._owners: weakref.WeakKeyDictionary[Owner, None] = weakref.WeakKeyDictionary()
        self._kept: set[Owner] = set()
        self._outdated = False

    def add(self, worker: Worker, owner: Owner, names: Iterable[Name]) -> None:
        """Gives `owner` more names, and makes them unique."""
        self._owners.setdefault(owner)
        self._outdated = has_regrouped(worker)
        for name in names:
            owner.names.append(name)
            key = owner.scope, name.label
            self._taken[key] += 1
            name.unique = f"{name.label}#{self._taken[key]}" if self._taken[key] > 1 else name.label
        self._kept = {each for each in self._owners if not each.replaced}

    def remove(self, owner: Owner) -> None:
        self._owners.pop(owner, None)
        self._kept.discard(owner)

    def restart(self) -> None:
        """Counts from 1 again, for a worker that has joined another job."""
        self._taken.clear()

    def refresh(self) -> None:
        """Call it before using a name. By then a newcomer has made its optimizers."""
        if not (self._regroups.changed() or self._outdated):
            return
        self._outdated = False
        holders: defaultdict[tuple[object, str], list[Name]] = defaultdict(list)
        for owner in self._owners:
            suffix = " (replaced)" if owner.replaced else ""
            for name in owner.names:
                holders[owner.scope, name.label + suffix].append(name)
        # With the total in the name, workers that have different optimizers never mix up two.
        for (_, label), names in holders.items():
            for number, name in enumerate(names, 1):
                which = f" (open optimizer {number} of {len(names)})" if len(names) > 1 else ""
                name.unique = label + which


def names_of(worker: Worker) -> Names:
    if worker not in _of_workers:
        _of_workers[worker] = Names(worker)
    return _of_workers[worker]
