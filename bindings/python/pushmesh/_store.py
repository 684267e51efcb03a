"""The parameter store: opening tables, and snapshots of all of them."""

from functools import partial
from typing import Any, Unpack

from . import _native
from ._declaration import Declaration, to_fields
from ._errors import InvalidArgument
from ._member import Member
from ._native import OP_WILL_WAIT
from ._op import CompletionQueue, Op, no_result, submit
from ._table import Table
from ._types import OpOptions


def _fields(width: int | None, declaration: Declaration) -> dict[str, Any] | None:
    if width is not None:
        return to_fields({"width": width, **declaration})
    if declaration:
        raise InvalidArgument(
            f"a table that is declared with {', '.join(declaration)} needs a width"
        )
    return None


class Store(Member):
    """The part of a worker that keeps tables on the servers."""

    def table(
        self,
        name: str,
        width: int | None = None,
        *,
        timeout: float | None = None,
        **declaration: Unpack[Declaration],
    ) -> Table:
        """Opens a table, which is created unless it exists. It waits for no other worker.

        Without `width` the table must exist, and is taken as it is. With it, the keywords declare
        the table, and Mismatch is raised if it was declared otherwise. A restored table takes its
        learning rate, and every keyword that is left out, from its snapshot.

        Args:
            name: Of 1 to 255 bytes.
            width: The elements in a row, or in all of a dense table.
            dtype: "float32" (the default), "float64", "float16", "bfloat16", "int32" or "int64".
            dense: The table is one array, and has no keys.
            copies: 1 (the default), or 2 to keep each row on two servers, so that the table
                outlasts the loss of one. A snapshot does not record it.
            update: "assign" (the default), "add", "sgd", "adagrad" or "adam". The last three take
                the keywords of the torch.optim class, such as `lr`, with its defaults.
            consistency: "async" (the default): each push is a step. "sync": one push of every
                worker makes a step, which with `mean` takes their mean and not their sum.
                "bounded": as "async", but no worker gets more than `staleness` pushes ahead.
            init: New elements are `init_mean` ("constant", the default), or random around it
                ("uniform", "normal") with `init_scale` and `seed`, which by default follows from
                the name.
            timeout: Seconds until the operation is cancelled; by default the `timeout` option.
        """
        options = (OP_WILL_WAIT, 0, timeout, 0, None, None, None)
        handle, _ = _native.open_table(self._handle, name, _fields(width, declaration), options)
        return Table(self, name, handle)

    def table_async(
        self,
        name: str,
        width: int | None = None,
        *,
        timeout: float | None = None,
        queue: CompletionQueue | None = None,
        **declaration: Unpack[Declaration],
    ) -> Op[Table]:
        """Like `table`, but returns at once."""
        fields = _fields(width, declaration)
        opened = []

        def start(options: OpOptions) -> "_native.Handle":
            handle, op = _native.open_table(self._handle, name, fields, options)
            opened.append(handle)
            return op

        options = (0, 0, timeout, 0, None, None, None)
        return submit(self, start, options, lambda _: Table(self, name, opened[0]), queue)

    def drop_table(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a table, lost or not, from the servers. One worker calls it.

        Every worker's handles of it stop working, and the name can be declared anew. It succeeds
        if there is no such table.
        """
        _native.worker_drop_table(
            self._handle, name, (OP_WILL_WAIT, 0, timeout, 0, None, None, None)
        )

    def drop_table_async(
        self, name: str, *, timeout: float | None = None, queue: CompletionQueue | None = None
    ) -> Op[None]:
        """Like `drop_table`, but returns at once."""
        start = partial(_native.worker_drop_table, self._handle, name)
        options = (0, 0, timeout, 0, None, None, None)
        return submit(self, start, options, no_result, queue, delivers=True)

    def save_tables(self, name: str, *, timeout: float | None = None) -> None:
        """Has the servers write all tables, with their optimizers' state. One worker calls it.

        The snapshot is the folder `name` in the servers' `snapshot_dir`. It replaces one of that
        name only when it is complete and on disk. It is refused while a table is lost, and if the
        job has no tables but that snapshot has some.
        """
        _native.worker_save_tables(
            self._handle, name, (OP_WILL_WAIT, 0, timeout, 0, None, None, None)
        )

    def save_tables_async(
        self, name: str, *, timeout: float | None = None, queue: CompletionQueue | None = None
    ) -> Op[None]:
        """Like `save_tables`, but returns at once."""
        start = partial(_native.worker_save_tables, self._handle, name)
        options = (0, 0, timeout, 0, None, None, None)
        return submit(self, start, options, no_result, queue, delivers=True)

    def restore_tables(self, name: str, *, timeout: float | None = None) -> None:
        """Has the servers read a snapshot, which any number of servers may have written.

        One worker calls it, before or after tables are opened, while the others wait at a barrier.
        Raises InvalidArgument if there is no such snapshot, and Mismatch if it is damaged.
        """
        _native.worker_restore_tables(
            self._handle, name, (OP_WILL_WAIT, 0, timeout, 0, None, None, None)
        )

    def restore_tables_async(
        self, name: str, *, timeout: float | None = None, queue: CompletionQueue | None = None
    ) -> Op[None]:
        """Like `restore_tables`, but returns at once."""
        start = partial(_native.worker_restore_tables, self._handle, name)
        options = (0, 0, timeout, 0, None, None, None)
        return submit(self, start, options, no_result, queue, delivers=True)
