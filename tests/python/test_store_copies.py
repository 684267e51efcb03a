"""Tables with two copies, on servers that are killed, frozen, drained and replaced."""

import signal
import threading
from functools import partial

import numpy as np
import pytest

from pushmesh import InvalidArgument, Mismatch, PeerLost, Server, Timeout, Worker
from python_jobs import DEADLINE, freeze, in_thread, wait_until
from python_services import Service

KEYS = np.arange(3000)
ONES = np.ones((len(KEYS), 2), np.float32)
ADDS = {"width": 2, "update": "add", "copies": 2}


@pytest.fixture
def service(plain_job, tmp_path):
    return partial(Service, plain_job, tmp_path)


def values(table):
    return set(np.from_dlpack(table.pull(KEYS)).ravel().tolist())


def await_two_copies(table):
    wait_until(lambda: table.stats().copies == 2)


def together(calls):
    return [each.result(DEADLINE) for each in [in_thread(call) for call in calls]]


class Pusher:
    """Pushes ones without pause, two at a time, and checks that no push is lost or repeated."""

    def __init__(self, table):
        self.count = 0
        self._stop = threading.Event()
        self._outcome = in_thread(self._run, table)

    def _run(self, table):
        while not self._stop.is_set():
            first, second = (table.push_pull_async(KEYS, ONES) for _ in range(2))
            for op in (first, second):
                self.count += 1
                assert (np.from_dlpack(op.wait()) == self.count).all()

    def go_on(self):
        goal = self.count + 4
        wait_until(lambda: self.count >= goal or self._outcome.done())

    def finish(self):
        self._stop.set()
        self._outcome.result(DEADLINE)
        return self.count


def test_pushes_go_on_while_each_server_in_turn_is_killed_and_replaced(job, tmp_path):
    job = Service(job, tmp_path, 1, 3)
    table = job.workers[0].table("t", **ADDS)
    pusher = Pusher(table)
    for rank in (0, 1, 2):
        pusher.go_on()
        job.kill(rank)
        pusher.go_on()
        assert table.stats().copies == 1
        job.start_server(rank)
        await_two_copies(table)
    count = pusher.finish()
    assert values(job.restart_worker(0).table("t")) == {count}


def test_a_server_that_wakes_after_it_was_given_up_changes_nothing(service):
    job = service(1, 2, peer_timeout=1.5)
    table = job.workers[0].table("t", **ADDS)
    pusher = Pusher(table)
    pusher.go_on()
    freeze(job.servers[0])
    pusher.go_on()
    job.servers[0].signal(signal.SIGCONT)
    job.servers[0].expect("PeerLost")
    pusher.go_on()
    assert {pusher.finish()} == values(table)


def test_a_table_with_one_copy_is_lost_beside_one_with_two(service):
    job = service(1, 2)
    worker = job.workers[0]
    double, single = worker.table("double", **ADDS), worker.table("single", 2, update="add")
    for table in (double, single):
        table.push(KEYS, ONES)
    assert (double.stats().copies, single.stats().copies) == (2, 1)
    job.kill(1)
    for key in range(8):
        with pytest.raises(PeerLost, match='server 1 has gone, and its rows of "single" are lost'):
            single.pull([key])
    worker.drop_table("single")
    worker.save_tables("latest")
    assert values(double) == {1}

    job.kill(0)
    with pytest.raises(PeerLost):
        double.pull(KEYS)
    job.start_server(0)
    job.start_server(1)
    with pytest.raises(PeerLost, match="restore a snapshot"):
        double.pull(KEYS)
    worker.restore_tables("latest")
    job.kill(0)
    assert values(double) == {1}


def test_a_snapshot_leaves_the_number_of_copies_to_the_job(plain_job, tmp_path):
    def restored(servers):
        worker, *nodes = plain_job(1, servers, snapshot_dir=str(tmp_path)).join(
            Worker, *[Server] * servers
        )
        worker.restore_tables("s")
        return worker, nodes

    worker, *_ = plain_job(1, 2, snapshot_dir=str(tmp_path)).join(Worker, Server, Server)
    worker.table("t", **ADDS).push(KEYS, ONES)
    worker.save_tables("s")

    worker, _ = restored(1)
    with pytest.raises(InvalidArgument, match=r"2 copies need as many servers.*started with 1"):
        worker.table("t", **ADDS)
    assert values(worker.table("t")) == {1}

    worker, servers = restored(3)
    table = worker.table("t", 2, copies=2)
    with pytest.raises(Mismatch, match="copies 2, not 1"):
        worker.table("t", 2, copies=1)
    with pytest.raises(InvalidArgument, match="must be 1 or 2"):
        worker.table("u", 2, copies=3)
    servers[1].close()
    assert values(table) == {1}


def serve_until_drained(server):
    with server:
        for request in server:
            request.respond([])


def test_a_server_drains_only_while_its_rows_have_another_copy(plain_job):
    worker, *servers = plain_job(1, 2, elastic=True, drain_grace=0.01).join(Worker, Server, Server)
    worker.table("single", 2)
    with pytest.raises(InvalidArgument, match=r'only up-to-date copy .* "single"'):
        servers[0].drain()
    worker.drop_table("single")
    pusher = Pusher(worker.table("t", **ADDS))
    servers[0].drain()
    in_thread(serve_until_drained, servers[0]).result(DEADLINE)
    pusher.go_on()
    with pytest.raises(InvalidArgument, match=r'only up-to-date copy .* "t"'):
        servers[1].drain()
    pusher.finish()


