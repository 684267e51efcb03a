"""Makes the device meshes that a reconfiguration has outdated raise.

A mesh keeps the rank and size that its group had, and DTensor and FSDP place shards by them.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from _pushmesh_torch import wrap

from .._errors import Closed

Original = Callable[..., Any]

#: torch quotes a group's name when it finds no such group.
_OUTDATED = "(none: its group has been reconfigured since this DeviceMesh was made)"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

#: By identity, since meshes of one shape are equal.
_meshes: "weakref.WeakValueDictionary[int, DeviceMesh]" = weakref.WeakValueDictionary()


def outdate(group_names: Collection[str]) -> None:
    for mesh in list(_meshes.values()):
        names = getattr(mesh, "_dim_group_names", ())
        if any(name in group_names for name in names):
            mesh._dim_group_names = [_OUTDATED if name in group_names else name for name in names]
            _forget_in_dtensor_and_fsdp()


def _forget_in_dtensor_and_fsdp() -> None:
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()  # It would give out the old mesh for an equal new one.
    if _FSDP in sys.modules:
        _guard_fsdp()


@functools.cache
def _guard_fsdp() -> None:
    """FSDP keeps the group itself, and does not look its name up."""

    def unshard(original: Original, parameters: Any, *args: object, **named: object) -> object:  # noqa: ANN401
        if _OUTDATED in parameters.mesh_info.mesh._dim_group_names:
            raise Closed(
                "this model was sharded before its process group was reconfigured: make a new "
                "DeviceMesh, shard a new model, and load a checkpoint"
            )
        return original(parameters, *args, **named)

    wrap(sys.modules[_FSDP].FSDPParamGroup, "unshard", unshard)


def _note(original: Original, mesh: DeviceMesh, *args: object, **named: object) -> None:
    original(mesh, *args, **named)
    _meshes[id(mesh)] = mesh


wrap(DeviceMesh, "__init__", _note)
wrap(DeviceMesh, "__setstate__", _note)
