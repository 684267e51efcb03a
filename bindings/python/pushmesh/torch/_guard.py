"""Notices any use of a parameter whose update is outstanding.

Hooks on modules are not enough: `MultiheadAttention` reads the weights of a child that it never
calls, and so do tied layers, averages of weights and checkpoints. So for as long as its gradient is
away, a parameter's class is swapped for a subclass with a `__torch_function__`.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from .._errors import InvalidArgument

#: Applies the updates of the given parameters, and releases them.
Settle = Callable[[Iterable[torch.Tensor]], None]


@dataclass
class _Guard:
    original: type
    settle: Settle | None
    refresh: Callable[[], None] | None


# A parameter owns its guard, so that a dropped model can be collected.
_ATTRIBUTE = "_pushmesh_guard"
# Says whether there are any. It is a plain dict for the sake of torch.compile.
_guards: dict[int, weakref.ref[_Guard]] = {}

_Tensor = torch.Tensor
_GRADIENT = {_Tensor.grad.__get__, _Tensor.grad.__set__}
_HARMLESS = _GRADIENT | {
    *(each.__get__ for each in (_Tensor.shape, _Tensor.dtype, _Tensor.device, _Tensor.ndim)),
    *(each.__get__ for each in (_Tensor.requires_grad, _Tensor.is_leaf, _Tensor.is_cuda)),
    *(_Tensor.size, _Tensor.dim, _Tensor.numel),
}


def _guard_of(candidate: object) -> _Guard | None:
    return vars(candidate).get(_ATTRIBUTE) if isinstance(candidate, _Tensor) else None


def guard(
    parameter: torch.Tensor, settle: Settle | None, refresh: Callable[[], None] | None = None
) -> None:
    """Calls `settle` before the parameter is used.

    Without that, refuses access to its `grad`, unless a call of `refresh` releases it.
    """
    key, known = id(parameter), _guard_of(parameter)
    made = _Guard(known.original if known else type(parameter), settle, refresh)
    _guards[key] = weakref.ref(made, lambda _: _guards.pop(key, None))
    vars(parameter)[_ATTRIBUTE] = made
    parameter.__class__ = _guarded_class(made.original)


def release(parameter: torch.Tensor) -> None:
    if known := vars(parameter).pop(_ATTRIBUTE, None):
        _guards.pop(id(parameter), None)
        parameter.__class__ = known.original


def settle_all(candidates: Iterable[object]) -> None:
    due: dict[Settle, list[torch.Tensor]] = {}
    for candidate in candidates:
        known = _guard_of(candidate)
        if known and known.settle:
            due.setdefault(known.settle, []).append(candidate)
    for settle, parameters in due.items():
        settle(parameters)


def _gradient_is_away(parameter: object) -> bool:
    if (known := _guard_of(parameter)) and known.refresh:
        known.refresh()
        known = _guard_of(parameter)
    return known is not None and not known.settle


def _intercept(
    _: type,
    function: Callable[..., object],
    types: object,
    args: tuple[object, ...] = (),
    kwargs: dict[str, object] | None = None,
) -> object:
    if function not in _HARMLESS:
        settle_all(tree_leaves((args, kwargs)))
    elif function in _GRADIENT and _gradient_is_away(args[0]):
        raise InvalidArgument(
            "CrossBarrier updates each parameter by itself, so there are no gradients to read "
            "between backward() and step(). Global-norm clipping (clip_grad_norm_) and GradScaler "
            "need all of them at once: use DistributedOptimizer"
        )
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **(kwargs or {}))


def _as_original(method: str) -> Callable[..., object]:
    """For methods that would make another object of the guarded class."""

    def call(parameter: torch.Tensor, *args: object) -> object:
        settle_all([parameter])
        known = _guard_of(parameter)
        release(parameter)
        try:
            return getattr(parameter, method)(*args)
        finally:
            if known:
                parameter.__dict__ = dict(vars(parameter))  # pickle has yet to read the old one.
                guard(parameter, known.settle, known.refresh)

    return call


@functools.cache
def _guarded_class(original: type) -> type:
    members = {name: _as_original(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")}
    extra = {"__slots__": (), "__torch_function__": classmethod(_intercept)}
    return type(original.__name__, (original,), members | extra)


# Compiled kernels and TorchScript read a parameter without asking its class. The hook is a plain
# function, so that a model can still be copied and pickled.
def before_forward(module: torch.nn.Module, _: object) -> None:
    if _guards:
        _settle_module(module)


@torch._disable_dynamo
def _settle_module(module: torch.nn.Module) -> None:
    settle_all(module._parameters.values())
    for child in module._modules.values():
        if isinstance(child, torch.jit.ScriptModule):
            settle_all(child.parameters())
