"""Every operation is pending when a node dies, freezes, leaves or stays away."""

import ctypes
import mmap
import os
import re
import signal

import numpy as np
import pytest

from forked import SHORT_PEER_TIMEOUT, assert_lost, libc, outcome_of, wait_until
from pushmesh import Cancelled, Timeout
from workload import LARGE, SMALL, WITH_SERVERS, Workload, operations, serve

FATES = pytest.mark.parametrize("fate", ["killed", "frozen"])


def patience_for(fate):
    return {"peer_timeout": SHORT_PEER_TIMEOUT} if fate == "frozen" else {}


def start_everything(worker, parent, **keywords):
    """Stays open until it is told, since closing would be another cause of errors."""
    load = Workload(worker)
    load.perform(["barrier"], SMALL)
    parent.tell()
    if not parent.hear():
        return
    wait = load.start_all(LARGE, "alloc" if worker.rank % 2 else "ordinary", **keywords)
    parent.tell()
    parent.tell(wait())
    parent.hear()


def set_off(workers):
    for worker in workers:
        worker.tell(True)
    for worker in workers:
        worker.hear()


def errors_at(workers):
    """By operation."""
    reports = [worker.hear() for worker in workers]
    for worker in workers:
        worker.tell()
    for worker in workers:
        worker.result()
    return {name: [error for report in reports for error in report[name]] for name in reports[0]}


def assemble(nodes, body=start_everything):
    workers, servers = nodes.start_all("worker", body), nodes.start_all("server", serve)
    for worker in workers:
        worker.hear()
    return workers, servers


def expect_loss_of_worker(rank, errors):
    assert errors.pop("exchange", []) == []
    for name, reported in errors.items():
        assert reported, f"{name} did without worker {rank}"
        for error in reported:
            assert_lost(error, ("worker", rank))


# Worker 0 runs barriers, and in a group of more than 8 decides collectives.
@pytest.mark.parametrize(
    ("fate", "size", "rank"),
    [("killed", 3, 2), ("killed", 9, 0), ("killed", 9, 4), ("frozen", 3, 0)],
)
def test_a_worker_is_lost_after_it_has_called(job, fate, size, rank):
    workers, servers = assemble(job(size, **patience_for(fate)))
    victim = workers.pop(rank)
    set_off([victim])
    victim.freeze()
    set_off(workers)
    if fate == "killed":
        victim.signal(signal.SIGKILL)
    errors = errors_at(workers)
    # These need nothing of it but the call, which may have got out.
    for name in ("barrier", "group_barrier", "store"):
        if not errors.get(name, True):
            del errors[name]
    expect_loss_of_worker(rank, errors)
    for server in servers:
        reported = server.result()
        assert reported
        for error in reported:
            assert_lost(error, ("worker", rank))


@pytest.mark.parametrize("fate", ["killed", "closed"])
def test_a_worker_goes_before_it_has_called(job, fate):
    *workers, victim = assemble(job(3))[0]
    set_off(workers)
    if fate == "closed":
        victim.tell(False)
        victim.result()
    else:
        victim.signal(signal.SIGKILL)
    expect_loss_of_worker(2, errors_at(workers))


@FATES
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_lost_server_fails_only_what_needs_it(plain_job, transport, fate):
    workers, servers = assemble(plain_job(3, 2, transport=transport, **patience_for(fate)))
    servers[1].freeze()
    set_off(workers)
    if fate == "killed":
        servers[1].signal(signal.SIGKILL)
    # A server on the workers' host adds nothing.
    dependent = WITH_SERVERS + (["allreduce"] if transport == "tcp" else [])
    for name, reported in errors_at(workers).items():
        assert len(reported) == (3 if name in dependent else 0), (name, reported)
        for error in reported:
            assert_lost(error, ("server", 1))
    assert servers[0].result() == []


def test_a_peer_that_freezes_half_way_through_a_piece_is_lost(plain_job):
    size = 48 << 20  # More than socket buffers hold.

    def pull(worker, _):
        return outcome_of(worker.push_pull, [], [bytearray(size)])

    def answer(server, parent):
        request = server.receive()
        parent.tell()
        parent.hear()
        op = request.respond_async([bytes(size)])
        parent.tell(outcome_of(op.wait, 0.05))
        parent.hear()

    nodes = plain_job(1, 1, transport="tcp")
    worker = nodes.start("worker", 0, pull, peer_timeout=SHORT_PEER_TIMEOUT)
    server = nodes.start("server", 0, answer)
    server.hear()
    worker.freeze()
    server.tell()
    assert type(server.hear()) is Timeout
    server.freeze()
    worker.signal(signal.SIGCONT)
    assert_lost(worker.result(), ("server", 0))


