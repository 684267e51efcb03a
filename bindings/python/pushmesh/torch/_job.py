"""The process's own worker, and how the ranks of torch.distributed come to be a job."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing import util
from typing import NoReturn
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from _pushmesh_torch import NO_TIMEOUT_GIVEN

from .._errors import Closed, InvalidArgument, Unavailable
from .._worker import Worker
from ._meeting import new_job

_lock = threading.RLock()
_default: Worker | None = None
# The process group of another backend whose ranks `_default` has, if it was made for one.
_made_for: object = None
# How many default groups `_default` has served.
_worlds = 0


def default_worker() -> Worker:
    """Returns the worker that stands for this process wherever none is given.

    Under torch.distributed it has that job's rank and size, whichever the backend. Otherwise it is
    a `Worker()`. All workers must make their first call, and it returns when they have.
    """
    with _lock:
        if not (dist.is_available() and dist.is_initialized()):
            return _default or _keep(Worker())
        return _worker_for_world(None)


def worker_or_default(worker: Worker | None) -> Worker:
    if worker is not None and not isinstance(worker, Worker):
        raise InvalidArgument(f"worker must be a pushmesh.Worker, not {worker!r:.80}")
    return worker or default_worker()


def world_worker(
    store: dist.Store, rank: int, size: int, timeout: float | None
) -> tuple[Worker, bool]:
    """The worker for a default group that is being made, and whether it ends with the group."""
    global _worlds
    with _lock:
        worker = _running_worker(rank, size) or _keep(_join(store, rank, size, timeout))
        _worlds += 1
        return worker, not _scheduler_is_named()


def subgroup_worker(has_everyone: bool, timeout: float | None) -> Worker | None:
    """The default worker, unless making it would need ranks that are not in the new group."""
    with _lock:
        if has_everyone:
            return _worker_for_world(timeout)
        return _running_worker(dist.get_rank(), dist.get_world_size())


def leave_world() -> None:
    """For a default group that is being reconfigured. It leaves even a job that has servers."""
    with _lock:
        worker = _default
    if worker:
        worker.close()
        worker._callbacks.join()


def enter_world(worker: Worker) -> None:
    """Makes the worker of the reconfigured default group the default one."""
    with _lock:
        _keep(worker)


def world_suffix() -> str:
    """Keeps groups apart from those that had their names before the last `init_process_group`."""
    return f" of world {_worlds}" if _worlds > 1 else ""


def _worker_for_world(timeout: float | None) -> Worker:
    rank, size = dist.get_rank(), dist.get_world_size()
    if worker := _running_worker(rank, size):
        return worker
    if hasattr(dist.group.WORLD, "communicator"):
        raise Closed("the default process group has no job until it is reconfigured")
    store = dist.PrefixStore("pushmesh/", dist.distributed_c10d._get_default_store())
    worker = _join(store, rank, size, timeout)
    return _keep(worker, None if _scheduler_is_named() else dist.group.WORLD)


def _running_worker(rank: int, size: int) -> Worker | None:
    """The default worker, if there is one and it fits the current torch.distributed job."""
    current = _made_for is None or _made_for is dist.group.WORLD
    fits = _default and current and (_default.rank, _default.num_workers) == (rank, size)
    return _default if fits else None


def _keep(worker: Worker, made_for: object = None) -> Worker:
    global _default, _made_for, _worlds

    def forget() -> None:
        global _default
        if _default is worker:
            _default = None

    _default, _made_for, _worlds = worker, made_for, 0
    worker._before_close.append(forget)
    # The children of multiprocessing end without the handlers that would leave the job.
    if multiprocessing.parent_process():
        worker._before_close.append(util.Finalize(None, worker.close, exitpriority=0).cancel)
    return worker


def _scheduler_is_named() -> bool:
    """Such a scheduler, and its servers, serve one job. So its worker stays until the exit."""
    return bool(os.environ.get("PUSHMESH_SCHEDULER", "").strip())


def _join(store: dist.Store, rank: int, size: int, timeout: float | None) -> Worker:
    if _scheduler_is_named():
        return Worker(rank=rank, workers=size, join_timeout=timeout)
    return new_job(store, rank, size, timeout, {})


class _NoStore(dist.Store):
    def _refuse(self, *_: object) -> NoReturn:
        raise Unavailable(
            'init_method="pushmesh://" provides no store, which other backends need: use '
            '"tcp://HOST:PORT", or "env://" with MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE'
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


# torch keeps only the C++ half of a store alive.
_stores: list[dist.Store] = []


def rendezvous(url: str, timeout: timedelta | None) -> Iterator[tuple[dist.Store, int, int]]:
    """`init_method="pushmesh://"`: rank and size are those of a `Worker()`."""
    given = {key: int(values[0]) for key, values in parse_qs(urlparse(url).query).items()}
    rank, size = given.get("rank", -1), given.get("world_size", -1)
    with _lock:
        worker = _default or _keep(
            Worker(
                rank=rank if rank >= 0 else None,
                workers=size if size >= 0 else None,
                join_timeout=seconds(timeout),
            )
        )
        if not _stores:
            _stores.append(_NoStore())
    yield _stores[0], worker.rank, worker.num_workers


def seconds(timeout: timedelta | None) -> float | None:
    """A group's time-out, or None for that of the options."""
    return None if timeout is None or timeout == NO_TIMEOUT_GIVEN else timeout.total_seconds()
