"""How the ranks that share a store of torch's find their scheduler.

Others can often read such a store, so the token never goes into it.
"""

import contextlib
import ipaddress
import json
import os
import secrets
import socket
from pathlib import Path

import torch.distributed as dist

from .._errors import PeerLost, Timeout, Unavailable
from .._scheduler import Scheduler
from .._types import Option
from .._worker import Worker


def new_job(store: dist.Store, rank: int, size: int, timeout: float | None) -> Worker:
    """Makes a job without servers of those who share `store`. Rank 0 runs its scheduler."""
    # A store can outlive a job, as torchrun's does when it restarts the workers.
    key = f"job{(store.add('arrivals', 1) - 1) // size}"
    options: dict[str, Option] = {"workers": size, "servers": 0, "teams": 1}
    options |= {"join_timeout": timeout, "host_scheduler": False}
    if rank != 0:
        store.set(f"{key}/{rank}", json.dumps([_network_namespace(), _store_host(store)]))
        notice = json.loads(store.get(key))
        if "error" in notice:
            raise (PeerLost if notice["lost"] else Unavailable)(notice["error"])
        return Worker(rank=rank, **notice, **options)
    name = f"torch {secrets.token_hex(8)}"
    try:
        scheduler = _start_scheduler(store, key, size, options | {"job_name": name})
    except Exception as error:
        reason = f"rank 0 could not start the scheduler: {error}"
        store.set(key, json.dumps({"error": reason, "lost": isinstance(error, PeerLost)}))
        raise
    try:
        notice = {"scheduler": scheduler.address, "job_name": name}
        store.set(key, json.dumps(notice))
        worker = Worker(rank=0, **notice, **options)
    except BaseException:
        scheduler.close()
        raise
    worker._before_close.append(scheduler.close)
    return worker


def _start_scheduler(
    store: dist.Store, key: str, size: int, options: dict[str, Option]
) -> Scheduler:
    """On loopback, unless some rank turns out to be on another host."""
    keys = {rank: f"{key}/{rank}" for rank in range(1, size)}
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(Scheduler(scheduler="127.0.0.1:0", **options))
        _await_ranks(store, keys, local)
        here, ranks = _network_namespace(), [json.loads(store.get(each)) for each in keys.values()]
        remote = [host for namespace, host in ranks if namespace != here]
        if not remote:
            stack.pop_all()
            return local
    host = _store_host(store)
    # Then the store is on this host, and the others have another name for it.
    if host == "localhost" or _is_loopback(host):
        host = remote[0]
    return Scheduler(scheduler=f"{host_towards(host or socket.gethostname())}:0", **options)


def _await_ranks(store: dist.Store, keys: dict[int, str], scheduler: Scheduler) -> None:
    """Waits for as long as `scheduler` does, which is the job's join_timeout."""
    pause = 0.001
    while keys and not store.check(list(keys.values())):
        try:
            scheduler.wait(pause)
        except Timeout:
            pause = min(2 * pause, 0.05)
        except PeerLost:
            absent = [rank for rank, key in keys.items() if not store.check([key])] or list(keys)
            more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
            error = PeerLost(
                f"the job did not assemble within the join_timeout: worker {absent[0]}{more} "
                "never came to torch's store"
            )
            error.role, error.rank = "worker", absent[0]
            raise error from None


def _network_namespace() -> str:
    """Equal only for processes that share a loopback interface."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/net"))
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return " ".join(parts)


def _store_host(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def host_towards(name: str) -> str:
    """What those who reach the host `name` can call this one."""
    sources = []
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(found, key=lambda e: e[0] != socket.AF_INET):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # Chooses a route, and sends nothing.
                source = probe.getsockname()[0]
                # This host's own name is best, since the others try each of its addresses.
                own = source == target[0] or _is_loopback(source)
                sources.append(name if own else source)
    host = name if name in sources else sources[0] if sources else socket.gethostname()
    return f"[{host}]" if ":" in host else host
