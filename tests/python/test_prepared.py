"""Prepared operations, and the server's call that answers and receives."""

import asyncio
import contextlib
import gc
import signal
import threading
import weakref

import numpy as np
import pytest
import torch

import pushmesh
from pushmesh import (
    Cancelled,
    Closed,
    Finished,
    InvalidArgument,
    Mismatch,
    RemoteError,
    Server,
    Timeout,
    Worker,
)
from python_jobs import DEADLINE, in_thread, wait_until
from python_teams import WORKERS, on_every_worker


@pytest.fixture
def pair(plain_job):
    return plain_job().join(Worker, Server)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("width", [2, 100_000])
def test_each_start_moves_the_values_and_rows_of_its_time(echo, library, width):
    x, y = library.zeros((4, 2 * width))[:, ::2], library.zeros((4, width))
    exchange = echo.prepare_push_pull({7: x}, [y], meta=b"layer 3", allow_short=True)
    replies = []
    for turn, (rows, filled) in enumerate([(None, 4), (2, 2), ([1, 3], 1), (0, 0), (None, 4)], 1):
        x[:], y[:] = turn, 0
        replies.append((exchange.run(rows) if turn % 2 else exchange.start(rows).wait(), filled))
        assert (y[:filled] == turn).all()
        assert not y[filled:].any()
    exchange.close()
    for reply, filled in replies:
        assert (reply.shapes, reply.meta) == ([(filled, width)], b"layer 3")


