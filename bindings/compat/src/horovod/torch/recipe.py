"""How to reduce, and the gradients that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from pushmesh import Op
from pushmesh.torch._sums import Pending
from pushmesh_compat.autograd import differentiable
from pushmesh_compat.compression import AnyCompressor
from pushmesh_compat.handles import Waitable, synchronize
from pushmesh_compat.refusal import refuse

from . import integers
from .basics import ProcessSet, group_of, session
from .names import start_named

Average, Sum, Adasum, Min, Max, Product = range(6)
_NAMES = {Average: "mean", Sum: "sum", Min: "min", Max: "max", Product: "product"}
_OVER_RANKS = {"min": torch.amin, "max": torch.amax, "product": torch.prod}

Tensors = Sequence[torch.Tensor]
Finish = Callable[[list[Any]], Any]
Start = Callable[..., Op[Any]]


def reduction(op: int | None, average: bool | None = None) -> str:
    """Pushmesh's name for `op`, or for the older argument `average`."""
    if op is None:
        return "mean" if average is None or average else "sum"
    if average is not None:
        raise ValueError("give op or average, not both")
    if op == Adasum:
        refuse("Adasum", "use op=hvd.Average or op=hvd.Sum")
    if op not in _NAMES:
        raise ValueError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r}")
    return _NAMES[op]


def gather_rows(tensor: torch.Tensor, name: str | None, process_set: ProcessSet) -> torch.Tensor:
    op = session.worker.allgather_async(tensor, name=name, group=group_of(process_set))
    return torch.from_dlpack(op.wait())


@dataclass(frozen=True)
class Recipe:
    """The arguments of an allreduce or a reducescatter, for any number of tensors."""

    op: str
    name: str | None
    process_set: ProcessSet
    prescale: float = 1.0
    postscale: float = 1.0

    def allreduce_async(self, tensors: Tensors, finish: Finish, in_place: bool = False) -> int:
        outputs = tensors if in_place else [tensor.new_empty(tensor.shape) for tensor in tensors]
        return self._start("allreduce", session.worker.allreduce_async, tensors, outputs, finish)

    def reducescatter_async(self, tensors: Tensors, finish: Finish) -> int:
        group_of(self.process_set)
        outputs = []
        for tensor in tensors:
            if tensor.dim() == 0:
                raise ValueError("reducescatter needs a first dimension to split")
            share, rest = divmod(len(tensor), len(self.process_set.ranks))
            rows = share + ((self.process_set.rank() or 0) < rest)
            outputs.append(tensor.new_empty((rows, *tensor.shape[1:])))
        start = session.worker.reduce_scatter_async
        return self._start("reducescatter", start, tensors, outputs, finish)

    def allreduce(self, tensors: Tensors, compression: AnyCompressor = None) -> list[torch.Tensor]:
        return self._run(self.allreduce_async, self._allreduce_gradient, tensors, compression)

    def reducescatter(self, tensors: Tensors, compression: AnyCompressor) -> list[torch.Tensor]:
        return self._run(self.reducescatter_async, self._scatter_gradient, tensors, compression)

    def _start(
        self, kind: str, start: Start, inputs: Tensors, outputs: Tensors, finish: Finish
    ) -> int:
        begin = partial(start, name=self.name, group=group_of(self.process_set))
        pairs = zip(inputs, outputs, strict=True)
        return start_named(
            kind, self.name, self.process_set, lambda: [self._reduce(begin, *p) for p in pairs]
        ).file(finish)

    def _reduce(self, start: Start, given: torch.Tensor, output: torch.Tensor) -> Waitable:
        if not integers.is_integer(given):
            factors = {"prescale": self.prescale, "postscale": self.postscale}
            return start(given, self.op, out=output, **factors)
        # The library scales only floating tensors, and rounds a mean down.
        given, ranks = integers.scaled(given, self.prescale), len(self.process_set.ranks)
        if self.op == "mean" and integers.can_split(given):
            parts = integers.split(given, ranks)
            op = start(parts, "sum", out=parts.new_empty((*output.shape, 2)))
            result = partial(integers.mean, ranks=ranks, factor=self.postscale)
        else:
            op = start(given, self.op, out=output)
            if self.postscale == 1:
                return op
            result = partial(integers.scaled, factor=self.postscale)
        return Pending([op], lambda: output.copy_(result(op.wait())))

    def _run(
        self,
        start: Callable[[Tensors, Finish], int],
        gradient: Callable[[Tensors, Tensors], Tensors],
        tensors: Tensors,
        compression: AnyCompressor,
    ) -> list[torch.Tensor]:
        packed = [compression.compress(t) if compression else (t, None) for t in tensors]
        inputs = [tensor for tensor, _ in packed]
        # A linear reduction's gradient does not need its inputs, which may be large.
        kept = inputs if self.op in _OVER_RANKS else []
        results = differentiable(
            inputs, lambda given: synchronize(start(given, list)), lambda g: gradient(kept, g)
        )
        if not compression:
            return results
        return [compression.decompress(t, ctx) for t, (_, ctx) in zip(results, packed, strict=True)]

    def _allreduce_gradient(self, inputs: Tensors, grads: Tensors) -> Tensors:
        if self.op not in _OVER_RANKS:
            return self.allreduce(grads)
        totals = replace(self, op="sum", prescale=1.0, postscale=1.0).allreduce(grads)
        return list(map(self._own_share, inputs, totals))

    def _scatter_gradient(self, inputs: Tensors, grads: Tensors) -> Tensors:
        whole = [gather_rows(grad, self.name, self.process_set) for grad in grads]
        if self.op in _OVER_RANKS:
            return list(map(self._own_share, inputs, whole))
        # Horovod's convention, by which the optimizer's later average cancels.
        ranks = len(self.process_set.ranks) if self.op == "sum" else 1
        return [grad * (ranks * self.prescale * self.postscale) for grad in whole]

    def _own_share(self, given: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        """This rank's gradient of a minimum, maximum or product, which depends on the others."""
        with torch.enable_grad():
            stack = gather_rows(given.detach()[None], self.name, self.process_set).requires_grad_()
            result = _OVER_RANKS[self.op](stack * self.prescale, 0) * self.postscale
        return torch.autograd.grad(result, stack, grad)[0][self.process_set.rank()]
