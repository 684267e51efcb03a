"""A worker's part in an elastic job: whom it goes on with, and under which rank."""

import array
import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from typing import NamedTuple

import pushmesh
from pushmesh.torch import allgather_object
from pushmesh_compat.session import Session
from pushmesh_compat.variables import Options, count, switch, text

from .driver_folder import DriverFolder
from .exceptions import HostsUpdatedInterrupt
from .newcomers import NewcomerWatch
from .options import elastic_timeout

_LAUNCHER_RANKS = """OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE PMI_RANK PMI_SIZE RANK SLURM_PROCID
    WORLD_SIZE"""
_CHECK_DRIVER_SECONDS = 5
_TOO_EARLY = (
    "this worker has joined a running job, whose members have passed this collective and wait in "
    "the function of hvd.elastic.run: move the call into that function"
)


class _Announcement(NamedTuple):
    """What a worker tells the others after a regroup. Their order is that of the new ranks."""

    lacks_state: bool
    last_rank: int
    worker_rank: int
    host: str
    pid: int
    worker_id: int
    generation: int
    needs_sync: bool
    local_rank: int | None
    in_function: bool


def is_recoverable(error: pushmesh.Error) -> bool:
    """Whether a loss may have caused it. Any other error would come again after a reset."""
    transient = pushmesh.PeerLost | pushmesh.Timeout | pushmesh.RemoteError | pushmesh.Cancelled
    return isinstance(error, transient) or type(error) is pushmesh.Error


class ElasticJob:
    """Horovod's ranks have no gaps, and rank 0 is the worker that has had the state for longest."""

    def __init__(self, session: Session, options: Options) -> None:
        self._min_size = count("HOROVOD_ELASTIC_MIN_NP", 1)
        self._reset_limit = count("HOROVOD_ELASTIC_RESET_LIMIT", sys.maxsize)
        self._id = count("HOROVOD_ELASTIC_WORKER_ID", 0)
        folder = text("HOROVOD_ELASTIC_FOLDER")
        self._driver = DriverFolder(folder) if folder else None
        self._session = session
        with _without_launcher_ranks():
            self._worker = session.connect(options | {"elastic": True})
        #: A newcomer has it after its first sync.
        self.has_state = _is_founder(self._worker)
        #: Which processes the members are.
        self.members: list[tuple[str, int]] = []
        self._in_function = False
        self._rank = self._worker.num_workers
        # It never changes, since the program has chosen its GPU by it.
        self._local_rank = self._worker.rank if self._driver else None
        self._generation = 0
        self._leaving = False
        self._watch: NewcomerWatch | None = None

    def regroup(self, needs_sync: bool) -> bool:
        """Gives the session its new ranks. Returns whether any worker needs a sync."""
        if self._leaving:
            self._session.stop()
            sys.exit(0)
        self._worker.refusal = ""
        told = self._exchange_announcements(needs_sync)
        if told[0].lacks_state:
            if self._driver and self._generation == 0:  # It is too late, and the driver knows.
                sys.exit(0)
            raise RuntimeError(
                "no worker that has the training state is left: the job has ended, or has lost "
                "them all. Start it again, from a checkpoint"
            )
        self._generation = 1 + max(each.generation for each in told)
        if self._driver:
            ids = [each.worker_id for each in told]
            self._driver.report_members(self._generation, ids, self._id)
        if self._generation - 1 > self._reset_limit:
            raise RuntimeError(f"the job has exceeded its reset limit of {self._reset_limit}")
        self._session.take_place(
            {each.worker_rank: each.host for each in told},
            {each.worker_rank: each.local_rank for each in told if each.local_rank is not None},
        )
        place = self._session.place
        self._rank, self._local_rank = place.rank, place.local_rank
        self.members = [(each.host, each.pid) for each in told]
        if told[0].in_function and not (self._in_function or self.has_state):
            self._worker.refusal = _TOO_EARLY
        for name in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"):
            os.environ[f"HOROVOD_{name.upper()}"] = str(getattr(place, name))
        return any(each.needs_sync or each.lacks_state for each in told)

    def _exchange_announcements(self, needs_sync: bool) -> list[_Announcement]:
        own = (not self.has_state, self._rank, self._worker.rank, socket.gethostname())
        process = os.getpid(), self._id, self._generation
        while True:
            self._wait_for_members()
            try:
                announcement = _Announcement(
                    *own, *process, needs_sync, self._local_rank, self._in_function
                )
                return sorted(allgather_object(announcement, name="ranks", worker=self._worker))
            except pushmesh.Error as error:
                if not is_recoverable(error):
                    raise
                needs_sync = True

    def _wait_for_members(self) -> None:
        if not self.has_state:  # The members may commit seldom, and it is they who give up.
            self._worker.regroup(timeout=float("inf"))
            return
        timeout = elastic_timeout()
        op = self._worker.regroup_async(self._min_size, timeout=timeout)
        while not op.done():
            with contextlib.suppress(pushmesh.Timeout):
                op.wait(_CHECK_DRIVER_SECONDS)
            if not op.done() and self._driver and self._driver.is_finished():
                raise self._give_up("but one has finished, and no more will be started")
        try:
            op.wait()
        except pushmesh.Timeout as error:
            raise self._give_up(f"and has waited {timeout} s for them") from error

    def _give_up(self, why: str) -> RuntimeError:
        if self._driver:  # Or it would wait for a member that is frozen.
            self._driver.report_members(self._generation + 1, [self._id], self._id)
        return RuntimeError(f"the job needs at least {self._min_size} workers (--min-np), {why}")

    @contextlib.contextmanager
    def running_function(self) -> Iterator[None]:
        """A newcomer that has got this far has caught up with the members."""
        before, self._in_function, self._worker.refusal = self._in_function, True, ""
        try:
            yield
        finally:
            self._in_function = before

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Within this context, which a regroup must not interrupt, rank 0 looks for newcomers."""
        has_room = self._session.place.size < self._worker.num_workers
        self._watch = NewcomerWatch() if self._rank == 0 and has_room else None
        try:
            yield
        finally:
            if self._watch:
                self._watch.stop()
            self._watch = None

    def check_for_updates(self) -> None:
        """Raises HostsUpdatedInterrupt on all workers if one is to join or leave."""
        self._leaving = bool(self._driver and self._driver.is_asked_to_leave(self._id))
        flags = array.array("i", [bool(self._watch and self._watch.any_waiting), self._leaving])
        self._worker.allreduce(flags, "max", name="host updates", group=self._session.world)
        joining, leaving = flags
        if joining or leaving:
            raise HostsUpdatedInterrupt(skip_sync=not joining)


def _is_founder(worker: pushmesh.Worker) -> bool:
    """Whether it has started the job. A newcomer is refused any collective until it regroups."""
    try:
        worker.barrier(group=worker.group([worker.rank]))
    except pushmesh.InvalidArgument:
        return False
    except pushmesh.PeerLost:
        pass
    return True


@contextlib.contextmanager
def _without_launcher_ranks() -> Iterator[None]:
    """With a scheduler of its own, a job has processes from several launches, whose ranks clash."""
    separate = text("PUSHMESH_SCHEDULER") and not switch("PUSHMESH_HOST_SCHEDULER")
    names = _LAUNCHER_RANKS.split() if separate else []
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
