"""Jobs that go on after a loss: regrouping, and nodes that take the places of lost ones."""

import signal

import numpy as np
import pytest

import pushmesh
from pushmesh import InvalidArgument, Members, PeerLost, Server, Timeout, Worker
from python_jobs import DEADLINE, ECHO_SERVER, FATES, doomed_job, freeze, in_thread, wait_until

IDLE_WORKER = "worker = pushmesh.Worker(); print('ready'); input()"


def strike(program, fate=signal.SIGKILL):
    program.expect("ready")
    if fate == signal.SIGSTOP:
        freeze(program)
    else:
        program.close()


def together(workers, call):
    futures = [in_thread(call, worker) for worker in workers]
    return [future.result(DEADLINE) for future in futures]


def means(workers, size=100_000):
    """What each worker gets as the mean of the ranks."""

    def mean(worker):
        values = np.full(size, worker.rank, np.float32)
        worker.allreduce(values, op="mean")
        return set(values.tolist())

    return together(workers, mean)


def open_node(job, role, **options):
    return job.enter_context(job.start(role, **options).result(DEADLINE))


def open_workers(job, ranks):
    futures = [job.start(Worker, rank=rank) for rank in ranks]
    return [job.enter_context(future.result(DEADLINE)) for future in futures]


def succeeds(call):
    try:
        call()
    except PeerLost:
        return False
    return True


@FATES
def test_the_rest_regroup_and_go_on_summing(job, fate):
    job = doomed_job(job, fate, 3, 0)
    victim = job.run(IDLE_WORKER, rank=0)
    workers = open_workers(job, [1, 2])
    # Only one of them has called it, and it must not be taken for a call of the next membership.
    stale = workers[0].allreduce_async(np.full(100_000, 99, np.float32), op="mean")
    strike(victim, fate)
    with pytest.raises(PeerLost, match="worker 0"):
        stale.wait()
    assert together(workers, Worker.regroup) == [Members((1, 2), 1)] * 2
    assert means(workers) == means(workers, 4) == [{1.5}] * 2
    together(workers, Worker.barrier)
    pieces = together(workers, lambda worker: worker.reduce_scatter(np.arange(4)))
    assert [np.from_dlpack(piece).tolist() for piece in pieces] == [[0, 2], [4, 6]]
    with pytest.raises(InvalidArgument, match="worker 0, which is not among the members"):
        workers[0].barrier(group=workers[0].group([0, 1]))


def test_a_worker_comes_back_and_another_is_added(job):
    job = job(2, 0, max_workers=3)
    victim = job.run(IDLE_WORKER, rank=0)
    [elder] = open_workers(job, [1])
    strike(victim)
    waiting = elder.regroup_async(min_workers=3)
    newcomers = open_workers(job, [0, 2])
    with pytest.raises(InvalidArgument, match=r"call regroup\(\)"):
        newcomers[0].allreduce(np.ones(1))
    assert together(newcomers, Worker.regroup) == [Members((0, 1, 2), 1)] * 2
    assert waiting.wait() == Members((0, 1, 2), 1)
    assert means([elder, *newcomers]) == [{1.0}] * 3


def test_a_regroup_takes_effect_though_nobody_waits_for_it(job):
    leaver, *workers = job(3, 0).join(Worker, Worker, Worker)
    early = [worker.regroup_async() for worker in (leaver, *workers)]
    wait_until(lambda: all(op.done() for op in early))
    leaver.close()
    late = [worker.regroup_async() for worker in workers]
    wait_until(lambda: all(op.done() for op in late))
    assert early[1].wait().ranks == (0, 1, 2)
    assert [worker.member_ranks for worker in workers] == [(1, 2)] * 2
    pieces = together(workers, lambda worker: worker.reduce_scatter(np.arange(4)))
    assert [np.from_dlpack(piece).tolist() for piece in pieces] == [[0, 2], [4, 6]]

    workers[0].regroup_async().cancel()
    assert workers[0].member_ranks == (1, 2)


