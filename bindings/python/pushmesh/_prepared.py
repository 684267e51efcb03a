"""Operations that are checked once and started many times."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, SupportsIndex, TypeAlias, TypeVar

from . import _native
from ._adapt import in_order
from ._op import Op, Substitute
from ._types import OpOptions

if TYPE_CHECKING:
    from ._node import Node

T = TypeVar("T")
N = TypeVar("N", bound="Node")
P = ParamSpec("P")

Rows: TypeAlias = SupportsIndex | Iterable[int] | None


def _read_rows(rows: Rows) -> int | tuple[int, ...]:
    try:
        return operator.index(rows)  # type: ignore[arg-type]
    except TypeError:
        pass  # Outside the handler, so that an error has no TypeError as its context.
    return in_order(rows, "rows")  # type: ignore[arg-type]


class Prepared(Op[T]):
    """An operation to start any number of times. It comes from a worker's `prepare_` calls.

    It keeps its tensors alive until it is closed or collected, and uses them only from a start
    until its end. As an Op, it stands for its latest start.
    """

    __slots__ = ("_options",)

    _options: OpOptions  # They keep the stream alive.

    def run(self, rows: Rows = None) -> T:
        """Does what the blocking call would, at less cost than `start` and `wait`.

        Args:
            rows: How many rows of each tensor take part, up to those that it was prepared with:
                one number for all, or a list with one for each. That has the pushes and then the
                pulls of each server, or `tensor` and then `out`, and may go on with new `splits`.
        """
        if rows is not None and type(rows) is not int:
            rows = _read_rows(rows)
        return _native.op_run(self._handle, rows, self._make_result)

    def start(self, rows: Rows = None) -> Self:
        """Like `run`, but returns this object at once. The start before must have ended."""
        if rows is not None and type(rows) is not int:
            rows = _read_rows(rows)
        _native.op_start(self._handle, rows)
        return self

    def wait(self, timeout: float | None = None) -> T:
        """Returns the result of the latest start, or raises its error. It may be repeated.

        If `timeout` passes first, or the wait is interrupted, the operation goes on.
        """
        return _native.op_outcome(self._handle, timeout, self._make_result)

    def close(self) -> None:
        """Cancels a start that has not ended, and lets go of the tensors. It may be repeated."""
        _native.op_close(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pushmesh.Prepared {'idle' if self.done() else 'pending'}>"


def prepare(
    node: "Node",
    start: Callable[[OpOptions], "_native.Handle"],
    options: OpOptions,
    make_result: Callable[["_native.Handle"], T],
) -> Prepared[T]:
    """Like `submit`, but nothing is started."""
    flags, *others = options
    prepared = Prepared(node, start((flags | _native.OP_PREPARE, *others)), make_result)
    prepared._options = options
    return prepared


def preparing(call: Callable[Concatenate[N, P], T]) -> Callable[Concatenate[N, P], Prepared[T]]:
    """Makes the `prepare_` form of a blocking call. It gives its arguments to the `_async` form."""
    name = call.__name__

    @functools.wraps(call)
    def method(self: N, /, *arguments: P.args, **keywords: P.kwargs) -> Prepared[T]:
        start = getattr(self, f"{name}_async")
        prepared: Prepared[T] = start(*arguments, **keywords, queue=Substitute(prepare))
        return prepared

    method.__name__ = f"prepare_{name}"
    method.__qualname__ = call.__qualname__.replace(f".{name}", f".prepare_{name}")
    method.__doc__ = f"Checks the arguments of a `{name}`, and returns it as a Prepared to start."
    return method
