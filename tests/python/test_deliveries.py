"""Sends, pushes and answers that nobody waits for are finished, or else logged."""

import signal
import textwrap

import numpy as np
import pytest

from pushmesh import Closed, Server, Worker, _delivery
from python_jobs import DEADLINE, wait_until

LOGGED = "nobody waited for"
ROWS = 100_000

#: The ways for a worker to end, straight after a call.
ENDINGS = {
    "with": "with pushmesh.Worker() as w: {}",
    "held": "with pushmesh.Worker() as w: op = {}",
    "sys.exit": "with pushmesh.Worker() as w: {}; sys.exit()",
    "close": "w = pushmesh.Worker(); {}; w.close(); os._exit(0)",
    "callback": (
        "w = pushmesh.Worker(); op = {}; op.add_done_callback(id); del op; w.close(); os._exit(0)"
    ),
    "collected": "w = pushmesh.Worker(); {}; del w; os._exit(0)",
    "exit": "w = pushmesh.Worker(); op = {}",
}
EVERY_ENDING = pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)


@EVERY_ENDING
def test_a_last_send_arrives(plain_job, ending):
    nodes = plain_job(2, 0)
    program = nodes.run(ending.format("w.send_async(b'last', dst=0); print('sent')"), rank=1)
    worker, received = nodes.join(Worker), bytearray(4)
    program.expect("sent")
    program.wait_asleep()
    worker.recv(received)
    assert received == b"last"
    assert LOGGED not in program.finish()


@EVERY_ENDING
def test_a_last_push_is_applied(plain_job, ending):
    nodes = plain_job(2, 1)
    table = "w.table('t', 64, update='add')"
    push = f"{table}.push_async(np.arange({ROWS}), np.ones(({ROWS}, 64), 'f4'))"
    program = nodes.run("import numpy as np\n" + ending.format(push), rank=1)
    worker, _ = nodes.join(Worker, Server)
    assert LOGGED not in program.finish()
    assert np.asarray(worker.table("t").pull(np.arange(ROWS))).min() == 1


def test_close_finishes_a_send_that_only_a_queue_holds(plain_job):
    nodes = plain_job(2, 0)
    code = """
        w = pushmesh.Worker()
        queue = w.completion_queue()
        w.send_async(b"last", dst=0, queue=queue)
        w.recv_async(bytearray(1), name="no delivery", queue=queue)
        print("sent")
        w.close()
        os._exit(0)
    """
    program, worker = without_a_limit(nodes, code)
    program.expect("sent")
    program.wait_asleep()
    worker.recv(received := bytearray(4))
    assert received == b"last"
    assert LOGGED not in program.finish()


def test_a_last_request_and_a_last_answer_arrive(job):
    nodes = job()
    server = nodes.run("""
        with pushmesh.Server() as server:
            server.receive().respond_async([b"y" * 2**25])
    """)
    answer = np.zeros(2**25, np.uint8)
    nodes.join(Worker).push_pull([], [answer])
    assert answer.min() == ord("y")
    assert LOGGED not in server.finish()

    nodes = job()
    worker = nodes.run("with pushmesh.Worker() as w: w.push_pull_async([b'x' * 2**25])")
    request = nodes.join(Server).receive(DEADLINE)
    assert np.asarray(request.tensors[0]).min() == ord("x")
    request.respond()
    assert LOGGED not in worker.finish()


def test_those_that_do_not_end_are_logged_once_each(plain_job, caplog):
    worker, _ = plain_job(2, 0).join(Worker, Worker)
    for name in ("first", "second"):
        worker.send_async(b"x", dst=1, name=name)
    worker.recv_async(bytearray(1), name="no delivery")
    worker.close()
    first, second = caplog.messages
    assert (LOGGED in first, "first" in first, "second" in second) == (True, True, True)


def test_close_ends_those_that_are_held(plain_job, caplog, monkeypatch):
    monkeypatch.setattr(_delivery, "LINGER_SECONDS", None)
    worker, _ = plain_job(2, 0).join(Worker, Worker)
    seen, unseen = (worker.send_async(b"x", dst=1, name=name) for name in ("one", "another"))
    worker.close()
    with pytest.raises(Closed):
        seen.wait()
    del seen, unseen
    assert ["another" in message for message in caplog.messages] == [True]


