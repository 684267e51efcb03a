"""Embedding layers whose weights are the rows of a table in the parameter store."""

import threading
from collections.abc import Iterator
from typing import Any, Self, TypeAlias, cast
from weakref import WeakKeyDictionary, WeakSet

import torch

from .._choices import choose
from .._errors import InvalidArgument
from .._op import Op
from .._table import Table
from .._worker import Worker
from ._backward import BackwardEnd
from ._loss_scaling import may_be_scaled, scalings, watch_scalers
from ._regroups import RegroupWatch, stale_step
from ._table_parameter import Rows, TableParameter, join, no_rows

#: What autograd passes from `forward` to `backward`, with any attributes.
_Context: TypeAlias = Any

_MODES = ("sum", "mean", "max")

#: The name in a layer of its table's parameter.
_PARAMETER = "table_parameter"

#: Keys and gradients that await a push. Layers that share a table share its step.
_gathered: WeakKeyDictionary[Table, list[Rows]] = WeakKeyDictionary()
#: For the synchronous ones among those tables, whose step starts anew after a regroup.
_regroups: WeakKeyDictionary[Table, RegroupWatch] = WeakKeyDictionary()
#: Where the gradients go instead, for layers that have an EmbeddingOptimizer.
_parameters: WeakKeyDictionary[Table, TableParameter] = WeakKeyDictionary()
#: While a table has one, even its layers outside that optimizer's model leave the push to it.
_optimizers: WeakKeyDictionary[Table, WeakSet[torch.optim.Optimizer]] = WeakKeyDictionary()
_gathering = threading.Lock()


def _follow_regroup(table: Table) -> bool:
    """Discards what a synchronous table gathered before a regroup. Returns whether it had any."""
    if table in _regroups:
        return _regroups[table].changed() and _gathered.pop(table, None) is not None
    return False


def _start_push(table: Table) -> Op[None]:
    with _gathering:
        if _follow_regroup(table):
            raise stale_step()
        parts = _gathered.pop(table, None)
    return table.push_async(*(join(parts) if parts else no_rows(table)))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, _anchor: torch.Tensor, layer: "Layer", keys: torch.Tensor
    ) -> torch.Tensor:
        table = layer.table
        # A copy, since the caller may refill its batch before the push.
        ctx.layer, ctx.keys = layer, keys.to("cpu", torch.int64, copy=True).reshape(-1)
        ctx.scalings = layer._scalings
        rows = torch.empty(
            *keys.shape, table.width, dtype=getattr(torch, table.dtype), device="cpu"
        )
        table.pull(ctx.keys, out=rows.view(-1, table.width))
        return rows.to(keys.device)

    @staticmethod
    def backward(ctx: _Context, gradient: torch.Tensor) -> tuple[None, None, None]:
        ctx.layer._take_gradient(ctx.keys, gradient.detach(), ctx.scalings)
        return None, None, None


