"""The blocks about the parameter store."""

from pathlib import Path

import numpy as np

from fragments import execute
from pushmesh import Server, Worker
from python_jobs import DEADLINE


def test_embeddings_guide(blocks, shell):
    clicks, train, trained, lookup, look_up, found = blocks
    Path("clicks.py").write_text(clicks)
    Path("lookup.py").write_text(lookup)
    assert shell(train).count(trained) == 1
    assert shell(look_up).count(found) == 1


def test_store(blocks, shell):
    [script] = blocks
    assert shell(script).count("steps 0 to 100: 2000 rows") == 1


def test_python_store(blocks, launched):
    [code] = blocks
    serving = launched(1, 1).start(Server)
    names = execute(code, ids=[7, 1 << 40], gradients=np.ones((2, 64), np.float32))
    serving.result(DEADLINE).close()
    assert names["rows"].shape == (2, 64)
    assert Path("snapshots/epoch-1/manifest").exists()


def test_two_copies(blocks, launched, capsys):
    [code] = blocks
    worker, *_ = launched(1, 2).join(Worker, Server, Server)
    execute(code, worker=worker, ids=[7, 1 << 40], gradients=np.ones((2, 64), np.float32))
    assert capsys.readouterr().out == "2\n"


def test_embedding_optimizer(blocks, launched):
    [code] = blocks
    serving = launched(1, 1).start(Server)
    names = execute(code)
    serving.result(DEADLINE).close()
    assert 0 < names["model"][0].table_parameter.grad.norm() <= 1
