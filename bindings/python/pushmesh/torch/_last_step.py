"""Finishes a cross barrier's last step before its worker regroups, closes or exits.

The other workers need that step's sums, even if this one has dropped its model meanwhile.
"""

import atexit
import contextlib
import os
import weakref
from typing import TYPE_CHECKING, Any

from .._errors import Error
from .._op import Op

if TYPE_CHECKING:
    from ._updates import Updates

# The operations that were in flight when their `Updates` was collected.
_abandoned: dict["LastStep", list[Op[Any]]] = {}


class LastStep:
    """It does not keep `updates` alive."""

    def __init__(self, updates: "Updates") -> None:
        self._updates = weakref.ref(updates)
        self._pid = os.getpid()
        atexit.register(self._finish)
        updates.worker._before_close.append(self._finish)
        updates.worker._before_regroup.append(self._await_sums)

    def take_over(self, ops: list[Op[Any]]) -> None:
        """It runs in the garbage collector, so it must not wait, or take a lock of Python's."""
        if os.getpid() == self._pid and (pending := [op for op in ops if not op.done()]):
            _abandoned[self] = pending

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        if updates := self._updates():
            updates.drain()
        else:
            self._await_sums(None)

    def _await_sums(self, timeout: float | None) -> None:
        """After one failure, the regroup or the close deals with the rest."""
        updates = self._updates()
        with contextlib.suppress(Error):
            for op in updates.operations() if updates else _abandoned.pop(self, ()):
                op.wait(timeout)


def free_ended() -> None:
    """Frees the gradients of dropped models, once their sums have ended."""
    for step, ops in _abandoned.copy().items():
        if step._pid == os.getpid() and all(op.done() for op in ops):
            _abandoned.pop(step, None)
