"""Dispatching rows to experts, while every server lives."""

import asyncio
import gc
import sys
import threading
import weakref
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch

import pushmesh
from pushmesh import InvalidArgument, Server, Worker
from pushmesh.experts import Dispatcher, serve
from python_experts import check, expected, experts_of, knowing, routed, served_here
from python_jobs import DEADLINE, in_thread, run, wait_until

TWO_COPIES = [experts_of([n for n in range(6) if n % 3 != rank]) for rank in range(3)]


@pytest.fixture
def dispatcher(plain_job):
    with served_here(plain_job, *TWO_COPIES) as dispatcher:
        yield dispatcher


@pytest.fixture
def gated(plain_job):
    """A dispatcher, and an event for which expert 0 waits. Expert 1 is on another server."""
    gate = threading.Event()

    def slow(rows):
        gate.wait(DEADLINE)
        return rows

    with served_here(plain_job, {(0, 0): slow}, {(0, 1): np.negative}) as dispatcher:
        yield dispatcher, gate
        gate.set()


def to_expert(number):
    return np.ones((1, 2)), [[number]], [[2]]


def test_outputs_are_weighted_and_summed_in_the_routers_order(job):
    with served_here(job, *TWO_COPIES) as dispatcher:
        assert dispatcher.placement == dict(enumerate(map(frozenset, TWO_COPIES)))
        shapes = [(1, 1, 1), (1, 6, 8), (7, 2, 3), (600, 3, 512), (0, 3, 8), (4, 0, 8), (4, 2, 0)]
        works = [(*routed(n, k, width=width), n % 2) for n, k, width in shapes]
        calls = [dispatcher.dispatch_async(*work) for work in works]
        for call, work in zip(calls, works, strict=True):
            check(call, *work)
            assert call.done()
            assert call.wait() is call.wait()


def test_strided_rows_and_an_expert_that_is_chosen_twice(dispatcher):
    rows, _, weights = routed(2)
    work = rows[::-1, ::2], np.array([[1, 1, 4], [5, 0, 5]], np.uint8), weights
    check(dispatcher.dispatch_async(*work), *work)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_arguments_may_be_overwritten_before_they_are_sent(plain_job, convert):
    worker, server = plain_job().join(Worker, Server)
    work = routed(k=1)
    call = Dispatcher(worker).dispatch_async(*map(convert, work))
    for array in work:
        array.fill(0)
    in_thread(serve, server, experts_of(range(6)))
    with worker:
        assert call.wait(DEADLINE).tolist() == expected(*routed(k=1)).tolist()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_every_kind_of_rows_on_either_kind_of_server(plain_job, framework):
    scale = torch.ones((), requires_grad=True) if framework == "torch" else 1
    experts = {(0, 0): lambda rows: rows * scale, (0, 1): lambda rows: -rows}
    rows, choices, weights = [[1, 2], [3, 4], [5, 6]], [[0, 1]] * 3, [[0.75, 0.25]] * 3
    arrays = [np.array(rows, t) for t in (np.float16, np.float32, np.float64, ml_dtypes.bfloat16)]
    dtypes = torch.float16, torch.float32, torch.float64, torch.bfloat16
    tensors = [torch.tensor(rows, dtype=dtype, requires_grad=True) for dtype in dtypes]
    with served_here(plain_job, experts, framework=framework) as dispatcher:
        results = [dispatcher.dispatch(x, choices, np.array(weights, x.dtype)) for x in arrays]
        for x in tensors:
            shares = torch.tensor(weights, dtype=x.dtype, requires_grad=True)
            results.append(dispatcher.dispatch(x, torch.tensor(choices), shares))
    for x, y in zip(arrays + tensors, results, strict=True):
        assert (type(y), y.dtype, y.tolist()) == (type(x), x.dtype, [[0.5, 1], [1.5, 2], [2.5, 3]])
        assert not getattr(y, "requires_grad", False)


def test_torch_gives_the_same_bits_for_any_placement(plain_job):
    rows, choices, weights = map(torch.from_numpy, routed(40))
    results = []
    for placement in ([experts_of(range(6))], TWO_COPIES):
        with served_here(plain_job, *placement, framework="torch") as dispatcher:
            results += [dispatcher.dispatch(rows.bfloat16(), choices, weights) for _ in range(3)]
    assert all(torch.equal(result, results[0]) for result in results)
    reference = torch.from_numpy(expected(*routed(40)))
    torch.testing.assert_close(results[0], reference.bfloat16())


