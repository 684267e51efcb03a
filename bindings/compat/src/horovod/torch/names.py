"""Horovod's rule that a name stands for one call at a time."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from pushmesh import Error, InvalidArgument
from pushmesh_compat.handles import Waitable, file, only

from .basics import ProcessSet


class Call:
    """The operations of one call, whose result is the list of theirs."""

    def __init__(self, ops: Iterable[Waitable]) -> None:
        self._ops = list(ops)
        self._awaited = False

    def done(self) -> bool:
        """Once it says so, the outputs are filled."""
        if not all(op.done() for op in self._ops):
            return False
        self._has_failed()
        return True

    def _has_failed(self) -> bool:
        try:
            for op in self._ops:
                op.wait()
        except Error:
            return True
        return False

    def wait(self) -> list[Any]:
        self._awaited = True
        return [op.wait() for op in self._ops]

    def file(self, finish: Callable[[list[Any]], Any]) -> int:
        """Returns a handle whose result is what `finish` makes of the call's."""
        return file([self], lambda results: finish(only(results)))

    def holds_name(self) -> bool:
        """It does until it has succeeded, or the program has been told how it ended."""
        return not self._awaited and (not self.done() or self._has_failed())


_calls: WeakValueDictionary[tuple[str, str, int | None], Call] = WeakValueDictionary()


def start_named(
    kind: str, name: str | None, process_set: ProcessSet, start: Callable[[], Iterable[Waitable]]
) -> Call:
    """Runs `start`, unless an earlier call of this kind holds the name."""
    if not name:
        return Call(start())
    key = kind, name, process_set.process_set_id
    if (earlier := _calls.get(key)) and earlier.holds_name():
        raise InvalidArgument(
            f'the name "{name}" is in use by an earlier {kind}: synchronize that, or use another'
        )
    call = _calls[key] = Call(start())
    return call
