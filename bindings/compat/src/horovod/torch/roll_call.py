"""Horovod's rule that a broadcast fails once a rank has called `join`.

Pushmesh's broadcast goes on without such a rank, and its allgather does not. So each broadcast has
an allgather of nothing beside it.
"""

import pushmesh

from .basics import ProcessSet, global_process_set, session


class RollCall:
    """Waits for all ranks, and raises if one has joined."""

    def __init__(self, name: str | None, process_set: ProcessSet) -> None:
        self._op = None
        if process_set is global_process_set:  # Ranks join no other set.
            label = f"broadcast {name}" if name else "a broadcast"
            # Past the worker's own method, which would put it on the timeline.
            start = pushmesh.Worker.allgather_async
            self._op = start(session.worker, b"", name=f"ranks of {label}", group=session.world)

    def done(self) -> bool:
        return self._op is None or self._op.done()

    def wait(self) -> None:
        if self._op is None:
            return
        try:
            self._op.wait()
        except pushmesh.Mismatch as error:
            raise pushmesh.Mismatch(
                "a broadcast needs every rank, but one has called join(): broadcast before that, "
                "or after all have joined"
            ) from error
