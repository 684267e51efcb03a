"""Gives a collective a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from pushmesh.torch._layouts import materialized

Transform: TypeAlias = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        run: Transform,
        gradient: Transform,
        *inputs: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.gradient = gradient
        return tuple(run(inputs))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # noqa: ANN401
        return None, None, *ctx.gradient([materialized(grad.to_dense()) for grad in grads])


def differentiable(
    inputs: Sequence[torch.Tensor], run: Transform, gradient: Transform
) -> list[torch.Tensor]:
    """Returns `run(inputs)`. `gradient` maps the outputs' gradients to those of the inputs."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return list(_Collective.apply(run, gradient, *inputs))
    return list(run(inputs))