def test_a_regroup_ends_the_waits_of_others_and_can_be_repeated(job):
    first, second = job(2, 0).join(Worker, Worker)
    waits = [
        second.allreduce_async(np.ones(4)),
        second.barrier_async(),
        second.recv_async(np.ones(4), src=0),
        second.send_async(np.ones(100_000), dst=0),
    ]
    with pytest.raises(Timeout, match=r"waiting for (worker 1 to call it|its own)"):
        first.regroup(timeout=0.05)
    for wait in waits:
        with pytest.raises(PeerLost, match=r"worker 0 .* has called regroup\(\)"):
            wait.wait()
    with pytest.raises(InvalidArgument, match="has not succeeded"):
        first.barrier()
    assert second.regroup() == first.regroup() == Members((0, 1), 0)
    assert means([first, second]) == [{0.5}] * 2


def test_a_job_of_one_regroups_by_itself():
    with Worker() as worker:
        assert worker.regroup() == Members((0,), 0)
        assert means([worker]) == [{0.0}]
        with pytest.raises(InvalidArgument, match="room for 1 workers"):
            worker.regroup(2)


def test_transfers_outlive_the_scheduler_but_regrouping_does_not(job):
    job = job(2, 0)
    workers = job.join(Worker, Worker)
    job.scheduler.close()
    assert means(workers) == [{0.5}] * 2
    with pytest.raises(PeerLost, match="membership cannot change without it") as raised:
        workers[0].regroup()
    assert raised.value.role == "scheduler"


def test_a_lost_server_fails_only_its_own_requests_and_is_replaced(job):
    job = job(1, 2, elastic=True)
    job.run(ECHO_SERVER, rank=0)
    victim = job.run("server = pushmesh.Server(); print('ready'); input()", rank=1)
    worker = job.join(Worker)
    x, y = np.arange(100_000), np.zeros(100_000, np.int64)
    lost = worker.push_pull_async([x], [y], server=1)
    strike(victim)
    with pytest.raises(PeerLost, match="server 1"):
        lost.wait()
    worker.push_pull([x], [y], server=0)
    job.run(ECHO_SERVER)
    wait_until(lambda: succeeds(lambda: worker.push_pull([2 * x], [y], server=1)))
    assert (y == 2 * x).all()


def test_summation_passes_over_a_lost_server(plain_job):
    job = plain_job(2, 1, elastic=True, transport="tcp")
    victim = job.run(ECHO_SERVER)
    workers = job.join(Worker, Worker)
    assert means(workers) == [{0.5}] * 2
    strike(victim)
    with pytest.raises(PeerLost):
        workers[0].push_pull([], [], server=0)
    assert means(workers) == [{0.5}] * 2
    job.run(ECHO_SERVER).expect("ready")
    assert means(workers) == [{0.5}] * 2


def test_batches_go_on_without_a_lost_worker_and_then_with_its_successor(job):
    job = job(2, 1, elastic=True)
    sender = "w = pushmesh.Worker(); op = w.push_pull_async([], [bytearray(1)], server=0); input()"
    victim = job.run(sender, rank=1)
    worker, server = job.join(Worker, Server)
    orphan = server.receive(timeout=DEADLINE)
    victim.close()

    def batch(workers):
        pulls = [np.zeros(1, np.uint8) for _ in workers]
        ops = [w.push_pull_async([], [y], server=0) for w, y in zip(workers, pulls, strict=True)]
        requests = []
        while len(requests) < len(workers):  # A newcomer counts only from its first request.
            requests += server.get_batch(timeout=DEADLINE, min_workers=1 if requests else None)
        if len(workers) == 2:
            assert not succeeds(lambda: orphan.respond([np.uint8([99])]))
        for request in requests:
            request.respond([np.uint8([request.worker + 1])])
        for op in ops:
            op.wait()
        return [int(y[0]) for y in pulls]

    assert batch([worker]) == [1]
    successor = open_node(job, Worker)
    assert batch([worker]) == [1]
    assert batch([successor, worker]) == [2, 1]


