"""The process's own worker, and how the ranks of torch.distributed come to be a job."""

import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import NoReturn
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from .._errors import InvalidArgument, Unavailable
from .._worker import Worker
from ._meeting import new_job

_lock = threading.RLock()
_default: Worker | None = None
# The process group of another backend whose ranks `_default` has, if it was made for one.
_made_for: object = None


def default_worker() -> Worker:
    """Returns the worker that stands for this process wherever none is given.

    Under torch.distributed it has that job's rank and size, whichever the backend. Otherwise it is
    a `Worker()`. All workers must make their first call, and it returns when they have.
    """
    with _lock:
        if not (dist.is_available() and dist.is_initialized()):
            return _default or _keep(Worker())
        rank, size = dist.get_rank(), dist.get_world_size()
        if worker := running_worker(rank, size):
            return worker
        store = dist.PrefixStore("pushmesh/", dist.distributed_c10d._get_default_store())
        return _keep(_join(store, rank, size, None), dist.group.WORLD)


def worker_or_default(worker: Worker | None) -> Worker:
    if worker is not None and not isinstance(worker, Worker):
        raise InvalidArgument(f"worker must be a pushmesh.Worker, not {worker!r:.80}")
    return worker or default_worker()


def running_worker(rank: int, size: int) -> Worker | None:
    """The default worker, if there is one and it fits the current torch.distributed job."""
    current = _made_for is None or _made_for is dist.group.WORLD
    fits = _default and current and (_default.rank, _default.num_workers) == (rank, size)
    return _default if fits else None


def world_worker(store: dist.Store, rank: int, size: int, timeout: float | None) -> Worker:
    """The worker for a default process group that is being made."""
    with _lock:
        return running_worker(rank, size) or _keep(_join(store, rank, size, timeout))


def _keep(worker: Worker, made_for: object = None) -> Worker:
    global _default, _made_for

    def forget() -> None:
        global _default
        if _default is worker:
            _default = None

    _default, _made_for = worker, made_for
    worker._before_close.append(forget)
    return worker


def _join(store: dist.Store, rank: int, size: int, timeout: float | None) -> Worker:
    if os.environ.get("PUSHMESH_SCHEDULER", "").strip():
        return Worker(rank=rank, workers=size, join_timeout=timeout)
    return new_job(store, rank, size, timeout)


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
    """A group's time-out. torch cannot say that none was given, so its default stands for that."""
    if timeout is None or timeout == dist.constants.default_pg_timeout:
        return None
    return timeout.total_seconds()