class Layer(torch.nn.Module):
    def __init__(
        self, table: Table, padding_idx: int | None, freeze: bool, auto_push: bool
    ) -> None:
        super().__init__()
        if not isinstance(table, Table) or table.dense:
            raise InvalidArgument(f"an embedding needs a keyed Table, not {table!r:.200}")
        if table.lr is None and not freeze:
            raise InvalidArgument(
                f"table {table.name!r} has no optimizer to take gradients: declare it with "
                "update='sgd', 'adagrad' or 'adam', or pass freeze=True"
            )
        self.table = table
        if table not in _regroups and table.declaration["consistency"] == "sync":
            _regroups[table] = RegroupWatch(cast(Worker, table._worker))
        self.embedding_dim = table.width
        self.padding_idx = padding_idx
        self.freeze = freeze
        self.auto_push = auto_push
        self._backward_end = BackwardEnd(self._end_pass)
        watch_scalers()
        self._scalings = scalings()

    def push_gradients(self) -> None:
        """Pushes what the table has gathered since its last push, even nothing, as one step."""
        if self._table_parameter() is not None:
            raise InvalidArgument(
                f"table {self.table.name!r} has an EmbeddingOptimizer: call its step() instead"
            )
        _start_push(self.table).wait()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the table, as it would torch.nn.Embedding's weight."""
        # A table without an optimizer stays frozen, as a buffer would.
        self.freeze = not requires_grad or self.table.lr is None
        return self

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _table_parameter(self) -> TableParameter | None:
        """Where the gradients go, if an EmbeddingOptimizer pushes them."""
        own: TableParameter | None = self._parameters.get(_PARAMETER)
        return _parameters[self.table] if own is None and _optimizers.get(self.table) else own

    def _look_up(self, keys: torch.Tensor) -> torch.Tensor:
        # A checkpoint repeats its lookups in the backward pass, when the loss is scaled already.
        if torch._C._current_graph_task_id() < 0:
            self._scalings = scalings()
        # Autograd follows a function only if one of its inputs asks for a gradient.
        return _Lookup.apply(torch.empty(0, requires_grad=not self.freeze), self, keys)

    def _take_gradient(
        self, keys: torch.Tensor, gradient: torch.Tensor, scaled_before: int
    ) -> None:
        table, parameter = self.table, self._table_parameter()
        kept = parameter is not None or not self.auto_push
        rows = keys, gradient.to("cpu", copy=kept).reshape(-1, table.width)
        if parameter is not None:
            if table not in _parameters or _parameters[table] is not parameter:
                raise InvalidArgument(
                    f"the layer's table was replaced by a new handle of {table.name!r}, which "
                    "needs a new EmbeddingOptimizer"
                )
            with _gathering:
                parameter.grad_device = gradient.device if parameter.is_cpu else parameter.device
                parameter.accumulate(rows)
            return
        if may_be_scaled(scaled_before):
            raise InvalidArgument(
                "a GradScaler has scaled the loss, and would not unscale the gradients of table "
                f"{table.name!r}: create a pushmesh.torch.EmbeddingOptimizer(model), and pass it "
                "to scaler.step()"
            )
        with _gathering:
            _follow_regroup(table)
            _gathered.setdefault(table, []).append(rows)
        if self.auto_push:
            self._backward_end.arm()

    def _end_pass(self) -> Iterator[bool]:
        if self.table in _gathered:
            pushing = _start_push(self.table)
            # The wait comes after every table's push, which workers may reach in different orders.
            yield True
            pushing.wait()

    def _adopt_parameter(
        self, optimizer: torch.optim.Optimizer, device: torch.device
    ) -> TableParameter:
        """From now on the table's gradients go to its parameter, which is one of this layer's."""
        if self.table in _gathered:
            raise InvalidArgument(
                f"table {self.table.name!r} has gradients from before its optimizer: call "
                "push_gradients() first"
            )
        if self.table not in _parameters:
            _parameters[self.table] = TableParameter(self.table, device)
        self._parameters[_PARAMETER] = _parameters[self.table]
        _optimizers.setdefault(self.table, WeakSet()).add(optimizer)
        return _parameters[self.table]

    # The parameter has no values, so a checkpoint is the same with and without an optimizer.
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *more: object) -> None:
        super()._save_to_state_dict(destination, prefix, *more)
        destination.pop(prefix + _PARAMETER, None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: object) -> None:
        if _PARAMETER in self._parameters:
            state = {**state, prefix + _PARAMETER: self._parameters[_PARAMETER]}
        super()._load_from_state_dict(state, prefix, *more)


def _check_keys(keys: object) -> None:
    if not isinstance(keys, torch.Tensor) or keys.dtype not in (torch.int64, torch.int32):
        kind = getattr(keys, "dtype", type(keys).__name__)
        raise InvalidArgument(f"keys must be a torch tensor of int64 or int32, not {kind}")


class Embedding(Layer):
    """Like `torch.nn.Embedding`, for any 64-bit keys. The servers hold and train its weights.

    A GradScaler and clipping need an `EmbeddingOptimizer`, whose `step` then does all pushing.

    Args:
        table: A keyed table, whose update rule is the optimizer.
        padding_idx: A key that reads as zeros.
        freeze: Only reads the table.
        auto_push: Each backward pass ends by pushing the table's gradients, as one step. Without
            it they accumulate until `push_gradients`. It may be changed between passes.
    """

    def __init__(
        self,
        table: Table,
        padding_idx: int | None = None,
        *,
        freeze: bool = False,
        auto_push: bool = True,
    ) -> None:
        super().__init__(table, padding_idx, freeze, auto_push)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _check_keys(input)
        rows = self._look_up(input)
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((input == self.padding_idx).unsqueeze(-1), 0)


class EmbeddingBag(Layer):
    """Like `torch.nn.EmbeddingBag`; otherwise as `Embedding`."""

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
        auto_push: bool = True,
    ) -> None:
        super().__init__(table, padding_idx, freeze, auto_push)
        self.mode = _MODES[choose("mode", mode, {name: i for i, name in enumerate(_MODES)})]
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        _check_keys(input)
        keys, positions = torch.unique(input, return_inverse=True)
        padding = [] if self.padding_idx is None else (keys == self.padding_idx).nonzero().tolist()
        return torch.nn.functional.embedding_bag(
            positions.to(input.dtype),
            self._look_up(keys),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding[0][0] if padding else None,
        )
