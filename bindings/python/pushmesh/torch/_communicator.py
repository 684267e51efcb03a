"""A process group's side of a worker: how its calls start, are kept track of, and end."""

import atexit
import contextlib
import logging
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
from torch.autograd import profiler

from .._errors import Closed, InvalidArgument
from .._group import Group
from .._worker import Worker
from ._flight_recorder import Entry, Label
from ._work import Tensors, Work

T = TypeVar("T")

#: AllreduceOptions or one of its relatives, which have no common base.
Options: TypeAlias = Any

_NO_TIME = timedelta(0)
_LATE = (
    "a CUDA stream has gone on past a call that failed, so its process group takes no more calls"
)

_log = logging.getLogger("pushmesh")

#: Those that have left a wait to a stream.
_holding: "weakref.WeakSet[Communicator]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_holding.clear)


def _blocking_wait() -> bool:
    """torch's switch for NCCL, with the spellings that it takes."""
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").lower() in ("1", "y", "yes", "t", "true")


def only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise InvalidArgument(f"a call takes one tensor from each process, not {len(items)}")
    return items[0]


class Call(Work):
    """A work that is being put together."""

    timeout: float | None = None
    #: The caller is about to wait, so a blocking call will do. That wakes no other thread.
    blocking = False
    #: Something is due at its end, such as a copy, whether or not anybody waits.
    ends_by_itself = False

    def then(self, step: Callable[[], object]) -> None:
        self.ends_by_itself = True
        super().then(step)


class Communicator:
    """Ranks in arguments are positions in `group`, which the worker calls by their own ranks."""

    #: Whether its job is the result of a reconfiguration.
    reconfigured = False
    #: Whether the group has DDP models, and none has had a forward pass since that.
    awaits_forward = False

    def __init__(
        self, worker: Worker, group: Group, timeout: float | None, owns_worker: bool
    ) -> None:
        self.worker = worker
        self.group = group
        self.timeout = timeout
        self.label = Label(list(group.ranks))
        #: The number of calls so far, sends and recvs included.
        self.sequence = 0
        self._ranks = group.ranks
        self.shares_worker = not owns_worker
        self._closed = False
        # What a barrier or a shutdown must wait for: collectives, and whatever a stream waits for.
        self._outstanding: OrderedDict[Work, None] = OrderedDict()
        # One that failed with nobody looking, for the next barrier to raise.
        self._failed: Work | None = None
        self._holds_streams = not _blocking_wait()
        # The first that failed after its wait had returned. The members learn of that in different
        # calls, so their later ones would no longer pair up.
        self._broken_by: Work | None = None
        self._lock = threading.RLock()  # The thread for callbacks ends works too.
        self._sends_and_recvs: weakref.WeakSet[Work] = weakref.WeakSet()

    def _member(self, index: int) -> int:
        ranks = self._ranks
        if not 0 <= index < len(ranks):
            raise InvalidArgument(f"rank {index} is not in this group of {len(ranks)}")
        return ranks[index]

    def _new_call(self, name: str, outputs: Tensors) -> Call:
        if self._closed:
            raise Closed("the process group has been destroyed or aborted")
        if self._outstanding:
            self._retire_ended()
        if self._broken_by:
            raise _late_error(self._broken_by)
        self.sequence += 1
        call = Call(outputs)
        if self._holds_streams and outputs and outputs[0].is_cuda:
            call.on_hold = self._watch
        call.timeout = self.timeout
        if profiler._is_profiler_enabled:
            _profile(call, name)
        return call

    def refuse_stale_backward(self) -> None:
        if self.awaits_forward and torch._C._current_graph_task_id() >= 0:
            raise InvalidArgument(
                "DDP's forward pass ran before its process group was reconfigured: run it again"
            )

    def _new_collective(self, name: str, inputs: Tensors, outputs: Tensors, opts: Options) -> Call:
        if self.awaits_forward and opts.asyncOp:
            self.refuse_stale_backward()
        call = self._new_call(name, outputs)
        call.timeout = self._timeout_of(opts)
        call.blocking = not opts.asyncOp and (not outputs or outputs[0].is_cpu)
        entry = Entry(self.label, name, inputs, outputs, call.timeout)
        entry.work = weakref.ref(call)
        if not call.blocking:
            entry.keep_caller()
        call.on_end += (entry.retire,)
        return call

    def _timeout_of(self, opts: Options) -> float | None:
        timeout = opts.timeout
        return timeout.total_seconds() if timeout > _NO_TIME else self.timeout

    def _may_shortcut(self) -> bool:
        """Whether a blocking call that needs no step can do without a `Call`, and its 10 us."""
        if self._outstanding:
            self._retire_ended()
        return not (self._closed or self._broken_by or profiler._is_profiler_enabled)

    def _shortcut(
        self, name: str, tensors: Tensors, opts: Options, run: Callable[..., object], *args: object
    ) -> Work:
        self.sequence += 1
        timeout = self._timeout_of(opts)
        entry, succeeded = Entry(self.label, name, tensors, tensors, timeout), False
        try:
            run(*args, group=self.group, timeout=timeout)
            succeeded = True
        finally:
            entry.retire(succeeded)
        return Work(tensors)

    def _start(self, call: Call, kind: str, *args: object, **named: object) -> Callable[[], Any]:
        """Adds the worker's operation of that kind, and returns what will give its result."""
        try:
            start = getattr(self.worker, kind if call.blocking else kind + "_async")
            started = start(*args, group=self.group, timeout=call.timeout, **named)
        except BaseException:
            for op in call.ops:
                op.cancel()
            call.announce(False)
            raise
        if call.blocking:
            return lambda: started
        call.ops += (started,)
        result: Callable[[], Any] = started.wait
        return result

    def _launch(self, call: Call, is_collective: bool = True) -> Work:
        if not call.ops:
            call.complete()
            return call
        if is_collective:
            call.on_end += (partial(self._retire, call),)
        with self._lock:
            if is_collective:
                self._outstanding[call] = None
            else:
                self._sends_and_recvs.add(call)
        if call.ends_by_itself:
            call.when_ended(call.poll)
        return call

    def _watch(self, work: Work) -> None:
        """Sees to the end of a work that only a stream waits for, and frees its tensors then."""
        with self._lock:
            self._outstanding[work] = None
            if self not in _holding:
                _holding.add(self)
                self.worker._before_close.append(partial(_finish_held, weakref.ref(self)))
        work.when_ended(lambda: self._retire(work, work.poll() is None))

    def _retire(self, work: Work, succeeded: bool) -> None:
        with self._lock:
            self._outstanding.pop(work, None)
            if succeeded or self._closed:
                return
            if work.held:
                if not self._broken_by:
                    self._broken_by = work
                    _log.error("%s: %s", _LATE, work.poll())
            elif not work.observed and (not self._failed or self._failed.observed):
                self._failed = work

    def _retire_ended(self) -> None:
        while True:
            with self._lock:
                oldest = next(iter(self._outstanding), None)
            if oldest is None or not oldest.ended():
                return
            self._retire(oldest, oldest.poll() is None)

    def _take_earlier(self) -> list[Work]:
        with self._lock:
            failed, self._failed = self._failed, None
            return [*([failed] if failed and not failed.observed else ()), *self._outstanding]

    def barrier(self, opts: Options) -> Work:
        """Ends when all members have called it, and this one's earlier collectives have ended."""
        if not opts.asyncOp and self._may_shortcut() and not (self._outstanding or self._failed):
            return self._shortcut("barrier", (), opts, self.worker.barrier)
        call = self._new_collective("barrier", (), (), opts)
        earlier = self._take_earlier()
        self._start(call, "barrier")
        if earlier:
            call.ops += tuple(op for work in earlier for op in work.ops if not op.done())
            call.check(partial(_complete_all, earlier))
        return self._launch(call)

    def monitored_barrier(self, timeout: float | None) -> None:
        """It has a name, so that it does not match whatever a rank that is stuck has called."""
        call = self._new_call("monitored_barrier", ())
        call.blocking, call.timeout = True, call.timeout if timeout is None else timeout
        self._start(call, "barrier", name="monitored_barrier")
        self._launch(call)

    def finish_held(self) -> Exception | None:
        """Waits for what streams wait for, and returns a failure that nobody has been told of."""
        with self._lock:
            works = [work for work in self._outstanding if work.held]
        for work in works:
            with contextlib.suppress(RuntimeError):
                work.complete()
            self._retire(work, work.poll() is None)
        broken_by = self._broken_by
        return _late_error(broken_by) if broken_by and not broken_by.observed else None

    def shutdown(self) -> None:
        """Lets collectives end first, since other members may be waiting for them."""
        for work in self._take_earlier():
            with contextlib.suppress(RuntimeError):
                work.complete()
        error = self.finish_held()
        self._close()
        if error:
            raise error

    def abort(self) -> None:
        self._closed = True  # What it cancels is no failure.
        with self._lock:
            works = [*self._outstanding, *self._sends_and_recvs]
        for work in works:
            for op in work.ops:
                op.cancel()
        self._close()

    def leave(self) -> None:
        """Aborts, and waits for the callbacks of futures, which may still write to buckets."""
        self.abort()
        if not self.shares_worker:
            self.worker._callbacks.join()

    def _close(self) -> None:
        self._closed = True
        with self._lock:
            self._outstanding.clear()
            self._failed = self._broken_by = None
        if not self.shares_worker:
            self.worker.close()