def test_a_server_reports_a_last_worker_that_does_not_come_back(plain_job):
    job = plain_job(elastic=True, rejoin_timeout=0.1)
    victim = job.run(IDLE_WORKER)
    server = job.join(Server)
    strike(victim)
    with pytest.raises(PeerLost, match="worker 0"):
        server.receive(timeout=DEADLINE)
    with pytest.raises(pushmesh.Finished):
        server.receive(timeout=DEADLINE)


def test_until_a_regroup_a_newcomer_pushes_only_to_asynchronous_tables(job, tmp_path):
    job = job(2, 1, elastic=True, snapshot_dir=str(tmp_path))
    victim = job.run(IDLE_WORKER, rank=1)
    worker, _ = job.join(Worker, Server)
    strike(victim)
    newcomer = open_node(job, Worker)
    keys, ones = np.arange(4), np.ones((4, 2), np.float32)
    for node in (worker, newcomer):
        node.table("loose", width=2, update="add").push(keys, ones)
        node.save_tables("both")
    assert (np.from_dlpack(worker.table("loose").pull(keys)) == 2).all()
    with pytest.raises(InvalidArgument, match=r"must call regroup\(\)"):
        newcomer.table("strict", width=2, update="add", consistency="sync").push(keys, ones)
    with pytest.raises(PeerLost, match="worker 1 has been replaced"):
        worker.table("strict").push(keys, ones)


def test_max_workers_is_at_least_workers():
    with pytest.raises(InvalidArgument, match="max_workers=1 is less than workers=2"):
        Worker(scheduler="127.0.0.1:1", workers=2, max_workers=1)


@pytest.mark.parametrize("regroups", [0, 1, 2])
def test_a_barrier_keeps_its_rules_after_a_regroup(job, regroups):
    workers = first, second = job(2, 0).join(Worker, Worker)
    for _ in range(regroups):
        together(workers, Worker.regroup)
    with pytest.raises(Timeout, match="worker 1"):
        first.barrier(timeout=0.05)
    together(workers, Worker.barrier)  # The first was withdrawn.

    joined = second.join_async()
    waiting = first.barrier_async()
    assert first.allreduce(np.ones(1)).tolist() == [1]
    assert not waiting.done()
    second.barrier()
    waiting.wait()
    first.join()
    joined.wait()


SUMMING_WORKER = """
import numpy as np
with pushmesh.Worker() as worker:
    values = np.zeros(70_000, np.float32)
    try:
        worker.barrier()
        print("ready")
        while True:
            worker.allreduce(values)
            worker.send_async(values[:1], (worker.rank + 1) % 4)
            worker.recv(np.zeros(1, np.float32), (worker.rank - 1) % 4)
    except pushmesh.PeerLost as error:
        print("blames", error.role, error.rank, error)
        if os.environ["PUSHMESH_RANK"] == "2":
            worker.regroup()
"""


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_survivors_that_close_or_regroup_all_name_the_worker_that_was_killed(job, victim):
    job = job(4, 0)
    programs = [job.run(SUMMING_WORKER, rank=rank) for rank in range(4)]
    for program in programs:
        program.expect("ready")
    programs.pop(victim).close()
    for program in programs:
        assert program.expect("blames").startswith(f"blames worker {victim} ")
        assert "join()" not in program.finish()


@pytest.mark.parametrize("reaction", ["close", "regroup_async"])
def test_a_worker_that_waits_only_for_a_survivor_is_told_of_the_first_loss(job, reaction):
    job = job(3, 0)
    victim = job.run(IDLE_WORKER, rank=0)
    witness, bystander = open_workers(job, [1, 2])
    waits = [
        bystander.recv_async(np.ones(1), src=1),
        bystander.allreduce_async(np.ones(1), group=bystander.group([1, 2])),
    ]
    strike(victim)
    with pytest.raises(PeerLost):
        witness.recv(np.ones(1), src=0)
    getattr(witness, reaction)()
    for wait in waits:
        with pytest.raises(PeerLost, match=r"worker 0 .* was lost.*; worker 1 .* since") as error:
            wait.wait()
        assert (error.value.role, error.value.rank) == ("worker", 0)
