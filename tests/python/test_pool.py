"""Services: pools of servers that grow, drain and shrink, and workers that come and go."""

import signal
import threading
import time

import numpy as np
import pytest

from free_ports import free_address
from pushmesh import Finished, InvalidArgument, Mismatch, PeerLost, Server, Timeout, Worker
from python_jobs import DEADLINE, ECHO_SERVER, FATES, doomed_job, freeze, in_thread

DRAINING_SERVER = """
with pushmesh.Server() as server:
    signal.signal(signal.SIGTERM, lambda *_: server.drain())
    print("ready")
    for request in server:
        request.respond(request.tensors)
"""


def echoes(worker, server, size=50_000):
    sent, received = np.arange(size), np.zeros(size, np.int64)
    worker.push_pull([sent], [received], server)
    return np.array_equal(sent, received)


def await_servers(worker, wanted):
    ranks = worker.server_ranks
    while ranks != wanted:
        ranks = worker.watch_servers(ranks, timeout=DEADLINE)


@FATES
def test_the_pool_grows_and_shrinks(job, fate):
    job = doomed_job(job, fate, 1, 1, max_servers=3)
    founder = job.run(ECHO_SERVER, rank=0)
    worker = job.join(Worker)
    assert (worker.server_ranks, worker.num_servers) == ((0,), 3)
    change = worker.watch_servers_async()
    job.run(ECHO_SERVER, rank=2)
    assert change.wait(DEADLINE) == worker.server_ranks == (0, 2)
    assert echoes(worker, 2)
    with pytest.raises(PeerLost, match="server 1 is not in the job"):
        echoes(worker, 1)

    first = worker.server_incarnation(0)
    assert worker.transport("server", 0) == job.options["transport"]
    founder.signal(fate)
    assert worker.watch_servers({0, 2}, timeout=DEADLINE) == (2,)
    assert worker.transport("server", 0) is worker.server_incarnation(0) is None
    founder.close()
    job.run(ECHO_SERVER)
    await_servers(worker, (0, 2))
    assert worker.server_incarnation(0) not in (first, None)
    assert echoes(worker, 0)


def test_a_watch_times_out_and_checks_its_ranks(plain_job):
    worker, _ = plain_job().join(Worker, Server)
    assert worker.watch_servers([]) == (0,)
    with pytest.raises(Timeout, match="a server to come or go"):
        worker.watch_servers([0, 0], timeout=0.01)
    with pytest.raises(InvalidArgument, match="there is no server 1"):
        worker.watch_servers([1])
    assert worker.server_incarnation(-1) is worker.server_incarnation(1) is None
    worker.close()
    assert worker.server_ranks == ()


