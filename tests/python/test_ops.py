"""Asynchronous operations: waiting, cancelling, queues, and who holds their tensors."""

import gc
import select
import weakref

import numpy as np
import pytest

import pushmesh
from pushmesh import Cancelled, Closed, InvalidArgument, RemoteError, Server, Timeout, Worker
from python_jobs import DEADLINE, in_thread, wait_until


def test_a_wait_that_times_out_leaves_the_operation_pending(pair):
    worker, server = pair
    y = bytearray(1)
    op = worker.push_pull_async([], [y])
    for timeout in (0, 0.01):
        with pytest.raises(Timeout):
            op.wait(timeout)
    assert not op.done()
    server.receive().respond_async([b"x"]).wait()
    assert op.wait() is op.wait(0)
    op.cancel()
    assert (op.done(), op.wait().shapes, y) == (True, [(1,)], b"x")


def test_a_wait_lasts_for_its_whole_timeout_and_says_so(pair):
    _, server = pair
    start = pushmesh.clock_ns()
    with pytest.raises(Timeout, match=r" 0\.45 s"):
        server.receive(timeout=0.45)
    assert pushmesh.clock_ns() - start >= 0.45e9


def test_a_wait_states_its_timeout_however_the_library_rounds_it(pair):
    with pytest.raises(Timeout, match=r"within 1\.5e-09 s$"):
        pair[1].receive(timeout=1.5e-9)


def test_a_wait_that_times_out_leaves_a_time_in_the_name_alone(pair):
    op = pair[0].push_pull_async(name="every 0.2 s")
    with pytest.raises(Timeout, match=r"every 0\.2 s.* after 0\.21 s$"):
        op.wait(0.21)


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_blocking_call_cancels_before_it_times_out(pair, timeout):
    worker, server = pair
    y = bytearray(1)
    with pytest.raises(Timeout, match="layer 3"):
        worker.push_pull([], [y], timeout=timeout, name="layer 3")
    last = worker.push_pull_async(tag=1)
    for request in server:
        request.respond([b"x"] * len(request.pulls))
        if request.tag:
            break
    last.wait()
    assert y == b"\0"


def test_an_operation_ends_at_its_own_timeout(pair):
    op = pair[0].push_pull_async(timeout=0.01)
    with pytest.raises(Timeout):
        op.wait()
    assert op.done()


def test_a_cancelled_operation_leaves_its_buffers_alone(pair):
    worker, server = pair
    y = bytearray(1 << 20)
    op = worker.push_pull_async([], [y])
    request = server.receive()
    op.cancel()
    request.respond([b"x" * len(y)])
    with pytest.raises(Cancelled):
        op.wait()
    last = worker.push_pull_async()
    server.receive().respond()
    last.wait()
    assert not any(y)


def test_tensors_are_held_exactly_while_in_flight(pair):
    worker, server = pair
    x = bytearray(b"abc")
    op = worker.push_pull_async([x])
    with pytest.raises(BufferError):
        x.clear()
    server.receive().respond()
    op.wait()
    x.clear()


def test_a_dropped_operation_runs_on_and_then_lets_go(pair):
    worker, server = pair
    x, y = np.arange(1 << 21), np.zeros(1 << 21, int)
    push = weakref.ref(x)
    worker.push_pull_async([x], [y])
    del x
    gc.collect()
    assert push() is not None
    request = server.receive()
    request.respond_async([np.from_dlpack(request.tensors[0]) + 1])
    del request

    def freed_by_a_later_call():
        worker.barrier()
        return push() is None

    wait_until(freed_by_a_later_call)
    assert np.array_equal(y, np.arange(1 << 21) + 1)


def test_closing_lets_go_of_dropped_operations(pair):
    worker, _ = pair
    x = bytearray(1)
    worker.push_pull_async([x])
    worker.close()
    x.clear()


def test_wait_any(pair):
    worker, server = pair
    ops = [worker.push_pull_async(tag=tag) for tag in range(3)]
    with pytest.raises(Timeout):
        pushmesh.wait_any(ops, timeout=0.01)
    server.receive(tag=2).respond()
    assert pushmesh.wait_any(ops) is ops[2]
    server.receive(tag=1).fail("no")
    assert pushmesh.wait_any(set(ops[:2])) is ops[1]
    for bad in ([], ops[0], [None], [ops[0], server.barrier_async("all")]):
        with pytest.raises(InvalidArgument):
            pushmesh.wait_any(bad)


def test_a_queue_reports_operations_as_they_end(pair):
    worker, server = pair
    queue = worker.completion_queue()
    good, bad = (worker.push_pull_async(tag=tag, queue=queue) for tag in range(2))
    assert queue.poll(0) == queue.poll(0.01) == select.select([queue], [], [], 0)[0] == []
    server.receive(tag=1).fail("no")
    assert select.select([queue], [], [], DEADLINE)[0] == [queue]
    assert queue.poll() == [bad]
    with pytest.raises(RemoteError):
        bad.wait()
    answers = server.completion_queue()
    answer = server.receive().respond_async(meta=b"yes", queue=answers)
    assert (answers.poll(), queue.poll(), good.wait().meta) == ([answer], [good], b"yes")
    for wrong in (answers, []):
        with pytest.raises(InvalidArgument, match="queue"):
            worker.push_pull_async(queue=wrong)


def test_a_queue_is_woken_and_closed(pair):
    worker, _ = pair
    queue = worker.completion_queue()
    polling = in_thread(queue.poll)
    queue.wake()
    assert polling.result(DEADLINE) == []
    op = worker.barrier_async("all", queue=queue)
    worker.close()
    assert queue.poll() == [op]
    with pytest.raises(Closed):
        queue.poll()


def test_many_threads_share_a_worker_and_a_queue(echo):
    queue = echo.completion_queue()

    def hammer(thread):
        for turn in range(100):
            x, y = np.full(turn * 50, thread), np.zeros(turn * 50, int)
            echo.push_pull_async(meta=b"%d %d" % (thread, turn), queue=queue)
            echo.push_pull([x], [y])
            assert np.array_equal(x, y)

    threads = [in_thread(hammer, thread) for thread in range(1, 5)]
    metas = []
    while len(metas) < 400:
        ops = queue.poll(DEADLINE)
        assert ops
        metas += [op.wait().meta for op in ops]
    assert len(set(metas)) == 400
    for thread in threads:
        thread.result(DEADLINE)


@pytest.mark.parametrize(
    ("scope", "members"),
    [
        ("workers", [0, 1]),
        ("servers", [2, 3]),
        ("all", [0, 1, 2, 3]),
        (None, [0, 1]),
        (None, [2, 3]),
    ],
)
def test_a_barrier_waits_for_exactly_its_members(job, scope, members):
    nodes = job(2, 2).join(Worker, Worker, Server, Server)
    *early, late = (nodes[i] for i in members)
    ops = [node.barrier_async(scope) for node in early]
    with pytest.raises(Timeout):
        ops[0].wait(0.01)
    late.barrier(scope)
    assert [op.wait() for op in ops] == [None] * len(early)


def test_bad_barriers(pair):
    worker, _ = pair
    for scope in ("servers", "everyone", 3):
        with pytest.raises(InvalidArgument):
            worker.barrier(scope)
    with pytest.raises(Timeout, match="warm-up"):
        worker.barrier("all", timeout=0.01, name="warm-up")