def test_rows_may_be_any_integers_and_bad_ones_send_nothing(echo):
    pushes, pulls = [np.ones(3) for _ in range(5)], [np.zeros(3) for _ in range(5)]
    exchange = echo.prepare_push_pull_many({0: (pushes, pulls)})
    for rows in (4, -1, [1, 2], 1.5, "2", [0.5] * 10, 2**70):
        for start in (exchange.run, exchange.start):
            with pytest.raises(InvalidArgument, match="rows"):
                start(rows)
    with pytest.raises(InvalidArgument, match="not been started"):
        exchange.wait()
    assert exchange.run(np.int32(2))[0].shapes == [(2,)] * 5
    assert exchange.run(np.arange(10) % 5 // 2)[0].shapes == [(0,), (0,), (1,), (1,), (2,)]


def test_each_start_has_its_own_trace(pair):
    worker, server = pair
    exchange = worker.prepare_push_pull()
    worker.set_tracing(True)
    for _ in range(2):
        before = pushmesh.clock_ns()
        exchange.start()
        server.receive().respond()
        trace = exchange.wait().trace
        assert before <= trace.called <= trace.timestamps[0] <= trace.timestamps[7]
        assert trace.timestamps[7] <= trace.returned


@on_every_worker
def test_collectives_give_what_ordinary_calls_do(worker):
    calls = {
        "allreduce": {"op": "max"},
        "reduce": {"root": 1},
        "reduce_scatter": {},
        "broadcast": {"root": 2},
        "allgather": {},
        "gather": {"root": 1},
        "scatter": {"out": np.zeros((2, 2))},
        "alltoall": {"splits": [1, 2, 3]},
    }
    for name, keywords in calls.items():
        x = np.zeros((6, 2))
        prepared = getattr(worker, f"prepare_{name}")(x, **keywords)
        for turn in range(2):
            x[:] = values = np.arange(12.0).reshape(6, 2) + 100 * worker.rank + turn
            expected = np.asarray(getattr(worker, name)(values, **keywords)).tolist()
            keywords.get("out", values)[:] = -1
            assert np.asarray(prepared.run()).tolist() == expected, name


@on_every_worker
def test_all_members_give_the_same_rows_though_only_the_root_has_both_tensors(worker):
    one, whole = np.full(4, worker.rank + 1), np.zeros(4 * WORKERS, int)
    worker.prepare_gather(one, 1, out=whole).run([2, 2 * WORKERS])
    one[:] = 0
    worker.prepare_scatter(whole, root=1, out=one).run([2 * WORKERS, 2])
    assert one.tolist() == [worker.rank + 1] * 2 + [0, 0]
    total = np.full(4, -1)
    worker.prepare_reduce(one, 1, out=total).run([1, 1])
    assert total.tolist() == [sum(range(WORKERS + 1)) if worker.rank == 1 else -1, -1, -1, -1]


def test_a_run_that_was_refused_leaves_nothing_to_wait_for(pair):
    worker, _ = pair
    total = worker.prepare_allreduce(np.ones(2))
    worker.close()
    with pytest.raises(Closed):
        total.run()
    with pytest.raises(InvalidArgument, match="has not been started"):
        total.wait()


@on_every_worker
def test_a_new_result_outlasts_later_starts_with_other_splits(worker):
    x = np.full(6, worker.rank)
    with worker.prepare_alltoall(x, [2, 2, 2], return_splits=True) as alltoall:
        results = [alltoall.run(), alltoall.run([3, 1, 1, 1]), alltoall.run()]
    for (result, splits), rows in zip(results, (2, 1, 2), strict=True):
        assert np.asarray(result).tolist() == np.repeat(range(WORKERS), rows).tolist()
        assert splits == [rows] * WORKERS


@on_every_worker
def test_send_and_recv_round_a_ring(worker):
    x, y, before = np.zeros(3), np.zeros(3), (worker.rank - 1) % WORKERS
    send = worker.prepare_send(x, (worker.rank + 1) % WORKERS, tag=5)
    recv = worker.prepare_recv(y, before, tag=5, allow_short=True)
    for rows in (1, 3):
        x[:] = worker.rank + rows
        send.start(rows)
        assert recv.run() == (before, rows)
        assert (y[:rows] == before + rows).all()
        send.wait()


def test_arguments_are_refused_as_by_the_ordinary_call(pair):
    worker, _ = pair
    for arguments in ({"pull": [b"read-only"]}, {"server": 3}, {"meta": "text"}, {"timeout": -1}):
        with pytest.raises(InvalidArgument) as ordinary:
            worker.push_pull(**arguments)
        with pytest.raises(InvalidArgument) as prepared:
            worker.prepare_push_pull(**arguments)
        assert str(prepared.value) == str(ordinary.value)


def test_it_can_be_started_after_every_kind_of_failure(pair):
    worker, server = pair
    y = bytearray(1)
    exchange = worker.prepare_push_pull([], [y]).start()
    for start in (exchange.start, exchange.run):
        with pytest.raises(InvalidArgument, match="started already"):
            start()
    with pytest.raises(Timeout):
        exchange.wait(0)
    server.receive().fail("no such layer")
    with pytest.raises(RemoteError, match="no such layer"):
        exchange.wait()

    exchange.start()
    late = server.receive()
    exchange.cancel()
    with pytest.raises(Cancelled):
        exchange.wait()
    late.respond([b"l"])

    exchange.start()
    server.receive().respond([b"x"])
    assert (exchange.wait().shapes, exchange.done(), y) == ([(1,)], True, b"x")


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_the_timeout_is_for_each_start(pair, timeout):
    exchange = pair[0].prepare_push_pull(timeout=timeout, name="layer 3")
    for _ in range(2):
        with pytest.raises(Timeout, match="layer 3"):
            exchange.run()
        assert exchange.done()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (torch.ones, lambda x: x.resize_(10**6)),
        (torch.ones, lambda x: x.resize_(2)),
        (torch.ones, lambda x: x.set_(torch.ones(4))),
        (torch.ones, lambda x: setattr(x, "data", torch.ones(4))),
        (torch.ones, lambda x: x.untyped_storage().resize_(0)),
        (lambda n: torch.ones(8)[n:], lambda x: x._base.resize_(10**6)),
        (np.ones, lambda x: x.resize(10**6, refcheck=False)),
        (np.ones, lambda x: x.resize(2, refcheck=False)),
    ],
)
def test_a_tensor_that_has_lost_its_memory_is_refused(make, change):
    x = make(4)
    with Worker() as worker:
        allreduce = worker.prepare_allreduce(x)
        assert allreduce.run() is x
        change(x)
        for start in (allreduce.run, allreduce.start):
            with pytest.raises(InvalidArgument, match=r"shape \(4,\) has been resized"):
                start()


