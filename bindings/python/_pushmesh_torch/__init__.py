"""Makes the "pushmesh" backend known to torch.distributed.

Every `import torch` calls `register`, through the `torch.backends` entry point. So this module is
outside the pushmesh package, and loads that only when a program asks for the backend. What it wraps
here behaves as before for programs that do not.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, KeysView
from datetime import timedelta
from functools import partial, wraps
from os import environ
from types import FrameType
from typing import Any

#: What torch passes on for a time-out that was not given. It differs from torch's own default, so
#: that a program can give that one, and survives the float32 in which it reaches the backend.
NO_TIMEOUT_GIVEN = timedelta(minutes=30, milliseconds=125)


def _create_group(options: object, pg_options: object) -> object:
    from pushmesh.torch._backend import create_group

    return create_group(options, is_default=_backend_being_initialized() is not None)


def _rendezvous(url: str, timeout: timedelta | None = None) -> Iterator[tuple[object, int, int]]:
    from pushmesh.torch._job import rendezvous

    return rendezvous(url, timeout)


def _from_environment(original: Callable[..., object], url: str, **options: timedelta) -> object:
    """torch's default, "env://", but for where it would fail our backend, as under mpirun."""
    placed = environ.get("MASTER_ADDR") and (environ.get("RANK") or "rank=" in url)
    if not placed and _names_pushmesh(_backend_being_initialized()):
        return _rendezvous(url, options.get("timeout"))
    return original(url, **options)


def _backend_being_initialized() -> object:
    """The backend of the `init_process_group` under way, which torch tells no callback of."""
    module = vars(sys.modules["torch.distributed.distributed_c10d"])
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name != "init_process_group" or frame.f_globals is not module):
        frame = frame.f_back
    return frame and frame.f_locals["backend"]


def _names_pushmesh(backend: object) -> bool:
    """Whether it is "pushmesh", or a string by device such as "cpu:gloo,cuda:pushmesh"."""
    return any(each.rpartition(":")[2] == "pushmesh" for each in str(backend).lower().split(","))


def _default_timeout(original: Callable[[str], timedelta], backend: str) -> timedelta:
    return NO_TIMEOUT_GIVEN if _names_pushmesh(backend) else original(backend)


def _pushmesh_first(original: Callable[[object], dict[str, str]], config: object) -> dict[str, str]:
    """A group in Python serves every device, so torch would throw away what it made before it."""
    backends = original(config)
    if "pushmesh" not in backends.values():
        return backends
    return dict(sorted(backends.items(), key=lambda item: item[1] != "pushmesh"))


def _once_loaded(original: Callable[..., object], *args: object, **named: object) -> object:
    overrides = sys.modules.get("pushmesh.torch._overrides")
    if overrides is None:
        return original(*args, **named)
    return getattr(overrides, original.__name__)(original, *args, **named)


def wrap(owner: object, name: str, override: Callable[..., object]) -> Callable[..., object]:
    """Has `owner.name(...)` call `override(original, ...)`."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: object, **named: object) -> object:
        return override(original, *args, **named)

    setattr(owner, name, wrapper)
    return wrapper


class _Plugins(dict[str, object]):
    """torch's table of backends. Once its `keys()` has any, a "cpu:gloo" group loses its name and
    warns as it ends. Merely installing Pushmesh must not do that to other programs.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != "PUSHMESH"}.keys()


def _install(dist: Any) -> None:  # noqa: ANN401
    dist.Backend.register_backend(
        "pushmesh", _create_group, extended_api=True, devices=["cpu", "cuda"]
    )
    dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    dist.register_rendezvous_handler("pushmesh", _rendezvous)
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    handlers["env"] = partial(_from_environment, handlers["env"])

    c10d = dist.distributed_c10d
    wrap(c10d, "_get_default_timeout", _default_timeout)
    wrap(c10d.BackendConfig, "get_device_backend_map", _pushmesh_first)
    # Programs import these by name, before they make a group.
    for name in ("destroy_process_group", "monitored_barrier"):
        setattr(dist, name, wrap(c10d, name, _once_loaded))
    wrap(c10d, "_set_pg_timeout", _once_loaded)
    for name in ("_dump_fr_trace", "_dump_fr_trace_json", "_register_work"):
        wrap(sys.modules["torch._C._distributed_c10d"], name, _once_loaded)


def register() -> None:
    """Never raises, since that would break `import torch`. It may be repeated."""
    with contextlib.suppress(Exception):
        import torch.distributed as dist

        if dist.is_available() and not hasattr(dist.Backend, "PUSHMESH"):
            _install(dist)
