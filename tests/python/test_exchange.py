"""Requests and their answers."""

import gc

import numpy as np
import pytest

import pushmesh
from pushmesh import InvalidArgument, Mismatch, Pull, Server, Timeout, Worker
from python_jobs import DEADLINE, in_thread


def test_everything_in_a_request_reaches_the_server(pair, transport):
    worker, server = pair
    top = 2**64 - 1
    y, z = np.zeros((2, 2), np.int8), np.zeros(1)
    op = worker.push_pull_async(
        {top: b"ab", np.uint64(3): b"c"}, {8: y, 7: z}, meta=b"\0hi", tag=top, priority=-4
    )
    request = server.receive()
    assert (request.worker, request.tag, request.priority) == (0, top, -4)
    assert (request.keys, request.meta, request.allow_short) == ([top, 3], b"\0hi", False)
    assert [bytes(tensor) for tensor in request.tensors] == [b"ab", b"c"]
    assert request.pulls == [Pull(8, (2, 2), "int8"), Pull(7, (1,), "float64")]
    request.respond({7: np.ones(1), 8: np.eye(2, dtype=np.int8)}, meta=bytearray(b"bye"))
    reply = op.wait()
    assert (reply.meta, reply.shapes, reply.trace) == (b"bye", [(2, 2), (1,)], None)
    assert (y.tolist(), z.tolist()) == ([[1, 0], [0, 1]], [1])
    assert worker.transport("server", 0) == server.transport("worker", 0) == transport


@pytest.mark.parametrize("nothing", [None, [], (), {}])
def test_push_only_and_pull_only(pair, nothing):
    worker, server = pair
    y = bytearray(2)
    ops = [worker.push_pull_async([b"a", b"b"], nothing), worker.push_pull_async(nothing, [y])]
    push, pull = server.receive(), server.receive()
    assert (push.keys, push.pulls, pull.tensors, pull.meta) == ([0, 1], [], [], b"")
    push.respond(nothing)
    pull.respond([b"ok"])
    assert [op.wait().shapes for op in ops] == [[], [(2,)]]
    assert y == b"ok"


def test_large_metadata_and_many_tensors(echo):
    meta = bytes(range(256)) * 4096
    pulls = np.zeros((1000, 1), np.int64)
    assert echo.push_pull(list(np.arange(1000)[:, None]), list(pulls), 0, meta).meta == meta
    assert pulls[:, 0].tolist() == list(range(1000))


def test_row_counts_change_and_replies_may_be_short(echo):
    for rows in (3, 0, 5, 1):
        y = np.full((5, 2), -1.0)
        reply = echo.push_pull({1: np.ones((rows, 2))}, {1: y}, allow_short=True)
        assert reply.shapes == [(rows, 2)]
        assert y[:, 0].tolist() == [1] * rows + [-1] * (5 - rows)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ([np.ones(7, np.float32)], ["7", "5"]),
        ([np.ones(3, np.float32)], ["3", "5"]),
        ([np.ones(5, np.int32)], ["int32", "float32"]),
        ([], ["0", "1"]),
    ],
)
def test_a_wrong_answer_fails_on_both_sides(pair, answer, words):
    worker, server = pair
    op = worker.push_pull_async([], [np.zeros(5, np.float32)])
    with pytest.raises(Mismatch) as at_server:
        server.receive().respond(answer)
    with pytest.raises(Mismatch) as at_worker:
        op.wait()
    assert all(word in str(error.value) for word in words for error in (at_server, at_worker))
    op = worker.push_pull_async()
    server.receive().respond()
    op.wait()


def test_a_refused_answer_can_be_corrected_but_not_repeated(pair):
    worker, server = pair
    y = bytearray(1)
    op = worker.push_pull_async([], {4: y})
    request = server.receive()
    for bad in ([None], {5: b"x"}):
        with pytest.raises(InvalidArgument):
            request.respond(bad)
    request.respond([b"x"])
    for again in (lambda: request.respond([b"y"]), lambda: request.fail("late")):
        with pytest.raises(InvalidArgument, match="answer"):
            again()
    op.wait()
    assert y == b"x"


