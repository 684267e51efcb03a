"""How the ranks that share a store of torch's find their scheduler.

A store can outlive a job, as torchrun's does when it restarts the workers, and then holds what
dead ranks left there. So nobody believes a key that it has not helped to name:

1. Every other rank draws a number from a counter.
2. Rank 0 answers each number with a random name for this meeting.
3. Under that name the others say where they are, and rank 0 then says where the scheduler is.

Others can often read such a store, so the token never goes into it.
"""

import contextlib
import ipaddress
import json
import os
import secrets
import socket
import weakref
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._errors import PeerLost, Timeout, Unavailable
from .._scheduler import Scheduler
from .._types import Option
from .._worker import Worker

Options = Mapping[str, Option]

#: How much longer than rank 0 the others wait, since only it can tell who is missing.
_GRACE_SECONDS = 5.0


def new_job(
    store: dist.Store, rank: int, size: int, timeout: float | None, options: Options
) -> Worker:
    """Makes a job without servers of those who share `store`. Rank 0 runs its scheduler."""
    options = job_options(size, timeout, options)
    if rank != 0:
        return Worker(**{**options, **_ask_rank_0(store, rank, timeout), "rank": rank})
    name = f"torch {secrets.token_hex(8)}"
    options = {**options, "job_name": name}
    try:
        scheduler = _start_scheduler(store, name, size, options)
    except Exception as error:
        reason = f"rank 0 could not start the scheduler: {error}"
        absent = error.rank if isinstance(error, PeerLost) else None
        store.set(name, json.dumps({"error": reason, "lost": absent}))
        raise
    try:
        store.set(name, json.dumps({"scheduler": scheduler.address, "job_name": name}))
    except BaseException:
        scheduler.close()
        raise
    return first_worker(scheduler, options)


def job_options(size: int, timeout: float | None, options: Options) -> Options:
    fixed = {"workers": size, "servers": 0, "teams": 1, "host_scheduler": False}
    return {"join_timeout": timeout, **options, **fixed}


def first_worker(scheduler: Scheduler, options: Options) -> Worker:
    """Returns worker 0, with which `scheduler` ends."""
    try:
        worker = Worker(**{**options, "scheduler": scheduler.address, "rank": 0})
    except BaseException:
        scheduler.close()
        raise

    def close() -> None:
        # The worker goes first. Otherwise the members would take the job for one that goes on, and
        # dial for another scheduler, and this one's close would wait 0.1 s for them to hang up.
        with scheduler:
            if closing := reference():
                closing.close()

    reference = weakref.ref(worker)
    worker._before_close.append(close)
    return worker


def side_job(
    store: dist.Store, rank: int, size: int, timeout: float | None, options: Options
) -> Worker:
    """Like `new_job`, for ranks whose environments describe other jobs, and maybe several."""
    return new_job(store, rank, size, timeout, side_options(size, options))


def side_options(size: int, options: Options) -> Options:
    own: dict[str, Option] = {"team": "torch", "elastic": False, "max_workers": size}
    if timeline := _variable("TIMELINE"):
        own["timeline"] = f"{timeline}.{secrets.token_hex(4)}"
    if _variable("METRICS"):
        own["metrics"] = "127.0.0.1:0"
    # `pushmesh run` gives each job a token that no other has, and keeps the user's here.
    if "PUSHMESH_OUTER_TOKEN" in os.environ:
        own["token"] = _variable("OUTER_TOKEN")
        own["token_file"] = _variable("TOKEN_FILE") or "~/.pushmesh-token"
    return {**own, **options}


def _variable(name: str) -> str:
    return os.environ.get(f"PUSHMESH_{name}", "").strip()


def _ask_rank_0(store: dist.Store, rank: int, timeout: float | None) -> Options:
    name = _await_key(store, f"answer {store.add('asked', 1)}", timeout)
    store.set(f"{name}/{rank}", json.dumps([network_namespace(), store_host(store)]))
    notice: dict[str, Any] = json.loads(
        _await_key(store, name, timeout and timeout + _GRACE_SECONDS)
    )
    if "error" in notice:
        if notice["lost"] is None:
            raise Unavailable(notice["error"])
        error = PeerLost(notice["error"])
        error.role, error.rank = "worker", notice["lost"]
        raise error
    return notice


def _await_key(store: dist.Store, key: str, timeout: float | None) -> str:
    try:
        if timeout:
            store.wait([key], timedelta(seconds=timeout))
        return bytes(store.get(key)).decode()
    except RuntimeError as error:
        raise lost(0, f"worker 0 did not answer through torch's store: {error}") from None


def lost(rank: int, reason: str) -> PeerLost:
    error = PeerLost(f"the job did not assemble: {reason}")
    error.role, error.rank = "worker", rank
    return error


def _start_scheduler(store: dist.Store, name: str, size: int, options: Options) -> Scheduler:
    """On loopback, unless some rank turns out to be on another host."""
    keys = {rank: f"{name}/{rank}" for rank in range(1, size)}
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(Scheduler(**{**options, "scheduler": "127.0.0.1:0"}))
        _answer_ranks(store, name, keys, local)
        here, ranks = network_namespace(), [json.loads(store.get(each)) for each in keys.values()]
        remote = [host for namespace, host in ranks if namespace != here]
        if not remote:
            stack.pop_all()
            return local
    host = own_host([store_host(store), *remote], options)
    return Scheduler(**{**options, "scheduler": f"{host}:0"})


def own_host(store_hosts: list[str], options: Options) -> str:
    """Where to listen for other hosts. The list has the ranks' names for their stores' hosts."""
    if str(options.get("interface") or _variable("INTERFACE") or "auto").lower() != "auto":
        return "0.0.0.0"  # With port 0, that stands for the interface's address.
    # A store may be on this host, and the others then have another name for it.
    outward = (host for host in store_hosts if host and host != "localhost")
    host = next((host for host in outward if not _is_loopback(host)), None)
    return host_towards(host or socket.gethostname())


def _answer_ranks(store: dist.Store, name: str, keys: dict[int, str], scheduler: Scheduler) -> None:
    """Waits for all `keys`, for as long as `scheduler` does, which is the job's join_timeout."""
    pause, answered = 0.001, store.add("answered", 0)
    while keys and not store.check(list(keys.values())):
        if (asked := store.add("asked", 0)) > answered:
            for number in range(answered + 1, asked + 1):
                store.set(f"answer {number}", name)
            store.add("answered", asked - answered)
            pause, answered = 0.001, asked
        try:
            scheduler.wait(pause)
        except Timeout:
            pause = min(2 * pause, 0.05)
        except PeerLost:
            absent = [rank for rank, key in keys.items() if not store.check([key])] or list(keys)
            more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
            reason = f"worker {absent[0]}{more} never came to torch's store within the join_timeout"
            raise lost(absent[0], reason) from None


def network_namespace() -> str:
    """Equal only for processes that share a loopback interface."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/net"))
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return " ".join(parts)


def root_store(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def store_host(store: dist.Store) -> str:
    root = root_store(store)
    return root.host if isinstance(root, dist.TCPStore) else ""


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
