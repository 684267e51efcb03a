"""Who gets into a job, what the others are told, and what the network gets to see."""

import contextlib
import select
import socket
import threading

import numpy as np
import pytest

import pushmesh
from free_ports import free_address
from pushmesh import Mismatch, Worker
from python_jobs import DEADLINE, footprint, in_thread, wait_until

SCHEDULER = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
with pushmesh.Scheduler() as scheduler:
    print("at", scheduler.address)
    input()
"""


def secured_by(token):
    return {"token": token, "insecure": not token}


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), DEADLINE)


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(4096):
            received += part
    return received


class Tap(contextlib.closing):
    """A relay in front of a scheduler. It records all bytes, and hangs up on the first `rude`."""

    def __init__(self, target, rude=0):
        super().__init__(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self.thing.getsockname()[1]}"
        self.seen = bytearray()
        self._stop = threading.Event()
        self._done = in_thread(self._serve, target, rude)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._done.result(DEADLINE)
        super().__exit__(*exception)

    def _serve(self, target, rude):
        partners = {}
        while not self._stop.is_set():
            for end in select.select([self.thing, *partners], [], [], 0.02)[0][:1]:
                if end is not self.thing:
                    self._forward(end, partners)
                elif (rude := rude - 1) >= 0:
                    end.accept()[0].close()
                else:
                    near, far = end.accept()[0], connect(target)
                    partners |= {near: far, far: near}
        for end in partners:
            end.close()

    def _forward(self, end, partners):
        with contextlib.suppress(ConnectionError):
            if part := end.recv(65536):
                self.seen += part
                partners[end].sendall(part)
                return
        partners.pop(partners[end]).close()
        partners.pop(end).close()


@pytest.mark.parametrize(
    ("theirs", "ours", "complaint", "logged"),
    [
        ("right", "wrong", "its token differs from the job's", "does not have the job's token"),
        ("right", "", "it has no token, but the job has one", "does not have the job's token"),
        ("", "any", "it has a token, but the scheduler has none", "the job has none"),
    ],
)
def test_another_token_is_named_and_the_job_goes_on(plain_job, theirs, ours, complaint, logged):
    job = plain_job(1, 0, scheduler="127.0.0.1:0", **secured_by(theirs))
    scheduler = job.run(SCHEDULER)
    address = job.options["scheduler"] = scheduler.expect("at").split()[1]
    for _ in range(3):
        with pytest.raises(Mismatch, match=f"{address} refused this process: {complaint}"):
            job.start(Worker, **secured_by(ours), join_timeout="inf").result(DEADLINE)
    scheduler.expect(logged)
    job.join(Worker).close()
    scheduler.proceed()
    assert scheduler.finish().count("warning") == 1


@pytest.mark.parametrize("token", ["", "a secret token"])
def test_a_token_hides_control_messages(plain_job, token):
    job = plain_job(1, 0, **secured_by(token), team="a telling name")
    with Tap(job.scheduler.address) as tap:
        job.start(Worker, scheduler=tap.address).result(DEADLINE).close()
    assert (b"a telling name" in tap.seen) == (not token)
    assert b"secret" not in tap.seen


def test_a_hang_up_is_not_taken_for_a_wrong_token(plain_job):
    job = plain_job(1, 0, token="secret")
    with Tap(job.scheduler.address, rude=3) as tap:
        job.start(Worker, scheduler=tap.address).result(DEADLINE).close()


def test_an_older_zeromq_protocol_is_no_way_around_the_token(plain_job):
    zmtp2_dealer = b"\xff" + bytes(7) + b"\x01\x7f\x01\x05\x00\x00"
    hello_of_version_0 = b"\x00\x04\x82\x00\x81\x00"
    with connect(plain_job(1, 0, insecure=True).scheduler.address) as stranger:
        stranger.sendall(zmtp2_dealer + hello_of_version_0)
        heard = b""
        while b"version 0" not in heard:
            part = stranger.recv(4096)
            assert part
            heard += part
    with connect(plain_job(1, 0).scheduler.address) as stranger:
        stranger.sendall(zmtp2_dealer + hello_of_version_0)
        assert b"version 0" not in read_to_end(stranger)


@pytest.mark.parametrize("token", ["", "secret"])
def test_the_scheduler_keeps_only_so_many_strangers(plain_job, token):
    job = plain_job(2, 0, scheduler="127.0.0.1:0", **secured_by(token), log_level="info")
    scheduler = job.run(SCHEDULER)
    address = job.options["scheduler"] = scheduler.expect("at").split()[1]
    first = job.start(Worker)
    scheduler.expect("joined")
    before = footprint(scheduler.pid)[1]

    def crowd(size):
        return [job.enter_context(connect(address)) for _ in range(size)]

    limit = 256 // 4
    oldest = crowd(limit)[0]
    wait_until(lambda: footprint(scheduler.pid)[1] == before + limit)
    crowd(1)
    with pytest.raises(ConnectionResetError):
        list(iter(lambda: oldest.recv(4096), b""))
    # More than it has descriptors for. The worker that was there before them keeps its seat.
    for stranger in crowd(400)[:-limit]:
        read_to_end(stranger)
    wait_until(lambda: footprint(scheduler.pid)[1] == before + limit)
    with job.start(Worker).result(DEADLINE), first.result(DEADLINE):
        scheduler.proceed()
    assert scheduler.finish().count("joined") == 2


@pytest.mark.parametrize(
    ("host", "token", "warnings"),
    [("0.0.0.0", "", 1), ("0.0.0.0", "secret", 0), ("127.0.0.1", "", 0), ("localhost", "", 0)],
)
def test_a_job_that_anyone_could_join_warns_once(plain_job, capfd, host, token, warnings):
    with pushmesh.Scheduler(scheduler=f"{host}:0", **secured_by(token)) as scheduler:
        port = scheduler.address.rpartition(":")[2]
        with plain_job(2, 0, scheduler=f"127.0.0.1:{port}", **secured_by(token)) as job:
            job.join(Worker, Worker)
    assert capfd.readouterr().err.count("no secret token") == warnings


def test_a_transport_that_cannot_work_is_named_without_a_scheduler(plain_job):
    job = plain_job(2, 0, scheduler=free_address(), join_timeout="inf")
    with pytest.raises(pushmesh.Unavailable, match="RDMA"):
        job.start(Worker, transport="rdma", rdma_devices="none").result(DEADLINE)


def test_two_jobs_do_not_mix(job):
    jobs = [job(2, 0, token=token) for token in ("one", "other")]
    with pytest.raises(Mismatch, match="token differs"):
        jobs[0].start(Worker, scheduler=jobs[1].scheduler.address).result(DEADLINE)
    workers = [worker for each in jobs for worker in each.join(Worker, Worker)]
    values = [np.int64([10**index]) for index in range(4)]
    for op in [worker.allreduce_async(x) for worker, x in zip(workers, values, strict=True)]:
        op.wait()
    assert np.concatenate(values).tolist() == [11, 11, 1100, 1100]
