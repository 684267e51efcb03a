"""The blocks about collectives, PyTorch and the stand-ins."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fragments import execute, execute_together
from free_ports import free_address, free_port
from pushmesh import Worker
from python_jobs import DEADLINE, in_thread

#: Where torch comes from conda-forge, its commands are not beside the interpreter.
TORCHRUN = 'torchrun() { python -m torch.distributed.run "$@"; }\n'


def test_pytorch_guide(blocks, shell):
    program, script, printed = blocks
    Path("train.py").write_text(program)
    port = str(free_port())
    output = shell(TORCHRUN + script, PET_MASTER_PORT=port, OMP_NUM_THREADS=1)
    assert [line for line in printed.splitlines() if line not in output] == []


def test_migrating_horovod(blocks, shell):
    program, script, printed = blocks
    Path("train.py").write_text(program)
    assert printed in shell(script, OMP_NUM_THREADS=1)


def test_migrating_stepmesh(blocks, shell):
    program, script = blocks
    Path("double.py").write_text(program)
    output = shell(script.replace("7100", str(free_port())))
    assert output == "tensor([2., 2., 2., 2.])\n"


def test_collectives(blocks, job):
    [code] = blocks
    workers = job(2, 0).join(Worker, Worker)
    given = [{"w": w, **{name: np.full(1, w.rank + 1.0) for name in "gtx"}} for w in workers]
    for names in execute_together(*[(code, names) for names in given]):
        assert [names[name].item() for name in "gtx"] == [1.5, 1, 1]


def test_pytorch(blocks, scaffold, shell):
    hook, cross_barrier, backend, optimizer = blocks
    scaffold("routes.py", [backend, hook, optimizer, cross_barrier])
    assert shell("pushmesh run -w 2 -- python routes.py").count("all four routes agree") == 2


def test_side_group(blocks, scaffold, shell):
    scaffold("side_group.py", blocks)
    job = f"python side_group.py {free_port()}"
    output = shell(f"pushmesh run -w 1 -- {job} 0 & {job} 1; wait $!", PUSHMESH_TOKEN="secret")
    assert output.count("has the trainer's weights") == 2


def test_digits(blocks, shell):
    [script] = blocks
    port = str(free_port())
    briefly = script.replace("digits.py", "digits.py --epochs 1")
    started = [
        shell.start(TORCHRUN + line, PET_MASTER_PORT=port, OMP_NUM_THREADS=1)
        for line in briefly.splitlines()
    ]
    assert "".join(map(shell.finish, started)).count("unseen images") == 2


def test_bpslaunch(blocks, shell):
    [script] = blocks
    host, port = free_address().split(":")
    export, *hosts = script.replace("=head", f"={host}").replace("=7100", f"={port}").splitlines()
    started = [shell.start(f"{export}\n{line}") for line in hosts]
    assert "".join(map(shell.finish, started)).count("the sum is 4, with 1 servers") == 4


ELASTIC_TRAINING = """
import horovod.torch as hvd
hvd.init()
hvd.elastic.run(lambda state: state.commit())(hvd.elastic.TorchState())
print(f"one of {hvd.size()} is done")
"""


def test_elastic_horovod(blocks, shell):
    [script] = blocks
    Path("train.py").write_text(ELASTIC_TRAINING)
    assert shell(script).count("one of 2 is done") == 2


def test_elastic_horovod_on_hosts(blocks, shell):
    [script] = blocks
    Path("train.py").write_text(ELASTIC_TRAINING)
    *setup, worker = script.replace("head:7100", free_address()).splitlines()
    lines = ["export PUSHMESH_REJOIN_TIMEOUT=0", *setup, f"(\n{worker}\n) &", worker, "wait"]
    assert shell("\n".join(lines)).count("one of 2 is done") == 2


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
