"""A worker's handle of a table in the parameter store."""

import array
import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._declaration import to_keywords
from ._errors import InvalidArgument
from ._native import OP_WILL_WAIT
from ._op import CompletionQueue, Op, no_result, submit
from ._types import Keys, StreamLike, TensorLike

if TYPE_CHECKING:
    from ._member import Member


class TableStats(NamedTuple):
    """A table's size and age."""

    rows: int  #: Rows that were pushed or assigned; 0 for a dense table.
    nbytes: int  #: The servers' memory for values, optimizer state and index.
    step: int  #: Steps that every server has taken, restored ones included.
    server_rows: list[int]  #: `rows`, by the rank of the server that they began on.
    copies: int  #: The fewest up-to-date copies that any row has at present.


def _stats(op: "_native.Handle") -> TableStats:
    return TableStats(*_native.query_result(op))


def _as_tensor(keys: Keys) -> TensorLike | None:
    if not isinstance(keys, list | tuple | range):
        return keys
    try:
        numbers = map(operator.index, keys)
        return array.array("Q", (key + 2**64 if -(2**63) <= key < 0 else key for key in numbers))
    except (TypeError, OverflowError) as cause:
        raise InvalidArgument(f"keys must be integers that fit 64 bits: {cause}") from None


class Table:
    """Values that live on the servers. It comes from a worker's `table`.

    `keys` is a list, or an integer tensor of any shape, in any order and with repeats; values have
    a row for each. For a dense table `keys` is None, and values have `width` elements in any shape.
    A worker's calls on one table take effect in order. A push that is cancelled may still count.
    """

    def __init__(self, worker: "Member", name: str, handle: "_native.Handle") -> None:
        self._worker = worker
        self._name = name
        self._handle = handle
        self._opened_as = self.declaration  # A restore keeps the width, dtype and kind.

    @property
    def name(self) -> str:
        return self._name

    @property
    def width(self) -> int:
        """The elements in a row, or in all of a dense table."""
        return int(self._opened_as["width"])

    @property
    def dtype(self) -> str:
        return str(self._opened_as["dtype"])

    @property
    def dense(self) -> bool:
        return bool(self._opened_as["dense"])

    @property
    def declaration(self) -> dict[str, Any]:
        """The keywords that would declare this table, with their defaults filled in."""
        return to_keywords(_native.table_declaration(self._handle))

    @property
    def lr(self) -> float | None:
        """The learning rate that this handle's pushes carry; None if there is no optimizer.

        Set it to follow a schedule. A restore sets it to the snapshot's.
        """
        if "lr" not in self._opened_as and "lr" not in self.declaration:
            return None
        return _native.table_learning_rate(self._handle)

    @lr.setter
    def lr(self, lr: float) -> None:
        _native.table_set_learning_rate(self._handle, lr)

    def pull(
        self,
        keys: Keys = None,
        *,
        out: TensorLike | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> TensorLike:
        """Returns the rows of `keys`, in `out` or a new Tensor. It stores nothing."""
        keys = _as_tensor(keys)
        rows = self._make_rows(keys) if out is None else out
        _native.table_pull(
            self._handle, keys, rows, (OP_WILL_WAIT, 0, timeout, 0, None, None, stream)
        )
        return rows

    def pull_async(
        self,
        keys: Keys = None,
        *,
        out: TensorLike | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[TensorLike]:
        """Like `pull`, but returns at once."""
        keys = _as_tensor(keys)
        rows = self._make_rows(keys) if out is None else out
        return self._submit(
            _native.table_pull, (keys, rows), lambda _: rows, timeout, queue, stream
        )

    def push(
        self,
        keys: Keys,
        values: TensorLike,
        *,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> None:
        """Gives `values` to the table's update rule, and returns when the step has been taken.

        A worker with nothing for a synchronous step pushes no keys.
        """
        options = (OP_WILL_WAIT, 0, timeout, 0, None, None, stream)
        _native.table_push(self._handle, _as_tensor(keys), values, options)

    def push_async(
        self,
        keys: Keys,
        values: TensorLike,
        *,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `push`, but returns at once."""
        tensors = (_as_tensor(keys), values)
        return self._submit(_native.table_push, tensors, no_result, timeout, queue, stream)

    def push_pull(
        self,
        keys: Keys,
        values: TensorLike,
        pull_keys: Keys = None,
        *,
        out: TensorLike | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> TensorLike:
        """Pushes, and then pulls `pull_keys` or else `keys`, in one trip. `out` may be `values`."""
        tensors = self._push_pull_tensors(keys, values, pull_keys, out)
        _native.table_push_pull(
            self._handle, *tensors, (OP_WILL_WAIT, 0, timeout, 0, None, None, stream)
        )
        return tensors[-1]

    def push_pull_async(
        self,
        keys: Keys,
        values: TensorLike,
        pull_keys: Keys = None,
        *,
        out: TensorLike | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[TensorLike]:
        """Like `push_pull`, but returns at once."""
        tensors = self._push_pull_tensors(keys, values, pull_keys, out)
        return self._submit(
            _native.table_push_pull, tensors, lambda _: tensors[-1], timeout, queue, stream
        )

    def assign(
        self,
        keys: Keys,
        values: TensorLike,
        *,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> None:
        """Replaces rows, whatever the update rule. It is no step, and waits for no other worker."""
        options = (OP_WILL_WAIT, 0, timeout, 0, None, None, stream)
        _native.table_assign(self._handle, _as_tensor(keys), values, options)

    def assign_async(
        self,
        keys: Keys,
        values: TensorLike,
        *,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `assign`, but returns at once."""
        tensors = (_as_tensor(keys), values)
        return self._submit(_native.table_assign, tensors, no_result, timeout, queue, stream)

    def leave(self, *, timeout: float | None = None) -> None:
        """Says that this worker will push no more, so that the others go on without it."""
        _native.table_leave(self._handle, (OP_WILL_WAIT, 0, timeout, 0, None, None, None))

    def leave_async(
        self, *, timeout: float | None = None, queue: CompletionQueue | None = None
    ) -> Op[None]:
        """Like `leave`, but returns at once."""
        return self._submit(_native.table_leave, (), no_result, timeout, queue)

    def stats(self, *, timeout: float | None = None) -> TableStats:
        """Asks the servers for the table's size and age."""
        return _stats(
            _native.table_query(self._handle, (OP_WILL_WAIT, 0, timeout, 0, None, None, None))
        )

    def stats_async(
        self, *, timeout: float | None = None, queue: CompletionQueue | None = None
    ) -> Op[TableStats]:
        """Like `stats`, but returns at once."""
        return self._submit(_native.table_query, (), _stats, timeout, queue)

    def _make_rows(self, keys: TensorLike | None) -> _native.Tensor:
        return _native.make_rows(self._worker._handle, self._handle, keys)

    def _push_pull_tensors(
        self, keys: Keys, values: TensorLike, pull_keys: Keys, out: TensorLike | None
    ) -> tuple[TensorLike, TensorLike, TensorLike, TensorLike]:
        pushed = _as_tensor(keys)
        pulled = pushed if pull_keys is None else _as_tensor(pull_keys)
        return pushed, values, pulled, self._make_rows(pulled) if out is None else out

    def _submit(
        self,
        call: Callable[..., "_native.Handle"],
        tensors: tuple[TensorLike, ...],
        make_result: Callable[["_native.Handle"], Any],
        timeout: float | None,
        queue: CompletionQueue | None,
        stream: StreamLike = None,
    ) -> Op[Any]:
        options = (0, 0, timeout, 0, None, None, stream)
        start = partial(call, self._handle, *tensors)
        delivers = call is not _native.table_pull and call is not _native.table_query
        return submit(self._worker, start, options, make_result, queue, delivers)

    def __deepcopy__(self, memo: object) -> "Table":
        """A copy of a model shares the table, whose values are not in this process."""
        return self

    def __repr__(self) -> str:
        keywords = " ".join(f"{name}={value!r}" for name, value in self.declaration.items())
        return f"<pushmesh.Table {self._name!r} {keywords}>"
