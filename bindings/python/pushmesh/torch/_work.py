"""What torch.distributed's calls return."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist

from .._errors import Error, InvalidArgument
from .._op import Op
from . import _backward_errors
from ._eager import eager

Tensors = Sequence[torch.Tensor]


class Operation(Protocol):
    """What a Work needs of an Op."""

    def done(self) -> bool: ...

    def wait(self, timeout: float | None = None) -> Any: ...  # noqa: ANN401

    def cancel(self) -> None: ...

    def add_done_callback(self, callback: Callable[[Any], object]) -> None: ...


class _Thread(threading.local):
    completing_a_future = False


_thread = _Thread()


class Work(dist.Work):
    """Operations in flight, and the steps that then put their results into `tensors`.

    Whichever thread first finds the operations ended takes the steps. On a GPU, `wait` may queue
    them earlier, behind a hold.
    """

    #: Each is called once, with whether the work succeeded.
    on_end: tuple[Callable[[bool], object], ...] = ()
    #: Whether the program has had the chance to see an error.
    observed = False
    #: For a recv, returns the sender's rank in the group.
    source: Callable[[], int] | None = None
    #: Called by the first `wait` that succeeds.
    after_wait: Callable[[], object] | None = None
    #: If it is set, `wait` may leave the waiting to a CUDA stream. It then calls this once, so that
    #: somebody else sees to the end.
    on_hold: Callable[["Work"], object] | None = None
    #: Whether that has happened.
    held = False
    _steps: "_Steps | None" = None
    _future: torch.futures.Future[Tensors] | None = None

    def __init__(self, tensors: Tensors, ops: Sequence[Operation] = ()) -> None:
        dist.Work.__init__(self)
        self.tensors = tensors
        self.ops = tuple(ops)

    def then(self, step: Callable[[], object]) -> None:
        """Adds a step that writes to the tensors."""
        self._steps = self._steps or _Steps(self.tensors)
        self._steps.writes.append(step)

    def check(self, step: Callable[[], object]) -> None:
        """Adds a step that only raises errors. Such steps come first."""
        self._steps = self._steps or _Steps(self.tensors)
        self._steps.checks.append(step)

    def complete(self, timeout: float | None = None) -> None:
        """Waits, and raises the error if there is one."""
        try:
            if self.ops:
                _wait_for_all(self.ops, timeout)
            if self._steps:
                self._steps.take()
        except Exception:
            if self.ended():
                self.announce(False)
            raise
        if self.on_end:
            self.announce(True)

    def announce(self, succeeded: bool) -> None:
        callbacks, self.on_end = self.on_end, ()
        for callback in callbacks:
            callback(succeeded)

    def ended(self) -> bool:
        return all(op.done() for op in self.ops)

    def poll(self) -> Exception | None:
        """Completes the work if that needs no wait, and returns its error."""
        try:
            if self.ended():
                self.complete()
        except Exception as error:
            return error
        return None

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Calls back here and now, or else on the worker's thread for callbacks."""
        pending = [op for op in self.ops if not op.done()]
        if pending:
            pending[-1].add_done_callback(lambda _: self.when_ended(callback))
        else:
            callback()

    @eager
    def wait(self, timeout: timedelta | None = None) -> bool:
        """With CUDA tensors and no `timeout`, the current stream waits and the host goes on."""
        if timeout or not self.on_hold or not self._hold_stream(self.on_hold):
            self.observed = True
            if self.ops or self._steps:
                self.complete(timeout.total_seconds() if timeout else None)
        if self._steps:
            self._steps.precede_current_stream()
        if callback := self.after_wait:
            self.after_wait = None
            callback()
        return True

    def _hold_stream(self, on_hold: Callable[["Work"], object]) -> bool:
        """Returns false if the host is to wait instead."""
        stream, steps = torch.cuda.current_stream(self.tensors[0].device), self._steps
        if self.ended() or (steps and steps.writes and steps.stream != stream):
            return False
        for op in self.ops:
            cast("Op[Any]", op).hold_stream(stream)
        if not self.held:
            self.held = True
            on_hold(self)
        if steps:
            steps.write()
        return True

    @eager
    def exception(self) -> Exception | None:
        error = self.poll()
        self.observed |= error is not None
        return error

    @eager
    def is_completed(self) -> bool:
        if not self.ended():
            return False
        self.poll()
        return not self._steps or self._steps.have_ended()

    @eager
    def is_success(self) -> bool:
        return self.exception() is None

    @eager
    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    @eager
    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self.tensors)

    @eager
    def get_future(self) -> torch.futures.Future[Tensors]:
        if self._future is None:
            self.observed = True
            devices = list({tensor.device for tensor in self.tensors if tensor.is_cuda})
            source = torch.futures.Future(devices=devices)
            # C++ takes an exception that Python has set for a result, but not one from `then`. It
            # would also keep it, and through its traceback this work, where no collector looks.
            errors: list[Exception] = []
            self._future = source.then(partial(_value_or_error, errors))
            # Hooks such as PowerSGD wait for a future in another's callback, which would block
            # the only thread that can complete it.
            if _thread.completing_a_future:
                with contextlib.suppress(Error):
                    self.complete()
            self.when_ended(lambda: self._resolve(source, errors))
        return self._future

    def _resolve(self, future: torch.futures.Future[Tensors], errors: list[Exception]) -> None:
        before, _thread.completing_a_future = _thread.completing_a_future, True
        try:
            if error := self.poll():
                _backward_errors.note(error)
                errors.append(error)
                future.set_result([])
            else:
                with self._steps.on_stream() if self._steps else contextlib.nullcontext():
                    future.set_result(list(self.tensors))  # Its consumers follow that stream.
        finally:
            _thread.completing_a_future = before

    @eager
    def source_rank(self) -> int:
        if self.source is None:
            raise InvalidArgument("only the work of a recv has a source rank")
        return self.source()

    _source_rank = source_rank

    @eager
    def boxed(self) -> torch.ScriptObject:
        return for_cpp(self).boxed()


