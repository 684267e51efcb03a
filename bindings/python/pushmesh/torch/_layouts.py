"""Brings the tensors that autograd produces into forms that can be summed, and back."""

from collections.abc import Callable
from functools import partial

import torch

from ._sums import Pending, Sum


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a dense tensor whose memory holds its values, one for each element.

    Autograd defers conjugation and negation, and gives a gradient of zero no memory at all.
    """
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor() or _may_overlap(tensor):
        return tensor.clone()
    return tensor


def _may_overlap(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def shares_memory(gradient: torch.Tensor) -> bool:
    """Whether autograd may have given a dense gradient's memory to another tensor as well.

    In `x + p.view(...)`, the gradient of `p` is that of `x`, which the pass has yet to read.
    """
    storage = gradient.untyped_storage()  # This object is the second user.
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def in_memory_order(
    gradient: torch.Tensor, parameter: torch.Tensor, begin: Callable[[torch.Tensor], Sum]
) -> Sum:
    """Spares the gradient of a channels-last parameter from being packed and unpacked."""
    if gradient.dim() != 4 or not _is_channels_last(parameter):
        return begin(gradient)
    # With the extra dimension, a worker that has another layout gets a Mismatch.
    started = begin(gradient.detach().permute(0, 2, 3, 1).unsqueeze(0))

    def finish() -> torch.Tensor:
        started.wait()
        return gradient

    return Pending(started.ops, finish)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    return bool(tensor.is_contiguous(memory_format=torch.channels_last))


def zero_gradient(parameter: torch.Tensor, sparse_dim: int | None = None) -> torch.Tensor:
    """A dense gradient of zeros, or with `sparse_dim` a COO one that has no entries."""
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    if sparse_dim is None and parameter.layout == torch.strided:
        return torch.zeros_like(parameter, dtype=dtype)
    zeros = partial(torch.zeros, dtype=dtype, device=parameter.device)
    if sparse_dim is None:
        return zeros(parameter.shape)
    indices = zeros((sparse_dim, 0), dtype=torch.int64)
    values = zeros((0, *parameter.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def to_layout_of(parameter: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns what converts a sum for a sparse parameter, to which no other can be assigned."""
    how = {"layout": parameter.layout}
    if parameter.layout in (torch.sparse_bsr, torch.sparse_bsc):
        values = parameter.detach().values()
        how["blocksize"] = values.shape[: values.dim() - parameter.dense_dim()][-2:]
    dense = {"dense_dim": parameter.dense_dim()}
    return lambda total: total.to_sparse(**how, **({} if total.is_sparse else dense))


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's contents, in its own memory."""
    if tensor.layout == torch.strided:
        return [tensor]
    own = tensor.detach()
    if own.is_sparse:
        return [own._indices(), own._values()]
    if own.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [own.crow_indices(), own.col_indices(), own.values()]
    return [own.ccol_indices(), own.row_indices(), own.values()]
