"""Tensors as the runs of elements that travel. As on Gloo, members need not agree on shapes."""

from functools import partial

import torch

from ._work import Tensors, Work


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """For reading."""
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def is_direct(tensor: torch.Tensor) -> bool:
    """Whether `flat` gives a view that can be written to."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def joined(tensors: Tensors) -> torch.Tensor:
    """For reading. It is always a copy."""
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def writable(tensor: torch.Tensor, work: Work) -> torch.Tensor:
    """A view of `tensor`, or else a copy, which `work` copies back."""
    if is_direct(tensor):
        return flat(tensor)
    copy = joined([tensor])
    work.then(partial(spread, copy, [tensor]))
    return copy


def spread(whole: torch.Tensor, pieces: Tensors) -> None:
    """Like the library's own writes, these do not count as changes for autograd."""
    for piece, part in zip(pieces, whole.split([each.numel() for each in pieces]), strict=True):
        piece.data.copy_(part.view(piece.shape))


def apart(tensor: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """Like `flat`. NCCL lets an output be a piece of the input, which the library does not."""
    start = tensor.data_ptr()
    return joined([tensor]) if start <= output.data_ptr() < start + tensor.nbytes else flat(tensor)
