"""Horovod's arithmetic on integers, which scales them and rounds towards zero."""

import torch


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def scaled(integers: torch.Tensor, factor: float) -> torch.Tensor:
    return integers if factor == 1 else (integers.double() * factor).to(integers.dtype)


def can_split(integers: torch.Tensor) -> bool:
    return integers.dtype not in (torch.bool, torch.uint64)


def split(integers: torch.Tensor, ranks: int) -> torch.Tensor:
    """Quotients and remainders by `ranks`, in a last dimension. Their sums cannot overflow."""
    wide = integers.long()
    return torch.stack([wide // ranks, wide % ranks], dim=-1)


def mean(sums: torch.Tensor, ranks: int, factor: float) -> torch.Tensor:
    """The mean of the ranks' integers times `factor`, from the sums of their `split`s."""
    quotients, remainders = sums.unbind(-1)
    if factor != 1:
        return ((quotients.double() * ranks + remainders) * factor / ranks).long()
    floor = quotients + remainders // ranks
    return floor + ((floor < 0) & (remainders % ranks != 0))
