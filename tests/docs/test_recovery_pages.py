"""The blocks about going on after a loss."""

import re
import signal
from pathlib import Path

import numpy as np

from fragments import execute
from free_ports import free_port
from pushmesh import Worker
from python_jobs import DEADLINE, ECHO_SERVER, in_thread


def test_surviving_failures(blocks, shell):
    program, script, printed = blocks
    Path("survive.py").write_text(program)
    output = shell(script)
    assert [line for line in printed.splitlines() if line not in output] == [], output


def test_retrying_a_request(blocks, job):
    [code] = blocks
    made = job(1, 2, elastic=True)
    dying = "with pushmesh.Server() as s: s.receive(), os.kill(os.getpid(), signal.SIGKILL)"
    doomed = made.run(dying, rank=1)
    made.run(ECHO_SERVER, rank=0)
    worker = made.join(Worker)
    ask = execute(code)["ask"]
    while 1 in worker.server_ranks:
        y = np.zeros(2)
        ask(worker, np.ones(2), y)
        assert y.tolist() == [1, 1]
    doomed.finish(-signal.SIGKILL)


def test_surviving_table(blocks, job):
    [code] = blocks
    made = job(1, 2)
    servers = [made.run(ECHO_SERVER, rank=rank) for rank in range(2)]
    ids, gradients = np.arange(16), np.ones((16, 64), np.float32)
    table = execute(code, worker=made.join(Worker), ids=ids, gradients=gradients)["table"]
    servers[0].signal(signal.SIGKILL)
    table.push(ids, gradients)
    assert np.allclose(np.from_dlpack(table.pull(ids)), -0.2)


def test_regrouping(blocks, job):
    [code] = blocks
    survivor, leaver = job(2, 0).join(Worker, Worker)
    sums = []

    started = in_thread(lambda: leaver.broadcast(np.zeros(1), root=leaver.regroup().senior))

    def train(_state):
        started.result(DEADLINE)
        leaver.close()
        sums.append(survivor.allreduce(np.ones(1)).item())

    names = execute(code, worker=survivor, state=np.zeros(1), train=train)
    assert list(names["members"].ranks) == [0]
    assert sums == [1]


def test_restart(blocks, shell):
    [script] = blocks
    weights = re.findall(r"weights (\S+) (\S+)", shell(script))
    assert [(round(float(a)), round(float(b))) for a, b in weights] == [(3, -2)] * 3


def test_fault_tolerant_training(blocks, shell):
    program, script = blocks
    Path("train.py").write_text(program)
    script = script.replace("29500", str(free_port()))
    output = shell(script, PUSHMESH_INTERFACE="lo", OMP_NUM_THREADS=1)
    assert "rank 0 of 2 has finished" in output
    assert "rank 1 of 2 has finished" in output
