"""torchrun --nproc-per-node 2 with_deepspeed.py [BACKEND [ZERO_STAGE]]"""

import sys

import deepspeed
import torch
import torch.distributed as dist
from problem import BACKEND, make_data, make_model, report

model, (x, y) = make_model(), make_data().tensors
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
stage = int(sys.argv[2]) if sys.argv[2:] else 2
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": stage}}

deepspeed.init_distributed(dist_backend=BACKEND)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

losses = []
for rows in torch.arange(len(x))[dist.get_rank() :: dist.get_world_size()].split(8):
    engine.backward(loss := torch.nn.functional.mse_loss(engine(x[rows]), y[rows]))
    engine.step()
    losses.append(loss.item())
report(losses)
dist.destroy_process_group()
