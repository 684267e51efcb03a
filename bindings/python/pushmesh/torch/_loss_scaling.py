"""Notices when a GradScaler scales a loss.

Nothing in a gradient shows that it is scaled, and torch has no hook for it. So `GradScaler.scale`
is wrapped, in programs that have an embedding layer.
"""

import functools
from typing import Any

import torch

_count = 0


def scalings() -> int:
    """A number that grows whenever an enabled GradScaler scales something."""
    return _count


@functools.cache
def watch_scalers() -> None:
    """Starts counting. Subclasses, such as FSDP's, may have a `scale` of their own."""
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
            return scale(scaler, *args, **keywords)

        cls.scale = counted
    for subclass in cls.__subclasses__():
        _watch(subclass)
