"""The "pushmesh" backend of torch.distributed: its process groups."""

import secrets
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from typing import NoReturn, Self

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._errors import Cancelled, Closed, InvalidArgument
from .._types import Option
from . import _ddp, _dispatch, _job, _meeting, _meshes
from ._bootstrap import Bootstrap, Handle, ReconfigureOptions
from ._collectives import Collectives
from ._communicator import Communicator, Unconfigured
from ._eager import eager
from ._meeting import side_job
from ._point_to_point import PointToPoint
from ._work import Work

NOT_YET = "the process group takes no calls until it has been reconfigured"
OUTDATED = "this group was made before the default group's reconfiguration: make a new one"


class Calls(Collectives, PointToPoint):
    """A communicator with all the calls of a group."""


class ProcessGroupPushmesh(dist.ProcessGroup):
    """A process group of those who share `store`, apart from any other that they are in.

    It returns when all `size` ranks have come. Pass it as `group` to torch.distributed's calls, and
    end it with `shutdown`. `timeout` limits the meeting and each call. `options` are a Worker's.
    """

    # torch asks these of the backend behind a group. This group is its own.
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = True

    _job_options: _meeting.Options

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta | None = None,
        **options: Option,
    ) -> None:
        if not isinstance(store, dist.Store):
            raise InvalidArgument(f"store must be a torch.distributed.Store, not {store!r:.80}")
        if not isinstance(timeout, timedelta | None):
            raise InvalidArgument(f"timeout must be a timedelta, not {timeout!r:.80}")
        if not 0 <= rank < size:
            raise InvalidArgument(f"rank {rank} is not in a group of {size}")
        seconds = _job.seconds(timeout)
        worker = side_job(dist.PrefixStore("pushmesh/", store), rank, size, seconds, options)
        communicator = Calls(worker, worker.group(range(size)), seconds, True)
        self._attach(store, rank, size, communicator)
        self._job_options, self._is_standalone = options, True
        self.setGroupName(f"pushmesh-{secrets.token_hex(4)}")
        standalone.add(self)
        list_standalone()

    def _attach(self, store: dist.Store, rank: int, size: int, communicator: Communicator) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        _dispatch.register_kernels(every=False)
        self.communicator = communicator
        self._rank, self._size = rank, size
        self._store = store
        self._job_options = {}
        self._is_standalone = self._has_shut_down = False
        self._bootstrap: Bootstrap | None = None
        #: How many groups of each list of ranks have been made since the last reconfiguration.
        self._subgroups: Counter[tuple[int, ...]] = Counter()
        _add_placeholder_backend(self)

    @eager
    def getRank(self) -> int:
        return self._rank

    @eager
    def getSize(self) -> int:
        return self._size

    # The inherited ones would come back here through C++, and each send asks.
    rank, size = getRank, getSize

    @eager
    def getBackendName(self) -> str:
        return "pushmesh"

    @eager
    def getGroupName(self) -> str:
        return self.communicator.label.name

    def setGroupName(self, name: str) -> None:
        self.communicator.label.name = name

    @eager
    def getGroupDesc(self) -> str:
        return self.communicator.label.description

    def setGroupDesc(self, description: str) -> None:
        self.communicator.label.description = description

    @eager
    def get_group_store(self) -> dist.Store:
        return self._store

    @eager
    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def _set_sequence_number_for_group(self) -> None:
        """All members count from 0, so there is nothing to agree on."""

    @eager
    def _get_sequence_number_for_group(self) -> int:
        return self.communicator.sequence

    @property
    def options(self) -> SimpleNamespace:
        seconds = self.communicator.timeout
        timeout = dist.default_pg_timeout if seconds is None else timedelta(seconds=seconds)
        return SimpleNamespace(backend="pushmesh", _timeout=timeout)

    def split_group(self, *_: object, **__: object) -> NoReturn:
        raise InvalidArgument(
            "a pushmesh group cannot be split: use new_group, which sends nothing"
        )

    def _has_hooks(self) -> bool:
        return False

    @eager
    def _get_backend(self, device: torch.device) -> Self:
        return self

    @property
    @eager
    def _device_types(self) -> list[torch.device]:
        # torch attaches its flight recorder to a new group that has any, and that needs a backend
        # in C++. It lists the group only afterwards.
        if self not in c10d._world.pg_group_ranks and self not in c10d._world.pg_map:
            return []
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]

    @eager
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Its error always names all who are missing."""
        self.communicator.monitored_barrier(_job.seconds(timeout))

    @eager
    def shutdown(self) -> None:
        self._has_shut_down = True
        try:
            self.communicator.shutdown()
        finally:
            self._unlist()
            if self._bootstrap:
                self._bootstrap.close()

    @eager
    def abort(self) -> None:
        """Ends the calls under way, and a reconfiguration. Another one makes the group usable."""
        if self._bootstrap:
            self._bootstrap.aborted.set()
        self.communicator.abort()
        self._unlist()

    @eager
    def get_reconfigure_handle(self) -> str:
        """What the other members need to reach this one. It stays valid until `shutdown`."""
        global_rank = dist.get_rank() if dist.is_initialized() else self._rank
        return self._open_bootstrap().handle(self._rank, global_rank)

    @eager
    def reconfigure(self, opts: ReconfigureOptions) -> Work:
        """Cancels all calls, and makes this the group of `opts.handles`, ranked in their order.

        It returns when all of them have called it. If it fails, it can be tried with another uuid.
        """
        bootstrap = self._open_bootstrap()
        members, rank = bootstrap.members(opts.uuid, opts.handles)
        if not isinstance(opts.timeout, timedelta | None):
            raise InvalidArgument(f"timeout must be a timedelta, not {opts.timeout!r:.80}")
        bootstrap.aborted.clear()
        is_default = self is dist.group.WORLD
        self._leave(NOT_YET)
        if is_default:
            self._leave_world()
        timeout, label = self.communicator.timeout, self.communicator.label
        worker = bootstrap.join(opts.uuid, members, rank, _job.seconds(opts.timeout) or timeout)

        self.communicator = Calls(worker, worker.group(range(len(members))), timeout, True)
        self.communicator.reconfigured = True
        self.communicator.label.name = label.name
        self.communicator.label.description = label.description
        if is_default:
            _job.enter_world(worker)
        self._take_rank(rank, members)
        _ddp.note_reconfigured(self)
        if bootstrap.aborted.is_set():
            self.abort()
            raise Cancelled("the process group was aborted during its reconfiguration")
        return Work(())

    def _open_bootstrap(self) -> Bootstrap:
        if self._has_shut_down:
            raise Closed("the process group has been destroyed")
        self._bootstrap = self._bootstrap or Bootstrap(self._store, self._job_options)
        return self._bootstrap

    def _leave(self, reason: str) -> None:
        old = self.communicator
        self.communicator = Unconfigured(reason, old.label, old.timeout)
        old.leave()

    def _leave_world(self) -> None:
        """Ends the groups that are on the default worker, whose ranks now mean nothing."""
        groups = [each for each in c10d._world.pg_map if isinstance(each, ProcessGroupPushmesh)]
        groups = [each for each in groups if each.communicator.shares_worker]
        for group in groups:
            group._leave(OUTDATED)
        _meshes.outdate([group.getGroupName() for group in groups])
        self._subgroups.clear()
        _job.leave_world()

    def _take_rank(self, rank: int, members: list[Handle]) -> None:
        """Also in torch's table, in which calls look up the ranks of the default group."""
        if (rank, len(members)) != (self._rank, self._size):
            _meshes.outdate([self.getGroupName()])
        self._rank, self._size = rank, len(members)
        table = c10d._world.pg_group_ranks
        if self._is_standalone:
            self._unlist()
            standalone.add(self)
            list_standalone()
        elif self in table and dist.is_initialized() and self is not dist.group.WORLD:
            self.communicator.label.ranks = _global_ranks(members, rank)
            table[self] = {each: i for i, each in enumerate(self.communicator.label.ranks)}
        elif self in table:
            table[self] = {each: each for each in range(len(members))}

    def _unlist(self) -> None:
        if self in standalone:
            standalone.remove(self)
            if c10d._world.pg_group_ranks.pop(self, None):
                c10d._unregister_process_group(self.getGroupName())