def _value_or_error(errors: list[Exception], done: torch.futures.Future[Tensors]) -> object:
    if errors:
        raise errors.pop()
    return done.value()


def _wait_for_all(ops: Sequence[Operation], timeout: float | None) -> None:
    """An error is raised only when all have ended, so that their tensors are free."""
    for index, op in enumerate(ops):
        try:
            op.wait(timeout)
        except Error:
            if op.done():
                for other in ops[index + 1 :]:
                    with contextlib.suppress(Error):
                        other.wait(timeout)
            raise


class _Steps:
    """They have the same effect on whichever thread takes them, and in whichever of its modes."""

    def __init__(self, tensors: Tensors) -> None:
        self.checks: list[Callable[[], object]] = []
        self.writes: list[Callable[[], object]] = []
        self._lock = threading.RLock()
        self._inference = any(tensor.is_inference() for tensor in tensors)
        on_gpu = tensors and tensors[0].is_cuda
        #: The caller's, to which the allocator returns the buffers that the writes read.
        self.stream = torch.cuda.current_stream(tensors[0].device) if on_gpu else None
        # The host never waits for that stream, which may be held for a later call.
        self._written: torch.cuda.Event | None = None

    def take(self) -> None:
        with self._lock:
            _run(self.checks)
            self.write()

    def write(self) -> None:
        """On a GPU it only queues them."""
        with self._lock:
            if self.writes:
                with (
                    torch.inference_mode(self._inference),
                    torch.no_grad(),
                    torch._C._DisableTorchDispatch(),
                    self.on_stream(),
                ):
                    _run(self.writes)
                    if self.stream:
                        self._written = self.stream.record_event()

    def have_ended(self) -> bool:
        return self._written is None or self._written.query()

    def precede_current_stream(self) -> None:
        if self.stream and self._written:
            torch.cuda.current_stream(self.stream.device).wait_event(self._written)

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        if self.stream is None:
            yield
        else:
            # The device comes first, or a new thread would make a context on GPU 0.
            with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
                yield


def _run(steps: list[Callable[[], object]]) -> None:
    while steps:  # One that raises stays, to raise again for the next waiter.
        steps[0]()
        del steps[0]


class _Holder(dist.ProcessGroup):
    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, opts: object) -> Work:
        return self._work


def for_cpp(work: dist.Work) -> dist.Work:
    """Returns a work that C++ may keep after Python has dropped it.

    C++ holds only its own half of a Python object, on which a wait would then never end. The one
    exception is the wrapper that it puts around what a Python process group returns to it.
    """
    return dist.ProcessGroup.barrier(_Holder(work)) if isinstance(work, Work) else work