def test_a_tensor_that_would_be_copied_once_is_refused(pair):
    for x in (np.ones(2, ">f4"), torch.ones(2, dtype=torch.cfloat).conj()):
        with pytest.raises(InvalidArgument, match="cannot be prepared"):
            pair[0].prepare_push_pull([x])


@pytest.mark.parametrize("ending", ["closed", "dropped", "dropped in flight"])
def test_it_holds_its_tensors_for_as_long_as_it_needs_them(pair, ending):
    worker, server = pair
    y = np.zeros(2)
    exchange, alive = worker.prepare_push_pull([], [y]), weakref.ref(y)
    del y
    exchange.start()
    server.receive().respond([np.ones(2)])
    reply = exchange.wait()
    assert alive().tolist() == [1, 1]
    if ending == "closed":
        exchange.start().close()
        exchange.close()
        assert exchange.done()
        for call in (exchange.run, exchange.start, exchange.wait, lambda: exchange.paths):
            with pytest.raises(Closed, match="prepared operation is closed"):
                call()
    elif ending == "dropped":
        del exchange
    else:
        exchange.start()
        del exchange
        gc.collect()
        assert alive() is not None
        server.receive().respond([np.ones(2)])
        worker.close()
    assert (alive(), reply.shapes) == (None, [(2,)])


def test_a_send_that_was_only_started_is_finished_before_closing(plain_job, monkeypatch):
    monkeypatch.setattr(pushmesh._delivery, "LINGER_SECONDS", DEADLINE)
    sender, receiver = plain_job(2, 0).join(Worker, Worker)
    y = np.zeros(100_000)
    sender.prepare_send(np.ones_like(y), 1).start()
    closing = in_thread(sender.close)
    receiver.recv(y)
    closing.result(DEADLINE)
    assert y.all()


def test_it_is_an_op_for_wait_any_callbacks_and_asyncio(pair):
    worker, server = pair
    first, second = worker.prepare_push_pull(tag=1), worker.prepare_push_pull(tag=2)
    ended = threading.Event()
    first.start().add_done_callback(lambda _: ended.set())
    second.start()
    server.receive(tag=2).respond()
    assert pushmesh.wait_any([first, second], DEADLINE) is second
    server.receive(tag=1).respond()
    assert ended.wait(DEADLINE)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(second.start(), 0.01)
        first.start()
        asyncio.get_running_loop().call_soon(lambda: server.receive(tag=1).respond(meta=b"again"))
        return await first

    assert asyncio.run(main()).meta == b"again"
    assert second.done()


@pytest.mark.parametrize(("end", "error"), [("cancel", Cancelled), ("close", (Cancelled, Closed))])
def test_another_thread_can_end_a_run_but_not_start_one(pair, end, error):
    worker, server = pair
    exchange = worker.prepare_push_pull()
    running = in_thread(exchange.run)
    with server.receive():
        assert not exchange.done()
        with pytest.raises(InvalidArgument, match="started already"):
            exchange.run()
        getattr(exchange, end)()
        with pytest.raises(error):
            running.result(DEADLINE)


def test_threads_that_watch_a_running_loop_see_only_whole_results(echo):
    exchange = echo.prepare_push_pull([b"x"], [bytearray(1)], meta=b"whole")
    exchange.run()
    stop, seen = threading.Event(), set()

    def watch(look):
        while not stop.is_set():
            seen.add(look())

    looks = lambda: exchange.wait().meta, lambda: pushmesh.wait_any([exchange]).paths
    watchers = [in_thread(watch, look) for look in looks]
    try:
        wait_until(lambda: len(seen) == 2)
        assert {exchange.run().meta for _ in range(30)} == {b"whole"}
    finally:
        stop.set()
    for watcher in watchers:
        watcher.result(DEADLINE)
    assert seen == {b"whole", frozenset()}


