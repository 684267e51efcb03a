"""Starting and stopping, ranks, process sets, and what the build can do."""

import itertools
import operator
import os
from collections.abc import Iterable

import torch

import pushmesh
from horovod.common import options
from pushmesh_compat import variables
from pushmesh_compat.refusal import refuse
from pushmesh_compat.session import Session
from pushmesh_compat.timeline import Timeline

from . import elastic

session = Session("Horovod has not been initialized; use hvd.init().")


class ProcessSet:
    """Some of the ranks, for `process_set`. Pass it to `init` or `add_process_set` first."""

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        if not isinstance(ranks_or_comm, Iterable):
            refuse("MPI communicators", "give ProcessSet a list of ranks")
        self.ranks = sorted(map(operator.index, ranks_or_comm))
        self.process_set_id: int | None = None
        self._group: pushmesh.Group | None = None

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's position in the set, or -1 if it is not in it."""
        if self.process_set_id is None:
            return None
        return self.ranks.index(rank()) if self.included() else -1

    def included(self) -> bool:
        return rank() in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
_sets: list[ProcessSet] = []
_set_ids = itertools.count(1)


def group_of(process_set: ProcessSet) -> pushmesh.Group | None:
    own = rank()
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered; pass it to hvd.add_process_set()")
    if process_set is not global_process_set and process_set._group is None:
        raise ValueError(f"rank {own} is not a member of {process_set}")
    return process_set._group


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every rank makes the same calls in the same order."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    ranks = added.ranks
    if not ranks or ranks[0] < 0 or ranks[-1] >= size() or len(set(ranks)) < len(ranks):
        raise ValueError(f"a process set needs different ranks from 0 to {size() - 1}, not {ranks}")
    if any(ranks == known.ranks for known in (global_process_set, *_sets)):
        raise ValueError(f"there is a process set of the ranks {ranks} already")
    added.process_set_id = next(_set_ids)
    added._group = session.worker.group(ranks) if added.included() else None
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
    global _set_ids
    if comm is not None and comm != []:
        refuse("hvd.init(comm=...)", "start all the ranks, and use process_sets")
    if variables.switch("HOROVOD_ELASTIC"):
        elastic.refuse_elastic("HOROVOD_ELASTIC")
    session.start(options.options())
    global_process_set.ranks = list(range(size()))
    global_process_set.process_set_id = 0
    _set_ids = itertools.count(1)
    if local_rank() == 0:
        variables.report_ignored(("HOROVOD_",), options.HONOURED)
    if variables.text("HOROVOD_TIMELINE") not in ("", "DYNAMIC"):
        start_timeline(variables.text("HOROVOD_TIMELINE"))


def shutdown() -> None:
    for process_set in list(_sets):
        remove_process_set(process_set)
    session.stop()


def is_initialized() -> bool:
    return session.started


def rank() -> int:
    return session.worker.rank


def size() -> int:
    return session.worker.num_workers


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
