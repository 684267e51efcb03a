"""What torch calls to make a group of the "pushmesh" backend, and which job that group is in."""

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._worker import Worker
from . import _dispatch, _job
from ._communicator import Communicator, Options, Unconfigured
from ._eager import eager
from ._flight_recorder import Label
from ._meeting import root_store, side_job
from ._process_group import NOT_YET, OUTDATED, Calls, ProcessGroupPushmesh


@eager
def create_group(options: Options, is_default: bool) -> ProcessGroupPushmesh:
    """Called by `init_process_group`, and by `new_group` on the new group's members."""
    communicator = _connect(options, is_default)
    communicator.label.ranks = options.global_ranks_in_group or communicator.label.ranks
    _dispatch.register_kernels(every=is_default)
    group = ProcessGroupPushmesh.__new__(ProcessGroupPushmesh)
    group._attach(options.store, options.group_rank, options.group_size, communicator)
    return group


def _connect(options: Options, is_default: bool) -> Communicator:
    store, index, size = options.store, options.group_rank, options.group_size
    ranks, timeout = options.global_ranks_in_group, _job.seconds(options.timeout)
    in_world = (
        not is_default and ranks and root_store(store) is root_store(c10d._get_default_store())
    )
    world = dist.group.WORLD
    if getattr(options, "enable_reconfigure", False):
        return Unconfigured(NOT_YET, Label(list(range(size))), timeout)
    if in_world and isinstance(world, ProcessGroupPushmesh):
        if isinstance(world.communicator, Unconfigured):
            return Unconfigured(OUTDATED, Label(ranks), timeout)
        if world.communicator.reconfigured:
            return _connect_after_reconfiguration(world, tuple(ranks), timeout)
    worker: Worker | None = None
    if is_default:
        worker, owner = _job.world_worker(store, index, size, timeout)
    elif in_world:
        worker, owner = _job.subgroup_worker(size == dist.get_world_size(), timeout), False
    if worker is None:
        worker, owner = side_job(store, index, size, timeout, {}), True
    name = f"torch {options.group_id}" + ("" if owner else _job.world_suffix())
    group = worker.group(range(size) if owner or is_default else ranks, name)
    return Calls(worker, group, timeout, owner)


def _connect_after_reconfiguration(
    world: ProcessGroupPushmesh, ranks: tuple[int, ...], timeout: float | None
) -> Communicator:
    """torch names a group by how many the process has made, which is fewer on a newcomer."""
    world._subgroups[ranks] += 1
    worker = world.communicator.worker
    group = worker.group(ranks, f"torch subgroup {world._subgroups[ranks]}")
    communicator = Calls(worker, group, timeout, False)
    communicator.reconfigured = True
    return communicator