class Unconfigured(Communicator):
    """Stands in while a group has no job, and refuses every call with `reason`."""

    shares_worker = False

    def __init__(self, reason: str, label: Label, timeout: float | None) -> None:
        self.label, self.timeout, self.sequence = label, timeout, 0
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Closed(self._reason)

    def finish_held(self) -> None:
        """It has no calls, so there is nothing to finish, shut down or abort."""

    shutdown = abort = leave = finish_held


def _late_error(work: Work) -> Exception:
    error = work.exception()
    assert error
    error.add_note(f"This is an earlier call's error: {_LATE}.")
    return error


def _finish_held(communicator: Callable[[], Communicator | None]) -> None:
    if alive := communicator():
        alive.finish_held()  # A failure has been logged.


@atexit.register
def _finish_held_at_exit() -> None:
    """Peers need the calls that the program takes for ended. A failed program does not wait."""
    if not hasattr(sys, "last_value"):
        for communicator in list(_holding):
            if error := communicator.finish_held():
                raise error


def _complete_all(works: list[Work]) -> None:
    errors = [error for work in works if (error := work.exception())]
    if errors:
        raise errors[0]


def _profile(call: Call, name: str) -> None:
    """Gives the profiler an event that lasts until the call ends, on whichever thread."""
    ended = torch.futures.Future()
    with profiler.record_function(f"pushmesh:{name}") as event:
        event._call_end_callbacks_on_future(ended)
    call.on_end += (ended.set_result,)
    call.ends_by_itself = True
