"""A process group's life and identity, its barrier, and its messages."""

import contextlib
import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from .._errors import Closed, Error, InvalidArgument
from .._group import Group
from .._op import Op
from .._worker import Worker
from ._work import Receipt, Work

T = TypeVar("T")

#: AllreduceOptions or one of its relatives, which have no common base; or None.
Options: TypeAlias = Any

_NO_TIME = timedelta(0)
_TAGS = 2**64
_SEND, _RECV = (inspect.unwrap(function).__code__ for function in (dist.send, dist.recv))


def only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise InvalidArgument(f"a call takes one tensor from each process, not {len(items)}")
    return items[0]


class ProcessGroupBase(dist.ProcessGroup):
    """Ranks in arguments are positions in `group`, which the worker calls by their own ranks."""

    # torch asks these of the backend behind a group. This group is its own.
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(
        self, worker: Worker, group: Group, store: dist.Store, timeout: float | None, owner: bool
    ) -> None:
        super().__init__(group.index, group.size)
        self._worker = worker
        self._group = group
        self._ranks = group.ranks
        self._store = store
        self._timeout = timeout
        self._owner = owner
        self._name = self._description = ""
        self._closed = False
        # Collectives that a barrier or a shutdown must wait for.
        self._outstanding: deque[Work] = deque()
        self._lock = threading.RLock()

    def getBackendName(self) -> str:
        return "pushmesh"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def _get_backend(self, device: torch.device) -> "ProcessGroupBase":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        # torch attaches its flight recorder to a new group that has any, and that needs a backend
        # in C++. It lists the group only afterwards.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]

    def _begin(self, options: Options = None) -> float | None:
        """Forgets the collectives that have ended, and returns the call's time-out."""
        if self._closed:
            raise Closed("the process group has been destroyed")
        if self._outstanding:
            with self._lock:
                while self._outstanding and self._outstanding[0].ended():
                    self._outstanding.popleft()
        timeout = getattr(options, "timeout", _NO_TIME)
        return timeout.total_seconds() if timeout > _NO_TIME else self._timeout

    def _where(self, options: Options) -> dict[str, Any]:
        return {"group": self._group, "timeout": self._begin(options)}

    def _track(
        self,
        tensors: list[torch.Tensor],
        ops: Sequence[Op[Any]],
        finish: Callable[[], object] | None = None,
    ) -> Work:
        work = Work(tensors, ops, finish)
        work.on_complete = self._forget
        with self._lock:
            self._outstanding.append(work)
        return work

    def _forget(self, work: Work) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._outstanding.remove(work)

    def _member(self, index: int) -> int:
        if not 0 <= index < len(self._ranks):
            raise InvalidArgument(f"rank {index} is not in this group of {len(self._ranks)}")
        return self._ranks[index]

    def barrier(self, opts: Options = None) -> Work:
        """Ends when all members have called it, and this one's earlier collectives have ended."""
        where = self._where(opts)
        if not getattr(opts, "asyncOp", True) and not self._outstanding:
            self._worker.barrier(**where)
            return Work([], ())
        op = self._worker.barrier_async(**where)
        with self._lock:
            earlier = [each for work in self._outstanding for each in work.ops if not each.done()]
        return self._track([], [*earlier, op])

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> Work:
        tensor, rank, timeout = only(tensors), self._member(dstRank), self._begin()
        worker, tag = self._worker, tag % _TAGS
        if tensor.is_cpu and _caller_blocks():
            worker.send(tensor, rank, tag, group=self._group, timeout=timeout)
            return Work(tensors, ())
        op = worker.send_async(tensor, rank, tag, group=self._group, timeout=timeout)
        return Work(tensors, (op,))

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> Work:
        return self._receive(tensors, self._member(srcRank), tag, _caller_blocks())

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> Work:
        return self._receive(tensors, None, tag, _caller_blocks())

    def _receive(
        self, tensors: list[torch.Tensor], rank: int | None, tag: int, blocking: bool
    ) -> Work:
        tensor, timeout = only(tensors), self._begin()
        worker, tag = self._worker, tag % _TAGS
        if blocking and tensor.is_cpu:
            sender = worker.recv(tensor, rank, tag, group=self._group, timeout=timeout)
            return Receipt(tensors, (), lambda: self._ranks.index(sender))
        op = worker.recv_async(tensor, rank, tag, group=self._group, timeout=timeout)
        return Receipt(tensors, (op,), lambda: self._ranks.index(op.wait()))

    def shutdown(self) -> None:
        """Lets collectives end first, since other members may be waiting for them."""
        for work in self._take_outstanding():
            with contextlib.suppress(Error):
                work.complete()
        self._leave()

    def abort(self) -> None:
        for work in self._take_outstanding():
            for op in work.ops:
                op.cancel()
        self._leave()

    def _take_outstanding(self) -> list[Work]:
        with self._lock:
            works, self._outstanding = list(self._outstanding), deque()
        return works

    def _leave(self) -> None:
        self._closed = True
        if self._owner:
            self._worker.close()


def _caller_blocks() -> bool:
    """Whether a group's method was reached from dist.send or dist.recv, and not their `i` forms.

    torch makes the former out of the latter, and passes nothing that tells them apart. An
    asynchronous call wakes the background thread, which costs more than a small message does.
    """
    asynchronous_form = sys._getframe(1).f_back
    caller = asynchronous_form and asynchronous_form.f_back
    return caller is not None and (caller.f_code is _SEND or caller.f_code is _RECV)
