"""The blocks about going on after a loss."""

import re
from pathlib import Path

import numpy as np

from fragments import execute
from pushmesh import Worker
from python_jobs import DEADLINE, free_address, in_thread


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
    script = script.replace("29500", free_address().split(":")[1])
    output = shell(script, PUSHMESH_INTERFACE="lo", OMP_NUM_THREADS=1)
    assert "rank 0 of 2 has finished" in output
    assert "rank 1 of 2 has finished" in output
