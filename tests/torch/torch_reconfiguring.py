"""Groups that are reconfigured: by torch's own functions where it has them, from 2.14 on."""

import functools
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing import assert_close

from pushmesh.torch import ReconfigureOptions, default_worker
from torch_jobs import DEADLINE, on_workers
from torch_models import mlp, square_loss

#: Seconds. Only for calls that cannot succeed.
SHORT = 0.2

reconfiguring = functools.partial(on_workers, PUSHMESH_INTERFACE="lo")


class Board:
    """Stands for whatever coordinates a job. It outlives any process."""

    def __init__(self, folder):
        self.store = dist.FileStore(str(folder / "board"))
        self.store.set_timeout(timedelta(seconds=DEADLINE))

    def meet(self, topic, process, processes, value=""):
        """Returns what all `processes` have posted, in that order."""
        self.store.set(f"{topic}/{process}", value)
        return [self.store.get(f"{topic}/{each}").decode() for each in processes]

    def handles(self, process, count, group=None):
        get = getattr(dist, "_get_reconfigure_handle", None)
        handle = get(group) if get else (group or dist.group.WORLD).get_reconfigure_handle()
        return self.meet("handle", process, range(count), handle)


def reconfigure(uuid, handles, group=None, seconds=DEADLINE):
    timeout = timedelta(seconds=seconds)
    if hasattr(dist, "_reconfigure"):
        dist._reconfigure(uuid, handles, group, timeout).wait()
    else:
        (group or dist.group.WORLD).reconfigure(ReconfigureOptions(uuid, handles, timeout)).wait()


def start_alone():
    dist.init_process_group("pushmesh", store=dist.HashStore(), rank=0, world_size=1)


def assert_members(process, processes, group=None):
    gathered = torch.empty(len(processes), dtype=torch.int64)
    dist.all_gather(list(gathered.split(1)), torch.tensor([process]), group)
    assert gathered.tolist() == processes
    assert dist.get_rank(group) == processes.index(process)
    assert dist.get_world_size(group) == len(processes)


def assert_mean_gradients(model, process, processes, tolerance=1e-12):
    """One step of DDP around an `mlp()`."""
    model.zero_grad()
    square_loss(model, 0, process).backward()
    reference = mlp()
    (sum(square_loss(reference, 0, each) for each in processes) / len(processes)).backward()
    actual, expected = ([p.grad for p in each.parameters()] for each in (model, reference))
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def on_a_host_of_netlab():
    """The two share no store, and each is rank 0 in turn."""
    start_alone()
    host = int(os.environ["NETLAB_HOST"])
    handles = Board(Path(os.environ["NETLAB_FOLDER"])).handles(host, 2)
    for uuid, order in enumerate([[0, 1], [1, 0]]):
        reconfigure(uuid, [handles[each] for each in order])
        assert_members(host, order)
        assert default_worker().transport("worker", 1 - dist.get_rank()) == "tcp"
        dist.barrier()  # A peer that has left has no transport.
    dist.destroy_process_group()


if __name__ == "__main__":
    on_a_host_of_netlab()
