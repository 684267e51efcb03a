"""Dispatching rows to experts, while their servers' processes come and go."""

import asyncio
import signal

import numpy as np
import pytest

import pushmesh
from pushmesh import Server, Worker
from pushmesh.experts import Dispatcher
from python_experts import check, expected, knowing, routed, start_server
from python_jobs import DEADLINE, FATES, doomed_job, freeze, in_thread, wait_until

ALL = range(6)


def wait_until_vacant(worker, rank):
    while rank in (live := worker.server_ranks):
        worker.watch_servers(live, timeout=DEADLINE)


@FATES
def test_calls_in_flight_go_to_the_other_copy(job, fate):
    job = doomed_job(job, fate, 1, 3, elastic=True)
    doomed = start_server(job, 0, ALL, stall=True)
    others = start_server(job, 1, range(3)), start_server(job, 2, range(3, 6))
    with job.join(Worker) as worker:
        dispatcher = knowing(worker, 3)
        works = [routed(200, width=256, seed=seed) for seed in range(4)]
        calls = [dispatcher.dispatch_async(*work) for work in works]
        doomed.expect("busy")
        doomed.signal(fate)
        for call, work in zip(calls, works, strict=True):
            assert check(call, *work) == (1, 2)
        assert list(dispatcher.placement) == [1, 2]
    assert all(other.process.poll() is None for other in others)


def test_a_late_server_is_overtaken_and_avoided_until_it_answers(job):
    job = job(1, 2, peer_timeout=10 * DEADLINE)
    late, _ = start_server(job, 0, ALL), start_server(job, 1, ALL)
    with job.join(Worker) as worker:
        dispatcher = knowing(worker, 2, hedge_after=0.01)
        freeze(late)
        works = [routed(200, width=256, seed=seed) for seed in range(5)]
        for work in works:
            call = dispatcher.dispatch_async(*work)
            assert check(call, *work) == (1,)
        assert worker.server_ranks == (0, 1)
        late.signal(signal.SIGCONT)
        wait_until(lambda: 0 in check(dispatcher.dispatch_async(*works[0]), *works[0]))
        check(call, *work)


def test_a_late_server_still_counts_if_the_other_copy_dies(plain_job):
    job, work = plain_job(1, 2), routed(k=1, experts=1)
    late, doomed = (start_server(job, rank, ALL, stall=True) for rank in range(2))
    with job.join(Worker) as worker:
        call = knowing(worker, 2, hedge_after=0, server_timeout=0).dispatch_async(*work)
        assert not call.done()
        late.expect("busy")
        doomed.expect("busy")
        doomed.close()
        wait_until_vacant(worker, 1)
        assert not call.done()
        late.proceed()
        assert check(call, *work) == (0,)


def test_a_late_request_is_hedged_again_if_the_second_copy_dies(plain_job):
    job, work = plain_job(1, 3, timeout=10 * DEADLINE), routed(k=1, experts=1)
    late, doomed = (start_server(job, rank, ALL, stall=True) for rank in range(2))
    start_server(job, 2, ALL)
    with job.join(Worker) as worker:
        call = knowing(worker, 3, hedge_after=0).dispatch_async(*work)
        assert not call.done()
        late.expect("busy")
        doomed.expect("busy")
        doomed.close()
        assert check(call, *work) == (2,)


def test_a_cancellation_that_waits_for_a_frozen_server_holds_up_no_other_call(
    plain_job, monkeypatch
):
    job = plain_job(1, 2, transport="shm", peer_timeout=10 * DEADLINE, cancel_timeout=10 * DEADLINE)
    frozen, _ = start_server(job, 0, [1], stall=True), start_server(job, 1, [0])
    rows, choices, weights = work = routed(k=1, experts=1, width=1 << 14)
    with job.join(Worker) as worker:
        # A server writes into such memory by itself, as it does into any over RDMA.
        monkeypatch.setattr(
            "pushmesh.experts._frameworks.NumPy.empty",
            lambda _, like, n: np.asarray(worker.alloc((n, like.shape[1]), like.dtype)),
        )
        dispatcher = knowing(worker, 2)
        doomed = dispatcher.dispatch_async(rows, choices + 1, weights)
        frozen.expect("busy")
        freeze(frozen)
        cancelling = in_thread(doomed.cancel)
        try:
            with pytest.raises(pushmesh.Cancelled):
                in_thread(doomed.wait).result(DEADLINE)
            assert check(dispatcher.dispatch_async(*work), *work) == (1,)
            assert not cancelling.done()
        finally:
            frozen.close()
        cancelling.result(DEADLINE)


def test_a_job_that_is_not_elastic_fails_over_too(plain_job):
    job, work = plain_job(1, 2), routed()
    doomed, other = start_server(job, 0, ALL, stall=True), start_server(job, 1, ALL)
    with job.join(Worker) as worker:
        call = knowing(worker, 2).dispatch_async(*work)
        doomed.expect("busy")
        doomed.signal(signal.SIGKILL)
        assert check(call, *work) == (1,)
    other.finish()