def test_ctrl_c_cancels_a_run_and_a_forked_child_cannot_start_one(plain_job):
    job = plain_job()
    program = job.run("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        with pushmesh.Worker() as worker:
            exchange = worker.prepare_push_pull()
            try:
                exchange.run()
            except KeyboardInterrupt:
                print("interrupted", exchange.done())
            running = threading.Thread(target=lambda: print("got", exchange.run().meta))
            running.start()
            input()
            if os.fork() == 0:
                try:
                    exchange.run()
                except pushmesh.Closed:
                    exchange.close()
                    print("refused in the child")
                os._exit(0)
            os.wait()
            running.join()
    """)
    server = job.join(Server)
    with server.receive(DEADLINE):
        program.signal(signal.SIGINT)
        program.expect("interrupted True")
    request = server.receive(DEADLINE)
    program.proceed()
    program.expect("refused in the child")
    request.respond(meta=b"late")
    assert "got b'late'" in program.finish()


@pytest.mark.parametrize("size", [8, 4 << 20])
@pytest.mark.parametrize("keep", [False, True], ids=["unread", "kept"])
def test_a_server_answers_and_receives_until_the_workers_have_left(job, size, keep):
    worker, server = job().join(Worker, Server)
    kept = []

    def serve():
        request = server.receive()
        while True:
            if keep:
                kept.append(np.from_dlpack(request.tensors[0]))
            answer = {9: np.full(size, request.tag, np.uint8)}
            request = server.respond_and_receive(request, answer, request.meta)

    serving = in_thread(serve)
    y = np.zeros(size, np.uint8)
    for turn in (1, 2, 3):
        reply = worker.push_pull([np.full_like(y, turn)], {9: y}, meta=bytes(turn), tag=10 * turn)
        assert (y == 10 * turn).all()
        assert reply.meta == bytes(turn)
    worker.close()
    with pytest.raises(Finished):
        serving.result(DEADLINE)
    assert [(x.min(), x.max()) for x in kept] == [(1, 1), (2, 2), (3, 3)] * keep


@pytest.mark.parametrize("keep", [False, True], ids=["unread", "kept"])
def test_a_request_is_spent_once_its_answer_is_accepted(pair, keep):
    worker, server = pair
    y = bytearray(1)
    op = worker.push_pull_async([b"p"], [y])
    other = worker.push_pull_async([], [bytearray(1)], tag=1)
    request = server.receive()
    pushes = request.tensors if keep else []
    for bad in ({"meta": "text"}, {"meta": bytes(1 << 26)}, {"timeout": -1}, {"tag": -1}):
        with pytest.raises(InvalidArgument):
            server.respond_and_receive(request, [b"x"], **bad)
    with pytest.raises(InvalidArgument, match="this server has received"):
        server.respond_and_receive(None)
    with pytest.raises(Timeout, match=r"tag 2 .* 0\.01 s"):
        server.respond_and_receive(request, [b"x"], tag=2, timeout=0.01)
    op.wait()
    assert y == b"x"
    assert [bytes(push) for push in pushes] == [b"p"] * keep
    for name in ("tag", "tensors", "keys"):
        with pytest.raises(InvalidArgument, match="cannot be used any more"):
            getattr(request, name)
    with pytest.raises(InvalidArgument, match="cannot be used any more"):
        server.respond_and_receive(request, [b"x"])
    assert "spent" in repr(request)

    with pytest.raises(Mismatch):
        server.respond_and_receive(server.receive(), [b"too long"])
    with pytest.raises(Mismatch):
        other.wait()


def test_the_next_request_fails_if_it_is_dropped(pair):
    worker, server = pair
    first, second = worker.push_pull_async(), worker.push_pull_async()
    server.respond_and_receive(server.receive())
    first.wait()
    with pytest.raises(RemoteError):
        second.wait()


def test_ctrl_c_ends_the_wait_for_the_next_request(plain_job):
    job = plain_job()
    program = job.run("""
        with pushmesh.Server() as server:
            try:
                server.respond_and_receive(server.receive(), meta=b"answered")
            except KeyboardInterrupt:
                print("interrupted")
    """)
    with contextlib.closing(job.join(Worker)) as worker:
        assert worker.push_pull().meta == b"answered"
        program.signal(signal.SIGINT)
        assert "interrupted" in program.finish()
