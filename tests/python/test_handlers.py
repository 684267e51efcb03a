"""A request that will get no answer fails at its worker at once, and no other does."""

import contextlib
import itertools

import pytest

from pushmesh import PeerLost, RemoteError, Server, Worker
from python_jobs import DEADLINE, in_thread


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ("100% {bad} \N{SNOWMAN}", "100% {bad} \N{SNOWMAN}"),
        ("nul \0 and \udcff", r"nul \x00 and \udcff"),
        (KeyError("k"), "KeyError: 'k'"),
    ],
    ids=["text", "unprintable", "exception"],
)
def test_fail(pair, message, text):
    worker, server = pair
    op = worker.push_pull_async()
    server.receive().fail(message)
    with pytest.raises(RemoteError) as error:
        op.wait()
    assert text in str(error.value)
    assert (error.value.role, error.value.rank) == ("server", 0)


def test_a_dropped_request_fails_even_if_its_tensors_are_kept(pair):
    worker, server = pair
    op = worker.push_pull_async([b"kept"])
    tensors = server.receive().tensors
    with pytest.raises(RemoteError, match="dropped"):
        op.wait()
    assert bytes(tensors[0]) == b"kept"


def test_the_end_of_a_with_block_fails_an_unanswered_request(pair):
    worker, server = pair
    raised, forgotten = worker.push_pull_async(), worker.push_pull_async()
    with pytest.raises(ZeroDivisionError), server.receive() as first:
        first.respond([1 / 0])
    with server.receive() as second:
        assert second.tensors == []
    with pytest.raises(RemoteError, match="ZeroDivisionError: division by zero"):
        raised.wait()
    with pytest.raises(RemoteError, match="dropped"):
        forgotten.wait()


@pytest.mark.parametrize("wrap", [iter, enumerate])
def test_an_exception_out_of_a_loop_fails_only_the_current_request(pair, wrap):
    worker, server = pair
    earlier, current = worker.push_pull_async(), worker.push_pull_async()
    kept = []
    with contextlib.suppress(ValueError):
        for item in wrap(server):
            kept.append(item[1] if wrap is enumerate else item)
            if len(kept) == 2:
                raise ValueError("bad layer")
    with pytest.raises(RemoteError, match="ValueError: bad layer"):
        current.wait()
    kept[0].respond(meta=b"late")
    assert earlier.wait().meta == b"late"


def test_an_exception_out_of_a_server_block_fails_every_open_request(pair):
    worker, server = pair
    ops = [worker.push_pull_async() for _ in range(2)]
    with contextlib.suppress(MemoryError), server:
        kept = [server.receive(), server.receive()]
        raise MemoryError(f"{len(kept)} is too many")
    for op in ops:
        with pytest.raises(RemoteError, match="MemoryError: 2 is too many"):
            op.wait()


def test_a_loop_that_skips_a_request_does_not_leave_its_worker_waiting(pair):
    worker, server = pair

    def serve():
        for request in server:
            if request.tag:
                request.respond()

    loop = in_thread(serve)
    for _ in range(20):  # Enough for the interpreter to specialize the loop.
        with pytest.raises(RemoteError, match="dropped"):
            worker.push_pull()
        worker.push_pull(tag=1)
    worker.close()
    loop.result(DEADLINE)


def by_break(server):
    kept = []
    for request in server:
        kept.append(request)
        if len(kept) == 3:
            break
    return kept


def by_next(server):
    requests = iter(server)
    first = next(requests)
    second = next(requests)
    return [first, second, next(requests)]


def by_islice(server):
    return list(itertools.islice(server, 3))


def by_map(server):
    kept = []
    for _ in map(kept.append, itertools.islice(server, 3)):
        pass
    return kept


def by_generator(server):
    requests = (request for request in server)
    kept = [next(requests) for _ in range(3)]
    requests.close()
    return kept


@pytest.mark.parametrize("collect", [by_break, by_next, by_islice, by_map, by_generator])
def test_collected_requests_can_be_answered_later(pair, collect):
    worker, server = pair
    ops = [worker.push_pull_async(meta=b"%d" % i) for i in range(3)]
    for request in reversed(collect(server)):
        request.respond(meta=request.meta)
    assert [op.wait().meta for op in ops] == [b"0", b"1", b"2"]


@pytest.mark.parametrize(
    ("code", "text", "status"),
    [
        ("for request in pushmesh.Server(): raise OSError('disk')", "OSError: disk", 1),
        ("with pushmesh.Server() as s: request = s.receive(); 1 / 0", "ZeroDivisionError", 1),
        ("s = pushmesh.Server(); request = s.receive(); 1 / 0", "dropped", 1),
        ("for request in pushmesh.Server(): pass", "dropped", 0),
    ],
)
def test_a_program_that_does_not_answer(job, code, text, status):
    nodes = job()
    server = nodes.run(code)
    with nodes.join(Worker) as worker, pytest.raises(RemoteError, match=text):
        worker.push_pull([b"x"])
    server.finish(status)


@pytest.mark.parametrize("ending", ["raises", "drops", "fails"])
def test_requests_that_a_loss_leaves_unanswered_name_the_lost_worker(job, ending):
    nodes = job(2, 1)
    victim = nodes.run("pushmesh.Worker().push_pull([], [bytearray(100_000)])", rank=1)
    worker, server = nodes.join(Worker, Server)
    op = worker.push_pull_async()
    batch = server.get_batch()
    victim.close()
    with pytest.raises(PeerLost):
        server.receive()
    with pytest.raises(PeerLost, match="worker 1") as loss:
        batch[1].respond([bytes(100_000)])
    if ending == "raises":
        with pytest.raises(PeerLost), batch[0]:
            raise loss.value
    elif ending == "drops":
        batch.clear()
    else:
        batch[0].fail("its own fault")
    with pytest.raises(RemoteError if ending == "fails" else PeerLost) as error:
        op.wait()
    culprit = ("server", 0) if ending == "fails" else ("worker", 1)
    assert (error.value.role, error.value.rank) == culprit
