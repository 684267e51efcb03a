"""DistributedDataParallel trains on while its group is reconfigured."""

import contextlib

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pushmesh.torch import ReconfigureOptions
from scenarios.base import export
from scenarios.quorums import TIMEOUT, Quorums
from scenarios.training import Model


class Program:
    """Each worker starts alone, so every trial also merges groups."""

    def __init__(self, rank):
        self._rank = rank
        dist.init_process_group(
            "pushmesh", store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT
        )
        self.group, self.model = dist.group.WORLD, Model()
        self.handle = self.group.get_reconfigure_handle()
        self._ddp = DistributedDataParallel(self.model, bucket_cap_mb=0.01)
        self._optimizer = self.model.optimizer()

    def close(self):
        dist.destroy_process_group()

    def configure(self, number, index, handles):
        self.group.reconfigure(ReconfigureOptions(number, handles, TIMEOUT)).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (index, len(handles))

    def step(self):
        self._optimizer.zero_grad()
        self._ddp(self._rank).backward()
        self._optimizer.step()


class Main(Quorums):
    def program(self, agent):
        export({name: agent.options[name] for name in agent.options.keys() - {"scheduler"}})
        return contextlib.closing(Program(agent.rank))
