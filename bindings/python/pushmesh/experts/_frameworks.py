"""The few operations on rows that dispatching needs, for NumPy and for torch."""

import contextlib
import functools
import importlib
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from .._adapt import derives
from .._errors import InvalidArgument
from .._native import Tensor
from .._types import TensorLike
from ._messages import Indices

_NO_SCOPE = contextlib.nullcontext()


class Framework(Protocol):
    def view(self, pushed: Tensor) -> TensorLike:
        """A request's tensor, without a copy."""

    def operands(self, rows: TensorLike, weights: TensorLike) -> tuple[TensorLike, TensorLike]:
        """Copies of both, with the weights in the dtype of the sum: at least float32."""

    def take(self, rows: TensorLike, indices: Indices) -> TensorLike:
        """A copy of some rows."""

    def empty(self, like: TensorLike, count: int) -> TensorLike:
        """Room for `count` rows."""

    def join(self, parts: list[TensorLike]) -> TensorLike:
        """The rows of all parts in turn."""

    def weighted_sum(self, terms: TensorLike, weights: TensorLike) -> TensorLike:
        """For weights of shape (n, k), the n sums of k rows each. It may overwrite `terms`."""

    def stream_of(self, rows: TensorLike) -> AbstractContextManager[object]:
        """A scope in which the stream that is current now is current again."""

    def inference(self) -> AbstractContextManager[object]:
        """A scope in which no gradients are recorded."""


class NumPy:
    def view(self, pushed: Tensor) -> TensorLike:
        rows = np.asarray(pushed)
        if rows.dtype.kind == "u":  # The bits of a floating type that NumPy lacks.
            return rows.view(getattr(importlib.import_module("ml_dtypes"), pushed.dtype))
        return rows

    def operands(self, rows: TensorLike, weights: TensorLike) -> tuple[TensorLike, TensorLike]:
        dtype = rows.dtype
        if not dtype.isnative or (dtype.kind != "f" and "float" not in dtype.name):
            raise InvalidArgument(f"rows must have a native floating dtype, not {dtype}")
        if dtype.itemsize > 8:
            raise InvalidArgument(f"rows must have a dtype of at most 64 bits, not {dtype}")
        summed = dtype if dtype.itemsize > 4 else np.float32
        return np.array(rows), np.asarray(weights).astype(summed, casting="same_kind")

    def take(self, rows: TensorLike, indices: Indices) -> TensorLike:
        return rows.take(indices, 0)

    def empty(self, like: TensorLike, count: int) -> TensorLike:
        return np.empty((count, like.shape[1]), like.dtype)

    def join(self, parts: list[TensorLike]) -> TensorLike:
        return np.concatenate(parts)

    def weighted_sum(self, terms: TensorLike, weights: TensorLike) -> TensorLike:
        products = terms.reshape(*weights.shape, terms.shape[1]).astype(weights.dtype, copy=False)
        products *= weights[:, :, None]
        return products.sum(1).astype(terms.dtype, copy=False)

    def stream_of(self, rows: TensorLike) -> AbstractContextManager[object]:
        return _NO_SCOPE

    def inference(self) -> AbstractContextManager[object]:
        return _NO_SCOPE


class Torch:
    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")

    def view(self, pushed: Tensor) -> TensorLike:
        return self._torch.from_dlpack(pushed)

    def operands(self, rows: TensorLike, weights: TensorLike) -> tuple[TensorLike, TensorLike]:
        if not rows.is_floating_point():
            raise InvalidArgument(f"rows must have a floating dtype, not {rows.dtype}")
        dtype = rows.dtype if rows.element_size() > 4 else self._torch.float32
        weights = self._torch.as_tensor(weights, dtype=dtype, device=rows.device)
        return rows.detach().clone(), weights.detach().clone()

    def take(self, rows: TensorLike, indices: Indices) -> TensorLike:
        index = self._torch.from_numpy(indices)
        return rows.index_select(0, index.to(rows.device, non_blocking=True))

    def empty(self, like: TensorLike, count: int) -> TensorLike:
        return like.new_empty((count, like.shape[1]))

    def join(self, parts: list[TensorLike]) -> TensorLike:
        return self._torch.cat(parts)

    def weighted_sum(self, terms: TensorLike, weights: TensorLike) -> TensorLike:
        products = terms.view(*weights.shape, terms.shape[1]).to(weights.dtype)
        return products.mul_(weights.unsqueeze(2)).sum(1).to(terms.dtype)

    def stream_of(self, rows: TensorLike) -> AbstractContextManager[object]:
        cuda = self._torch.cuda
        return cuda.stream(cuda.current_stream(rows.device)) if rows.is_cuda else _NO_SCOPE

    def inference(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = self._torch.no_grad()
        return scope


@functools.cache
def framework_named(name: str) -> Framework:
    if name not in ("numpy", "torch"):
        raise InvalidArgument(f'framework must be "numpy" or "torch", not {name!r:.80}')
    return Torch() if name == "torch" else NumPy()


def framework_of(rows: TensorLike) -> Framework:
    if isinstance(rows, np.ndarray):
        return framework_named("numpy")
    if derives(type(rows), "torch", "Tensor"):
        return framework_named("torch")
    raise InvalidArgument(
        f"rows must be a NumPy array or a torch tensor, not {type(rows).__name__}"
    )


def on_host(numbers: TensorLike) -> TensorLike:
    """As a NumPy array. For a tensor on a GPU, this waits for its stream."""
    if derives(type(numbers), "torch", "Tensor"):
        return numbers.numpy(force=True)
    return np.asarray(numbers)
