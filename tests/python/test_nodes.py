"""Starting and closing nodes."""

import gc
import itertools
import pickle
import socket

import pytest

import pushmesh
from free_ports import free_address
from pushmesh import Closed, InvalidArgument, Mismatch, PeerLost, Scheduler, Server, Worker
from python_jobs import DEADLINE, ECHO_SERVER, in_thread


def test_without_a_scheduler_a_worker_is_a_job_of_one():
    with Worker() as worker:
        assert (worker.rank, worker.num_workers, worker.num_servers) == (0, 1, 0)
        assert worker.transport("server", 0) is None
        worker.barrier()
        with pytest.raises(InvalidArgument, match="server"):
            worker.push_pull([b"x"])


def test_ranks_are_assigned_and_the_scheduler_sees_the_job_end(job):
    nodes = job(3, 2)
    futures = [nodes.start(role) for role in (Worker, Server, Worker, Server, Worker)]
    members = [future.result(DEADLINE) for future in futures]
    assert sorted(node.rank for node in members[::2]) == [0, 1, 2]
    assert sorted(node.rank for node in members[1::2]) == [0, 1]
    assert {(node.num_workers, node.num_servers) for node in members} == {(3, 2)}
    with pytest.raises(pushmesh.Timeout):
        nodes.scheduler.wait(timeout=0.01)
    for node in members:
        node.close()
    nodes.scheduler.wait(DEADLINE)


PROGRAMS = {
    "scheduler": "with pushmesh.Scheduler() as scheduler: scheduler.wait()",
    "server": ECHO_SERVER,
    "worker": "with pushmesh.Worker() as worker: print(worker.push_pull(meta=b'hello').meta)",
}


@pytest.mark.parametrize("order", list(itertools.permutations(PROGRAMS)), ids="-".join)
def test_any_start_order(plain_job, order):
    nodes = plain_job(scheduler=free_address())
    programs = {}
    for role in order:
        programs[role] = nodes.run("print('starting')\n" + PROGRAMS[role])
        programs[role].expect("starting")
        if role != order[-1]:
            programs[role].wait_asleep()
    outputs = {role: program.finish() for role, program in programs.items()}
    assert "hello" in outputs["worker"]


def test_everyone_names_a_node_that_never_came(plain_job):
    nodes = plain_job(2, 1, join_timeout=1)
    waits = [nodes.start(Worker, rank=0), nodes.start(Server), in_thread(nodes.scheduler.wait)]
    for wait in waits:
        with pytest.raises(PeerLost, match="worker 1"):
            wait.result(DEADLINE)


def test_a_node_that_disagrees_is_refused(plain_job):
    nodes = plain_job(1, 0)
    with pytest.raises(Mismatch, match=r"7.*1|1.*7"):
        nodes.start(Worker, workers=7).result(DEADLINE)
    assert nodes.join(Worker).num_workers == 1


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with pytest.raises(pushmesh.Unavailable, match=port):
            Scheduler(scheduler=f"127.0.0.1:{port}", workers=1)


@pytest.mark.parametrize("role", [Worker, Server, Scheduler])
@pytest.mark.parametrize(
    "bad",
    [{"wokers": 2}, {"workers": "many"}, {"workers": 1.5}, {"rank": [0]}, {"token": "a\0b"}],
    ids=str,
)
def test_a_bad_option_is_named(role, bad):
    with pytest.raises(InvalidArgument, match=next(iter(bad))):
        role(**bad)


def test_options_take_python_values_and_win_over_the_environment(monkeypatch):
    monkeypatch.setenv("PUSHMESH_TRANSPORT", "pigeon")
    with pytest.raises(InvalidArgument, match="pigeon"):
        Worker(transport=None)
    with Worker(transport="tcp", trace=True, timeout=float("inf"), spin=1e-05) as worker:
        assert worker.rank == 0


def test_use_after_close(pair):
    worker, server = pair
    op = worker.push_pull_async([b"x"])
    request = server.receive()
    for node in (worker, server) * 2:
        node.close()
    calls = [op.wait, worker.push_pull, worker.push_pull_async, worker.barrier]
    calls += [server.receive, server.get_batch, server.completion_queue, lambda: list(server)]
    calls += [request.respond, lambda: request.fail("late"), lambda: worker.alloc(1, "int8")]
    calls += [lambda: server.register_buffer(bytearray(1), [0], [0])]
    for call in calls:
        with pytest.raises(Closed):
            call()
    assert (worker.rank, bytes(request.tensors[0])) == (0, b"x")


def test_closing_wakes_every_waiter(job):
    nodes = job()
    worker, server = nodes.join(Worker, Server)
    pulling = in_thread(worker.push_pull)
    request = server.receive()
    waits = {
        nodes.scheduler: [in_thread(nodes.scheduler.wait)],
        worker: [pulling, in_thread(worker.barrier, "all")],
        server: [in_thread(server.completion_queue().poll)],
    }
    for node, futures in waits.items():
        node.close()
        for future in futures:
            with pytest.raises(Closed):
                future.result(DEADLINE)
    assert request.worker == 0


def test_closing_a_server_wakes_its_receivers(pair):
    _, server = pair
    waits = [in_thread(server.receive), in_thread(server.get_batch), in_thread(list, server)]
    server.close()
    assert [type(wait.exception(DEADLINE)) for wait in waits] == [Closed] * 3


def test_a_node_closes_when_it_and_its_operations_are_gone(job):
    nodes = job()
    starting = nodes.start(Worker)
    server = nodes.join(Server)
    op = starting.result(DEADLINE).push_pull_async()
    del starting
    gc.collect()
    server.receive().respond(meta=b"alive")
    assert op.wait().meta == b"alive"
    del op
    with pytest.raises(pushmesh.Finished):
        server.receive(DEADLINE)


ERRORS = [
    value
    for value in vars(pushmesh).values()
    if isinstance(value, type) and issubclass(value, pushmesh.Error)
]


@pytest.mark.parametrize("kind", ERRORS)
def test_errors_can_be_pickled(kind):
    error = kind("why")
    error.role, error.rank = "server", 3
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.role, copy.rank) == (kind, "why", "server", 3)


def test_errors_follow_the_status_codes_of_the_c_api():
    for kind in set(ERRORS) - {pushmesh.Error}:
        constant = "".join(f"_{c}" if c.isupper() else c for c in kind.__name__)[1:].upper()
        status = getattr(pushmesh._native, constant)
        assert type(pushmesh._errors.from_status(status, b"", None, -1)) is kind


def test_a_node_closes_after_its_hooks_even_if_one_fails():
    worker, calls = Worker(), []
    worker._before_close += [lambda: calls.append(worker.barrier() or worker.role), lambda: 1 / 0]
    with pytest.raises(ZeroDivisionError):
        worker.close()
    worker.close()
    assert calls == ["worker"]
    with pytest.raises(Closed):
        worker.barrier()
