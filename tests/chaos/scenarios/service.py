"""Workers send requests to whichever servers are live, and both come and go."""

import os

import numpy as np

import pushmesh
from forked import outcome_of
from scenarios.base import FAULTS, Scenario
from workload import LARGE, MEMORIES, SMALL, WIDTH


class Main(Scenario):
    faults = FAULTS | {"drain": 4, "kill_draining": 1, "leave": 3, "add": 8}
    rounds = (3, 5)
    workers_wait_for_each_other = False
    works_without_scheduler = True

    def __init__(self, rng):
        super().__init__(rng, rng.choice([0, 0, 1, 2]), 3, rng.randint(1, 3), 4)
        if not self.options["workers"]:
            self.founders += [("worker", rank) for rank in range(rng.randrange(3))]

    def can_work_with(self, slots):
        return True

    def expected_view(self, trial, worker):
        servers = {s.rank: s.pid for s in trial.working("server") if trial.linked(worker, s)}
        ranks = tuple(servers)
        return {"answered": servers, "watched": ranks, "transports": ranks}

    def serve(self, agent, server):
        for request in server:
            answer = np.from_dlpack(request.tensors[0]) * 3 + server.rank
            if error := outcome_of(request.respond, [answer], str(os.getpid()).encode()):
                agent.survive(error)

    def work(self, agent, worker):
        watched = ()
        watch = worker.watch_servers_async(watched)
        holders = {}
        while agent.next_step():
            if watch.done():
                assert watch.wait() != watched, "a watch ended with no change"
                watched = watch.wait()
                watch = worker.watch_servers_async(watched)
            ranks = worker.server_ranks
            assert list(ranks) == sorted(set(ranks)), ranks
            incarnations = {rank: worker.server_incarnation(rank) for rank in ranks}
            answered = self._ask(agent, worker, ranks)
            for rank, pid in answered.items():
                if incarnations[rank] and incarnations[rank] == worker.server_incarnation(rank):
                    assert holders.setdefault(incarnations[rank], pid) == pid
            linked = [r for r in range(worker.num_servers) if worker.transport("server", r)]
            agent.progress({"answered": answered, "watched": watched, "transports": tuple(linked)})

    def _ask(self, agent, worker, ranks):
        """Has two requests in flight to each server. Returns the pids that answered, by rank."""
        requests = []
        for rank in ranks * 2:
            rows = agent.random.choice([SMALL, SMALL, SMALL, LARGE])
            memory = MEMORIES[agent.random.choice(list(MEMORIES))]
            push, pull = memory(worker, rows), memory(worker, rows)
            push[:] = np.arange(rows * WIDTH).reshape(rows, WIDTH) + agent.random.getrandbits(60)
            pull[:] = -1
            op = outcome_of(worker.push_pull_async, [push], [pull], rank)
            requests.append((rank, push, pull, op))
        answered = {}
        for rank, push, pull, op in requests:
            reply = op if isinstance(op, pushmesh.Error) else outcome_of(op.wait)
            if isinstance(reply, pushmesh.Error):
                agent.survive(reply)
            else:
                assert np.array_equal(pull, push * 3 + rank), f"server {rank}'s answer is wrong"
                answered[rank] = int(reply.meta)
        return answered
