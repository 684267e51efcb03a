"""Embedding layers whose weights are the rows of a table in the parameter store."""

import threading
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch

from .._choices import choose
from .._errors import InvalidArgument
from .._op import Op
from .._table import Table
from ._backward import after_backward

#: What autograd passes from `forward` to `backward`, with any attributes.
_Context: TypeAlias = Any

_MODES = ("sum", "mean", "max")

#: Keys and gradients that await a push. Layers that share a table share its step.
_gathered: WeakKeyDictionary[Table, list[tuple[torch.Tensor, torch.Tensor]]] = WeakKeyDictionary()
_gathering = threading.Lock()


def _start_push(table: Table) -> Op[None]:
    with _gathering:
        parts = _gathered.pop(table, [])
    if not parts:
        rows = torch.empty(0, table.width, dtype=getattr(torch, table.dtype))
        return table.push_async([], rows)
    if len(parts) == 1:
        return table.push_async(*parts[0])
    keys, gradients = zip(*parts, strict=True)
    return table.push_async(torch.cat(keys), torch.cat(gradients))


def _push_if_gathered(table: Table) -> None:
    if table in _gathered:
        # The wait comes after every table's push, which workers may reach in different orders.
        after_backward(_start_push(table).wait)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, _anchor: torch.Tensor, layer: "_Layer", keys: torch.Tensor
    ) -> torch.Tensor:
        table = layer.table
        # A copy, since the caller may refill its batch before the push.
        ctx.layer, ctx.keys = layer, keys.to("cpu", torch.int64, copy=True).reshape(-1)
        rows = torch.empty(
            *keys.shape, table.width, dtype=getattr(torch, table.dtype), device="cpu"
        )
        table.pull(ctx.keys, out=rows.view(-1, table.width))
        return rows.to(keys.device)

    @staticmethod
    def backward(ctx: _Context, gradient: torch.Tensor) -> tuple[None, None, None]:
        table, automatic = ctx.layer.table, ctx.layer.auto_push
        rows = gradient.detach().to("cpu", copy=not automatic).reshape(-1, table.width)
        with _gathering:
            _gathered.setdefault(table, []).append((ctx.keys, rows))
        if automatic:
            after_backward(lambda: _push_if_gathered(table))
        return None, None, None


class _Layer(torch.nn.Module):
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
        self.embedding_dim = table.width
        self.padding_idx = padding_idx
        self.freeze = freeze
        self.auto_push = auto_push

    def push_gradients(self) -> None:
        """Pushes what the table has gathered since its last push, even nothing, as one step."""
        _start_push(self.table).wait()

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _look_up(self, keys: torch.Tensor) -> torch.Tensor:
        # Autograd follows a function only if one of its inputs asks for a gradient.
        return _Lookup.apply(torch.empty(0, requires_grad=not self.freeze), self, keys)


def _check_keys(keys: object) -> None:
    if not isinstance(keys, torch.Tensor) or keys.dtype not in (torch.int64, torch.int32):
        kind = getattr(keys, "dtype", type(keys).__name__)
        raise InvalidArgument(f"keys must be a torch tensor of int64 or int32, not {kind}")


class Embedding(_Layer):
    """Like `torch.nn.Embedding`, for any 64-bit keys. It has no parameters: the servers train it.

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


class EmbeddingBag(_Layer):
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
