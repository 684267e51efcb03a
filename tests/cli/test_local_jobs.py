"""How `pushmesh status` finds a job. A name keeps each test to the jobs that it starts."""

import contextlib
import os
import re
import resource
import signal
import subprocess
import textwrap
import uuid

import pytest

import pushmesh


@pytest.fixture(autouse=True)
def _own_name(monkeypatch):
    monkeypatch.setenv("PUSHMESH_JOB_NAME", uuid.uuid4().hex)


@pytest.fixture
def status(cli):
    return lambda *arguments, **env: cli("status", "--seconds=0", *arguments, env=env)


@pytest.fixture
def spawn(script):
    """Runs Python source that has imported pushmesh, with no launcher."""
    with contextlib.ExitStack() as stack:

        def spawn(source):
            program = script("import pushmesh" + textwrap.dedent(source))
            process = stack.enter_context(
                subprocess.Popen(program, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            return process

        yield spawn


def rows(result):
    assert (result.status, result.out) == (2, "")
    advice, _, heading, *lines = result.err.splitlines()
    assert f"{len(lines)} jobs are running; choose one with" in advice
    columns = heading.split()
    return [dict(zip(columns, line.split(None, len(columns) - 1), strict=True)) for line in lines]


def pids(result):
    (report,) = result.reports()
    return {node["pid"] for team in report["teams"] for node in team["nodes"]}


def finds_nothing(result):
    return (result.status, result.out) == (1, "") and "no job of yours" in result.err


def test_several_jobs_are_listed_and_each_can_be_chosen(job, status):
    odd = os.fsdecode(b"\x1b[2J\n\xff") + "漢"
    first = job(2, 1, "time.sleep(1000)", "--snapshot-dir", odd)
    second = job(1, 0, "sys.stdin.read()")
    listed = rows(status())
    assert [(row["WORKERS"], row["SERVERS"]) for row in listed] == [("2", "1"), ("1", "0")]
    assert re.match(r"pushmesh run -w 2 .* \\x1b\[2J\\x0a\\xff漢 ", listed[0]["COMMAND"])
    for row, running in zip(listed, (first, second), strict=True):
        assert re.fullmatch(r"0:\d\d:\d\d", row["AGE"])
        for pid in (row["PID"], running.process.popen.pid, running.pids["worker 0"]):
            stale = {"PUSHMESH_TOKEN": "another", "PUSHMESH_JOB_NAME": "another"}
            assert running.pids["worker 0"] in pids(status(pid, "--json", **stale))
        assert running.pids["worker 0"] in pids(status("--scheduler", row["SCHEDULER"], "--json"))
    assert finds_nothing(status(PUSHMESH_JOB_NAME=uuid.uuid4().hex))

    assert second.process.finish(b"").status == 0
    assert first.pids["worker 0"] in pids(status("--json"))
    gone = status(second.process.popen.pid)
    assert gone.status == 2
    assert "runs no job" in gone.err


def test_jobs_of_one_process_are_told_apart_by_address_and_end_with_close(status):
    options = {"scheduler": "127.0.0.1:0", "workers": 1}
    with pushmesh.Scheduler(insecure=True, **options) as first:
        with pushmesh.Scheduler(token="a=b c", **options) as second:
            listed = rows(status())
            assert [row["SCHEDULER"] for row in listed] == [first.address, second.address]
            assert [row["SERVERS"] for row in listed] == ["-", "-"]
            for each in (first, second):
                assert status(PUSHMESH_SCHEDULER=each.address).status == 0
        assert status(PUSHMESH_TOKEN="another").status == 0
    assert finds_nothing(status())


def test_a_token_on_a_command_line_is_not_shown(scheduler, status):
    scheduler(1, 0, "--token=secret")
    scheduler(1, 0, "--token", "secret")
    first, second = (row["COMMAND"] for row in rows(status()))
    assert first.endswith(" --token=***")
    assert second.endswith(" --token ***")


def test_a_killed_job_is_gone_though_its_forked_child_lives(spawn, watch, status):
    process = spawn("""
        node = pushmesh.Worker(scheduler="127.0.0.1:0", host_scheduler=True, workers=1)
        if os.fork() == 0:
            print(os.getpid(), flush=True)
        time.sleep(1000)
    """)
    (child,) = watch([int(process.stdout.readline())])
    assert pids(status("--json")) == {process.pid}
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert finds_nothing(status())
    assert not child.ended()


def test_a_job_that_cannot_be_advertised_runs_and_its_nodes_lead_to_it(start, status, eventually):
    def forbid_writing():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    env = {"PUSHMESH_TOKEN": "secret", "PUSHMESH_WORKERS": "1", "PUSHMESH_SERVERS": "2"}
    scheduler = start("scheduler", "--scheduler=127.0.0.1:0", env=env, preexec_fn=forbid_writing)
    port = scheduler.line().rpartition(":")[2]
    assert finds_nothing(status())
    hosts = ("127.0.0.1", "localhost")
    servers = {start("server", f"--scheduler={host}:{port}", env=env).popen.pid for host in hosts}
    eventually(lambda: (result := status("--json")).status == 0 and pids(result) == servers)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a job as another user")
def test_even_root_sees_no_job_of_another_user(spawn, status):
    process = spawn("""
        import ctypes
        os.setuid(65534)
        ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as for a program that the user started.
        scheduler = pushmesh.Scheduler(scheduler="127.0.0.1:0", token="secret")
        print(scheduler.address, flush=True)
        time.sleep(1000)
    """)
    address = process.stdout.readline().strip()
    assert finds_nothing(status())
    assert "token differs" in status(PUSHMESH_SCHEDULER=address).err
    assert status(PUSHMESH_SCHEDULER=address, PUSHMESH_TOKEN="secret").status == 0