#: The live groups that the constructor has made. Those that torch lists end with its world.
standalone: set[ProcessGroupPushmesh] = set()


def list_standalone() -> None:
    """Calls look ranks up in the one table, and functional collectives the name in the other."""
    for group in standalone - c10d._world.pg_group_ranks.keys():
        c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
        c10d._register_process_group(group.getGroupName(), group)


def _global_ranks(members: list[Handle], own: int) -> list[int]:
    """Members of different worlds can have the same. Then the others get negative ones."""
    ranks = [member.global_rank for member in members]
    ranks[own] = dist.get_rank()
    if len(set(ranks)) == len(ranks):
        return ranks
    return [rank if index == own else -1 - index for index, rank in enumerate(ranks)]


def _add_placeholder_backend(group: ProcessGroupPushmesh) -> None:
    """A compiled `batch_isend_irecv` asks a backend in C++ whether it coalesces."""
    # It must fail in any other use, as the fake one can where Backend has no constructor yet.
    try:
        backend = torch._C._distributed_c10d.Backend(group.rank(), group.size())
    except TypeError:
        fake = torch._C._distributed_c10d.FakeProcessGroup
        (options := fake.Options()).error_on_collective = True
        backend = fake._create_internal(group.rank(), group.size(), options)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)


for _name in _dispatch.ROUTES:
    setattr(ProcessGroupPushmesh, _name, _dispatch.make_method(_name, getattr(Calls, _name)))
for _name in _dispatch.ALIASES:
    setattr(ProcessGroupPushmesh, _name, _dispatch.make_alias(_name))
