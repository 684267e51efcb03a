"""`hvd.elastic.run`, which starts a training function again after each change of workers."""

import functools
import sys
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from horovod.common.elastic import State
from horovod.common.elastic_job import ElasticJob, is_recoverable
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.torch import basics, skipped_broadcasts

S = TypeVar("S", bound=State)
T = TypeVar("T")
P = ParamSpec("P")

# After this many failures in a row with the same workers and no commit, the cause is not a loss.
_MAX_REPEATS = 3


def run(func: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Makes `func(state, ...)` survive changes of workers, if the job is elastic.

    The state is synchronized from rank 0 before each call. After a failure it is first restored to
    its last commit. Before the function, a newcomer skips barriers and broadcasts of the state,
    and is refused any other collective.
    """

    @functools.wraps(func)
    def wrapper(state: S, *args: P.args, **kwargs: P.kwargs) -> T:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be a hvd.elastic.State, not {state!r:.80}")
        call = functools.partial(func, state, *args, **kwargs)
        if job := basics.elastic_job():
            with job.running_function():
                return _Recovery(job, state).run(call)
        state.sync()
        return call()

    return wrapper  # type: ignore[return-value]  # The state may be given by its keyword too.


class _Recovery:
    def __init__(self, job: ElasticJob, state: State) -> None:
        self._job = job
        self._state = state
        self._repeats = 0

    def run(self, call: Callable[[], T]) -> T:
        if self._job.has_state:  # Or a loss in the first sync would undo a loaded checkpoint.
            self._state.save()
        was_reset, needs_sync = False, True
        while True:
            try:
                return self._attempt(call, was_reset, needs_sync)
            except HostsUpdatedInterrupt as interrupt:
                needs_sync = not interrupt.skip_sync
            except HorovodInternalError as error:
                self._repeats += 1
                if not is_recoverable(error) or self._repeats > _MAX_REPEATS:
                    raise
                sys.stderr.write(f"pushmesh: returning to the last commit: {error}\n")
                self._state.restore()
                needs_sync = True
            before = self._job.members
            was_reset, needs_sync = True, basics.reset(needs_sync)
            if self._job.members != before:
                self._repeats = 0

    def _attempt(self, call: Callable[[], T], was_reset: bool, needs_sync: bool) -> T:
        state = self._state
        if was_reset:
            state.on_reset()
        if needs_sync:
            state.sync()
            skipped_broadcasts.check_made_up()
            # Or a newcomer that became rank 0 before the next commit would restore its first state.
            state.save()
            self._job.has_state = True
        state._check_for_updates = self._check_for_updates
        try:
            with self._job.watching():
                return call()
        finally:
            state._check_for_updates = None

    def _check_for_updates(self) -> None:
        self._job.check_for_updates()
        self._repeats = 0
