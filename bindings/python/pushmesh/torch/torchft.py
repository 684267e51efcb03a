"""A process group for torchft's Manager. This module alone needs torchft."""

import logging
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from .._errors import Cancelled, Closed, Error, InvalidArgument, PeerLost, Timeout
from .._types import Option
from . import _process_group
from ._work import Tensors, Work

__all__ = ["ProcessGroupPushmesh"]

_log = logging.getLogger("pushmesh")


def _called_by_manager() -> bool:
    """Such a call must not raise: torchft's DDP hook cannot go on after that."""
    return sys._getframe(2).f_globals.get("__name__") == "torchft.manager"


class ProcessGroupPushmesh(ProcessGroupWrapper):
    """Takes the place of torchft's ProcessGroupGloo or ProcessGroupNCCL.

    Each quorum is a job of its own. `timeout` limits its start and each call. `options` are a
    Worker's, such as `token` for replica groups that share no token file.
    """

    _pg: _process_group.ProcessGroupPushmesh | None

    def __init__(self, timeout: timedelta = timedelta(seconds=60), **options: Option) -> None:
        if not isinstance(timeout, timedelta):
            raise InvalidArgument(f"timeout must be a timedelta, not {timeout!r:.80}")
        super().__init__(timeout)
        self._options = options
        self._error: Exception | None = None

    def configure(self, *args: object, **named: object) -> None:
        """A member that is lost meanwhile costs the Manager a step. For other callers it raises."""
        try:
            super().configure(*args, **named)
        except (PeerLost, Timeout, dist.DistError) as error:
            if not _called_by_manager():
                raise
            _log.warning("the quorum did not form, so this step will not be committed: %s", error)
            self._error = error

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        self._error = None
        return _process_group.ProcessGroupPushmesh(
            store, rank, world_size, self._timeout, **self._options
        )

    @property
    def parent(self) -> _process_group.ProcessGroupPushmesh:
        if (group := self._pg) is None:
            raise Closed("the process group has no quorum: it takes calls after `configure`")
        return group

    def getBackendName(self) -> str:
        return "torchft-pushmesh"

    def rank(self) -> int:
        """In the present quorum, like `size`."""
        return 0 if (group := self._pg) is None else int(group.rank())

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        """The Manager learns of a failure from `errored`, before it commits, as on NCCL.

        Any other caller's wait raises it.
        """
        if not _called_by_manager():
            return super().allreduce(tensors, opts)
        if self._error is None:
            try:
                return _Reporting(super().allreduce(tensors, opts), self._report)
            except Closed as error:
                self._report(error)
        return Work(tensors)

    def _report(self, error: Exception) -> None:
        self._error = self._error or error

    def barrier(self, opts: dist.BarrierOptions | None = None) -> dist.Work:
        return super().barrier(opts or dist.BarrierOptions())

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if (group := self._pg) is not None:
            group.set_timeout(timeout)

    def errored(self) -> Exception | None:
        """What has failed since `configure` without raising: the step must not be committed."""
        if self._error is None and (group := self._pg) is not None:
            self._error = group.communicator.finish_held()
        return self._error

    def abort(self, errored: bool = True) -> None:
        if errored:
            self._error = Cancelled("the process group was aborted")
        super().abort(errored)

    def shutdown(self) -> None:
        group, self._pg = self._pg, None
        if group is not None:
            group.shutdown()


class _Reporting(dist.Work):
    """Gives the error of `work` to `report`, and itself succeeds."""

    def __init__(self, work: Work, report: Callable[[Exception], None]) -> None:
        super().__init__()
        self._work, self._report = work, report

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._work.wait(timeout)
        except Error as error:
            self._report(error)
        return True

    synchronize = block_current_stream = wait

    def get_future(self) -> torch.futures.Future[Tensors]:
        def result(_: object) -> Tensors:
            if error := self._work.exception():
                self._report(error)
            return self._work.tensors

        return self._work.get_future().then(result)
