"""How the members of a reconfigured group become a job, with nothing but each other's handles.

The store may have died with a rank, and groups that merge share none. So each member has an
endpoint, whose address is in its handle:

1. Every other member tells the new rank 0 that it has come.
2. Rank 0 tells them where its scheduler is, or else why there is none.

Both sides keep a connection open meanwhile, and so hear at once of a member that has died.
"""

import contextlib
import hashlib
import json
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .._endpoint import Endpoint
from .._errors import Cancelled, Error, InvalidArgument, Mismatch, PeerLost, Timeout, Unavailable
from .._peer import Peer
from .._scheduler import Scheduler
from .._worker import Worker
from . import _meeting
from ._meeting import Options

_PREFIX = "pushmesh "
#: How often one who waits looks for lost members and for an abort.
_SLICE_SECONDS = 0.02
#: How long rank 0 tries to report a failure, and how much longer than it the others wait.
_GRACE_SECONDS = 1.0
#: How many uuids are remembered, and how many messages for reconfigurations still to come.
_HISTORY = 4096

_ERRORS = {kind.__name__: kind for kind in (PeerLost, Mismatch)}

Message = dict[str, Any]


@dataclass(frozen=True)
class ReconfigureOptions:
    """The argument of a group's `reconfigure`, like torch's own of 2.14 and later.

    All members give the same `uuid`, a new one each time, and the same `handles`.
    """

    uuid: int
    handles: Sequence[str] | Set[str]
    timeout: timedelta | None = None


class Handle(NamedTuple):
    """What a member tells the others of itself. Its ranks are those that it had at the time."""

    rank: int
    global_rank: int
    address: str
    namespace: str
    store_host: str

    def __str__(self) -> str:
        return _PREFIX + json.dumps(self)


def _parse(text: object) -> Handle:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(text, str) and text.startswith(_PREFIX):
            handle = Handle(*json.loads(text.removeprefix(_PREFIX)))
            if [*map(type, handle)] == [*Handle.__annotations__.values()]:
                return handle
    raise InvalidArgument(
        f"a handle must be the str from a pushmesh group's get_reconfigure_handle, not {text!r:.24}"
    )


