"""Tests of what torch has from 2.14 on. `make test-torch-reconfigure` names this file."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pushmesh import Closed
from torch_models import mlp
from torch_reconfiguring import (
    Board,
    assert_mean_gradients,
    assert_members,
    reconfigure,
    reconfiguring,
)


@reconfiguring(3)
def test_a_group_has_no_members_until_it_is_reconfigured(rank, tmp_path):
    store = dist.HashStore()  # Nobody else comes to it.
    dist.init_process_group(
        "pushmesh", store=store, rank=5 + rank, world_size=8, enable_reconfigure=True
    )
    assert dist._supports_reconfigure()
    assert (dist.get_rank(), dist.get_world_size()) == (5 + rank, 8)
    tensor = torch.ones(1)
    for call in (dist.all_reduce, lambda x: dist.send(x, 0), lambda x: dist.broadcast(x, 0)):
        with pytest.raises(Closed, match="until it has been reconfigured"):
            call(tensor)
        with torch.profiler.profile(), pytest.raises(Closed, match="until it has been"):
            call(tensor)
    reconfigure(1, Board(tmp_path).handles(rank, 3))
    assert_members(rank, [0, 1, 2])
    assert_mean_gradients(DistributedDataParallel(mlp()), rank, [0, 1, 2])
    dist.destroy_process_group()


@reconfiguring(1)
def test_a_group_that_was_never_configured_is_destroyed(rank):
    dist.init_process_group("pushmesh", enable_reconfigure=True)
    dist._get_reconfigure_handle()
    dist.destroy_process_group()
    assert not dist.is_initialized()
