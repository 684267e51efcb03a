"""Workers route rows to experts. Each expert always has a server, so no call may fail."""

import numpy as np

import pushmesh
from pushmesh.experts import Dispatcher, serve
from scenarios.base import FAULTS, Scenario

EXPERTS, LAYERS, WIDTH, MICRO_BATCHES = 6, 2, 16, 3


def expert(layer, number):
    return lambda rows: rows * (number + 2) + layer


def experts_on(rank):
    """Servers of even rank have the even experts, and the others the odd ones."""
    numbers = range(rank % 2, EXPERTS, 2)
    return {(layer, number): expert(layer, number) for layer in range(LAYERS) for number in numbers}


class Main(Scenario):
    faults = FAULTS | {"drain": 4, "kill_draining": 1, "add": 8}
    rounds = (3, 5)
    links = (("server", "worker"),)
    workers_wait_for_each_other = False
    masks_losses = True
    works_without_scheduler = True

    def __init__(self, rng):
        super().__init__(rng, rng.randint(1, 2), 2, 4, 5)

    def can_work_with(self, slots):
        return {rank % 2 for role, rank in slots if role == "server"} == {0, 1}

    def expected_view(self, trial, worker):
        return [server.rank for server in trial.working("server") if trial.linked(worker, server)]

    def serve(self, agent, server):
        serve(server, experts_on(server.rank))

    def work(self, agent, worker):
        hedging = {} if self.seed % 2 else {"hedge_after": None}
        dispatcher = Dispatcher(worker, server_timeout=agent.options["timeout"], **hedging)
        rng = np.random.default_rng(agent.random.getrandbits(32))
        while agent.next_step():
            try:
                agent.progress(self._step(dispatcher, rng))
            except pushmesh.PeerLost as error:
                agent.survive(error)

    def _step(self, dispatcher, rng):
        """Whole numbers in float32 add up exactly, in any order."""
        calls = []
        for _ in range(MICRO_BATCHES):
            count, layer = rng.choice([1, 8, 8, 600]), rng.integers(LAYERS)
            rows = rng.integers(1000, size=(count, WIDTH)).astype(np.float32)
            choices = rng.random((count, EXPERTS)).argsort()[:, :2]
            weights = rng.integers(1, 9, size=choices.shape)
            outputs = expert(layer, choices[..., None])(rows[:, None])
            expected = (outputs * weights[..., None]).sum(1)
            calls.append((dispatcher.dispatch_async(rows, choices, weights, layer), expected))
        for call, expected in calls:
            assert np.array_equal(call.wait(), expected), "the experts' outputs are wrong"
        placement = dispatcher.placement
        assert all(placement[rank] == experts_on(rank).keys() for rank in placement), placement
        return sorted(placement)
