"""Workers run every collective among the members of the moment."""

import contextlib
import random

import numpy as np

from scenarios.regrouping import Regrouping
from workload import LARGE, MEMORIES, SMALL, Workload, operations


class Program:
    def __init__(self, worker, seed, own_random):
        self._worker, self._seed, self._own_random = worker, seed, own_random
        self._step = 0

    def resume(self, members):
        step = int(self._worker.broadcast(np.array(self._step), root=members.senior))
        assert step >= self._step - 1, f"the job went from step {self._step} back to {step}"
        self._step = step

    def step(self):
        """It ends with an allreduce, so that no worker gets two steps ahead."""
        ranks = self._worker.member_ranks
        choice = random.Random(self._seed + self._step).choice
        name = choice(operations(servers=0))
        names = ["barrier" if name == "send_recv" and len(ranks) == 1 else name, "allreduce"]
        rows, memory = choice([SMALL, SMALL, LARGE]), self._own_random.choice(list(MEMORIES))
        Workload(self._worker, ranks, self._step * len(names)).perform(names, rows, memory)
        self._step += 1


class Main(Regrouping):
    def program(self, agent, worker):
        return contextlib.nullcontext(Program(worker, self.seed, agent.random))
