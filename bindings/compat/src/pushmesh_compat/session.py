"""The one worker of a BytePS or Horovod process."""

import atexit
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pushmesh
from pushmesh.torch import allgather_object
from pushmesh.torch._names import names_of

from . import handles
from .processes import free_address
from .timeline import Timeline
from .variables import Options, text, unless_set


def _recorded(kind: str) -> Callable[..., pushmesh.Op[Any]]:
    start: Callable[..., pushmesh.Op[Any]] = getattr(pushmesh.Worker, f"{kind}_async")

    def call(self: "Member", *args: object, **keywords: Any) -> pushmesh.Op[Any]:  # noqa: ANN401
        self.check_not_refused()
        timeline, began = self.timeline, pushmesh.clock_ns()
        op = start(self, *args, **keywords)
        if timeline is not None:
            timeline.watch(op, kind, keywords.get("name"), began)
        return op

    return call


class Member(pushmesh.Worker):
    """A worker whose collectives can be recorded, or refused."""

    timeline: Timeline | None = None
    #: Why the other workers would never match a collective that began now.
    refusal = ""

    allgather_async = _recorded("allgather")
    allreduce_async = _recorded("allreduce")
    alltoall_async = _recorded("alltoall")
    broadcast_async = _recorded("broadcast")
    reduce_scatter_async = _recorded("reduce_scatter")

    def check_not_refused(self) -> None:
        if self.refusal:
            raise RuntimeError(self.refusal)

    def record_to(self, timeline: Timeline | None) -> None:
        earlier, self.timeline = self.timeline, timeline
        if earlier is not None:
            earlier.close()


class Place(NamedTuple):
    """Where a worker is in the job, on its host, and among hosts that have its local rank."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    homogeneous: bool


def _place(hosts: dict[int, str], kept: dict[int, int], rank: int) -> Place:
    """A worker that has no local rank in `kept` takes the lowest that is free on its host."""
    local_ranks = dict(kept)
    by_host: dict[str, set[int]] = {host: set() for host in hosts.values()}
    for other, local_rank in kept.items():
        by_host[hosts[other]].add(local_rank)
    for other in sorted(hosts.keys() - kept.keys()):
        taken = by_host[hosts[other]]
        local_ranks[other] = next(each for each in itertools.count() if each not in taken)
        taken.add(local_ranks[other])
    local = by_host[hosts[rank]]
    across = [host for host, taken in by_host.items() if local_ranks[rank] in taken]
    homogeneous = all(len(taken) == len(local) for taken in by_host.values())
    on_host = local_ranks[rank], len(local)
    in_job = list(hosts).index(rank), len(hosts)
    return Place(*in_job, *on_host, across.index(hosts[rank]), len(across), homogeneous)


class Session:
    def __init__(self, complaint: str) -> None:
        """`complaint` is the message for a call that comes before `start`."""
        self._complaint = complaint
        self._member: Member | None = None
        self._place: Place | None = None
        self.started = False
        self._next_job: Options = {}
        self._pid = 0  # Of the process whose worker is open.
        #: The worker's own rank for each rank of the program. They differ only in an elastic job.
        self.worker_ranks: Sequence[int] = ()
        #: All workers in that order, unless it is the order of their own ranks.
        self.world: pushmesh.Group | None = None

    @property
    def worker(self) -> Member:
        if self._member is None or not self.started:
            raise ValueError(self._complaint)
        return self._member

    @property
    def place(self) -> Place:
        if not self.started:
            raise ValueError(self._complaint)
        return self.last_place

    @property
    def last_place(self) -> Place:
        """The place in the current job, or in the one that has been left."""
        if self._place is None:
            raise ValueError(self._complaint)
        return self._place

    def connect(self, options: Options) -> Member:
        """Joins the job. The session starts with `take_place`."""
        options = unless_set(options) | self._next_job
        if self._member is None:
            self._member = Member(**options)
        else:  # The same object, since the program's optimizers hold it.
            Member.__init__(self._member, **options)
            # Optimizers that are made from now on must agree on names with those of newcomers.
            names_of(self._member).restart()
        self._pid = os.getpid()
        atexit.register(self.stop)
        return self._member

    def start(self, options: Options) -> None:
        worker = self.connect(options)
        # The scheduler of `pushmesh run` serves one job, so worker 0 has to run any later one's.
        launched = bool(text("PUSHMESH_ROLE")) and worker.num_servers == 0
        spare = free_address() if launched and worker.rank == 0 else ""
        told = allgather_object((socket.gethostname(), spare), name="init", worker=worker)
        if launched and told[0][1]:
            self._next_job = {"scheduler": told[0][1], "host_scheduler": True}
        self.take_place({rank: host for rank, (host, _) in enumerate(told)}, {})

    def take_place(self, hosts: dict[int, str], local_ranks: dict[int, int]) -> None:
        """Takes each worker's host, in the order of the program's ranks, and local ranks to keep.

        The keys are the workers' own ranks.
        """
        self.started = True
        self._place = _place(hosts, local_ranks, self.worker.rank)
        self.worker_ranks = ranks = list(hosts)
        self.world = None if ranks == sorted(ranks) else self.worker.group(ranks)
        handles.forget_all()

    def worker_rank(self, rank: int) -> int:
        """The worker's own rank, for a rank that the program names."""
        if rank not in range(self.place.size):
            last = self.place.size - 1
            raise pushmesh.InvalidArgument(f"the root is {rank!r:.80}, but ranks are 0 to {last}")
        return self.worker_ranks[int(rank)]

    def stop(self) -> None:
        if self._member is None or self._pid != os.getpid():
            return
        atexit.unregister(self.stop)
        try:
            self._member.close()
        finally:
            self.started, self._pid = False, 0
            self._member.record_to(None)
            handles.forget_all()
