"""Operations that are checked once and started many times."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Self,
    SupportsIndex,
    TypeAlias,
    TypeVar,
)

from . import _native
from ._adapt import in_order
from ._errors import InvalidArgument
from ._op import Op, Substitute
from ._types import OpOptions, StreamLike

if TYPE_CHECKING:
    from ._node import Node

T = TypeVar("T")
N = TypeVar("N", bound="Node")
P = ParamSpec("P")

Rows: TypeAlias = SupportsIndex | Iterable[int] | None

#: Those that CUDA graphs have captured. A graph would skip one that had been collected.
_captured: dict["Node", set["Prepared[Any]"]] = {}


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

    - If a tensor is resized or its storage is replaced, the next run raises InvalidArgument. A
      tensor that would have to be copied, such as a conjugated view, cannot be prepared.
    - A run returns the whole destination, whatever `rows` was. A Reply outlasts later runs.
    - Without `out`, `reduce_scatter` fills the same tensor each time. `gather`, `allgather` and
      `alltoall` return a new tensor each time, which costs a copy.
    - `timeout` applies to each run, and the operation can run again after a failure.
    - Any thread may wait for, cancel or close it, even while another thread is in `run`.

    While its stream is being captured, `start` and `hold_stream` go into the CUDA graph. From then
    on only replays run it, and it lasts until it or its node is closed.
    """

    __slots__ = ("_options", "_unheld")

    _options: OpOptions  # They keep the stream alive.
    _unheld: bool  # A graph has its start, but does not wait for its end.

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
        if _native.op_start(self._handle, rows):
            self._unheld = True
            _keep_for_graphs(self)
        return self

    def hold_stream(self, stream: StreamLike = None) -> None:
        """As for an Op. A CUDA graph that captures `start` must capture this too."""
        super().hold_stream(stream)
        self._unheld = False

    def wait(self, timeout: float | None = None) -> T:
        """Returns the result of the latest start, or raises its error. It may be repeated.

        If `timeout` passes first, or the wait is interrupted, the operation goes on. Once a CUDA
        graph has captured it, this waits only for a replay that has reached it. It then returns
        None, or raises the first failure of the replays since the last wait.
        """
        if self._unheld:
            raise InvalidArgument(
                "a CUDA graph has captured the start, and must wait for the end itself: call "
                "hold_stream() in the same capture"
            )
        return _native.op_outcome(self._handle, timeout, self._make_result)

    def close(self) -> None:
        """Cancels a start that has not ended, and lets go of the tensors. It may be repeated.

        CUDA graphs that have captured the operation skip it from then on.
        """
        _native.op_close(self._handle)
        _captured.get(self._node, set()).discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pushmesh.Prepared {'idle' if self.done() else 'pending'}>"


def _keep_for_graphs(prepared: Prepared[Any]) -> None:
    node, first = prepared._node, {prepared}
    kept = _captured.setdefault(node, first)
    if kept is first:
        node._before_close.append(lambda: _captured.pop(node).clear())
    kept.add(prepared)


def prepare(
    node: "Node",
    start: Callable[[OpOptions], "_native.Handle"],
    options: OpOptions,
    make_result: Callable[["_native.Handle"], T],
) -> Prepared[T]:
    """Like `submit`, but nothing is started."""
    flags, *others = options
    prepared = Prepared(node, start((flags | _native.OP_PREPARE, *others)), make_result)
    prepared._options, prepared._unheld = options, False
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
