"""BytePS's own DistributedDataParallel, which needs no process group."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

import pushmesh.torch
from pushmesh.torch._lazy import is_marked
from pushmesh.torch._sums import wait_all
from pushmesh_compat.compression import AnyCompressor, Compression, for_gradients
from pushmesh_compat.training import Optimizer

from .ops import session


class DistributedDataParallel(torch.nn.Module):
    """Gives `module` worker 0's state, and averages its gradients during each backward pass."""

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[object] | None = None,
        broadcast_buffers: bool = True,
        compression: AnyCompressor = Compression.none,
    ) -> None:
        super().__init__()
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError(f"a process drives one device, but device_ids is {device_ids}")
        self.module = module
        self.device_ids = device_ids
        self.broadcast_buffers = broadcast_buffers
        # It never steps: the program's own optimizer finds the averages in `grad`.
        self._averager = Optimizer(
            torch.optim.Optimizer(module.parameters(), {}),
            module.named_parameters(),
            worker=session.worker,
            compression=for_gradients(compression),
        )
        pushmesh.torch.broadcast_parameters(module, worker=session.worker)

    def forward(self, *args: object, **keywords: object) -> Any:  # noqa: ANN401
        # Not when evaluating, which programs often leave to one worker.
        if self.broadcast_buffers and self.module.training and torch.is_grad_enabled():
            self._broadcast_buffers()
        return self.module(*args, **keywords)

    def _broadcast_buffers(self) -> None:
        named = list(self.module.named_buffers())
        if any(is_marked(buffer) for _, buffer in named):
            # The workers have yet to agree on which buffers of lazy modules are initialized.
            pushmesh.torch.broadcast_parameters(named, worker=session.worker)
        else:
            start = session.worker.broadcast_async
            wait_all([start(buffer, name=f"buffer {name}") for name, buffer in named])

    def no_sync(self) -> AbstractContextManager[None]:
        """Within this context, backward passes only accumulate this worker's gradients."""
        return self._averager.no_sync()

    def synchronize(self) -> None:
        """Needless after a backward pass, even one that skipped some parameters."""
        self._averager.synchronize()
