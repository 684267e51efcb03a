"""`pushmesh scheduler` and `pushmesh server`."""

import os
import signal
import socket
import subprocess

import pytest

ECHO = """
    import pushmesh
    with pushmesh.Worker() as worker:
        reply = bytearray(5)
        worker.push_pull([b"hello"], [reply], server=0)
        print(reply.decode())
        sys.stdin.read()
"""


@pytest.fixture
def busy_job(start, scheduler, script):
    """A scheduler, a server and a worker that has had an answer and now waits for its input."""
    coordinator, env = scheduler(1, 1)
    server = start("server", env=env)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        script(ECHO), env=os.environ | env | {"PYTHONUNBUFFERED": "1"}, **pipes
    ) as worker:
        try:
            assert server.read_until(b"\n", worker.stdout.fileno()) == b"hello\n"
            yield coordinator, server, worker
        finally:
            worker.kill()


def test_both_end_with_0_after_the_worker(busy_job):
    coordinator, server, worker = busy_job
    worker.stdin.close()
    for role in (coordinator, server):
        assert (role.finish().status, role.err) == (0, "")


def test_both_name_a_worker_that_was_killed(busy_job):
    coordinator, server, worker = busy_job
    worker.kill()
    for role in (server, coordinator):
        assert role.finish().status == 1
        assert "worker 0" in role.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_both_stop_at_a_signal(busy_job, number):
    for role in busy_job[:2]:
        role.popen.send_signal(number)
        assert role.finish().status == 128 + number


def test_a_server_stops_at_a_signal_while_it_waits_to_join(start):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        server = start("server", "--scheduler", f"127.0.0.1:{silent.getsockname()[1]}")
        with silent.accept()[0]:
            server.popen.send_signal(signal.SIGINT)
            assert server.finish().status == 130


def test_both_say_who_never_came(start, scheduler):
    coordinator, env = scheduler(2, 1, "--join-timeout=3")
    for role in (start("server", env=env), coordinator):
        assert role.finish().status == 1
        assert "workers 0" in role.err


def test_a_taken_port_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = cli("scheduler", "--scheduler", f"127.0.0.1:{port}", "-w1")
    assert result.status == 1
    assert str(port) in result.err


def test_the_built_in_server_echoes_acknowledges_or_refuses(cli, script):
    program = script("""
        import numpy, pushmesh
        with pushmesh.Worker() as worker:
            numbers = numpy.arange(6.0)
            pulls = [numpy.zeros((2, 3)), bytearray(2)]
            worker.push_pull([numbers, b"ok"], pulls)
            assert (pulls[0].ravel() == numbers).all() and pulls[1] == b"ok"
            misfits = ([], numbers), ([numbers], numbers[:5]), ([b"12345678"], numbers[:1])
            for pushes, pull in misfits:
                try:
                    worker.push_pull(pushes, [pull.copy()])
                except pushmesh.RemoteError as error:
                    print(error)
            worker.push_pull([numbers], [])
    """)
    result = cli("run", "-w1", "-s1", "--", program)
    assert (result.status, result.err) == (0, "")
    assert result.out.count("--serve") == 3
