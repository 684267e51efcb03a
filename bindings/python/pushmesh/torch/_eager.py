"""Keeps torch.compile out of the backend, as it is out of one that is written in C++."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

_SKIP = eval_frame._FrameAction.SKIP
_WITH_ALL_THAT_IT_CALLS = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
_ALONE = eval_frame._FrameExecStrategy(_SKIP, eval_frame._FrameAction.DEFAULT)


def eager(function: F) -> F:
    """Like `torch.compiler.disable`, which would import the compiler and slow down every call."""
    eval_frame.set_code_exec_strategy(function.__code__, _WITH_ALL_THAT_IT_CALLS)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def eager_frame(function: F) -> F:
    """Keeps the compiler out of `function`, but not out of what that calls."""
    eval_frame.set_code_exec_strategy(function.__code__, _ALONE)
    return function
