"""The blocks that start, watch and time jobs. Other hosts and ports become loopback's."""

import json
import re
import uuid
from pathlib import Path

import pytest

from fragments import on_this_host
from free_ports import free_address
from manual import ROOT

BRIEF_BENCHMARKS = """
pushmesh() {
  if [[ $1 == bench && $* != *--iterations* ]]; then set -- "$@" --iterations 2; fi
  command pushmesh "$@"
}
"""


BUSY_WORKER = """
import os, pathlib, time, pushmesh
with pushmesh.Worker() as worker:
    print(os.environ["PUSHMESH_SCHEDULER"], os.environ["PUSHMESH_TOKEN"])
    while not pathlib.Path("stop").exists():
        worker.push_pull()
        time.sleep(0.01)  # Keeps the timeline small.
"""


@pytest.fixture
def _open_mpi(monkeypatch):
    """An mpirun that starts any number of processes, also for root."""
    monkeypatch.setenv("PATH", str(ROOT / "build/mpi/bin"), prepend=":")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    monkeypatch.setenv("OMPI_MCA_rmaps_base_oversubscribe", "1")  # Open MPI 4
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")  # Open MPI 5


def test_concepts(blocks, shell):
    program, command, output = blocks
    Path("hello.py").write_text(program)
    assert sorted(shell(command).splitlines()) == output.splitlines()
    assert shell("python hello.py") == "rank 0 of 1: gradient 1.0, loss 0.25\n"


@pytest.mark.usefixtures("_open_mpi")
def test_cluster(blocks, shell):
    program, command, output = blocks
    Path("train.py").write_text(program)
    assert output in shell(command)


def test_run(blocks, shell):
    [script] = blocks
    output = shell(script)
    assert output.count("the sum is 4, with 0 servers") == 4
    assert output.count("the sum is 4, with 2 servers") == 4
    assert output.count("the answers are ffn0 ffn1") == 2


def test_by_hand(blocks, shell):
    [script] = blocks
    export, scheduler, server, worker = on_this_host(script).splitlines()
    roles = [shell.start(f"{export}\n{line}") for line in [worker] * 8 + [server] * 2 + [scheduler]]
    output = "".join(map(shell.finish, roles))
    assert output.count("the sum is 8, with 2 servers") == 8
    assert "listening at 127.0.0.1:" in output


@pytest.mark.usefixtures("_open_mpi")
def test_mpirun_with_servers(blocks, shell):
    [script] = blocks
    assert shell(script).count("ffn1") == 4


def test_token(blocks, shell):
    [script] = blocks
    assert re.fullmatch(r"[0-9a-f]{32}\n", shell(script + "printenv PUSHMESH_TOKEN"))


def test_status(blocks, shell, monkeypatch):
    monkeypatch.setenv("PUSHMESH_JOB_NAME", uuid.uuid4().hex)  # It hides the machine's other jobs.
    status, timelines = blocks
    Path("busy.py").write_text(BUSY_WORKER)
    run = shell.start("exec pushmesh run -w 2 -s 2 -- python busy.py")
    *_, address, token = run.stdout.readline().split()
    status = status.replace("4121", str(run.pid)).replace("head:7100", address)
    output = shell(status.replace("=secret", f"={token}"))
    assert output.count("The job has 2 workers and 2 servers") == 3

    shell(timelines)
    Path("stop").touch()
    shell.finish(run)
    for file, operation in (("job.json", "allreduce"), ("now.json", "push_pull")):
        assert operation in json.dumps(json.loads(Path(file).read_text()))


def test_metrics(blocks, shell):
    [script] = blocks
    address = free_address()
    Path("train.py").write_text(
        "import http.client, pushmesh\n"
        "with pushmesh.Worker():\n"
        f"    page = http.client.HTTPConnection('{address}')\n"
        "    page.request('GET', '/metrics')\n"
        "    print(page.getresponse().read().decode())\n"
    )
    assert "pushmesh_team_assembled" in shell(script.replace("9100", address.split(":")[1]))


def test_benchmarks(blocks, shell):
    for line in "".join(blocks).splitlines():
        assert "p50" in shell(BRIEF_BENCHMARKS + line), line


def test_benchmark_between_hosts(blocks, shell):
    [script] = blocks
    export, *hosts = on_this_host(script).splitlines()
    started = [shell.start(f"{BRIEF_BENCHMARKS}{export}\n{line}\nwait") for line in hosts]
    assert "p50" in "".join(map(shell.finish, started))
