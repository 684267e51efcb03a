"""Workers push to a table with two copies, which loses one server at a time, and no push."""

import itertools
from unittest import mock

import numpy as np

import pushmesh
from scenarios.base import FAULTS, Scenario

WIDTH = 8

#: A worker's pushes take turns among so many of its rows.
ROWS = 3, 3, 3000


def keys_of(owner):
    return np.arange(max(ROWS)) + (owner << 32)


def values_of(keys):
    return keys[:, None] * WIDTH + np.arange(1, WIDTH + 1)


def pushes_to_each_row(pushes):
    """Of a worker that has made so many in all."""
    rows = np.arange(max(ROWS))
    turns = (len(range(turn, pushes, len(ROWS))) for turn in range(len(ROWS)))
    return sum(times * (rows < count) for times, count in zip(turns, ROWS, strict=True))[:, None]


class TwoCopies(Scenario):
    """Only one server is ever missing, and a job has settled when its replacement has caught up."""

    faults = FAULTS | {"replace": 8, "drain": 2}
    links = (("server", "worker"), ("server", "server"))

    def can_work_with(self, slots):
        servers = sum(role == "server" for role, _ in slots)
        return servers >= self.options["servers"] - 1 and super().can_work_with(slots)

    def expected_copies(self, trial, worker):
        """A link that stays lost may or may not hide a copy."""
        servers = trial.working("server")
        if len(servers) < self.options["servers"]:
            return 1
        links = itertools.combinations([worker, *servers], 2)
        return 2 if all(trial.linked(*ends) for ends in links) else mock.ANY


class Main(TwoCopies):
    rounds = (3, 5)
    workers_wait_for_each_other = False
    masks_losses = True
    works_without_scheduler = True

    def __init__(self, rng):
        super().__init__(rng, rng.randint(1, 2), 3, rng.randint(2, 3))

    def expected_view(self, trial, worker):
        return {"copies": self.expected_copies(trial, worker)}

    def audit(self, trial):
        """The last worker reads the rows of all workers that there have ever been."""
        reader, *others = trial.working("worker")
        for worker in others:
            trial.leave(worker.slot)
        trial.settle()
        acknowledged = {
            event[1]: pushes
            for node in trial.nodes
            for event, pushes in node.notes.items()
            if event[0] == "pushes"
        }
        reader.order("mail", acknowledged)
        trial.wait_out(lambda: "audited" not in reader.notes and f"{reader} reads no rows")

    def work(self, agent, worker):
        while not agent.stopped.is_set():
            try:
                self._push(agent, worker)
            except pushmesh.PeerLost as error:
                agent.survive(error)
                agent.next_step()

    def _push(self, agent, worker):
        """It takes new rows, since a push that has failed may or may not be in the old ones."""
        table = worker.table("sums", WIDTH, dtype="int64", update="add", copies=2)
        owner = agent.random.getrandbits(16) + (agent.number << 16)
        keys = keys_of(owner)
        for pushes, count in enumerate(itertools.cycle(ROWS), 1):
            if not agent.next_step():
                return
            table.push(keys[:count], values_of(keys[:count]))
            agent.tell(("pushes", owner), pushes)
            expected = values_of(keys[:count]) * pushes_to_each_row(pushes)[:count]
            found = np.from_dlpack(table.pull(keys[:count]))
            assert np.array_equal(found, expected), f"rows are wrong after {pushes} pushes"
            if not agent.mail.empty() and (acknowledged := agent.mail.get()):
                self._read_all(table, acknowledged, owner)
                agent.tell("audited")
            agent.progress({"copies": table.stats().copies})

    def _read_all(self, table, acknowledged, own):
        """A push that was never acknowledged may be in a row or not, but not in a part of one."""
        for owner in acknowledged.keys() - {own}:
            pushes, keys = acknowledged[owner], keys_of(owner)
            found = np.from_dlpack(table.pull(keys))
            without, with_next = (
                (found == values_of(keys) * pushes_to_each_row(count)).all(axis=1)
                for count in (pushes, pushes + 1)
            )
            assert (without | with_next).all(), f"rows of a worker's {pushes} pushes are wrong"
