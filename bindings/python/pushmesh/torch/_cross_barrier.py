"""An optimizer with no global wait between steps."""

from collections.abc import Callable

import torch

from .._errors import InvalidArgument
from .._group import Group
from .._worker import Worker
from ._guard import before_forward
from ._job import worker_or_default
from ._sums import Compression, make_recipe
from ._updates import Updates
from ._wrapper import Loss, NamedParameters, Wrapper, check_optimizer, check_passes, read_names


class CrossBarrier(Wrapper):
    """Like DistributedOptimizer, but `step` does not wait for the gradients' sums.

    The next forward pass waits layer by layer, so it overlaps the sums of later layers. A parameter
    is updated before anything reads or writes it, with the settings that held at `step`, so the
    results are those of DistributedOptimizer. Outstanding updates are also applied by
    `synchronize`, `state_dict` and `close`, when the worker closes, and at exit.

    `optimizer` must update each parameter independently of the others. Gradients cannot be read,
    so global-norm clipping and GradScaler raise InvalidArgument. The keywords are those of
    DistributedOptimizer, and names come from `model` unless they are given.

    `step` still waits in two cases. A worker that left a trainable parameter unused waits until all
    workers have ended their backward passes, to learn who used it. And a parameter that has a view,
    such as one in an earlier `state_dict()`, is updated in `step`, so that the view is correct.

    More than `backward_passes_per_step` passes through one parameter are an error. A lost peer
    raises where a parameter is next used, and in every later `step` until a `Worker.regroup`.

    If the model is dropped while its sums are in flight, their gradients are freed by a later
    CrossBarrier, a regroup or the worker's `close`. If a hook of `optimizer` refers to a loss that
    still has its graph, only `close` frees the model.
    """

    _gradients: Updates

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        named_parameters: NamedParameters | None = None,
        *,
        worker: Worker | None = None,
        group: Group | None = None,
        op: str = "mean",
        prescale: float = 1.0,
        postscale: float = 1.0,
        compression: Compression = None,
        backward_passes_per_step: int = 1,
        sparse_as_dense: bool = False,
    ) -> None:
        _check_model(model)
        check_optimizer(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise InvalidArgument("LBFGS needs all gradients at once: use DistributedOptimizer")
        recipe = make_recipe(op, prescale, postscale, compression)
        names = read_names(model.named_parameters()) | read_names(named_parameters)
        passes = check_passes(backward_passes_per_step)
        updates = Updates(optimizer, worker_or_default(worker), group, sparse_as_dense, recipe)
        updates.passes_per_round = passes
        super().__init__(optimizer, names, updates)
        self._handles = [
            optimizer.register_state_dict_pre_hook(lambda _: updates.drain(), prepend=True),
            optimizer.register_load_state_dict_pre_hook(lambda *_: updates.drain(), prepend=True),
            *(
                module.register_forward_pre_hook(before_forward, prepend=True)
                for module in model.modules()
                if not isinstance(module, torch.jit.ScriptModule)
            ),
        ]

    @property
    def state(self) -> object:
        self._gradients.drain()
        return self.optimizer.state

    @state.setter
    def state(self, value: object) -> None:
        self._gradients.drain()
        self.optimizer.state = value

    def synchronize(self) -> None:
        """Waits for the sums of the last `step`, and applies the updates that are outstanding."""
        self._gradients.drain()

    @torch.optim.Optimizer.profile_hook_step
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._adopt()
        self._gradients.step()
        # A scheduler of the plain optimizer would take itself to be a step ahead.
        self.optimizer._opt_called = True
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gradients always become None, since their memory is still in use."""
        self._gradients.discard()
        self.optimizer.zero_grad()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        super().close()


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"model must be a torch.nn.Module, not {model!r:.80}")
    if isinstance(model, torch.jit.ScriptModule):
        raise InvalidArgument(
            "CrossBarrier cannot see when TorchScript uses a parameter: "
            "put the model into a torch.nn.Sequential, or use DistributedOptimizer"
        )
