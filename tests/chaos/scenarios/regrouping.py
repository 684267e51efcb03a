"""The loop of docs/reference/recovery.md: regroup after a loss, and now and then for newcomers."""

import pushmesh
from scenarios.base import FAULTS, Scenario

STEPS_BETWEEN_REGROUPS = 3


class Regrouping(Scenario):
    faults = FAULTS | {"drain": 1}

    def __init__(self, rng, *sizes):
        servers = rng.choice([0, 0, 1, 2])
        super().__init__(rng, *sizes or (rng.randint(2, 4), 5, servers, servers and 3))

    def program(self, agent, worker):
        """A context of an object that can `resume(members)` after a regroup, and `step()`."""
        raise NotImplementedError

    def work(self, agent, worker):
        with self.program(agent, worker) as program:
            self._run(agent, worker, program)

    def _run(self, agent, worker, program):
        while not agent.stopped.is_set():
            try:
                members = worker.regroup()
                assert members.ranks == worker.member_ranks
                program.resume(members)
                for _ in range(STEPS_BETWEEN_REGROUPS):
                    if not agent.next_step():
                        return
                    ranks, more = tuple(members.ranks), program.step()
                    agent.progress(ranks if more is None else (ranks, more))
            except pushmesh.PeerLost as error:
                agent.survive(error)
