"""DistributedOptimizer and CrossBarrier train on across regroups."""

import contextlib

from pushmesh.torch import (
    CrossBarrier,
    DistributedOptimizer,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from scenarios.regrouping import Regrouping
from scenarios.training import Model


class Program:
    def __init__(self, worker, cross_barrier):
        self._worker, self._model = worker, Model()
        self._step = 0
        plain = self._model.optimizer()
        if cross_barrier:
            self._optimizer = CrossBarrier(self._model, plain, worker=worker)
        else:
            named = self._model.named_parameters()
            self._optimizer = DistributedOptimizer(plain, named, worker=worker)

    def close(self):
        self._optimizer.close()

    def resume(self, members):
        checksum = broadcast_object(self._model.checksum(), worker=self._worker)
        broadcast_parameters(self._model, worker=self._worker)
        broadcast_optimizer_state(self._optimizer, worker=self._worker)
        assert self._model.checksum() == checksum, f"the weights are not worker {members.senior}'s"
        assert self._model.step() >= self._step, f"training went back from step {self._step}"

    def step(self):
        """It zeroes the gradients last, so that whatever a failed step has left would count."""
        before = self._model.weights()
        self._step = self._model.step() - 1  # The senior may be a step behind.
        self._model(self._worker.rank).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._model.check_step(before, self._worker.member_ranks)


class Main(Regrouping):
    def program(self, agent, worker):
        return contextlib.closing(Program(worker, cross_barrier=self.seed % 2))
