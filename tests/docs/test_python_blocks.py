"""The blocks of Python. A fragment runs on real nodes, with the names that it takes as given."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pushmesh
from pushmesh import Server, Worker
from python_jobs import DEADLINE, free_address, in_thread


def execute(code, **names):
    """Returns the names, with those that the code has made."""
    names |= {"asyncio": asyncio, "np": np, "pushmesh": pushmesh}
    exec(code, names)
    return names


def execute_together(*runs):
    """Each run is code and its names, and has a thread of its own."""
    threads = [in_thread(execute, code, **names) for code, names in runs]
    return [thread.result(DEADLINE) for thread in threads]


@pytest.fixture
def launched(job, monkeypatch):
    """Makes a job that `Worker()` joins, as under a launcher."""

    def launch(*size, **options):
        made = job(*size, **options)
        for name, value in made.options.items():
            monkeypatch.setenv(f"PUSHMESH_{name.upper()}", str(value))
        return made

    return launch


def test_readme(blocks, shell):
    program, command = blocks
    assert program.count("\n") == 10
    Path("job.py").write_text(program)
    assert shell(command).count("[4. 4. 4. 4.]") == 2


def test_concepts(blocks, job):
    [code] = blocks
    workers = job(2, 0).join(Worker, Worker)
    for names in execute_together(*[(code, {"worker": worker}) for worker in workers]):
        assert (names["gradient"] == 2).all()
        assert names["loss"] == 0.25


def test_exchange(blocks, job):
    ask, answer = blocks
    worker, server = job().join(Worker, Server)
    serving = in_thread(execute, answer, server=server, f=np.negative)
    y = execute(ask, worker=worker, x=np.arange(3), y=np.zeros(3, int))["y"]
    worker.close()
    assert serving.result(DEADLINE)["request"].meta == b"layer 3"
    assert y.tolist() == [0, -1, -2]


def test_collectives(blocks, job):
    [code] = blocks
    workers = job(2, 0).join(Worker, Worker)
    given = [{"w": w, **{name: np.full(1, w.rank + 1.0) for name in "gtx"}} for w in workers]
    for names in execute_together(*[(code, names) for names in given]):
        assert [names[name].item() for name in "gtx"] == [1.5, 1, 1]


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


def test_python_examples(blocks, shell):
    [script] = blocks
    output = shell(script)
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


def test_pytorch(blocks, scaffold, shell):
    scaffold("routes.py", blocks)
    assert shell("pushmesh run -w 2 -- python routes.py").count("all four routes agree") == 2


def test_optimizers_after_a_regroup(blocks, job):
    import torch

    import pushmesh.torch as pm

    [code] = blocks
    survivor, leaver = job(2, 0).join(Worker, Worker)

    def train(worker):
        def loss_at(step, members):
            if worker is leaver and step == 1:
                worker.close()
                raise InterruptedError
            return model.weight.sum() * len(members.ranks)

        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = pm.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), worker=worker)
        calls = [name for name in pm.__all__ if name.startswith("broadcast")]
        bound = SimpleNamespace(**{n: partial(getattr(pm, n), worker=worker) for n in calls})
        given = {"worker": worker, "model": model, "optimizer": optimizer, "loss_at": loss_at}
        execute(code, pm=bound, steps=3, **given)
        return model.weight.item()

    left = in_thread(lambda: train(leaver))
    assert train(survivor) == -(2 + 1 + 1)
    assert isinstance(left.exception(DEADLINE), InterruptedError)


def test_side_group(blocks, scaffold, shell):
    scaffold("side_group.py", blocks)
    job = f"python side_group.py {free_address().split(':')[1]}"
    output = shell(f"pushmesh run -w 1 -- {job} 0 & {job} 1; wait $!", PUSHMESH_TOKEN="secret")
    assert output.count("has the trainer's weights") == 2


def test_fault_tolerant_training(blocks, shell):
    program, script = blocks
    Path("train.py").write_text(program)
    script = script.replace("29500", free_address().split(":")[1])
    output = shell(script, PUSHMESH_INTERFACE="lo", OMP_NUM_THREADS=1)
    assert "rank 0 of 2 has finished" in output
    assert "rank 1 of 2 has finished" in output


def test_endpoints(blocks):
    [program] = blocks
    assert execute(program)["mine"][:4, 0].tolist() == [40 * 1024, 7 * 1024, 8 * 1024, 0]


def test_weights(blocks, scaffold, shell):
    scaffold("weights.py", blocks)
    assert "the reader has its slices" in shell("python weights.py", PUSHMESH_INTERFACE="lo")


def test_digits(blocks, shell):
    [script] = blocks
    # Where torch comes from conda-forge, its commands are not beside the interpreter.
    torchrun = 'torchrun() { python -m torch.distributed.run "$@"; }\n'
    port = free_address().split(":")[1]
    briefly = script.replace("digits.py", "digits.py --epochs 1")
    started = [
        shell.start(torchrun + line, PET_MASTER_PORT=port, OMP_NUM_THREADS=1)
        for line in briefly.splitlines()
    ]
    assert "".join(map(shell.finish, started)).count("unseen images") == 2


def test_nixl(blocks, monkeypatch):
    [program] = blocks
    monkeypatch.setenv("PUSHMESH_INTERFACE", "lo")
    names = execute(program)
    assert names["copy"].sum() == 1024
    assert names["prefill"].get_new_notifs() == {"decode": [b"done"]}