def test_of_two_servers_that_drain_at_once_one_waits_for_a_replacement(plain_job):
    job = plain_job(1, 2, elastic=True, drain_grace=0.01)
    worker, *servers = job.join(Worker, Server, Server)
    table = worker.table("t", **ADDS)
    table.push(KEYS, ONES)

    def leave(server):
        server.drain()
        serve_until_drained(server)

    leaving = [in_thread(leave, server) for server in servers]
    wait_until(lambda: table.stats().copies == 1)

    def replaced():
        try:
            return job.enter_context(job.start(Server).result(DEADLINE))
        except Mismatch:  # The scheduler has yet to see the rank go vacant.
            return None

    wait_until(replaced)
    outcomes = [type(each.exception(DEADLINE)) for each in leaving]
    assert set(outcomes) <= {type(None), InvalidArgument}
    assert values(table) == {1}


def test_a_drain_that_a_new_table_holds_up_says_so(plain_job):
    job = plain_job(1, 2, elastic=True, drain_grace=0.01)
    code = """
    with pushmesh.Server() as server:
        request = server.receive()
        server.drain()
        print("draining")
        input()
        request.respond([])
        for request in server:
            pass
    """
    draining = job.run(code, rank=1)
    worker, _ = job.join(Worker, Server)
    asking = worker.push_pull_async([], [], server=1)
    draining.expect("draining")
    worker.table("single", 2)
    draining.proceed()
    asking.wait()
    assert '"single"' in draining.expect("server 1 cannot finish draining")
    worker.drop_table("single")
    draining.finish()


def test_the_server_that_lacks_the_memory_for_a_copy_is_named(service):
    job = service(1, 2)
    table = job.workers[0].table("t", 2048, copies=2)
    table.push(KEYS, np.ones((len(KEYS), 2048), np.float32))
    job.kill(0)
    job.job.options["memory_limit"] = 8 << 20
    job.start_server(0)
    job.servers[1].expect('the table "t" has one copy at present, since server 0 refused')
    assert (values(table), table.stats().copies) == ({1}, 1)


def test_servers_of_spare_ranks_hold_no_tables(plain_job):
    job = plain_job(0, 2, max_workers=2, max_servers=3)
    job.join(Server, Server)
    worker = job.join(Worker)
    tables = [worker.table(f"t{copies}", **ADDS | {"copies": copies}) for copies in (1, 2)]
    for table in tables:
        table.push(KEYS, ONES)
    spare = job.enter_context(job.start(Server).result(DEADLINE))
    assert worker.watch_servers([0, 1], timeout=DEADLINE) == (0, 1, 2)
    spare.close()
    assert worker.watch_servers([0, 1, 2], timeout=DEADLINE) == (0, 1)
    worker.close()
    successor = job.enter_context(job.start(Worker).result(DEADLINE))
    for name in ("t1", "t2"):
        table = successor.table(name)
        assert (values(table), len(table.stats().server_rows)) == ({1}, 2)


@pytest.mark.parametrize("consistency", ["sync", "bounded"])
def test_the_members_of_a_regroup_are_a_tables_workers(service, consistency):
    job = service(2, 2)
    declared = {"width": 2, "update": "add", "consistency": consistency}

    def step(workers):
        together(partial(each.table("t", **declared).push, KEYS, ONES) for each in workers)

    step(job.workers)
    survivor = job.workers[0]
    newcomer = job.restart_worker(1)
    with pytest.raises(InvalidArgument, match=r"must call regroup\(\)"):
        step([newcomer])
    together(partial(each.regroup, min_workers=2) for each in job.workers)
    step(job.workers)
    newcomer.close()
    survivor.regroup()
    step([survivor])
    assert values(survivor.table("t")) == {5}


@pytest.mark.parametrize("consistency", ["sync", "bounded"])
def test_a_push_does_not_wait_for_a_worker_that_is_regrouping(service, consistency):
    job = service(2, 2)
    ahead, behind = job.workers
    table = ahead.table("t", consistency=consistency, **ADDS)
    pushing = table.push_async(KEYS, ONES)
    job.kill(0)
    regrouping = behind.regroup_async()
    if consistency == "sync":
        with pytest.raises(PeerLost, match=r"worker 1 has called regroup\(\)") as raised:
            pushing.wait()
        assert (raised.value.role, raised.value.rank) == ("server", 0)
    else:
        pushing.wait()
    ahead.regroup()
    regrouping.wait()
    together(partial(each.push, KEYS, ONES) for each in (table, behind.table("t")))
    assert values(table) == {2 if consistency == "sync" else 3}


def test_pushes_that_were_submitted_before_a_regroup_make_their_steps(plain_job):
    *workers, _, _ = plain_job(2, 2).join(Worker, Worker, Server, Server)
    first, second = (each.table("t", consistency="sync", **ADDS) for each in workers)
    pending = [first.push_pull_async(KEYS, ONES) for _ in range(3)]
    with pytest.raises(Timeout):
        workers[0].regroup(timeout=0.01)
    early = first.push_async(KEYS, ONES)
    for _ in range(3):
        second.push(KEYS, ONES)
    assert [np.from_dlpack(op.wait()).max() for op in pending] == [2, 4, 6]
    with pytest.raises(InvalidArgument, match=r"last regroup\(\) has not succeeded"):
        early.wait()
    together(each.regroup for each in workers)
    together(partial(each.push, KEYS, ONES) for each in (first, second))
    assert values(first) == {8}
