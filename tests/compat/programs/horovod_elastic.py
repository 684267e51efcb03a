"""Trains while rank 0 dies, is replaced, and a slot is removed. Then it repeats that alone."""

import os
import signal
import time
from pathlib import Path

import torch
from common import loss, same_parameters, sgd, twins

import horovod.torch as hvd

print("started")
slot = int(os.environ["HOROVOD_LOCAL_RANK"])
hvd.init()
model, twin = twins()
if hvd.rank() > 0:
    torch.nn.init.zeros_(model[0].weight)
optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
state = hvd.elastic.TorchState(model, optimizer, sizes=[], stages=[])
state.register_reset_callbacks([lambda: print(f"reset to rank {hvd.rank()} of {hvd.size()}")])


def train_until(size):
    while True:
        state.sizes.append(hvd.size())  # A failure has to undo this.
        loss(model, len(state.sizes), [hvd.rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
        state.commit()
        if hvd.size() == size:
            return
        time.sleep(0.1)


def kill_rank_0():
    if hvd.rank() == 0:
        model[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))


def remove_a_slot():
    if hvd.rank() == 0:
        Path("draft").write_text("localhost:2")
        Path("draft").replace("hosts")


@hvd.elastic.run
def train(state):
    assert hvd.allgather(torch.tensor([hvd.rank()])).tolist() == list(range(hvd.size()))
    assert hvd.local_rank() == slot
    assert os.environ["HOROVOD_RANK"] == str(hvd.rank())
    for event in (kill_rank_0, remove_a_slot):
        if event.__name__ not in state.stages:
            train_until(3)
            state.stages.append(event.__name__)
            state.commit()
            hvd.barrier()
            event()
            train_until(2)
    train_until(2)


train(state)
alone = sgd(twin)
for step, size in enumerate(state.sizes, 1):
    alone.zero_grad()
    loss(twin, step, range(size)).backward()
    alone.step()
same_parameters(model, twin)
print(f"rank {hvd.rank()} of {hvd.size()} passed")
