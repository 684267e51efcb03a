"""The limits of docs/reference/limits.md: each is reached, and then passed."""

import contextlib
import signal

import numpy as np
import pytest

from pushmesh import InvalidArgument, PeerLost, Server, Timeout, Worker
from python_jobs import DEADLINE, freeze

META = 16 << 20
PENDING = 16384

#: Sends requests, and waits for their replies once it is told to.
ASKER = """
with pushmesh.Worker() as worker:
    ops = [worker.push_pull_async([], []) for _ in range(int(input()))]
    print("asked")
    print("replies", sum(len(op.wait().meta) for op in ops))
"""


def test_metadata(echo):
    meta = np.random.default_rng(0).bytes(META)
    assert echo.push_pull([], [], meta=meta).meta == meta
    with pytest.raises(InvalidArgument, match=f"{META + 1} bytes of metadata; the limit is {META}"):
        echo.push_pull([], [], meta=meta + b"!")


def test_metadata_of_a_reply(pair):
    worker, server = pair
    op = worker.push_pull_async([], [])
    request = server.receive(DEADLINE)
    with pytest.raises(InvalidArgument, match=f"the limit is {META}"):
        request.respond([], meta=bytes(META + 1))
    request.respond([], meta=b"less")
    assert op.wait().meta == b"less"


def test_dimensions(echo):
    shape = (1,) * 63 + (3,)
    push, pull = echo.alloc(shape, "uint8"), echo.alloc(shape, "uint8")
    np.frombuffer(push, np.uint8)[:] = [1, 2, 3]
    echo.push_pull([push], [pull])
    assert bytes(pull) == b"\1\2\3"
    with pytest.raises(InvalidArgument, match="64"):
        echo.alloc((1, *shape), "uint8")


def test_tensors_in_a_request(echo):
    pushed = np.arange(65536 + 1).reshape(-1, 1)
    pulled = np.zeros_like(pushed)
    echo.push_pull(list(pushed[:-1]), list(pulled[:-1]))
    assert np.array_equal(pulled[:-1], pushed[:-1])
    for push, pull in [(list(pushed), []), ([], list(pulled))]:
        with pytest.raises(InvalidArgument, match=r"65537 .* tensors; the limit is 65536"):
            echo.push_pull(push, pull)


def test_the_name_of_a_collective(plain_job):
    workers = plain_job(2, 0).join(Worker, Worker)
    values = np.ones((2, 1))
    for op in [w.allreduce_async(values[w.rank], name="n" * 4096) for w in workers]:
        op.wait()
    assert values.tolist() == [[2], [2]]
    with pytest.raises(InvalidArgument, match="4097 bytes; the limit is 4096"):
        workers[0].allreduce(values[0], name="n" * 4097)


def test_pending_sends_and_collectives(job):
    sender, receiver = job(2, 0).join(Worker, Worker)
    # Half of these bytes may go ahead to the receiver.
    rows = np.arange(PENDING * 64).reshape(PENDING, 64)
    sends = [sender.send_async(row, dst=1) for row in rows]
    for beyond in (lambda: sender.send(rows[0], dst=1), lambda: sender.allreduce(np.ones(1))):
        with pytest.raises(InvalidArgument, match=f"{PENDING} collectives, barriers, sends and"):
            beyond()
    received = np.zeros_like(rows)
    for op in [receiver.recv_async(row, src=0) for row in received] + sends:
        op.wait()
    assert np.array_equal(received, rows)


def test_pending_barriers(plain_job):
    worker, server = plain_job().join(Worker, Server)
    ops = [server.barrier_async("all") for _ in range(PENDING)]
    with pytest.raises(InvalidArgument, match=f"{PENDING} collectives, barriers, sends and"):
        server.barrier("all")
    for op in [worker.barrier_async("all") for _ in ops] + ops:
        op.wait()


def test_operations_on_tables_count_until_they_are_answered(plain_job):
    job = plain_job(peer_timeout="inf")
    server = job.run("with pushmesh.Server() as server: list(server)")
    worker = job.join(Worker)
    table = worker.table("t", 1, update="add", dense=True)
    one = np.ones(1, np.float32)
    freeze(server)
    for _ in range(PENDING - 1):
        table.push_async(None, one).cancel()
    last = table.push_async(None, one)
    with pytest.raises(InvalidArgument, match=f"{PENDING} operations on tables, {PENDING - 1} of"):
        table.push(None, one)
    server.signal(signal.SIGCONT)
    last.wait()
    for op in [table.push_async(None, one) for _ in range(2)]:
        op.wait()
    assert np.asarray(table.pull()).tolist() == [PENDING + 2]


def asked(job, requests):
    """A server, and the program of a worker that has sent it so many requests."""
    worker = job.run(ASKER)
    server = job.join(Server)
    worker.proceed(requests)
    worker.expect("asked")
    return server, worker


def test_a_worker_that_leaves_replies_unread_is_not_served(plain_job):
    server, worker = asked(plain_job(peer_timeout="inf"), 7)
    held = [server.receive(DEADLINE) for _ in range(3)]
    freeze(worker)
    for request in held:
        request.respond([], meta=bytes(META))
    for _ in range(2):
        server.receive(DEADLINE).respond([], meta=bytes(META))
    for receive in (server.receive, server.get_batch):
        with pytest.raises(Timeout):
            receive(timeout=0.05)
    worker.signal(signal.SIGCONT)
    for _ in range(2):
        server.receive(DEADLINE).respond([])
    assert worker.expect("replies") == f"replies {5 * META}\n"


def test_a_peer_that_leaves_too_much_unread_is_lost(plain_job):
    server, worker = asked(plain_job(peer_timeout="inf"), 66)
    requests = [server.receive(DEADLINE) for _ in range(66)]
    freeze(worker)
    meta = bytes(META)
    for request in requests[:63]:
        request.respond([], meta=meta)
    with pytest.raises(Timeout):
        server.receive(0.01)
    with contextlib.suppress(PeerLost):
        for request in requests[63:]:
            request.respond([], meta=meta)
    with pytest.raises(PeerLost, match="more than 1024 MiB of messages unread"):
        server.receive(DEADLINE)