def test_a_death_is_noticed_though_a_forked_child_lives_on(job):
    def work(worker, parent):
        if worker.rank == 1 and os.fork() == 0:
            os.close(release)
            os.read(held, 1)
            os._exit(0)
        start_everything(worker, parent)

    held, release = os.pipe()
    with open(held), open(release, "w"), job(2) as nodes:
        survivor, victim = assemble(nodes, work)[0]
        set_off([survivor])
        victim.signal(signal.SIGKILL)
        expect_loss_of_worker(1, errors_at([survivor]))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_time_out_names_the_worker_that_stays_away(plain_job, transport):
    nodes = plain_job(2, 1, transport=transport)
    waiting, _ = assemble(nodes, lambda *both: start_everything(*both, timeout=3))[0]
    set_off([waiting])
    errors = errors_at([waiting])
    del errors["exchange"]
    for name, reported in errors.items():
        assert reported, name
        assert all(type(e) is Timeout and "worker 1" in str(e) for e in reported), reported


def test_unregistering_a_buffer_does_not_wait_for_a_frozen_worker(plain_job):
    def push(worker, parent):
        worker.barrier("all")
        worker.push_pull([bytes(1 << 20)])
        parent.tell()
        parent.hear()

    def unregister(server, parent):
        server.register_buffer(buffer := bytearray(1 << 20), [0], [0])
        server.barrier("all")
        server.receive().respond()
        parent.hear()
        parent.tell(outcome_of(server.unregister_buffer, buffer))
        while isinstance(outcome := outcome_of(server.unregister_buffer, buffer), Timeout):
            pass
        return outcome

    # Slots are offered ahead only to workers on other hosts.
    nodes = plain_job(1, 1, transport="tcp", cancel_timeout=0.1)
    server, worker = nodes.start("server", 0, unregister), nodes.start("worker", 0, push)
    worker.hear()
    worker.freeze()
    server.tell()
    error = server.hear()
    assert (type(error), error.role, error.rank) == (Timeout, "worker", 0)
    assert "stays registered" in str(error)
    worker.signal(signal.SIGCONT)
    assert server.result() is None


def test_a_cancelled_call_warns_of_a_peer_that_is_stuck_in_its_buffer(plain_job):
    def answer(server, _):
        source = mmap.mmap(-1, 1 << 20)
        source.write(bytes([1]) * len(source))
        middle = ctypes.c_void_p(np.frombuffer(source, np.uint8).ctypes.data + len(source) // 2)
        assert libc.mprotect(middle, mmap.PAGESIZE, 0) == 0
        libc.signal(signal.SIGSEGV, libc.pause)
        server.receive().respond([source])

    def pull(worker, _):
        y = np.from_dlpack(worker.alloc(1 << 20, "uint8"))
        op = worker.push_pull_async([], [y])
        wait_until(y.any)
        op.cancel()
        return outcome_of(op.wait)

    nodes = plain_job(1, 1, transport="shm", cancel_timeout=0.1)
    server = nodes.start("server", 0, answer)
    error = nodes.start("worker", 0, pull).result()
    server.close()
    assert server.wait() == -signal.SIGKILL, "the server was to stop at the page, not to crash"
    assert type(error) is Cancelled
    assert re.search("server 0 is stopped in the middle of a write.*do not reuse", str(error))


@pytest.mark.parametrize("name", operations(servers=2))
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_one_worker_is_late_and_all_exit_at_once_without_closing(plain_job, transport, name):
    def work(worker, parent):
        load = Workload(worker)
        parent.tell()
        if worker.rank == 1:
            parent.hear()
        load.perform([name], LARGE)
        libc.exit(0)

    nodes = plain_job(3, 2, transport=transport)
    workers, servers = assemble(nodes, work)
    for early in workers[::2]:
        early.wait_asleep()
    workers[1].tell()
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert [server.result() for server in servers] == [[], []]
    assert nodes.scheduler.result() is None


def test_signals_end_the_wait_of_every_operation(plain_job):
    def wait_in_vain(worker, parent):
        load = Workload(worker)
        for name in operations(servers=1):
            for call in load.calls(name, LARGE):
                try:
                    parent.tell(True)
                    raise AssertionError(f"{name} ended: {call.run()}")
                except KeyboardInterrupt:
                    pass
        parent.tell(False)
        load.perform(["store"], LARGE)

    nodes = plain_job(2, 1)
    worker = nodes.start("worker", 0, wait_in_vain)
    for role, rank in ("worker", 1), ("server", 0):
        nodes.start(role, rank, lambda _, parent: parent.hear())
    while worker.hear():
        worker.wait_asleep()
        worker.signal(signal.SIGINT)
    worker.wait_asleep()
    worker.signal(signal.SIGTERM)
    assert worker.wait() == -signal.SIGTERM
