"""The parameter that stands for a table, so that torch's tools can reach its rows' gradients."""

import sys
from collections.abc import Callable
from typing import Self, TypeAlias, cast

import torch

from .._errors import InvalidArgument
from .._table import Table
from .._worker import Worker
from ._regroups import RegroupWatch

#: Keys, and a row for each.
Rows: TypeAlias = tuple[torch.Tensor, torch.Tensor]


def no_rows(table: Table) -> Rows:
    rows = torch.empty(0, table.width, dtype=getattr(torch, table.dtype), device="cpu")
    return rows.new_empty(0, dtype=torch.int64), rows


def join(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    keys, rows = zip(*parts, strict=True)
    return torch.cat(keys), torch.cat(rows)


def coalesce(parts: list[Rows]) -> Rows:
    """Sorts by key, and adds the rows of a repeated one. On the CPU, all workers get one result."""
    keys, rows = join(parts)
    distinct, positions = torch.unique(keys, return_inverse=True)
    return distinct, rows.new_zeros(len(distinct), rows.size(1)).index_add_(0, positions, rows)


class TableParameter(torch.nn.Parameter):
    """It has no elements, and its `grad` has a row for each key that has a gradient.

    Those are the rows of torch.nn.Embedding's gradient that are not zero, so they have its norms.
    It requires no gradient, so DDP leaves it alone.
    """

    #: Gradients of this worker's alone, which have yet to be combined with the other workers'.
    local: list[Rows]
    #: If they are to be combined, a function that has that done at the end of the pass.
    on_local: Callable[[], None] | None
    #: Where `grad` is. GradScaler does not wait for a copy of its scale to another device.
    grad_device: torch.device
    #: Whether `grad` has been read since the last gradient came, as clipping and GradScaler do.
    was_read = False

    def __new__(cls, table: Table, device: torch.device) -> Self:
        empty = no_rows(table)
        self: Self = super().__new__(cls, empty[1].to(device, copy=True), requires_grad=False)
        self.local, self.on_local, self.grad_device = [], None, device
        self._name, self._empty = table.name, empty
        self._sum, self._terms, self._stepped = None, [], False
        self._regroups = RegroupWatch(cast(Worker, table._worker))
        return self

    _regroups: RegroupWatch
    _name: str
    _empty: Rows
    _sum: Rows | None
    # Added to `_sum` only when that is read, so that accumulating many passes takes linear time.
    _terms: list[Rows]
    _stepped: bool

    def accumulate(self, rows: Rows) -> None:
        """Takes gradients from a backward pass."""
        self.follow_regroup()
        if self.on_local:
            self.local.append(rows)
            self.on_local()
        else:
            self.add(rows)

    def follow_regroup(self) -> bool:
        """Discards the gradient after a regroup. Returns whether no step had used it."""
        if not self._regroups.changed():
            return False
        unused = bool(self.local or ((self._sum or self._terms) and not self._stepped))
        self.grad = None
        return unused

    def add(self, rows: Rows) -> None:
        if not self._terms:
            self._forget_zeroed_keys()
        self._terms.append(rows)
        self._stepped = self.was_read = False

    def rows(self) -> Rows | None:
        """The gradient's keys, in order, and `grad`."""
        if self._terms or (self.local and not self._sum):
            keys, rows = self._sum or self._empty
            keys, rows = coalesce([(keys, rows.to(self._empty[1])), *self._terms])
            self._sum, self._terms = (keys, rows.to(self.grad_device)), []
        return self._sum

    def rows_for_step(self) -> Rows | None:
        """As `rows`, on the CPU and in the table's dtype, whatever the model was cast to."""
        if self._stepped:
            self._forget_zeroed_keys()
        self._stepped = True
        pending = self.rows()
        return pending and (pending[0], pending[1].to(self._empty[1]))

    def zero_grad(self, set_to_none: bool) -> None:
        self.follow_regroup()
        had_one = self._sum or self._terms
        self.grad = None
        if had_one and not set_to_none:
            self._terms = [self._empty]

    def _forget_zeroed_keys(self) -> None:
        """A module's `zero_grad(set_to_none=False)` zeroes the rows, and must drop their keys."""
        if self._sum and not self._sum[1].any():
            self._sum = self._sum[0][:0], self._sum[1][:0]

    @property
    def grad(self) -> torch.Tensor | None:
        pending, self.was_read = self.rows(), not self._stepped
        if not pending:
            return None
        keys, rows = pending
        # Without keys it has one row of zeros, since an empty tensor has no maximum norm.
        return rows if len(keys) else rows.new_zeros(1, rows.size(1))

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self._sum, self._terms, self.local, self.was_read = None, [], [], False
            return
        pending = self.rows()
        keys, rows = pending or self._empty
        if pending and not len(keys) and value.shape == (1, rows.size(1)):
            value = value[:0]
        if value.shape != rows.shape:
            raise InvalidArgument(
                f"the gradient of table {self._name!r} has a row for each key that was used, so "
                f"its shape is {tuple(rows.shape)}, not {tuple(value.shape)}"
            )
        self._sum = keys, value.detach()

    @property
    def is_leaf(self) -> bool:
        """torch.optim asks this of each parameter that it is given, and offers no other hook."""
        caller = sys._getframe(1)
        # It would step the wrong shape, and a GradScaler would unscale the gradient twice.
        if caller.f_code.co_name == "add_param_group":
            raise InvalidArgument(
                f"table {self._name!r} has an EmbeddingOptimizer, so no other optimizer can train "
                "it: create that one first, or give it only the parameters that have requires_grad"
            )
        return True

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model shares the table, and so its gradient."""
        return self

    def __repr__(self) -> str:
        return f"<the parameter of table {self._name!r}>"
