"""Training through a process group that is made anew for each quorum, which the trial decides.

A quorum is all workers that are running, once each of them has asked for one.
"""

import itertools
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import pushmesh
from plan import PEER_TIMEOUT
from scenarios.base import FAULTS, Scenario

#: Of each call. A member that dies while a group is being made may keep the others waiting so long.
TIMEOUT = timedelta(seconds=3 * PEER_TIMEOUT)


class Quorums(Scenario):
    faults = FAULTS | {"abort": 4, "time_out": 1}
    has_scheduler = False

    def __init__(self, rng):
        super().__init__(rng, rng.randint(2, 3), 4)
        for name in "workers", "max_workers", "servers", "elastic":
            del self.options[name]
        self._numbers = itertools.count(1)
        self._members, self._called = set(), set()

    def program(self, agent):
        """A context of an object with `model`, `group`, `handle`, `configure` and `step`."""
        raise NotImplementedError

    def react(self, trial):
        workers = trial.working("worker")
        asking = [worker for worker in workers if "asks" in worker.notes]
        if asking and asking == workers:
            quorum = next(self._numbers), {each.rank: each.notes.pop("asks") for each in workers}
            self._members = set(workers)
            self._called -= self._members
            for worker in workers:
                worker.order("mail", quorum)
        elif asking or not self._members.issuperset(workers):
            for worker in set(workers) - {*asking, *self._called}:
                self._called.add(worker)
                worker.order("mail", "a new quorum is due")

    def scheduler(self, agent):
        agent.tell("joined")
        agent.stopped.wait()

    def worker(self, agent):
        with self.program(agent) as program:
            late = threading.Event()
            agent.functions |= {"abort": program.group.abort, "be_late": late.set}
            agent.tell("joined")
            while quorum := self._ask(agent, program.handle):
                number, handles = quorum
                ranks = tuple(handles)
                try:
                    program.configure(number, ranks.index(agent.rank), list(handles.values()))
                    self._train(agent, program, ranks, late)
                except pushmesh.PeerLost as error:
                    # Ranks are those of the group, whose first member has its scheduler.
                    agent.lost(error, slot=("worker", ranks[error.rank]))
                except pushmesh.Error as error:
                    agent.failed(error)
            del agent.functions["abort"]

    def _ask(self, agent, handle):
        if agent.stopped.is_set():
            return None
        agent.tell("asks", handle)
        while isinstance(message := agent.mail.get(), str):
            pass
        return message

    def _train(self, agent, program, ranks, late):
        model, group = program.model, program.group
        _copy_latest(model, group, ranks.index(agent.rank), len(ranks))
        while agent.next_step():
            if late.is_set():
                late.clear()
                time.sleep(TIMEOUT.total_seconds() + 1)
            before = model.weights()
            program.step()
            model.check_step(before, ranks)
            agent.progress(ranks)
            called = torch.tensor([agent.mail.qsize()])
            group.allreduce([called], dist.AllreduceOptions()).wait()
            if called:
                return


def _copy_latest(model, group, index, size):
    states = torch.zeros((size, 2), dtype=torch.int64)
    states[index] = torch.tensor([model.step(), model.checksum()])
    group.allreduce([states], dist.AllreduceOptions()).wait()
    options = dist.BroadcastOptions()
    options.rootRank = int(states[:, 0].argmax())
    weights, parameters = model.weights(), list(model.state_dict().values())
    group.broadcast([weights], options).wait()
    for parameter, part in zip(parameters, weights.split([*map(len, parameters)]), strict=True):
        parameter.copy_(part)
    assert model.checksum() == states[options.rootRank, 1], "the weights are not the root's"
