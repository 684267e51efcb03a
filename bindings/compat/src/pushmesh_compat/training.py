"""What the training calls of BytePS and Horovod have in common."""

import contextlib
from typing import Any

import cloudpickle

import pushmesh.torch


class HorovodStyle:
    """The methods that their optimizers have beyond ours."""

    backward_passes_per_step: int

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """Needless here: `step` never sums again what `synchronize` has summed."""
        return contextlib.nullcontext()

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes


class Optimizer(HorovodStyle, pushmesh.torch.DistributedOptimizer):
    """Ours, with those methods."""


def broadcast_pickled(
    worker: pushmesh.Worker,
    obj: object,
    root: int,
    name: str | None,
    group: pushmesh.Group | None = None,
) -> Any:  # noqa: ANN401
    """Both use cloudpickle, so programs send lambdas and local classes."""
    own = cloudpickle.dumps(obj) if worker.rank == root else None
    pickle = pushmesh.torch.broadcast_object(own, root, name=name, worker=worker, group=group)
    return obj if worker.rank == root else cloudpickle.loads(pickle)
