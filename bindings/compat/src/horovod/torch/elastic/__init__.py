"""Training that goes on while workers fail, leave and join."""

from horovod.common.elastic import ObjectState, State

from .recovery import run
from .sampler import ElasticSampler
from .state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
