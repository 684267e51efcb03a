"""Horovod's and NCCL's environment variables, as Pushmesh options."""

import fcntl
import socket
import struct

from pushmesh import InvalidArgument
from pushmesh_compat.variables import Options, count, log_level, switch, text

HONOURED = frozenset({
    "HOROVOD_DYNAMIC_PROCESS_SETS", "HOROVOD_ELASTIC", "HOROVOD_GLOO_IFACE",
    "HOROVOD_GLOO_TIMEOUT_SECONDS", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", "HOROVOD_LOG_LEVEL",
    "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_STALL_CHECK_DISABLE",
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "HOROVOD_START_TIMEOUT", "HOROVOD_TIMELINE",
    "HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE", "HOROVOD_ELASTIC_FOLDER", "HOROVOD_ELASTIC_MIN_NP",
    "HOROVOD_ELASTIC_RESET_LIMIT", "HOROVOD_ELASTIC_TIMEOUT", "HOROVOD_ELASTIC_WORKER_ID",
})  # fmt: skip

_SECONDS = {
    "HOROVOD_GLOO_TIMEOUT_SECONDS": "peer_timeout",
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "timeout",
    "HOROVOD_START_TIMEOUT": "join_timeout",
}
_SIOCGIFADDR = 0x8915


def options() -> Options:
    found = log_level("HOROVOD_LOG_LEVEL")
    found |= {option: count(name, 0) for name, option in _SECONDS.items() if count(name, 0)}
    if switch("HOROVOD_STALL_CHECK_DISABLE"):
        found["timeout"] = "never"
    if switch("NCCL_IB_DISABLE"):
        found["rdma_devices"] = "none"
    wish = text("NCCL_SOCKET_IFNAME")
    if interface := text("HOROVOD_GLOO_IFACE") or (wish and choose_interface(wish, _interfaces())):
        found["interface"] = interface
    return found


def elastic_timeout() -> int:
    """The seconds for which an elastic job waits for enough workers."""
    return count("HOROVOD_ELASTIC_TIMEOUT", 0) or 600


def choose_interface(wish: str, present: list[str]) -> str:
    """Follows NCCL_SOCKET_IFNAME: prefixes, or whole names after `=`; a leading `^` excludes them.

    Returns "" to leave the choice to the library.
    """
    exact = wish.removeprefix("^").startswith("=")
    words = [word.strip() for word in wish.lstrip("^=").split(",") if word.strip()]
    named = [
        name
        for word in words
        for name in present
        if name == word or (not exact and name.startswith(word))
    ]
    if wish.startswith("^"):
        others = [name for name in present if name not in named and name != "lo"]
        return others[0] if len(others) == 1 else ""
    if not named:
        raise InvalidArgument(
            f"NCCL_SOCKET_IFNAME={wish} matches none of the interfaces of {socket.gethostname()} "
            f"that have an address: {', '.join(present)}"
        )
    return named[0]


def _interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex() if _has_ipv4(name) or _has_ipv6(name)]


def _has_ipv4(name: str) -> bool:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
        except OSError:
            return False
    return True


def _has_ipv6(name: str) -> bool:
    try:
        with open("/proc/net/if_inet6") as table:
            return any(row.split()[-1] == name and not row.startswith("fe80") for row in table)
    except OSError:
        return False
