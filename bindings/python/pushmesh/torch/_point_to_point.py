"""torch.distributed's send and recv."""

import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Cancelled, Mismatch, Timeout
from .._group import Group
from .._worker import Worker
from ._communicator import Communicator, only
from ._flat import flat, is_direct, joined, spread, writable
from ._work import Tensors, Work

_TAGS = 2**64
_SEND, _RECV = (inspect.unwrap(function).__code__ for function in (dist.send, dist.recv))
#: For those two, which only wait for it. Making a work costs more than a small message.
_ENDED = Work(())


class PointToPoint(Communicator):
    def __init__(
        self, worker: Worker, group: Group, timeout: float | None, owns_worker: bool
    ) -> None:
        super().__init__(worker, group, timeout, owns_worker)
        self._rank = worker.rank
        self._to_self = _SelfSends()

    def send(self, tensors: Tensors, index: int, tag: int) -> Work:
        tensor, rank = only(tensors), self._member(index)
        if rank != self._rank and tensor.is_cpu and _caller_blocks() and self._may_shortcut():
            self.sequence += 1
            self.worker.send(
                flat(tensor), rank, tag % _TAGS, group=self.group, timeout=self.timeout
            )
            return _ENDED
        call = self._new_call("send", tensors)
        if rank == self._rank:
            self._to_self.send(tag, joined(tensors))
        else:
            self._start(call, "send", flat(tensor), rank, tag % _TAGS)
        return self._launch(call, is_collective=False)

    def recv(self, tensors: Tensors, index: int, tag: int) -> Work:
        tensor, rank = only(tensors), self._member(index)
        direct = rank != self._rank and tensor.is_cpu and is_direct(tensor)
        if direct and _caller_blocks() and self._may_shortcut():
            self.sequence += 1
            self.worker.recv(
                flat(tensor), rank, tag % _TAGS, group=self.group, timeout=self.timeout
            )
            return _ENDED
        return self._receive(tensor, rank, tag, blocking=False)

    def _close(self) -> None:
        self._to_self.close()
        super()._close()

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        rank = self._rank if self._to_self.has_sent(tag) else None
        return self._receive(only(tensors), rank, tag, _caller_blocks())

    def _receive(self, tensor: torch.Tensor, rank: int | None, tag: int, blocking: bool) -> Work:
        call = self._new_call("recvAnySource" if rank is None else "recv", [tensor])
        if rank == self._rank:
            op = self._to_self.recv(tag, call.timeout)
            call.ops, call.on_hold = (op,), None
            call.then(lambda: _copy(op.wait(), tensor))
            call.source = lambda: self.group.index
        else:
            call.blocking = blocking and tensor.is_cpu
            sender = self._start(call, "recv", writable(tensor, call), rank, tag % _TAGS)
            call.source = lambda: self.group.ranks.index(sender())
        return self._launch(call, is_collective=False)


def _caller_blocks() -> bool:
    """Whether the group's method was reached from dist.send or dist.recv, not their `i` forms.

    torch makes the former out of the latter, and passes nothing that tells them apart. An
    asynchronous call wakes the background thread, which costs more than a small message does.
    """
    asynchronous_form = sys._getframe(2).f_back
    caller = asynchronous_form and asynchronous_form.f_back
    return caller is not None and (caller.f_code is _SEND or caller.f_code is _RECV)


def _copy(sent: torch.Tensor, tensor: torch.Tensor) -> None:
    if (sent.numel(), sent.dtype) != (tensor.numel(), tensor.dtype):
        raise Mismatch(
            f"this rank sent itself {sent.numel()} of {sent.dtype}, "
            f"but its buffer holds {tensor.numel()} of {tensor.dtype}"
        )
    spread(sent, [tensor])


class _SelfRecv:
    """Stands for an Op, whose result is what was sent."""

    def __init__(self, tag: int, timeout: float | None) -> None:
        self.sent: futures.Future[torch.Tensor] = futures.Future()
        self._tag = tag
        self._timeout = dist.default_pg_timeout.total_seconds() if timeout is None else timeout

    def done(self) -> bool:
        return self.sent.done()

    def wait(self, timeout: float | None = None) -> torch.Tensor:
        try:
            return self.sent.result(self._timeout if timeout is None else timeout)
        except futures.CancelledError:
            raise Cancelled("the recv from this rank itself was given up") from None
        except TimeoutError:
            if timeout is None:
                self.cancel()
            raise Timeout(f"this rank has sent itself nothing with tag {self._tag}") from None

    def cancel(self) -> None:
        self.sent.cancel()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        once = [callback]  # A future keeps its callbacks, and through this one the tensor.
        self.sent.add_done_callback(lambda _: once.pop()(self))


class _SelfSends:
    """Matches a rank's sends to itself with its recvs, in order for each tag."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sent: dict[int, deque[torch.Tensor]] = {}
        self._waiting: dict[int, deque[_SelfRecv]] = {}

    def close(self) -> None:
        with self._lock:
            waiting, self._waiting, self._sent = self._waiting, {}, {}
        for recv in chain.from_iterable(waiting.values()):
            recv.cancel()

    def has_sent(self, tag: int) -> bool:
        return tag in self._sent

    def send(self, tag: int, copy: torch.Tensor) -> None:
        with self._lock:
            recv = _take(self._waiting, tag)
            while recv and not recv.sent.set_running_or_notify_cancel():
                recv = _take(self._waiting, tag)
            if not recv:
                self._sent.setdefault(tag, deque()).append(copy)
                return
        recv.sent.set_result(copy)

    def recv(self, tag: int, timeout: float | None) -> _SelfRecv:
        recv = _SelfRecv(tag, timeout)
        with self._lock:
            if tag in self._sent:
                recv.sent.set_result(_take(self._sent, tag))
            else:
                self._waiting.setdefault(tag, deque()).append(recv)
        return recv


def _take(queues: dict[int, deque[Any]], tag: int) -> Any:  # noqa: ANN401
    if tag not in queues:
        return None
    first = queues[tag].popleft()
    if not queues[tag]:
        del queues[tag]
    return first