def test_a_draining_server_answers_what_it_has_and_gets_no_more(job):
    job, work = job(1, 2, elastic=True), routed()
    leaver, _ = start_server(job, 0, ALL, stall=True), start_server(job, 1, ALL)
    with job.join(Worker) as worker:
        dispatcher = knowing(worker, 2)
        earlier = dispatcher.dispatch_async(*work)
        leaver.expect("busy")
        leaver.wait_asleep()  # Python would not see a signal that came just before its read.
        leaver.signal(signal.SIGTERM)
        wait_until_vacant(worker, 0)
        later = dispatcher.dispatch_async(*work)
        leaver.proceed()
        assert check(earlier, *work) == (0, 1)
        assert check(later, *work) == (1,)
        assert leaver.finish() == "busy\n"


def test_an_added_server_is_used(job):
    job, work = job(1, 1, max_servers=2), routed()
    start_server(job, 0, ALL)
    with job.join(Worker) as worker:
        dispatcher = knowing(worker, 1)
        assert check(dispatcher.dispatch_async(*work), *work) == (0,)
        start_server(job, 1, ALL)
        wait_until(lambda: check(dispatcher.dispatch_async(*work), *work) == (0, 1))


def test_a_call_waits_for_a_replacement(plain_job):
    job, work = plain_job(1, 1, elastic=True), routed()
    doomed = start_server(job, 0, ALL, stall=True)

    async def replace(call):
        waiting = asyncio.ensure_future(call)
        await asyncio.to_thread(wait_until_vacant, worker, 0)
        assert not call.done()
        start_server(job, 0, ALL)
        return await asyncio.wait_for(waiting, DEADLINE)

    with job.join(Worker) as worker:
        call = knowing(worker, 1, server_timeout=None).dispatch_async(*work)
        doomed.expect("busy")
        doomed.close()
        assert (asyncio.run(replace(call)) == expected(*work)).all()


def test_a_replacement_with_other_experts_comes_between_two_calls(plain_job):
    job = plain_job(1, 2, elastic=True)
    doomed, _ = start_server(job, 0, range(3)), start_server(job, 1, range(3))
    with job.join(Worker) as worker:
        dispatcher, first = knowing(worker, 2), worker.server_incarnation(0)
        doomed.close()
        replacement = start_server(job, 0, range(3, 6))
        wait_until(lambda: worker.server_incarnation(0) not in (None, first))
        for work, servers in (routed(experts=3), (1,)), (routed(), (0, 1)):
            assert check(dispatcher.dispatch_async(*work), *work) == servers
    assert "lacks" not in replacement.output


def test_an_expert_with_no_live_server_is_named(plain_job):
    job = plain_job(1, 3, elastic=True)
    doomed, _ = start_server(job, 0, range(2, 6), stall=True), start_server(job, 1, range(4))
    worker, _ = job.start(Worker), job.enter_context(job.start(Server, rank=2).result(DEADLINE))
    with worker.result(DEADLINE) as worker:
        dispatcher = knowing(worker, 2, server_timeout=0.05)
        call = dispatcher.dispatch_async(*routed())
        doomed.expect("busy")
        doomed.close()
        message = r"experts 4, 5 of layer 0.* 0\.05 s.* are \[1, 2\], of which \[2\] have yet"
        with pytest.raises(pushmesh.PeerLost, match=message) as raised:
            call.wait(DEADLINE)
        assert (raised.value.role, raised.value.rank) == ("server", 0)
        work = routed(experts=4)
        assert check(dispatcher.dispatch_async(*work), *work) == (1,)


def test_a_server_outlives_a_worker_whose_rows_it_has(plain_job):
    job, work = plain_job(2, 1), routed()
    server = start_server(job, 0, ALL, stall=True)
    doomed = job.run(
        """
        import numpy as np
        from pushmesh.experts import Dispatcher
        Dispatcher(pushmesh.Worker()).dispatch(np.ones((1, 99999)), [[0]], [[1]])
        """,
        rank=1,
    )
    with job.join(Worker) as worker:
        server.expect("busy")
        doomed.close()
        server.proceed()
        check(Dispatcher(worker).dispatch_async(*work), *work)
    assert "Traceback" not in server.finish()


def test_a_service_answers_workers_that_come_and_go(plain_job):
    job, work = plain_job(0, 2, max_workers=2), routed()
    start_server(job, 0, range(3))
    start_server(job, 1, range(3, 6))
    for rank in range(2):
        with job.start(Worker, rank=rank).result(DEADLINE) as worker:
            assert check(Dispatcher(worker).dispatch_async(*work), *work) == (0, 1)


def test_nodes_that_were_given_up_while_paused_raise(plain_job):
    job = plain_job(2, 2, elastic=True, peer_timeout=1.5)
    server, _ = start_server(job, 0, ALL), start_server(job, 1, ALL)
    asker = job.run(
        """
        import numpy as np
        from pushmesh.experts import Dispatcher
        dispatcher = Dispatcher(pushmesh.Worker(), server_timeout=None)
        try:
            while True:
                dispatcher.dispatch(np.ones((1, 1)), [[0]], [[1]])
                print("answered")
        except pushmesh.PeerLost as error:
            print("lost the", error.role)
        """,
        rank=1,
    )
    with job.join(Worker) as worker:
        asker.expect("answered")
        freeze(asker)
        freeze(server)
        wait_until_vacant(worker, 0)
        assert worker.regroup().ranks == (0,)  # Which ends when the scheduler has given it up.
        for program in (server, asker):
            program.signal(signal.SIGCONT)
        asker.expect("lost the scheduler")
        assert "pushmesh.PeerLost" in server.finish(status=1)
