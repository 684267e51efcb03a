"""Groups of workers, and the calls by which their members wait for each other."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from . import _native
from ._adapt import in_order
from ._errors import Error
from ._member import Member, Scope
from ._op import CompletionQueue, Op, no_result, submit
from ._types import OpOptions


class Group:
    """Some of a job's workers, to pass as `group`. It comes from a worker's `group`."""

    __slots__ = ("_handle", "_index", "_name", "_ranks")

    def __init__(
        self, handle: "_native.Handle", ranks: tuple[int, ...], name: str | None, caller: int
    ) -> None:
        self._handle = handle
        self._ranks = ranks
        self._name = name
        self._index = ranks.index(caller)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' ranks in the job, in the order of their pieces."""
        return self._ranks

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def index(self) -> int:
        """This worker's position in `ranks`."""
        return self._index

    def __repr__(self) -> str:
        return f"<pushmesh.Group ranks={self._ranks} name={self._name!r}>"


@dataclass(frozen=True, slots=True)
class Members:
    """The workers that a `regroup` has agreed on."""

    ranks: tuple[int, ...]
    """In ascending order."""
    senior: int
    """A member of the longest standing, from which to broadcast state."""


def _members(op: "_native.Handle") -> Members:
    return Members(tuple(_native.result_rows(op)), _native.result_rank(op))


class Membership(Member):
    """The part of a worker that makes groups and waits for their members."""

    # A regroup takes effect whether or not anyone waits for it. These are the latest, newest first.
    _regroups: tuple["_native.Handle", ...] = ()
    _ranks_before: Sequence[int] = ()

    @property
    def member_ranks(self) -> Sequence[int]:
        """The ranks that the last `regroup` gave, and before any, all below `num_workers`."""
        for op in filter(_native.op_done, self._regroups):
            with contextlib.suppress(Error):
                _native.op_wait(op, 0)
                return _members(op).ranks
        return self._ranks_before or range(self.num_workers)

    def group(self, ranks: Iterable[int], name: str | None = None) -> Group:
        """Returns the group of `ranks`, which must include this worker. It sends nothing.

        Members are in one group if they give the same ranks in the same order, and the same name.
        """
        given = in_order(ranks, "ranks")
        handle = _native.group_create(self._handle, given, name)
        return Group(handle, tuple(map(operator.index, given)), name, self.rank)

    def barrier(
        self,
        scope: Scope | None = None,
        *,
        group: Group | None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> None:
        """Waits until every worker, or all of `group` or of `scope`, has entered a barrier."""
        options = (_native.OP_WILL_WAIT, 0, timeout, 0, name, group, None)
        _native.node_barrier(self._handle, self._scope_code(scope), options)

    def barrier_async(
        self,
        scope: Scope | None = None,
        *,
        group: Group | None = None,
        timeout: float | None = None,
        name: str | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `barrier`, but returns at once."""
        start = partial(_native.node_barrier, self._handle, self._scope_code(scope))
        return submit(self, start, (0, 0, timeout, 0, name, group, None), no_result, queue)

    def join(self, *, group: Group | None = None, timeout: float | None = None) -> int:
        """Says that this worker has run out of work, and waits until all have.

        Meanwhile the others' allreduce, reduce and broadcast go on without it. Returns the rank of
        the last to join: the one that called the most collectives.
        """
        options = (_native.OP_WILL_WAIT, 0, timeout, 0, None, group, None)
        return _native.result_rank(_native.worker_join(self._handle, options))

    def join_async(
        self,
        *,
        group: Group | None = None,
        timeout: float | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[int]:
        """Like `join`, but returns at once."""
        start = partial(_native.worker_join, self._handle)
        return submit(
            self, start, (0, 0, timeout, 0, None, group, None), _native.result_rank, queue
        )

    def regroup(self, min_workers: int = 0, *, timeout: float | None = None) -> Members:
        """Agrees on a new membership: the workers that are left, and newcomers that call this too.

        It waits until every member that lives has called it, and they make at least `min_workers`.
        Collectives with no group are then among the new members, who keep their ranks. This
        worker's pending collectives fail with `PeerLost`, and so do those that wait for it.
        """
        for hook in self._before_regroup:
            hook(timeout)
        options = (_native.OP_WILL_WAIT, 0, timeout, 0, None, None, None)
        return _members(self._start_regroup(min_workers, options))

    def regroup_async(
        self,
        min_workers: int = 0,
        *,
        timeout: float | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[Members]:
        """Like `regroup`, but returns at once."""
        start = partial(self._start_regroup, min_workers)
        return submit(self, start, (0, 0, timeout, 0, None, None, None), _members, queue)

    def _start_regroup(self, min_workers: int, options: OpOptions) -> "_native.Handle":
        op = _native.worker_regroup(self._handle, min_workers, options)
        pending = [each for each in self._regroups if not _native.op_done(each)]
        self._ranks_before = self.member_ranks
        self._regroups = (op, *pending)
        return op