def test_a_server_gets_each_row_that_it_needs_once(plain_job):
    pushed = []

    class Spy(Server):
        def receive(self):
            request = super().receive()
            pushed.extend(np.asarray(tensor)[:, 0].tolist() for tensor in request.tensors)
            return request

    job = plain_job(1, 2)
    spy, other = job.start(Spy, rank=0), job.start(Server, rank=1)
    with job.join(Worker) as worker, spy.result(DEADLINE), other.result(DEADLINE):
        in_thread(serve, spy.result(), experts_of([0, 1]))
        in_thread(serve, other.result(), experts_of([2, 3]))
        work = np.arange(3.0)[:, None], np.array([[0, 1], [2, 3], [3, 1]]), np.ones((3, 2))
        assert check(knowing(worker, 2).dispatch_async(*work), *work) == (0, 1)
    assert pushed == [[0, 2]]


def test_copies_take_turns(plain_job):
    with served_here(plain_job, *[experts_of([0])] * 3) as dispatcher:
        work = routed(k=1, experts=1)
        used = Counter(check(dispatcher.dispatch_async(*work), *work) for _ in range(9))
    assert used == {(0,): 3, (1,): 3, (2,): 3}


def test_a_busy_copy_is_passed_over(plain_job):
    gate = threading.Event()
    busy = experts_of([0]) | {(0, 1): lambda rows: gate.wait(DEADLINE) and rows}
    with served_here(plain_job, busy, experts_of([0])) as dispatcher:
        slow, work = dispatcher.dispatch_async(*to_expert(1)), routed(k=1, experts=1)
        assert {check(dispatcher.dispatch_async(*work), *work) for _ in range(4)} == {(1,)}
        gate.set()
        assert slow.wait(DEADLINE).tolist() == [[2, 2]]


def test_racing_copies_give_the_same_bits_and_run_an_expert_twice_at_most(plain_job):
    runs = []

    def noting(key, function):
        return lambda rows: runs.append((key, rows.tobytes())) or function(rows)

    experts = {key: noting(key, function) for key, function in experts_of(range(6)).items()}
    with served_here(plain_job, experts, experts, experts) as patient:
        for seed in range(20):
            work, hasty = routed(seed=seed), knowing(patient._worker, 3, hedge_after=0)
            check(hasty.dispatch_async(*work), *work)
    assert max(Counter(runs).values()) <= 2


def test_calls_overtake_time_out_and_are_cancelled(gated):
    dispatcher, gate = gated
    slow, doomed, quick = (dispatcher.dispatch_async(*to_expert(n)) for n in (0, 0, 1))
    assert dispatcher.wait_any([slow, doomed, quick], DEADLINE) is quick
    with pytest.raises(pushmesh.Timeout, match=r"0\.01 s"):
        slow.wait(0.01)
    with pytest.raises(pushmesh.Timeout):
        dispatcher.dispatch(*to_expert(0), timeout=0)
    assert not slow.done()
    doomed.cancel()
    quick.cancel()
    gate.set()
    with pytest.raises(pushmesh.Cancelled):
        doomed.wait()
    assert [call.wait(DEADLINE).tolist() for call in (slow, quick)] == [[[2, 2]], [[-2, -2]]]


def test_asyncio(gated):
    dispatcher, gate = gated

    async def main():
        slow, doomed = (dispatcher.dispatch_async(*to_expert(0)) for _ in range(2))
        waiting = asyncio.ensure_future(slow)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(doomed, 0.01)
        with pytest.raises(pushmesh.Cancelled):
            doomed.wait(0)
        assert (await dispatcher.dispatch_async(*to_expert(1))).tolist() == [[-2, -2]]
        gate.set()
        assert (await waiting).tolist() == [[2, 2]]

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


def test_threads_share_a_dispatcher(dispatcher):
    def ask(seed):
        work = routed(seed=seed)
        for _ in range(30):
            check(dispatcher.dispatch_async(*work), *work)

    for thread in [in_thread(ask, seed) for seed in range(4)]:
        thread.result(DEADLINE)


def test_dropped_calls_and_dispatchers_keep_nothing(plain_job):
    worker, server = plain_job().join(Worker, Server)
    in_thread(serve, server, experts_of(range(6)))
    gc.disable()
    try:
        dispatcher, work = Dispatcher(worker), routed()
        rows = weakref.ref(dispatcher.dispatch_async(*work)._batch._rows)
        wait_until(lambda: dispatcher.dispatch(*work).any() and rows() is None)
        dispatcher = weakref.ref(dispatcher)
        assert dispatcher() is None
    finally:
        gc.enable()
        worker.close()


