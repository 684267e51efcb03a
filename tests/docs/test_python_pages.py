"""The blocks of the Python reference, and the commands that run the Python examples."""

import asyncio
import contextlib
from pathlib import Path

import numpy as np

from fragments import execute, execute_together
from manual import BLOCKS, ROOT
from pushmesh import Server, Worker
from python_jobs import DEADLINE, in_thread


def test_python_exchange(blocks, shell):
    [script] = blocks
    [program] = (
        b.code
        for b in BLOCKS
        if b.place.startswith("docs/reference/python.md:") and "from" in b.marks
    )
    Path("exchange.py").write_text(program)
    assert "[10 11 12 13] squared is [100 121 144 169]" in shell(script)


def test_install_python(blocks, shell):
    [script] = blocks
    output = shell(script, CLONE=ROOT)
    assert "[10 11 12 13] squared is [100 121 144 169]" in output
    assert output.count("accuracy 100.0%") == 3


def test_python_in_one_process(blocks, capsys):
    [code] = blocks
    execute(code)
    assert capsys.readouterr().out == "b'pong'\n"


def test_python_collectives(blocks, launched):
    [code] = blocks
    launched(2, 0)
    given = [
        {"weights": np.full(2, value), "gradients": {"a": np.full(2, value)}, "loss": value}
        for value in (1.0, 3.0)
    ]
    first, second = execute_together(*[(code, names) for names in given])
    assert first["weights"].tolist() == second["weights"].tolist()
    assert first["gradients"]["a"].tolist() == [2, 2]
    assert sorted(first["losses"]) == [1, 3]


def test_python_prepared(blocks, job):
    [code] = blocks
    worker, server = job().join(Worker, Server)
    names = execute(code, contextlib=contextlib)
    serving = in_thread(names["serve"], server, np.negative)
    batches = [np.full((rows, 16), rows) for rows in (3, 128, 1)]
    for batch, answer in zip(batches, names["ask"](worker, batches), strict=True):
        assert np.array_equal(answer, -batch)
    worker.close()
    serving.result(DEADLINE)


def test_python_asyncio(blocks, job):
    [code] = blocks
    worker, server = job().join(Worker, Server)
    y = np.zeros(2)

    async def model(x):
        return np.from_dlpack(x) + 1

    async def main():
        names = execute(code, model=model)
        serving = asyncio.create_task(names["serve"](server))
        await names["ask"](worker, np.ones(2), y)
        await asyncio.to_thread(worker.close)
        await asyncio.wait_for(serving, DEADLINE)

    asyncio.run(main())
    assert y.tolist() == [2, 2]
