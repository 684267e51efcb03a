"""The blocks about exchanges, services, experts, endpoints and weights."""

import re
from pathlib import Path

import numpy as np

from fragments import execute
from pushmesh import Server, Worker
from python_jobs import DEADLINE, free_address, in_thread


def test_exchange(blocks, job):
    ask, answer = blocks
    worker, server = job().join(Worker, Server)
    serving = in_thread(execute, answer, server=server, f=np.negative)
    y = execute(ask, worker=worker, x=np.arange(3), y=np.zeros(3, int))["y"]
    worker.close()
    assert serving.result(DEADLINE)["request"].meta == b"layer 3"
    assert y.tolist() == [0, -1, -2]


def test_service(blocks, shell):
    program, script = blocks
    Path("service.py").write_text(program)
    output = shell(script.replace("127.0.0.1:7100", free_address()))
    assert re.findall(r"server (.) answers \[2. 2.\]", output) == ["0", "0", "1"]


def test_experts(blocks, shell):
    program, command = blocks
    Path("layer.py").write_text(program)
    output = shell(command)
    assert "[2.   2.   2.   2.  ]" in output
    assert "[4.25 4.25 4.25 4.25]" in output


def test_endpoints(blocks):
    [program] = blocks
    assert execute(program)["mine"][:4, 0].tolist() == [40 * 1024, 7 * 1024, 8 * 1024, 0]


def test_weights(blocks, scaffold, shell):
    scaffold("weights.py", blocks)
    assert "the reader has its slices" in shell("python weights.py", PUSHMESH_INTERFACE="lo")


def test_nixl(blocks, monkeypatch):
    [program] = blocks
    monkeypatch.setenv("PUSHMESH_INTERFACE", "lo")
    names = execute(program)
    assert names["copy"].sum() == 1024
    assert names["prefill"].get_new_notifs() == {"decode": [b"done"]}
