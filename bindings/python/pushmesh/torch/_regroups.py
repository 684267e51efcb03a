"""What the optimizers and the broadcasts need to know of a worker's regroups."""

import contextlib
import weakref

from .. import _native
from .._errors import Error, InvalidArgument
from .._worker import Worker


class RegroupWatch:
    """Finds out that a worker has called `regroup`. It does not keep the worker alive."""

    __slots__ = ("_seen", "_worker")

    def __init__(self, worker: Worker) -> None:
        self._worker = weakref.ref(worker)
        self._seen = worker._regroups

    def changed(self) -> bool:
        """Whether it has, since this object was made or last asked."""
        worker = self._worker()
        if worker is None or worker._regroups is self._seen:
            return False
        self._seen = worker._regroups
        return True


def has_regrouped(worker: Worker) -> bool:
    return bool(worker._regroups)


def senior(worker: Worker) -> int:
    """The `senior` of the last regroup, and worker 0 before any."""
    for op in filter(_native.op_done, worker._regroups):
        with contextlib.suppress(Error):
            _native.op_wait(op, 0)
            return _native.result_rank(op)
    return 0


def stale_step() -> InvalidArgument:
    return InvalidArgument(
        "regroup() came between backward() and step(), and has discarded the gradients of the "
        "earlier members: repeat the backward pass"
    )
