"""torchft's process group is configured for each quorum, as its Manager would configure it."""

import contextlib
import socket

import torch.distributed as dist

from pushmesh.torch.torchft import ProcessGroupPushmesh
from scenarios.quorums import TIMEOUT, Quorums
from scenarios.training import Model


class Program:
    handle = None

    def __init__(self, rank, scheduler, **options):
        self._rank, self._store = rank, scheduler
        self.group, self.model = ProcessGroupPushmesh(TIMEOUT, **options), Model()
        self._optimizer = self.model.optimizer()

    def close(self):
        self.group.shutdown()

    def configure(self, number, index, handles):
        self.group.configure(f"{self._store}/{number}", str(self._rank), index, len(handles))

    def step(self):
        self._optimizer.zero_grad()
        self.model(self._rank).backward()
        gradients = [parameter.grad for parameter in self.model.parameters()]
        for work in [self.group.allreduce([each], dist.ReduceOp.AVG) for each in gradients]:
            work.wait()
        self._optimizer.step()


class Main(Quorums):
    def scheduler(self, agent):
        host, port = agent.options["scheduler"].split(":")
        with socket.create_server((host, int(port))) as listener:
            number = listener.detach()  # Or the store would listen on every interface.
        _store = dist.TCPStore(
            host,
            int(port),
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=number,
            use_libuv=False,
        )
        super().scheduler(agent)

    def program(self, agent):
        options = {name: agent.options[name] for name in agent.options.keys() - {"timeout"}}
        return contextlib.closing(Program(agent.rank, **options))