def test_a_full_pool_says_how_to_leave_room(plain_job):
    job = plain_job(elastic=True)
    job.join(Worker, Server)
    with pytest.raises(Mismatch, match="max_servers leaves room"):
        Server(**job.options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"servers": 3, "max_servers": 2}, "max_servers=2 is less than servers=3"),
        ({"workers": 0}, "set max_workers too"),
        ({"servers": 1, "max_servers": 2, "rank": 2}, "out of range with max_servers=2"),
    ],
)
def test_impossible_sizes_are_refused(options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Server(scheduler="127.0.0.1:1", **options)


def test_a_server_drains_under_load_with_no_error(job):
    job = job(2, 2)
    leaver = job.run(DRAINING_SERVER, rank=0)
    job.run(ECHO_SERVER, rank=1)
    workers = job.join(Worker, Worker)
    leaver.expect("ready")
    over = threading.Event()

    def work(worker):
        calls = 0
        while not over.is_set():
            ranks = worker.server_ranks
            assert echoes(worker, ranks[calls % len(ranks)])
            calls += 1
            if calls == 20 and worker.rank == 0:
                leaver.signal(signal.SIGTERM)
        return worker.server_ranks

    loads = [in_thread(work, worker) for worker in workers]
    try:
        assert leaver.finish() == "ready\n"
    finally:
        over.set()
    assert [load.result(DEADLINE) for load in loads] == [(1,), (1,)]


def test_a_draining_server_answers_what_it_has_and_then_finishes(job):
    busy, idle, server = job(2, 1, drain_grace=0).join(Worker, Worker, Server)
    # More than the server gives credit for, so that some have not left the worker.
    sent = [np.full(500, index) for index in range(2000)]
    received = [np.zeros(500, np.int64) for _ in sent]
    calls = [busy.push_pull_async([x], [y]) for x, y in zip(sent, received, strict=True)]
    kept = server.receive()
    server.drain()
    server.drain()
    await_servers(idle, ())
    for _ in sent[1:]:
        [request] = server.get_batch(DEADLINE)
        request.respond(request.tensors)
    with pytest.raises(Timeout):
        server.receive(timeout=0.6)
    kept.respond(kept.tensors)
    with pytest.raises(Finished, match="has drained"):
        server.receive(DEADLINE)
    with pytest.raises(PeerLost, match=r"server 0 .* is draining"):
        idle.push_pull()
    server.close()
    for call in calls:
        call.wait()
    assert np.array_equal(sent, received)


def test_a_worker_that_had_chosen_a_server_is_still_answered(job):
    worker, server = job(drain_grace=10 * DEADLINE).join(Worker, Server)
    server.drain()
    await_servers(worker, ())
    call = worker.push_pull_async(meta=b"late")
    server.receive(DEADLINE).respond(meta=b"served")
    assert call.wait().meta == b"served"
    worker.close()
    assert list(server) == []


def test_sums_go_on_while_a_server_drains(plain_job):
    *workers, leaver, _ = plain_job(2, 2, transport="tcp", drain_grace=0).join(
        Worker, Worker, Server, Server
    )

    def add(worker):
        # Both must stop at the same sum, so they agree on that too.
        for step in range(100_000):
            values = np.ones(200_000, np.float32)
            values[0] = worker.transport("server", 0) is None
            worker.allreduce(values)
            assert (values[1:] == 2).all()
            if step == 3 and worker.rank == 0:
                leaver.drain()
            if values[0] == 2:
                return True
        return False

    sums = [in_thread(add, worker) for worker in workers]
    assert list(leaver) == []
    assert leaver.summation_ns > 0
    leaver.close()
    assert all(each.result(DEADLINE) for each in sums)


def test_a_service_starts_with_no_workers_and_outlasts_them(job):
    job = job(0, 1, max_workers=2)
    server = job.run(ECHO_SERVER)
    server.expect("ready")
    for _ in range(2):
        with Worker(scheduler=job.options["scheduler"]) as worker:
            assert (worker.rank, worker.server_ranks) == (0, (0,))
            assert echoes(worker, 0)
    victim = job.run("worker = pushmesh.Worker(); print('ready'); input()")
    victim.expect("ready")
    victim.close()
    server.expect("goes on")
    with Worker(**job.options) as worker:
        assert worker.regroup().ranks == (worker.rank,)
        assert echoes(worker, 0)
    with pytest.raises(Timeout):
        job.scheduler.wait(0)


def test_a_service_may_start_with_nobody_and_in_any_order(plain_job):
    job = plain_job(0, 0, max_workers=1, max_servers=2)
    worker = job.join(Worker)
    assert worker.server_ranks == ()
    job.run(ECHO_SERVER)
    assert worker.watch_servers((), timeout=DEADLINE) == (0,)
    assert echoes(worker, 0)


def test_a_service_ends_after_a_rejoin_timeout_that_is_given(plain_job):
    job = plain_job(0, 1, max_workers=1, rejoin_timeout=0.1)
    job.run(ECHO_SERVER).finish()
    job.scheduler.wait(DEADLINE)


@pytest.mark.parametrize("elastic", [True, False])
@pytest.mark.parametrize("watcher", ["all", "worker"])
def test_a_paused_server_finds_out_that_it_was_given_up(job, elastic, watcher):
    short = {"peer_timeout": 1}
    job = job(elastic=elastic, rejoin_timeout="inf", **short if watcher == "all" else {})
    server = job.run(
        """
        with pushmesh.Server() as server:
            print("ready")
            for _ in range(2):
                try:
                    list(server)
                except pushmesh.PeerLost as error:
                    print("role", error.role, error)
            input()
        """
    )
    worker = job.enter_context(job.start(Worker, **short).result(DEADLINE))
    server.expect("ready")
    freeze(server)
    await_servers(worker, ())
    server.signal(signal.SIGCONT)
    for _ in range(2):
        assert "close it, and open another" in server.expect("role scheduler")
    # It has given its rank back, though it is not closed yet.
    while elastic and not worker.server_ranks:
        try:
            job.enter_context(Server(**job.options))
        except Mismatch:
            continue
        await_servers(worker, (0,))


def test_a_paused_worker_raises_from_every_call(job):
    job = job(2, 1, elastic=True, peer_timeout=1)
    paused = job.run(
        """
        worker = pushmesh.Worker()
        print("ready")
        input()
        calls = [lambda: worker.watch_servers(worker.watch_servers([0])), worker.push_pull]
        for call in [*calls, worker.barrier, worker.regroup]:
            try:
                call()
            except pushmesh.PeerLost as error:
                print("role", error.role)
        """,
        rank=1,
    )
    worker, _ = job.join(Worker, Server)
    paused.expect("ready")
    freeze(paused)
    assert worker.regroup().ranks == (0,)
    paused.signal(signal.SIGCONT)
    paused.proceed()
    assert paused.finish().count("role scheduler") == 4


def test_a_worker_that_was_given_up_no_longer_blames_an_earlier_loss(plain_job):
    job = plain_job(2, 1, elastic=True, peer_timeout=1)
    paused = job.run(
        """
        worker = pushmesh.Worker()
        table = worker.table("rows", 1)
        print("ready")
        for changed in (lambda: worker.watch_servers([0]), lambda: worker.watch_servers([])):
            for call in (changed, table.stats, worker.push_pull):
                try:
                    call()
                except pushmesh.PeerLost as error:
                    print("role", error.role)
            input()
        """,
        rank=1,
    )
    worker, server = job.join(Worker, Server)
    paused.expect("ready")
    server.close()
    for _ in range(2):
        paused.expect("role server")
    freeze(paused)
    assert worker.regroup().ranks == (0,)
    paused.signal(signal.SIGCONT)
    paused.proceed()
    paused.proceed()
    assert paused.finish().count("role scheduler") == 3


def test_one_impatient_worker_does_not_end_a_paused_server(plain_job):
    job = plain_job(2, 1, elastic=True)
    server = job.run(ECHO_SERVER)
    starts = [job.start(Worker, peer_timeout=seconds) for seconds in (1, 10 * DEADLINE)]
    impatient, patient = (job.enter_context(each.result(DEADLINE)) for each in starts)
    server.expect("ready")
    freeze(server)
    await_servers(impatient, ())
    server.signal(signal.SIGCONT)
    server.expect("goes on")
    assert echoes(patient, 0)


def test_a_pause_of_the_whole_job_and_a_death_expel_nobody(job):
    job = job(2, 0, scheduler=free_address(), host_scheduler=True, peer_timeout=1)
    code = """
        worker = pushmesh.Worker()
        worker.barrier()
        print("ready")
        input()
        try:
            worker.barrier()
        except pushmesh.PeerLost as error:
            print("blames", error.role, error.rank, "and regroups with", worker.regroup().ranks)
    """
    survivor, victim = (job.run(code, rank=rank) for rank in range(2))
    for program in (survivor, victim):
        program.expect("ready")
    for program in (survivor, victim):
        freeze(program)
    time.sleep(1.5)  # The pause itself.
    victim.close()
    survivor.signal(signal.SIGCONT)
    survivor.proceed()
    assert "blames worker 1 and regroups with (0,)" in survivor.finish()


def test_a_drain_does_not_wait_for_workers_that_come_later(job):
    job = job(0, 1, max_workers=1, drain_grace=10 * DEADLINE)
    server = job.join(Server)
    server.drain()
    await_servers(job.join(Worker), ())
    assert list(server) == []
