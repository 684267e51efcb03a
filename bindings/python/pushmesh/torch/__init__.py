"""Data-parallel training with PyTorch.

The torch.distributed backend needs no import: call `init_process_group("pushmesh")`.
"""

import _pushmesh_torch

from . import _overrides  # noqa: F401
from ._bootstrap import ReconfigureOptions
from ._cross_barrier import CrossBarrier
from ._embedding import Embedding, EmbeddingBag
from ._embedding_optimizer import EmbeddingOptimizer
from ._hook import HookState, allreduce_hook
from ._job import default_worker
from ._optimizer import DistributedOptimizer
from ._process_group import ProcessGroupPushmesh
from ._state import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from ._weights.publisher import WeightPublisher
from ._weights.state import WeightSlice
from ._weights.subscriber import WeightSubscriber

# For programs that switch torch's entry points off.
_pushmesh_torch.register()

__all__ = [
    "CrossBarrier",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingOptimizer",
    "HookState",
    "ProcessGroupPushmesh",
    "ReconfigureOptions",
    "WeightPublisher",
    "WeightSlice",
    "WeightSubscriber",
    "allgather_object",
    "allreduce_hook",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "default_worker",
]
