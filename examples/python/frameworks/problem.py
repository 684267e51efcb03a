"""What the programs in this folder learn. Each takes the backend's name, and prints its losses."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn

BACKEND = sys.argv[1] if sys.argv[1:] else "pushmesh"


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def make_data() -> torch.utils.data.TensorDataset:
    x = torch.randn(128, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x.sum(dim=1, keepdim=True).sin())


def report(losses: list[float]) -> None:
    if dist.get_rank() == 0:
        used = {"backend": dist.get_backend(), "workers": dist.get_world_size()}
        print(f"\n{json.dumps(used | {'losses': losses})}", flush=True)
