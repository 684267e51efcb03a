"""BytePS's interface, on any number of workers."""

import gc
import json
import os
import time
import weakref
from pathlib import Path

import torch
from common import equal, loss, raises, run_checks, same_parameters, sgd, train_digits, twins

import byteps.torch.cross_barrier as bps
from byteps.torch.parallel import DistributedDataParallel

bps.init()
RANK, SIZE = bps.rank(), bps.size()
RANKS = range(SIZE)
HOSTS = int(os.environ["DMLC_NUM_WORKER"])
TOTAL = sum(rank + 1 for rank in RANKS)


def await_files(*names):
    deadline = time.monotonic() + 200
    while not all(map(os.path.exists, names)):
        assert time.monotonic() < deadline, f"{names} never came"
        time.sleep(0.01)


def train_alone(twin, steps):
    plain = sgd(twin)
    for step in range(steps):
        plain.zero_grad()
        loss(twin, step, RANKS).backward()
        plain.step()


def check_places():
    assert HOSTS * bps.local_size() == SIZE
    assert int(os.environ.get("DMLC_WORKER_ID", 0)) * bps.local_size() + bps.local_rank() == RANK


def check_push_pull():
    given = torch.full((300_000,), RANK + 1.0, requires_grad=True)
    bps.declare("large")
    mean = bps.push_pull(given, name="large", priority=-1)
    equal(mean, torch.full_like(given, TOTAL / SIZE))
    (mean * (RANK + 1)).sum().backward()
    equal(given.grad, mean)
    small = torch.tensor(RANK + 1.0)
    handle = bps.push_pull_async(small, average=False, name="small")
    while not bps.poll(handle):
        pass
    equal(bps.synchronize(handle), TOTAL)
    equal(bps.push_pull(small, False, "half", compression=bps.Compression.fp16), TOTAL)
    bps.push_pull_inplace(small, average=False, name="small")
    equal(small, TOTAL)
    assert bps.broadcast_object({"rank": RANK}, SIZE - 1) == {"rank": SIZE - 1}


def check_distributed_data_parallel():
    model, twin = twins()
    model.register_buffer("owner", torch.tensor(RANK))
    with torch.no_grad():
        model[0].weight += RANK
    wrapped, optimizer = DistributedDataParallel(model, device_ids=[0]), sgd(model)
    for step in range(2):
        model.owner.fill_(RANK)
        optimizer.zero_grad()
        with wrapped.no_sync():
            (loss(wrapped, step, [RANK]) / 2).backward()
        (loss(wrapped, step, [RANK]) / 2).backward()
        if step:
            wrapped.synchronize()
        optimizer.step()
    train_alone(twin, 2)
    same_parameters(model, twin)
    assert model.owner == 0


def check_a_dropped_model_is_freed():
    wrapped = DistributedDataParallel(torch.nn.Linear(1, 1))
    wrapped(torch.ones(1)).backward()
    weight = weakref.ref(wrapped.module.weight)
    del wrapped
    gc.collect()
    assert weight() is None


def check_distributed_data_parallel_with_lazy_modules():
    torch.manual_seed(RANK)
    model = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.LazyBatchNorm1d())
    wrapped, optimizer = DistributedDataParallel(model), sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        loss(wrapped, step, [RANK]).backward()
        optimizer.step()
    for parameter in model.parameters():
        equal(parameter, bps.broadcast_object(parameter.detach()))


def check_asynchronous_training():
    os.environ["BYTEPS_ENABLE_ASYNC"] = "1"
    weight = torch.nn.Parameter(torch.full((2, 3), 100.0 + RANK))
    plain = torch.optim.SGD([weight, torch.nn.UninitializedParameter()], lr=1)
    if HOSTS == 1:
        with raises(ValueError, "needs a job with servers"):
            bps.DistributedOptimizer(plain)
    else:
        optimizer = bps.DistributedOptimizer(plain, [("weight", weight)])
        bps.broadcast_parameters({"weight": weight}, root_rank=0)
        # Unequal numbers of steps, which synchronous training could not finish.
        for _ in range(RANK + 1):
            weight.grad = torch.ones(2, 3)
            optimizer.step()
        bps.push_pull(torch.zeros(1), name="all have pushed")
        weight.grad.zero_()
        optimizer.step()
        equal(weight, torch.full((2, 3), 100.0 - TOTAL))
    del os.environ["BYTEPS_ENABLE_ASYNC"]


def check_cross_barrier_is_complete_after_num_steps():
    model, twin = twins()
    storage = model[0].weight.detach()  # Reading it does not wait for an update.
    optimizer = bps.CrossBarrier(model, sgd(model), num_steps=2)
    for step in range(2):
        optimizer.zero_grad()
        loss(model, step, [RANK]).backward()
        optimizer.step()
    train_alone(twin, 2)
    equal(storage, twin[0].weight)


def check_an_optimizer_survives_suspension():
    if HOSTS > 1:
        return
    model, twin = twins()
    optimizer = bps.DistributedOptimizer(sgd(model), model.named_parameters())
    for step in range(4):
        if step == 1:
            bps.suspend()
            assert (bps.rank(), bps.size()) == (bps.local_rank(), bps.local_size()) == (RANK, SIZE)
            with raises(ValueError, "bps.resume()"):
                bps.push_pull(torch.ones(1))
            os.environ.update(BYTEPS_TRACE_ON="1", BYTEPS_TRACE_DIR="traces")
            os.environ.update(BYTEPS_TRACE_START_STEP="2", BYTEPS_TRACE_END_STEP="2")
            bps.resume(1, 0, RANK)
        optimizer.zero_grad()
        loss(model, step, [RANK]).backward()
        optimizer.step()
    train_alone(twin, 4)
    same_parameters(model, twin)
    bps.shutdown()
    events = json.loads(Path(f"traces/{RANK}/comm.json").read_text())
    spans = [event["args"] for event in events if event["ph"] == "X"]
    assert [span["step"] for span in spans if span["name"].startswith("0.weight")] == [2]
    del os.environ["BYTEPS_TRACE_ON"]
    bps.init()


def train_with_a_late_last_gradient(steps=3):
    """The last worker holds its last gradient back until the others have left their loops.

    `num_steps` is wrong, and the program just ends.
    """
    model, twin = twins()
    optimizer = bps.CrossBarrier(model, sgd(model), model.named_parameters(), num_steps=steps + 5)
    others = [f"finished {rank}" for rank in RANKS[:-1]]
    for step in range(steps):
        if step == steps - 1 and RANK == SIZE - 1:
            model[0].weight.register_hook(lambda _: await_files(*others))
        optimizer.zero_grad()
        loss(model, step, [RANK]).backward()
        optimizer.step()
    Path(f"finished {RANK}").touch()
    if RANK % 2:
        train_alone(twin, steps)
        same_parameters(model, twin)


run_checks(globals())
train_digits("byteps")
train_digits("byteps-cross-barrier")
train_with_a_late_last_gradient()
print(f"rank {RANK} of {SIZE} passed")
