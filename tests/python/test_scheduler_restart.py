"""A scheduler that is stopped, and started again at its address."""

import signal

import numpy as np
import pytest

import pushmesh
from free_ports import free_address
from pushmesh import Members, Mismatch, PeerLost, Server, Worker
from python_jobs import DEADLINE, ECHO_SERVER, freeze, in_thread, wait_until

SCHEDULER = """
with pushmesh.Scheduler() as scheduler:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    print("listening")
    scheduler.wait()
"""


def start_scheduler(job, **options):
    scheduler = job.run(SCHEDULER, **options)
    scheduler.expect("listening")
    return scheduler


def stop(scheduler, fate=signal.SIGKILL):
    scheduler.signal(fate)
    scheduler.process.wait(DEADLINE)


def nodes_in_status(job):
    [team] = pushmesh.job_report(0, scheduler=job.options["scheduler"])["teams"]
    return sorted((node["role"], node["rank"]) for node in team["nodes"] if node.get("pid"))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "closed"])
def test_a_new_scheduler_learns_the_job(job, fate):
    job = job(2, 1, scheduler=free_address(), max_workers=3, max_servers=2)
    scheduler = start_scheduler(job)
    job.run(ECHO_SERVER)
    victim = job.run("worker = pushmesh.Worker(); print('ready'); input()", rank=1)
    worker = job.join(Worker)
    victim.expect("ready")
    stop(scheduler, fate)

    victim.close()
    assert worker.push_pull(meta=b"meanwhile").meta == b"meanwhile"
    regrouping = worker.regroup_async(min_workers=2)
    newcomer = job.start(Worker, rank=2)
    job.run(ECHO_SERVER, rank=1)
    # It is told nothing of the job.
    start_scheduler(job, workers="", servers="", max_workers="", max_servers="")
    newcomer = job.enter_context(newcomer.result(DEADLINE))
    assert newcomer.regroup() == regrouping.wait() == Members((0, 2), 0)
    sums = [each.allreduce_async(np.ones(4)) for each in (worker, newcomer)]
    assert [each.wait().tolist() for each in sums] == [[2] * 4] * 2
    wait_until(lambda: worker.server_ranks == (0, 1))
    assert worker.push_pull(server=1, meta=b"after").meta == b"after"
    assert nodes_in_status(job) == [("server", 0), ("server", 1), ("worker", 0), ("worker", 2)]


def test_a_job_that_takes_no_newcomers_regroups_again_and_ends(plain_job):
    job = plain_job(2, 0, scheduler=free_address())
    scheduler = start_scheduler(job)
    workers = job.join(Worker, Worker)
    stop(scheduler)

    def regroups(worker):
        try:
            return worker.regroup()
        except PeerLost:
            return None

    with pytest.raises(PeerLost, match="membership cannot change without it"):
        workers[0].regroup()
    scheduler = start_scheduler(job)
    for each in [in_thread(wait_until, lambda w=w: regroups(w)) for w in workers]:
        each.result(DEADLINE)
    for worker in workers:
        worker.close()
    scheduler.finish()


def test_regroup_waits_for_a_scheduler_only_so_long(plain_job):
    job = plain_job(1, 0, scheduler=free_address(), elastic=True, rejoin_timeout=0.2)
    scheduler = start_scheduler(job)
    worker = job.join(Worker)
    stop(scheduler)
    with pytest.raises(PeerLost, match=r"the scheduler at .* has gone") as caught:
        worker.regroup()
    assert caught.value.role == "scheduler"


def test_a_server_outlasts_the_loss_of_its_scheduler_and_its_last_worker(plain_job):
    job = plain_job(1, 1, scheduler=free_address(), elastic=True, rejoin_timeout=DEADLINE)
    scheduler = start_scheduler(job)
    job.run(ECHO_SERVER)
    with job.join(Worker):
        stop(scheduler)
    start_scheduler(job)
    assert job.join(Worker).push_pull(meta=b"still").meta == b"still"


def test_a_waiting_newcomer_does_not_start_a_second_service(plain_job):
    job = plain_job(0, 1, scheduler=free_address(), max_workers=1)
    scheduler = start_scheduler(job)
    job.run(ECHO_SERVER).expect("ready")
    stop(scheduler)
    surplus = job.start(Server)
    start_scheduler(job)
    with pytest.raises(Mismatch, match="is full"):
        surplus.result(DEADLINE)
    assert job.join(Worker).push_pull(meta=b"first").meta == b"first"


def test_a_paused_server_that_nobody_missed_rejoins(plain_job):
    job = plain_job(0, 1, scheduler=free_address(), max_workers=1, peer_timeout=1)
    scheduler = start_scheduler(job, log_level="info")
    server = job.run(ECHO_SERVER)
    server.expect("ready")
    freeze(server)
    scheduler.expect("did not answer")
    server.signal(signal.SIGCONT)
    scheduler.expect("has come back")
    assert job.join(Worker).push_pull(meta=b"back").meta == b"back"