def test_a_dropped_call_does_not_wait_for_a_server(dispatcher):
    rows = weakref.ref(dispatcher.dispatch_async(*to_expert(99))._batch._rows)
    check(dispatcher.dispatch_async(*routed()), *routed())
    assert rows() is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: 1 / 0, "ZeroDivisionError"),
        (lambda rows: rows[0], r"must return float64 of shape \(1, 2\).* shape \(2,\)"),
        (lambda rows: rows.astype(np.float32), "not float32"),
        (lambda rows: None, "not NoneType"),
    ],
)
def test_a_faulty_expert_fails_only_its_calls(plain_job, caplog, function, message):
    experts = {(0, 0): function, (0, 1): function, (0, 2): np.negative}
    with served_here(plain_job, experts, {(0, 0): function, (0, 1): np.negative}) as dispatcher:
        with pytest.raises(pushmesh.RemoteError, match=f"(?s){message}.*in expert 0 of layer 0"):
            dispatcher.dispatch(*to_expert(0))
        for number in (1, 1, 2):
            assert dispatcher.dispatch(*to_expert(number)).tolist() == [[-2, -2]]
    assert "in expert 1 of layer 0" in caplog.text


def test_a_call_that_finds_no_memory_fails_alone(dispatcher, monkeypatch):
    def empty(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("pushmesh.experts._frameworks.NumPy.empty", empty)
        starved = dispatcher.dispatch_async(*routed())
    check(dispatcher.dispatch_async(*routed()), *routed())
    with pytest.raises(MemoryError):
        starved.wait(DEADLINE)


def test_bad_calls_are_refused(dispatcher):
    rows, choices, weights = routed()
    for work, message in [
        ((rows.tolist(), choices, weights), "NumPy array or a torch tensor, not list"),
        ((rows.astype(int), choices, weights), "floating dtype, not int64"),
        ((torch.ones(16, 8, dtype=torch.int8), choices, weights), "floating dtype"),
        ((rows[0], choices, weights), r"not \(8,\), \(16, 3\) and \(16, 3\)"),
        ((rows[1:], choices, weights), "must have the shapes"),
        ((rows, choices, weights[:, :1]), "must have the shapes"),
        ((rows, weights, weights), "experts must be integers"),
        ((rows, choices - 1, weights), "one is -1"),
        ((rows, choices, "heavy"), "real numbers"),
        ((rows, choices, np.full(weights.shape, None)), "real numbers"),
        ((rows, choices, weights * 1j), "real numbers"),
        ((rows.astype(np.longdouble), choices, weights), "at most 64 bits"),
        ((rows, choices, weights, 0.5), "layer must be"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            dispatcher.dispatch(*work)
    with pytest.raises(InvalidArgument, match="calls of this dispatcher"):
        dispatcher.wait_any([])
    check(dispatcher.dispatch_async(rows, choices, weights), rows, choices, weights)


def test_bad_servers_are_refused_and_other_requests_failed(plain_job):
    worker, server = plain_job().join(Worker, Server)
    for call, message in [
        (lambda: Dispatcher(server), "needs a Worker"),
        (lambda: Dispatcher(worker, server_timeout=-1), "server_timeout must be"),
        (lambda: Dispatcher(worker, hedge_after="soon"), "hedge_after must be"),
        (lambda: serve(worker, {}), "needs a Server"),
        (lambda: serve(server, [abs]), "must be a dict"),
        (lambda: serve(server, {3: abs}), r"3 is not \(layer, expert\)"),
        (lambda: serve(server, {(0, 3): None}), "must be a function"),
        (lambda: serve(server, {}, framework="jax"), "'jax'"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    in_thread(serve, server, {})
    with worker, pytest.raises(pushmesh.RemoteError, match="answers only"):
        worker.push_pull()


def test_closing_the_worker_ends_its_calls(plain_job):
    worker, _ = plain_job().join(Worker, Server)
    dispatcher = Dispatcher(worker)
    waiting = in_thread(dispatcher.dispatch_async(*routed()).wait)
    worker.close()
    with pytest.raises(pushmesh.Closed):
        waiting.result(DEADLINE)
    with pytest.raises(pushmesh.Closed):
        dispatcher.dispatch(*routed())


def test_it_does_not_load_torch():
    code = "import sys, pushmesh.experts; print(*sys.modules)"
    assert "torch" not in run(sys.executable, "-c", code).split()