@pytest.mark.parametrize(
    "bad",
    [
        *[{"server": value} for value in (1, -1, 2**32, 0.0, "0", None)],
        *[{"timeout": value} for value in (-1, float("nan"), "1")],
        *[{"tag": -1}, {"tag": 2**64}, {"priority": 2**31}, {"name": 5}, {"name": "a\0b"}],
        *[{"meta": "text"}, {"meta": 5}, {"meta": bytes((16 << 20) + 1)}],
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_bad_arguments_are_named(echo, bad):
    with pytest.raises(InvalidArgument, match=next(iter(bad))):
        echo.push_pull([b"x"], **bad)
    assert echo.push_pull(meta=b"still fine", timeout=float("inf")).meta == b"still fine"


def test_one_operation_with_several_servers(job):
    worker, *servers = job(1, 2).join(Worker, Server, Server)
    x, pulls = np.arange(3), np.zeros((2, 3), int)

    def answer(server):
        for request in server:
            scaled = np.from_dlpack(request.tensors[0]) * (server.rank + 2)
            request.respond([scaled], meta=request.meta.upper())

    loops = [in_thread(answer, server) for server in servers]
    requests = {1: ([x], [pulls[1]], b"own"), 0: ([x], [pulls[0]])}
    replies = worker.push_pull_many(requests, meta=b"shared")
    assert {rank: reply.meta for rank, reply in replies.items()} == {0: b"SHARED", 1: b"OWN"}
    assert pulls.tolist() == [[0, 2, 4], [0, 3, 6]]
    requests = {0: (x[:1], pulls[0]), 1: (x[:2], pulls[1])}
    replies = worker.push_pull_many_async(requests, allow_short=True).wait()
    assert [reply.shapes for reply in replies.values()] == [[(1,)], [(2,)]]
    for bad in ([([x], [x])], {0: x}, {0: ([x],)}, {2: ([], [])}):
        with pytest.raises(InvalidArgument):
            worker.push_pull_many(bad)
    worker.close()
    for loop in loops:
        loop.result(DEADLINE)


def test_requests_come_by_priority_then_in_order_and_can_be_chosen_by_tag(pair):
    worker, server = pair
    for tag, priority in enumerate([0, 0, 5, 0, 0]):
        worker.push_pull_async(tag=tag, priority=priority)
    assert server.receive(tag=4).tag == 4
    assert [server.receive().tag for _ in range(4)] == [2, 0, 1, 3]
    with pytest.raises(Timeout):
        server.receive(timeout=0)


def test_batches(job):
    *workers, server = job(3, 1).join(Worker, Worker, Worker, Server)

    def batch(**options):
        return [(request.worker, request.tag) for request in server.get_batch(**options)]

    for rank, tag in [(2, 7), (2, 8), (0, 8), (0, 7)]:
        workers[rank].push_pull_async(tag=tag)
    with pytest.raises(Timeout):
        batch(timeout=0.01)
    assert batch(tag=8, min_workers=2) == [(0, 8), (2, 8)]
    workers[1].push_pull_async(tag=9)
    assert batch() == [(0, 7), (1, 9), (2, 7)]
    for bad in (0, -1, 4, 1.5):
        with pytest.raises(InvalidArgument, match="min_workers"):
            batch(min_workers=bad)


def test_a_server_finishes_when_its_workers_have_closed(pair):
    worker, server = pair
    worker.close()
    assert list(server) == []
    for take in (server.receive, server.get_batch):
        with pytest.raises(pushmesh.Finished) as error:
            take()
        assert isinstance(error.value, pushmesh.Closed)


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_received_tensors_outlive_everything_else(job, size):
    nodes = job()
    futures = nodes.start(Worker), nodes.start(Server)
    worker, server = (future.result(DEADLINE) for future in futures)
    kept = []
    for turn in range(10):
        op = worker.push_pull_async([np.full(size, turn)])
        request = server.receive()
        kept.append(np.from_dlpack(request.tensors[0]))
        request.respond()
        op.wait()
    server.close()
    del futures, worker, server, request, op
    gc.collect()
    assert all((view == turn).all() for turn, view in enumerate(kept))


def test_pushes_land_side_by_side_in_a_registered_buffer(job):
    *workers, server = job(2, 1).join(Worker, Worker, Server)
    slots = np.zeros((2, 3))
    server.register_buffer(slots, workers=range(2), keys=[5, 5])
    ops = [worker.push_pull_async({5: np.full(3, worker.rank + 1.0)}) for worker in workers]
    requests = server.get_batch()
    assert slots.tolist() == [[1, 1, 1], [2, 2, 2]]
    assert np.shares_memory(np.from_dlpack(requests[1].tensors[0]), slots[1])
    with pytest.raises(InvalidArgument):
        server.unregister_buffer(slots)
    for request, op in zip(requests, ops, strict=True):
        request.respond()
        op.wait()
    server.unregister_buffer(slots)
    workers[0].push_pull_async({5: np.full(3, 9.0)})
    assert np.from_dlpack(server.receive().tensors[0]).tolist() == [9, 9, 9]
    assert slots[0].tolist() == [1, 1, 1]


def test_a_registered_buffer_is_held_for_as_long_as_it_can_be_reached(pair):
    worker, server = pair
    slot = bytearray(4)
    server.register_buffer(slot, [0], [0])
    worker.push_pull_async([b"abcd"])
    with server.receive() as request:
        (tensor,) = request.tensors
        request.respond()
    del request
    server.unregister_buffer(slot)
    with pytest.raises(BufferError):
        slot.clear()
    assert bytes(tensor) == b"abcd"
    del tensor
    slot.clear()


def test_a_push_that_does_not_fit_its_slot_fails_on_both_sides(pair):
    worker, server = pair
    server.register_buffer(bytearray(4), [0], [0])
    op = worker.push_pull_async([b"abcdefg"])
    for side in (server.receive, op.wait):
        with pytest.raises(Mismatch, match="7"):
            side()


@pytest.mark.parametrize(
    "arguments",
    [
        (b"abcd", [0], [0]),
        (np.zeros((4, 4)).T[1:], [0], [0]),
        (bytearray(4), [0], [0, 1]),
        (bytearray(4), [1], [0]),
        (bytearray(4), [0, 0], [1, 1]),
        (bytearray(3), [0, 0], [0, 1]),
        (bytearray(4), [], []),
        (bytearray(4), 0, 0),
        (bytearray(4), [0, 0], {7, 8}),
    ],
)
def test_bad_registrations(pair, arguments):
    _, server = pair
    with pytest.raises(InvalidArgument):
        server.register_buffer(*arguments)
    with pytest.raises(InvalidArgument):
        server.unregister_buffer(arguments[0])


def test_tracing_is_switched_at_run_time(echo):
    echo.set_tracing(True)
    before = pushmesh.clock_ns()
    traces = [echo.push_pull(b"x").trace, echo.push_pull_async(b"x").wait().trace]
    echo.set_tracing(False)
    assert echo.push_pull().trace is None
    for trace in traces:
        t = trace.timestamps
        # On one host the clocks agree. A sender may read its own after the receiver has.
        order = [before, trace.called, t[0], *t[2:5], *t[6:], trace.returned, pushmesh.clock_ns()]
        assert order == sorted(order)
        assert (t[0] <= t[1] <= t[7], t[4] <= t[5]) == (True, True)
        assert list(trace.stages) == [
            *["python_req", "req_send", "req_recv", "process"],
            *["rsp_send", "rsp_recv", "python_rsp", "net_cost"],
        ]
        assert sum(trace.stages.values()) == trace.returned - trace.called
