"""What DistributedOptimizer and CrossBarrier have in common."""

import copy
import numbers
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self, TypeAlias

import torch

from .._errors import Closed, InvalidArgument
from ._gradients import Gradients

NamedParameters: TypeAlias = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
#: Whatever a closure returns.
Loss: TypeAlias = Any


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, Wrapper):
        raise InvalidArgument(f"this {type(optimizer).__name__} sums its gradients already")
    if getattr(optimizer, "_steps_tables", False):
        raise InvalidArgument("wrap the other optimizer, and give the result to EmbeddingOptimizer")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InvalidArgument(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r:.80}")


def read_pairs(named: NamedParameters | None) -> list[tuple[str, torch.Tensor]]:
    items = named.items() if isinstance(named, Mapping) else named or ()
    pairs = list(items) if isinstance(items, Iterable) else [items]
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and torch.is_tensor(pair[1])):
            raise InvalidArgument(
                "named_parameters must be pairs of a name and a parameter, as from "
                f"model.named_parameters(), but has a {type(pair).__name__}"
            )
    return [(str(name), parameter) for name, parameter in pairs]


def read_names(named: NamedParameters | None) -> dict[torch.Tensor, str]:
    return {parameter: name for name, parameter in reversed(read_pairs(named))}


def check_passes(count: int) -> int:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise InvalidArgument(f"backward_passes_per_step must be 1 or more, not {count!r:.80}")
    return int(count)


def _shared(name: str) -> object:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class Wrapper(torch.optim.Optimizer):
    """Stands in for `optimizer`, whose groups, state and hooks it shares."""

    # Or GradScaler would leave the unscaling to a fused optimizer, and tell only the wrapper.
    _step_supports_amp_scaling = False
    # Whether `sparse_as_dense` hands back sparse gradients, whichever the optimizer.
    _keeps_sparse = False

    param_groups = _shared("param_groups")
    defaults = _shared("defaults")
    state = _shared("state")

    def __init__(
        self, optimizer: torch.optim.Optimizer, names: dict[torch.Tensor, str], gradients: Gradients
    ) -> None:
        self.optimizer = optimizer
        self._parameter_names = names
        self._gradients = gradients
        self._closed = False
        gradients.keeps_sparse = self._keeps_sparse or isinstance(optimizer, torch.optim.SparseAdam)
        self._adopt()

    def _adopt(self) -> None:
        """Takes note of the optimizer's parameters, to which anyone may have added."""
        if self._closed:
            raise Closed(f"this {type(self).__name__} is closed")
        parameters = (each for group in self.optimizer.param_groups for each in group["params"])
        self._gradients.adopt(parameters, self._parameter_names)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    @property
    def backward_passes_per_step(self) -> int:
        """How many backward passes accumulate gradients before they are summed."""
        return self._gradients.passes_per_round

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, count: int) -> None:
        self._gradients.passes_per_round = check_passes(count)

    def no_sync(self) -> AbstractContextManager[None]:
        """Within this context, backward passes only accumulate this worker's gradients."""
        return self._gradients.pause()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._adopt()

    def state_dict(self) -> dict[str, Any]:
        return dict(self.optimizer.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def close(self) -> None:
        """Ends what `step` has begun, and lets go of the parameters. It may be repeated."""
        self._closed = True
        self._gradients.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A pickle or a copy is of the plain optimizer."""
        _ = self.state  # Brings it up to date.
        return copy.copy, (self.optimizer,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"
