"""Has `backward()` raise the error of a failed call itself, with its class, role and rank.

DDP waits for futures, and of an error in a future torch keeps only the text.
"""

import functools
from typing import Any

import torch

from ._eager import eager_frame

#: For each backward pass that is under way, the errors that futures have been given meanwhile.
_passes: dict[object, list[Exception]] = {}

_run_backward = torch.autograd.graph._engine_run_backward


def note(error: Exception) -> None:
    """Call it before a future gets `error`."""
    for errors in list(_passes.values()):
        errors.append(error)


@functools.wraps(_run_backward)
@eager_frame
def _engine_run_backward(*args: object, **named: object) -> Any:  # noqa: ANN401
    key = object()
    _passes[key] = []
    try:
        return _run_backward(*args, **named)
    except RuntimeError as flattened:
        # A hook may have dealt with a failure, as torchft's does. Then this is another one.
        for error in _passes[key] if type(flattened) is RuntimeError else ():
            if f"{type(error).__name__}: {error}" in str(flattened):
                raise error from None
        raise
    finally:
        del _passes[key]


torch.autograd._engine_run_backward = _engine_run_backward
torch.autograd.graph._engine_run_backward = _engine_run_backward
