"""The members of the moment, newcomers included, push to a synchronous or bounded table."""

import contextlib

import numpy as np

import pushmesh
from forked import outcome_of
from scenarios.regrouping import Regrouping
from scenarios.tables import TwoCopies

KEYS = np.arange(300)


class Program:
    """Each rank has a column, to which it adds one more than the row's key."""

    def __init__(self, agent, worker, consistency):
        self._agent, self._worker = agent, worker
        self._declaration = {"dtype": "int64", "update": "add", "copies": 2, **consistency}
        self._table = None

    def resume(self, members):
        """A worker that dies in the middle of a synchronous push takes the table with it."""
        self._table = outcome_of(self._open)
        if lost := isinstance(self._table, pushmesh.Error):
            if self._table.role != "worker":
                raise self._table
            self._agent.lost(self._table)
        if self._worker.allreduce(np.array(int(lost))):
            if self._worker.rank == members.senior:
                self._worker.drop_table("steps")
            self._worker.barrier()
            self._table = self._open()

    def step(self):
        """Returns the number of copies."""
        worker = self._worker
        values = np.zeros((len(KEYS), worker.num_workers), np.int64)
        values[:, worker.rank] = KEYS + 1
        before = self._pull()
        worker.barrier()
        self._table.push(KEYS, values)
        worker.barrier()
        added = (self._pull() - before)[:, worker.member_ranks]
        assert (added == KEYS[:, None] + 1).all(), f"a step of {worker.member_ranks} added {added}"
        return self._table.stats().copies

    def _open(self):
        return self._worker.table("steps", self._worker.num_workers, **self._declaration)

    def _pull(self):
        return np.from_dlpack(self._table.pull(KEYS))


class Main(TwoCopies, Regrouping):
    def __init__(self, rng):
        super().__init__(rng, rng.randint(2, 3), 4, 2)

    def expected_view(self, trial, worker):
        return super().expected_view(trial, worker), self.expected_copies(trial, worker)

    def program(self, agent, worker):
        bounded = {"consistency": "bounded", "staleness": 1}
        consistency = {"consistency": "sync"} if self.seed % 3 else bounded
        return contextlib.nullcontext(Program(agent, worker, consistency))
