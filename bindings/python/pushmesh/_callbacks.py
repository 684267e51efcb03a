"""The thread that calls back when a node's operations end."""

import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
from ._errors import Closed

if TYPE_CHECKING:
    from ._op import Op

T = TypeVar("T")

#: How many completions one poll takes.
POLL_CAPACITY = 256

#: The thread outlasts the gap between two training steps, but not an idle program.
_IDLE_SECONDS = 5.0


def call_back(function: Callable[[T], object], argument: T) -> None:
    """Logs what `function` raises, since nobody is there to catch it."""
    try:
        function(argument)
    except (Exception, SystemExit):
        import logging  # It is slow to import, and seldom needed.

        logging.getLogger("pushmesh").exception("the callback %r failed", function)


class Callbacks:
    """It has no thread until it is used, and holds its node only through pending calls."""

    def __init__(self, node: "_native.Handle") -> None:
        self._queue = _native.queue_create(node)
        self._tags = itertools.count()
        self._pending: dict[int, tuple[Callable[[Op[Any]], object], Op[Any]]] = {}
        self._filed = threading.Condition()
        self._thread: threading.Thread | None = None  # While it runs.
        self._closed = False

    def add(self, op: "Op[T]", callback: Callable[["Op[T]"], object]) -> None:
        with self._filed:
            if not self._thread:
                thread = threading.Thread(target=self._run, name="pushmesh callbacks", daemon=True)
                thread.start()
                self._thread = thread
            self._filed.notify()
            tag = next(self._tags)
            _native.queue_watch(self._queue, op._handle, tag)
            self._pending[tag] = callback, op

    def ops(self) -> list["Op[Any]"]:
        """The operations whose callbacks have yet to be called."""
        return [op for _, op in self._pending.copy().values()]

    def join(self) -> None:
        """For a node that has closed: waits for the last callbacks, and for the thread's end."""
        with self._filed:
            self._closed, thread = True, self._thread
            self._filed.notify()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        while self._await_work():
            self._call_ended()

    def _await_work(self) -> bool:
        with self._filed:
            self._filed.wait_for(lambda: self._pending or self._closed, _IDLE_SECONDS)
            if not self._pending:
                self._thread = None
            return bool(self._pending)

    def _call_ended(self) -> None:
        try:
            tags = _native.queue_poll(self._queue, None, POLL_CAPACITY)
        except Closed:
            tags = list(self._pending)
        with self._filed:
            calls = [self._pending.pop(tag) for tag in tags if tag in self._pending]
        for callback, op in calls:
            call_back(callback, op)