class Bootstrap:
    """One member's side of all the reconfigurations of a group. `options` are a Worker's."""

    def __init__(self, store: dist.Store, options: Options) -> None:
        self._options = options
        self._store_host = _meeting.store_host(store)
        self._endpoint = Endpoint("", **{**options, "transport": "tcp", "tcp_streams": 1})
        self._address = self._endpoint.address
        self._used: deque[int] = deque(maxlen=_HISTORY)
        self._early: deque[Message] = deque(maxlen=_HISTORY)
        #: Ends a `join` in another thread.
        self.aborted = threading.Event()

    def close(self) -> None:
        self._endpoint.close()

    def handle(self, rank: int, global_rank: int) -> str:
        namespace = _meeting.network_namespace()
        return str(Handle(rank, global_rank, self._address, namespace, self._store_host))

    def members(self, uuid: int, handles: Collection[str]) -> tuple[list[Handle], int]:
        """Checks a reconfiguration, and returns its members in order of rank, and the own rank."""
        if not isinstance(uuid, int):
            raise InvalidArgument(f"uuid must be an integer, not {uuid!r:.80}")
        if uuid in self._used:
            raise InvalidArgument(f"uuid {uuid} has been used: each reconfiguration needs its own")
        if isinstance(handles, str) or not isinstance(handles, Collection):
            raise InvalidArgument(f"handles must be a list or a set, not {type(handles).__name__}")
        members = [_parse(handle) for handle in handles]
        if isinstance(handles, Set):
            members.sort()
        addresses = [member.address for member in members]
        if len(set(addresses)) < len(addresses):
            raise InvalidArgument("the handles name a member twice")
        if self._address not in addresses:
            raise InvalidArgument("the handles do not include this member's own")
        return members, addresses.index(self._address)

    def join(self, uuid: int, members: list[Handle], rank: int, timeout: float | None) -> Worker:
        """Returns this member's worker, when all members have called it."""
        self._used.append(uuid)
        digest = hashlib.sha256(repr((uuid, [each.address for each in members])).encode())
        name, size = f"torch {digest.hexdigest()[:16]}", len(members)
        options = _meeting.job_options(size, timeout, _meeting.side_options(size, self._options))
        options = {**options, "job_name": name}
        if rank == 0:
            return self._lead(uuid, members, options)
        address = self._ask(members[0], {"uuid": uuid, "job": name, "rank": rank}, timeout)
        return Worker(**{**options, "scheduler": address, "rank": rank})

    def _lead(self, uuid: int, members: list[Handle], options: Options) -> Worker:
        with contextlib.ExitStack() as connections, contextlib.ExitStack() as on_failure:
            peers = {}
            for rank, member in enumerate(members[1:], 1):
                peers[rank] = self._endpoint.connect(member.address, wait=False)
                connections.callback(peers[rank].close)
            try:
                scheduler = on_failure.enter_context(_start_scheduler(members, options))
                self._await_members(uuid, options["job_name"], peers, scheduler)
            except Error as error:
                failure = {"error": str(error), "kind": type(error).__name__, "rank": error.rank}
                _tell(peers.values(), {"uuid": uuid, **failure})
                raise
            # The answer stays on its way until all have joined, however late one is to take it.
            with _notifying(peers.values(), {"uuid": uuid, "scheduler": scheduler.address}):
                on_failure.pop_all()
                return _meeting.first_worker(scheduler, options)

    def _await_members(
        self, uuid: int, job: object, peers: Mapping[int, Peer], scheduler: Scheduler
    ) -> None:
        """For as long as `scheduler` waits, which is the job's join_timeout."""
        absent = set(peers)
        while absent:
            messages = self._receive(uuid)
            for message in messages:
                if message.get("job") != job:
                    raise Mismatch(f"the members gave different handles with uuid {uuid}")
                absent.discard(message["rank"])
            if absent and not messages:
                _check_alive(peers)
                try:
                    scheduler.wait(0)
                except Timeout:
                    pass
                except PeerLost:
                    more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
                    reason = f"worker {min(absent)}{more} did not call reconfigure in time"
                    raise _meeting.lost(min(absent), reason) from None

    def _ask(self, first: Handle, question: Message, timeout: float | None) -> str:
        """Returns the address of the scheduler."""
        seconds = timeout + _GRACE_SECONDS if timeout else dist.default_pg_timeout.total_seconds()
        deadline, uuid = time.monotonic() + seconds, question["uuid"]
        peer = self._endpoint.connect(first.address, wait=False)
        with contextlib.closing(peer), _notifying([peer], question):
            while not (answers := self._receive(uuid)):
                try:
                    _check_alive({0: peer})
                except PeerLost:
                    if not (answers := self._receive(uuid)):  # It may have said why it left.
                        raise
                    break
                if time.monotonic() > deadline:
                    raise _meeting.lost(0, "worker 0 did not call reconfigure in time")
        answer = answers[0]
        if "job" in answer:
            raise Mismatch(f"the members gave different handles with uuid {uuid}")
        if "error" in answer:
            error = _ERRORS.get(answer["kind"], Unavailable)(answer["error"])
            if answer["rank"] is not None:
                error.role, error.rank = "worker", answer["rank"]
            raise error
        return str(answer["scheduler"])

    def _receive(self, uuid: int) -> list[Message]:
        """Waits one slice for the messages about `uuid`, and keeps those that are for later."""
        if self.aborted.is_set():
            raise Cancelled("the process group was aborted during its reconfiguration")
        wait = 0 if any(each["uuid"] == uuid for each in self._early) else _SLICE_SECONDS
        messages = [*self._early, *(json.loads(n.data) for n in self._endpoint.notifications(wait))]
        self._early.clear()
        self._early += (each for each in messages if each["uuid"] not in self._used)
        return [each for each in messages if each["uuid"] == uuid]


def _start_scheduler(members: list[Handle], options: Options) -> Scheduler:
    """On loopback, unless some member is on another host."""
    host = "127.0.0.1"
    if len({member.namespace for member in members}) > 1:
        host = _meeting.own_host([member.store_host for member in members], options)
    return Scheduler(**{**options, "scheduler": f"{host}:0"})


def _check_alive(peers: Mapping[int, Peer]) -> None:
    for rank, peer in peers.items():
        try:
            peer.wait_ready(0)
        except Timeout:
            pass
        except PeerLost as error:
            raise _meeting.lost(rank, f"worker {rank} is gone: {error}") from None


@contextlib.contextmanager
def _notifying(peers: Collection[Peer], message: Message) -> Iterator[list[Any]]:
    """Starts to deliver `message` to those that are not known to be lost, until the block ends."""
    data, ops = json.dumps(message).encode(), []
    try:
        for peer in peers:
            with contextlib.suppress(PeerLost):
                ops.append(peer.notify_async(data))
        yield ops
    finally:
        for op in ops:
            op.cancel()
            with contextlib.suppress(Error):
                op.wait()  # Or the failure would be logged, as one that nobody has seen.


def _tell(peers: Collection[Peer], message: Message) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with _notifying(peers, message) as ops:
        for op in ops:
            with contextlib.suppress(Error):
                op.wait(max(deadline - time.monotonic(), 0))