def test_a_failure_is_logged_unless_somebody_was_told(pair, caplog):
    worker, server = pair
    worker.push_pull_async([b"cancelled"], tag=1).cancel()
    worker.push_pull_async([b"dropped"], tag=2)
    server.receive(tag=2).fail("disk full")
    wait_until(lambda: worker.barrier() or caplog.messages)
    (message,) = caplog.messages
    assert "RemoteError" in message
    assert "disk full" in message


def without_a_limit(nodes, code):
    prelude = "pushmesh._delivery.LINGER_SECONDS = None\n"
    program = nodes.run(prelude + textwrap.dedent(code), rank=1, timeout=10 * DEADLINE)
    return program, nodes.join(Worker)


@pytest.mark.parametrize("ending", [ENDINGS["with"], ENDINGS["exit"]], ids=["with", "exit"])
def test_a_program_that_fails_does_not_wait(plain_job, ending):
    program, _ = without_a_limit(plain_job(2, 0), ending.format("w.send_async(b'x', 0); 1 / 0"))
    assert program.finish(1).count(LOGGED) == 1


#: Sends that never end: a dropped one, one with a callback, and one in a queue.
STUCK = """
w = pushmesh.Worker()
queue = w.completion_queue()
w.send_async(b"x", 0)
w.send_async(b"x", 0).add_done_callback(id)
op = w.send_async(b"x", 0, queue=queue)
"""


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("with w: 1 / 0", 1),
        ("with w: raise KeyboardInterrupt", -signal.SIGINT),
        ("try: raise KeyboardInterrupt\nfinally: w.close()", -signal.SIGINT),
    ],
    ids=["exception", "ctrl-c", "finally"],
)
def test_callbacks_and_queues_hold_up_no_failing_program(plain_job, code, status):
    program, _ = without_a_limit(plain_job(2, 0), STUCK + code)
    assert LOGGED in program.finish(status)


@pytest.mark.parametrize(
    "call",
    [
        "w.barrier()",
        "w.recv(bytearray(1))",
        "w.send(b'x', 0)",
        "w.allreduce(memoryview(bytearray(4)).cast('f'))",
        "op.wait()",
        "pushmesh.wait_any([op]).wait()",
        "[each.wait() for each in queue.poll()]",
    ],
)
def test_closing_from_another_thread_ends_a_blocked_call(plain_job, call):
    code = f"""
import signal, threading
threading.Thread(target=lambda: (signal.sigwait([signal.SIGUSR2]), w.close())).start()
try:
    print("calling")
    {call}
except pushmesh.Closed:
    print("it was closed")
"""
    prelude = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])"
    program, _ = without_a_limit(plain_job(2, 0), prelude + STUCK + code)
    program.expect("calling")
    program.wait_idle()
    program.signal(signal.SIGUSR2)
    program.expect("it was closed")
    program.finish()


def test_ctrl_c_ends_the_wait_for_a_callback(plain_job):
    program, _ = without_a_limit(plain_job(2, 0), STUCK + "print('sent'); w.close()")
    program.expect("sent")
    program.wait_asleep()
    program.signal(signal.SIGINT)
    assert LOGGED in program.finish(-signal.SIGINT)


def test_ctrl_c_ends_the_wait(plain_job):
    code = "with pushmesh.Worker() as w: w.send_async(b'x', 0); print('sent')"
    program, _ = without_a_limit(plain_job(2, 0), code)
    program.expect("sent")
    program.wait_asleep()
    program.signal(signal.SIGINT)
    assert program.finish(-signal.SIGINT).count(LOGGED) == 1


def test_a_forked_child_leaves_them_to_its_parent(plain_job):
    code = """
        with pushmesh.Worker() as w:
            w.send_async(b"x", 0)
            if os.fork():
                os.wait()
                print("the child has gone")
    """
    program, worker = without_a_limit(plain_job(2, 0), code)
    program.expect("the child has gone")
    worker.recv(bytearray(1))
    assert LOGGED not in program.finish()
