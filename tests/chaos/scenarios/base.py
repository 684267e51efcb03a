"""What scenarios have in common."""

import os
import signal

import pushmesh

#: The faults of plan.py that any elastic job must survive, and their weights.
FAULTS = {
    "kill": 4,
    "replace": 3,
    "add": 5,
    "kill_newcomer": 1,
    "leave": 1,
    "brief_pause": 2,
    "marginal_pause": 1,
    "long_pause": 2,
    "pause_all": 0.5,
    "isolate": 2,
    "reset": 2,
    "brief_silence": 1,
    "long_silence": 2,
    "reset_scheduler_link": 1,
    "silence_scheduler_link": 1,
    "restart_scheduler": 4,
    "restart_scheduler_twice": 1,
    "close_scheduler": 1,
    "pause_scheduler": 0.5,
}


def export(options, **variables):
    """For programs that take their options from the environment."""
    os.environ.update({f"PUSHMESH_{name.upper()}": str(options[name]) for name in options})
    os.environ.update(variables)


class Scenario:
    """A job's size and options, and a method for each role, which runs in that node's process."""

    faults = FAULTS
    rounds = (2, 4)
    links = (("server", "worker"), ("worker", "worker"))  #: The roles between which to cut.
    workers_wait_for_each_other = True
    masks_losses = False  #: If so, only a node that is itself given up may see an error.
    has_scheduler = True  #: If not, the process in its slot is never struck.
    works_without_scheduler = False

    def __init__(self, rng, workers, max_workers, servers=0, max_servers=0):
        def slots(worker_count, server_count):
            counts = {"worker": worker_count, "server": server_count}
            return [(role, rank) for role, count in counts.items() for rank in range(count)]

        self.seed = rng.getrandbits(32)
        self.founders = slots(workers, servers)
        self.slots = slots(max_workers, max(servers, max_servers))
        self.options = {"workers": workers, "max_workers": max_workers, "servers": servers}
        self.options["elastic"] = True
        if self.has_scheduler and rng.random() < 0.25:
            # With room for so many, new workers link to each other only when they need to.
            self.options["max_workers"] = 20
            self.links = set(self.links) - {("worker", "worker")}
        if max_servers > servers:
            self.options["max_servers"] = max_servers
        self.options["transport"] = rng.choice(["shm", "tcp"])
        if self.options["transport"] == "tcp":
            self.options["tcp_streams"] = rng.choice([1, 1, 2])

    def can_work_with(self, slots):
        """Whether a plan may strike all other nodes at once."""
        return any(role == "worker" for role, _ in slots)

    def expected_view(self, trial, worker):
        """What `worker` must report with its progress once the job has settled."""
        return tuple(node.rank for node in trial.working("worker"))

    def react(self, trial):
        """Runs in the trial whenever it has read its nodes' reports."""

    def audit(self, trial):
        """Checks what only the trial can, after the last step of the plan."""

    def scheduler(self, agent):
        with pushmesh.Scheduler(**agent.options):
            agent.tell("joined")
            agent.stopped.wait()

    def worker(self, agent):
        agent.be_member(lambda worker: self.work(agent, worker))

    def server(self, agent):
        def serve_until_stopped(server):
            def stop(*_):
                server.drain() if agent.draining else server.close()

            signal.signal(signal.SIGTERM, stop)
            try:
                if agent.stopped.is_set():
                    stop()
                self.serve(agent, server)
                assert agent.stopped.is_set(), "the server's loop ended by itself"
            except pushmesh.Closed:
                if agent.draining or not agent.stopped.is_set():
                    raise
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)

        agent.be_member(serve_until_stopped)

    def serve(self, agent, server):
        """The library's own threads add sums and serve tables."""
        for request in server:
            raise AssertionError(f"nobody sent {request}")
