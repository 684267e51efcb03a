"""Notices when a GradScaler scales a loss.

Nothing in a gradient shows that it is scaled, and torch has no hook for it. So `GradScaler.scale`
and `update` are wrapped, in programs that have an embedding layer.
"""

import functools
from typing import Any
from weakref import WeakValueDictionary

import torch

_count = 0
#: The scalers that are between a `scale` and the next `update`, by id.
_in_step: WeakValueDictionary[int, torch.amp.GradScaler] = WeakValueDictionary()


def scalings() -> int:
    """A number that grows whenever an enabled GradScaler scales something."""
    return _count


def may_be_scaled(scalings_at_lookup: int) -> bool:
    """Whether a gradient may be scaled. Gradient caching looks rows up after the loss is scaled."""
    return _count != scalings_at_lookup or bool(_in_step)


@functools.cache
def watch_scalers() -> None:
    """Starts counting. Subclasses, such as FSDP's, may have methods of their own."""
    base = torch.amp.GradScaler

    def watch_subclass(cls: Any, /, **keywords: object) -> None:  # noqa: ANN401
        super(base, cls).__init_subclass__(**keywords)
        _watch(cls)

    _watch(base)
    base.__init_subclass__ = classmethod(watch_subclass)


def _watch(cls: Any) -> None:  # noqa: ANN401
    if scale := vars(cls).get("scale"):

        @functools.wraps(scale)
        def counted(scaler: torch.amp.GradScaler, *args: object, **keywords: object) -> object:
            global _count
            if scaler.is_enabled():
                _count += 1
                _in_step[id(scaler)] = scaler
            return scale(scaler, *args, **keywords)

        cls.scale = counted
    if update := vars(cls).get("update"):

        @functools.wraps(update)
        def end_step(scaler: torch.amp.GradScaler, *args: object, **keywords: object) -> object:
            _in_step.pop(id(scaler), None)
            return update(scaler, *args, **keywords)

        cls.update = end_step
    for subclass in cls.__subclasses__():
        _watch(subclass)
