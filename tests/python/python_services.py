"""A job for the tests of tables, whose servers come and go."""

from functools import partial

from pushmesh import Mismatch, PeerLost, Worker
from python_jobs import DEADLINE, ECHO_SERVER, wait_until


def is_refused(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except PeerLost:
        return True
    return False


class Service:
    """An elastic job whose servers are processes, which a test replaces."""

    def __init__(self, job, folder, workers, servers, **options):
        self.job = job(workers, servers, elastic=True, snapshot_dir=str(folder), **options)
        self.servers = [self.job.run(ECHO_SERVER, rank=rank) for rank in range(servers)]
        joining = [self.job.start(Worker, rank=rank) for rank in range(workers)]
        self.workers = [self.job.enter_context(each.result(DEADLINE)) for each in joining]
        for server in self.servers:
            server.expect("ready")

    def kill(self, rank):
        self.servers[rank].close()
        for worker in self.workers:
            wait_until(partial(is_refused, worker.push_pull, [], [], server=rank))

    def replace(self, rank):
        self.kill(rank)
        self.start_server(rank)

    def start_server(self, rank):
        code = (
            "while True:\n try: server = pushmesh.Server(); break\n except pushmesh.Mismatch: pass"
        )
        serve = ECHO_SERVER.replace("pushmesh.Server() as server", "server")
        self.servers[rank] = self.job.run(code + serve, rank=rank)
        self.servers[rank].expect("ready")

    def restart_worker(self, rank):
        self.workers[rank].close()

        def rejoined():
            try:
                joined = self.job.start(Worker, rank=rank).result(DEADLINE)
            except Mismatch:  # The scheduler has yet to see the rank go vacant.
                return False
            self.workers[rank] = self.job.enter_context(joined)
            return True

        wait_until(rejoined)
        return self.workers[rank]
