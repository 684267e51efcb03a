"""An optimizer whose gradients are reduced over the workers during the backward pass."""

import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .._errors import InvalidArgument
from .._group import Group
from .._worker import Worker
from ._gradients import Gradients, Slot, cancel
from ._job import worker_or_default
from ._sums import Compression, is_mean, make_recipe
from ._wrapper import Loss, NamedParameters, Wrapper, check_optimizer, check_passes, read_names


class _GradientsInPlace(Gradients):
    """Ends each round with its last backward pass, and leaves the sums in `grad`."""

    def __init__(
        self, worker: Worker, group: Group | None, sparse_as_dense: bool, recipe: dict[str, Any]
    ) -> None:
        super().__init__(worker, group, sparse_as_dense, recipe)
        # A mean of means and further gradients is still the mean of all. A sum of sums is not.
        scale = recipe["prescale"] * recipe["postscale"]
        self._repeatable = is_mean(recipe["op"]) and math.isclose(scale, 1)
        self._summed: dict[Slot, weakref.ref[torch.Tensor]] = {}
        self._round_ended = False

    def _take_gradient(self, slot: Slot) -> torch.Tensor:
        gradient = slot.parameter.grad
        if slot in self._summed and self._summed[slot]() is gradient:
            raise InvalidArgument(
                f'the gradient of "{slot.name}" would be reduced twice in one step, which only a '
                "plain mean allows: set backward_passes_per_step or use no_sync()"
            )
        return gradient

    def _after_last_pass(self) -> Iterator[bool]:
        return self._finish(assigned=False)

    def _finish(self, assigned: bool) -> Iterator[bool]:
        census = self.start_census(assigned)
        yield True
        yield from self.equalize_lazy(census)
        sums = self.end_round(census)
        yield True
        try:
            census.wait()
            for slot, started in sums.items():
                gradient = slot.parameter.grad = started.wait()
                if not self._repeatable:
                    self._summed[slot] = weakref.ref(gradient)
        except BaseException:
            census.cancel()
            cancel(sums.values())
            self._drop_round()
            raise
        self._round_ended = True

    def _leave_old_members(self) -> None:
        self._summed.clear()
        self._round_ended = False

    def synchronize(self) -> None:
        self.follow_regroup_in_step()
        if self.under_way or self.accumulating or not self._round_ended:
            for _ in self._finish(assigned=not self._round_ended):
                pass

    def begin_step(self) -> None:
        """Notes that the gradients so far have been used or dropped."""
        self.follow_regroup()
        if self.under_way:
            self.synchronize()
        self.forget_passes()
        self._summed.clear()
        self._round_ended = False


class DistributedOptimizer(Wrapper):
    """Makes `optimizer` step with gradients that are reduced over all workers.

    Each gradient is sent as soon as the backward pass has produced it, and those of the first
    layers overtake the rest. When `backward` returns, `grad` holds the result, so clipping and
    GradScaler work as in one process. Workers must start from the same parameters; see
    `broadcast_parameters`.

    A `Worker.regroup` discards the gradients so far. Later ones are reduced over the new members.

    Which parameters take part:

    - If only some workers use a parameter, the others contribute zeros. If no worker uses it, it
      gets no gradient, so momentum and weight decay leave it alone.
    - A parameter that is unfrozen, or added by `add_param_group`, takes part from then on.
    - A worker that runs out of data calls `worker.join()`, and then contributes zeros. Sparse
      gradients need `sparse_as_dense` for that.
    - Backward passes communicate until `close`, or until a later optimizer wraps the same
      parameters. A copy or a pickle of this object is the plain optimizer.

    Accumulating gradients:

    - Backward passes within `no_sync()` never communicate.
    - `step` reduces gradients that you assigned, or that had fewer than `backward_passes_per_step`
      passes. Call `synchronize` first if you want to clip them.
    - Each pass beyond that number reduces again, which is an error unless `op` is a plain mean.

    Special cases:

    - Every worker gathers the entries of a sparse gradient, and a sparse parameter's gradient has
      the parameter's layout. Without `sparse_as_dense`, a gradient that is sparse on some workers
      and dense on others is a Mismatch.
    - A gradient that is a conjugated, negated or expanded view, or that shares its memory with
      another tensor, is replaced by a reduced copy.
    - With L-BFGS, the closure's loss is averaged too.
    - Lazy modules may be wrapped before their first forward pass. All workers then get the values
      of the lowest rank that has initialized them, but the first gradients come from each worker's
      own values. So seed the workers alike, or run a forward pass before `broadcast_parameters`.
      A lazy normalization layer with running statistics must have its first forward pass in the
      same step on all workers.

    Args:
        optimizer: Any optimizer. Its groups, state and hooks are shared.
        named_parameters: Names for errors, by which the workers' gradients are also matched.
            Parameters without one are matched by position.
        worker: By default `default_worker()`.
        group: Who takes part, if not all workers.
        op: "mean" or "sum", or another reduction of `Worker.allreduce`.
        prescale: Multiplies each worker's gradients.
        postscale: Multiplies the results.
        compression: "float16" or "bfloat16", in which float32 then travels between hosts; or an
            object with `compress(tensor) -> (tensor, context)` and `decompress(tensor, context)`.
        backward_passes_per_step: How many passes accumulate gradients before they are reduced.
        sparse_as_dense: Makes sparse gradients dense before they are sent. They stay dense, except
            for SparseAdam and for sparse parameters.
    """

    _gradients: _GradientsInPlace

    def __init__(
        self,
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
        check_optimizer(optimizer)
        recipe = make_recipe(op, prescale, postscale, compression)
        names, passes = read_names(named_parameters), check_passes(backward_passes_per_step)
        gradients = _GradientsInPlace(worker_or_default(worker), group, sparse_as_dense, recipe)
        gradients.passes_per_round = passes
        super().__init__(optimizer, names, gradients)

    def synchronize(self) -> None:
        """Reduces the gradients, unless the last backward pass has. `step` calls it too."""
        self._adopt()
        self._gradients.synchronize()

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss:
        if closure is None:
            self.synchronize()
            loss = self.optimizer.step()
        else:
            loss = self.optimizer.step(partial(self._evaluate, closure))
        self._gradients.begin_step()
        return loss

    def _evaluate(self, closure: Callable[[], Loss]) -> Loss:
        loss = closure()
        self.synchronize()
        # Its line search and its stopping rules follow the loss, and all workers must go one way.
        if isinstance(self.optimizer, torch.optim.LBFGS):
            own, gradients = torch.as_tensor(loss).detach().clone(), self._gradients
            return gradients.worker.allreduce(own, "mean", name="loss", group=gradients.group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.begin_step()
        self.optimizer.zero_grad(set_to_none)
