"""TorchState, and the handlers by which it saves and synchronizes each kind of object in place."""

# ruff: noqa: ANN401

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from horovod.common.elastic import ObjectState
from horovod.torch.basics import rank
from horovod.torch.functions import (
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)

from .sampler import ElasticSampler


class StateHandler:
    """Looks after `value`. A subclass provides `save`, `restore` and `sync`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError


class StateDictHandler(StateHandler):
    """For anything that has `state_dict` and `load_state_dict`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved = copy.deepcopy(value.state_dict())

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # An optimizer keeps the tensors that it is given, and the next step would change them.
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class ModelStateHandler(StateDictHandler):
    def restore(self) -> None:
        self.value.load_state_dict(self._saved)

    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), 0)


class OptimizerStateHandler(StateDictHandler):
    def sync(self) -> None:
        broadcast_optimizer_state(self.value, 0)


class ScalerStateHandler(StateDictHandler):
    def restore(self) -> None:
        super().restore()
        # Its state_dict lacks how far the step has come, and it refuses to unscale twice in one.
        if self.value.is_enabled():
            self.value._per_optimizer_states.clear()


class SamplerStateHandler(StateDictHandler):
    pass


Registry: TypeAlias = list[tuple[type, Callable[[Any], StateHandler]]]

_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    (torch.optim.lr_scheduler.LRScheduler, StateDictHandler),
    (torch.amp.GradScaler, ScalerStateHandler),
]


def get_handler_registry() -> Registry:
    """Pairs of a type and its handler's class. The first that fits a value counts."""
    return _registry


def set_handler_registry(registry: Registry) -> None:
    global _registry
    _registry = registry


class TorchState(ObjectState):
    """An ObjectState whose models, optimizers, samplers and schedulers are changed in place."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        handlers: dict[str, StateHandler] = {}
        plain = {}
        for name, value in {**kwargs, "model": model, "optimizer": optimizer}.items():
            if make := next((make for kind, make in _registry if isinstance(value, kind)), None):
                handlers[name] = make(value)
                setattr(self, name, value)
            else:
                plain[name] = value
        self._handlers = handlers
        super().__init__(broadcast_object, rank, **plain)

    def __setattr__(self, name: str, value: object) -> None:
        if handler := vars(self).get("_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def on_reset(self) -> None:
        # When workers have only left, no sync follows that would divide the samples again.
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
        super().on_reset()
