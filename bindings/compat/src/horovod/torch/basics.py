"""Starting and stopping, ranks, process sets, and what the build can do."""

import itertools
import operator
import os
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

import pushmesh
from horovod.common import options
from horovod.common.elastic_job import ElasticJob
from pushmesh.torch._names import Owner
from pushmesh_compat import variables
from pushmesh_compat.refusal import refuse
from pushmesh_compat.session import Session
from pushmesh_compat.timeline import Timeline

session = Session("Horovod has not been initialized; use hvd.init().")
_elastic_job: ElasticJob | None = None


class ProcessSet:
    """Some of the ranks, for `process_set`. Pass it to `init` or `add_process_set` first."""

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        if not isinstance(ranks_or_comm, Iterable):
            refuse("MPI communicators", "give ProcessSet a list of ranks")
        self.ranks = sorted(map(operator.index, ranks_or_comm))
        self.process_set_id: int | None = None
        self._group: pushmesh.Group | None = None
        # `ranks` has those of them that an elastic job has now.
        self._given_ranks = self.ranks

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's position in the set, or -1 if it is not in it."""
        if self.process_set_id is None:
            return None
        return self.ranks.index(rank()) if self.included() else -1

    def included(self) -> bool:
        return rank() in self.ranks

    def _find_members(self) -> None:
        self.ranks = [each for each in self._given_ranks if each < size()]
        members = map(session.worker_rank, self.ranks)
        self._group = session.worker.group(list(members)) if self.included() else None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
_sets: list[ProcessSet] = []
_set_ids = itertools.count(1)
_optimizers: WeakKeyDictionary[Owner, ProcessSet] = WeakKeyDictionary()


def group_of(process_set: ProcessSet) -> pushmesh.Group | None:
    """For a collective that is to begin now."""
    session.worker.check_not_refused()
    return _registered_group(process_set)


def _registered_group(process_set: ProcessSet) -> pushmesh.Group | None:
    own = rank()
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered; pass it to hvd.add_process_set()")
    if process_set is not global_process_set and process_set._group is None:
        raise ValueError(f"rank {own} is not a member of {process_set}")
    return process_set._group


def follow_resets(optimizer: Owner, process_set: ProcessSet) -> None:
    """Gives an optimizer the set's new group after each reset."""
    _optimizers[optimizer] = process_set


def training_group(process_set: ProcessSet) -> pushmesh.Group | None:
    """A rank outside the set trains by itself."""
    worker = session.worker
    return _registered_group(process_set) if process_set.included() else worker.group([worker.rank])


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every rank makes the same calls in the same order."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    ranks = added.ranks
    if not ranks or ranks[0] < 0 or ranks[-1] >= size() or len(set(ranks)) < len(ranks):
        raise ValueError(f"a process set needs different ranks from 0 to {size() - 1}, not {ranks}")
    if any(ranks == known.ranks for known in (global_process_set, *_sets)):
        raise ValueError(f"there is a process set of the ranks {ranks} already")
    added.process_set_id = next(_set_ids)
    added._given_ranks = ranks
    added._find_members()
    _sets.append(added)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Returns whether the set was registered and could be removed; the global one cannot."""
    if process_set not in _sets:
        return False
    for same in [each for each in _sets if each.process_set_id == process_set.process_set_id]:
        _sets.remove(same)
        same.process_set_id = same._group = None
    return True


def init(comm: object = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Joins the job that horovodrun, mpirun, srun or torchrun started, or makes a job of one.

    If it is repeated, it only registers `process_sets`.
    """
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets is a list or "dynamic", not {process_sets!r}')
    if not session.started:
        _start(comm)
    earlier = {tuple(known.ranks): known for known in _sets}
    for given in () if isinstance(process_sets, str) else process_sets or ():
        if not isinstance(given, ProcessSet):
            raise ValueError(f"process_sets must hold hvd.ProcessSet objects, not {given!r:.80}")
        known = earlier.pop(tuple(given.ranks), None)
        if given is global_process_set or given in _sets:
            continue
        if known is None:
            add_process_set(given)
        else:
            given.process_set_id, given._group = known.process_set_id, known._group
            _sets.append(given)


def _start(comm: object) -> None:
    global _elastic_job, _set_ids
    if comm is not None and comm != []:
        refuse("hvd.init(comm=...)", "start all the ranks, and use process_sets")
    if variables.switch("HOROVOD_ELASTIC"):
        _elastic_job = _elastic_job or ElasticJob(session, options.options())
        reset(needs_sync=True)
    else:
        session.start(options.options())
        _follow_members()
    _set_ids = itertools.count(1)
    if local_rank() == 0:
        variables.report_ignored(("HOROVOD_",), options.HONOURED)
    if variables.text("HOROVOD_TIMELINE") not in ("", "DYNAMIC"):
        start_timeline(variables.text("HOROVOD_TIMELINE"))


def elastic_job() -> ElasticJob | None:
    return _elastic_job if session.started else None


def reset(needs_sync: bool) -> bool:
    """Goes on with the workers that an elastic job has now. Returns whether any needs a sync."""
    needs_sync = _elastic_job.regroup(needs_sync) if _elastic_job else needs_sync
    _follow_members()
    for optimizer, process_set in _optimizers.items():
        if process_set.process_set_id is not None:
            optimizer.group = training_group(process_set)
    return needs_sync


def _follow_members() -> None:
    global_process_set.ranks = list(range(size()))
    global_process_set.process_set_id, global_process_set._group = 0, session.world
    for process_set in _sets:
        process_set._find_members()


def shutdown() -> None:
    """A worker of an elastic job stays in it until it exits, and its next `init` is a reset."""
    for process_set in list(_sets):
        remove_process_set(process_set)
    if elastic_job():
        stop_timeline()
        session.started = False
    elif not _elastic_job:
        session.stop()


def is_initialized() -> bool:
    return session.started


def rank() -> int:
    return session.place.rank


def size() -> int:
    return session.place.size


def local_rank() -> int:
    return session.place.local_rank


def local_size() -> int:
    return session.place.local_size


def cross_rank() -> int:
    return session.place.cross_rank


def cross_size() -> int:
    return session.place.cross_size


def is_homogeneous() -> bool:
    return session.place.homogeneous


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Records rank 0's collectives. There are no cycles to mark."""
    if rank() == 0:
        stop_timeline()
        session.worker.record_to(Timeline(file_path, 0))


def stop_timeline() -> None:
    session.worker.record_to(None)


def _no() -> bool:
    """Pushmesh carries everything itself, whichever launcher started it."""
    return False


mpi_built = mpi_enabled = gloo_built = gloo_enabled = _no
nccl_built = ddl_built = ccl_built = rocm_built = _no


def cuda_built() -> bool:
    return bool(torch.cuda.is_available())


def mpi_threads_supported() -> bool:
    """Programs ask before they use mpi4py beside Horovod. Pushmesh makes no MPI calls."""
    return True
