"""Running code at the end of a backward pass."""

from collections.abc import Callable, Iterator
from functools import partial

import torch


def after_backward(callback: Callable[[], object]) -> None:
    """Calls it when the pass that is under way has ended, after those that were queued before."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _take_turns(stages: Iterator[bool]) -> None:
    if next(stages, False):
        after_backward(partial(_take_turns, stages))


class BackwardEnd:
    """Runs a generator once at the end of each backward pass in which `arm` was called.

    Where it yields True, all others that are due at that end run up to their next yield. So workers
    that reach several optimizers in different orders start all that they must before they wait.
    """

    def __init__(self, stages: Callable[[], Iterator[bool]]) -> None:
        self._stages = stages
        self._armed: set[int] = set()

    def arm(self) -> None:
        """Call it from a hook."""
        task = torch._C._current_graph_task_id()
        if task not in self._armed:
            self._armed.add(task)
            after_backward(self._end)

    def _end(self) -> None:
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if not following:
            self._armed.clear()
            _take_turns(self._stages())
            return

        # A reentrant checkpoint has ended its own pass, in the middle of the real one.
        def resume(_: object) -> None:
            handle.remove()
            self.arm()

        handle = following[0].register_prehook(resume)
