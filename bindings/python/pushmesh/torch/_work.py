"""What torch.distributed's calls return."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error, InvalidArgument
from .._op import Op
from ._sums import wait_all


class _Thread(threading.local):
    completing_a_future = False


_thread = _Thread()


class Work(dist.Work):
    """Operations in flight, and the copies that then put their results into `tensors`."""

    on_complete: Callable[["Work"], None] | None = None
    _finish: Callable[[], object] | None = None
    _future: torch.futures.Future[list[torch.Tensor]] | None = None

    def __init__(
        self,
        tensors: list[torch.Tensor],
        ops: Sequence[Op[Any]],
        finish: Callable[[], object] | None = None,
    ) -> None:
        dist.Work.__init__(self)
        self.ops = ops
        self._tensors = tensors
        if finish:
            self._finish = finish
            self._finishing = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The host waits, also for CUDA tensors.

        Holding the stream, as NCCL does, would deadlock: the operation needs the driver in order to
        end, and the next kernel load or `x.cpu()` would lock the driver until the stream went on.
        """
        self.complete(timeout.total_seconds() if timeout else None)
        return True

    def complete(self, timeout: float | None = None) -> None:
        """Waits, and raises the error if there is one."""
        if len(self.ops) == 1:
            self.ops[0].wait(timeout)
        elif self.ops:
            wait_all(self.ops, timeout)
        if self._finish:
            self._run_finish()
        if self.on_complete:
            self.on_complete(self)

    def _run_finish(self) -> None:
        if self._finish is None:
            return
        inference = any(tensor.is_inference() for tensor in self._tensors)
        with self._finishing, torch.inference_mode(inference), torch.no_grad():
            if self._finish is not None:
                self._finish()
                self._finish = None

    def ended(self) -> bool:
        return all(op.done() for op in self.ops)

    def exception(self) -> Exception | None:
        try:
            if self.ended():
                self.complete()
        except Exception as error:
            return error
        return None

    def is_completed(self) -> bool:
        if not self.ended():
            return False
        self.exception()  # Makes the copies.
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None:
            devices = list({tensor.device for tensor in self._tensors if tensor.is_cuda})
            source = torch.futures.Future(devices=devices)
            # C++ takes an exception that Python has set for a result, but not one from `then`.
            self._future = source.then(lambda done: done.value())
            # Hooks such as PowerSGD wait for a future in another's callback, which would block
            # the only thread that can complete it.
            if _thread.completing_a_future:
                with contextlib.suppress(Error):
                    self.complete()
            self._resolve(source, 0)
        return self._future

    def _resolve(self, future: torch.futures.Future[list[torch.Tensor]], index: int) -> None:
        """Completes `future` when the operations from `index` on have ended."""
        if index < len(self.ops):
            self.ops[index].add_done_callback(lambda _: self._resolve(future, index + 1))
            return
        before, _thread.completing_a_future = _thread.completing_a_future, True
        try:
            if error := self.exception():
                future.set_exception(error)
            else:
                future.set_result(self._tensors)
        finally:
            _thread.completing_a_future = before

    def _source_rank(self) -> int:
        raise InvalidArgument("only the work of a recv has a source rank")

    def source_rank(self) -> int:
        return self._source_rank()


class Receipt(Work):
    """The work of a recv."""

    def __init__(
        self, tensors: list[torch.Tensor], ops: Sequence[Op[int]], source: Callable[[], int]
    ) -> None:
        super().__init__(tensors, ops)
        self._source = source

    def _source_rank(self) -> int:
        return self._source()
