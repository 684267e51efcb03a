"""An allreduce of a torch tensor, which may be sparse or compressed."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, runtime_checkable

import torch

from .._errors import Error, InvalidArgument, Mismatch
from .._group import Group
from .._op import Op
from .._recipe import recipe
from .._worker import Worker

T = TypeVar("T")


@runtime_checkable
class Compressor(Protocol):
    """Turns a tensor into one that can be summed in its place, and back."""

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, object]: ...

    def decompress(self, tensor: torch.Tensor, context: object) -> torch.Tensor: ...


Compression: TypeAlias = Compressor | torch.dtype | str | None


def wait_all(ops: Sequence[Op[Any]]) -> None:
    """If one fails, the others are cancelled, so that all their tensors are free."""
    for op in ops:
        try:
            op.wait()
        except Error:
            if op.done():
                for other in ops:
                    other.cancel()
            raise


class Pending(Generic[T]):
    """Operations in flight, and what is left to do when all have ended."""

    __slots__ = ("_finish", "_result", "ops")

    def __init__(self, ops: Sequence[Op[Any]], finish: Callable[[], T]) -> None:
        self.ops = ops
        self._finish: Callable[[], T] | None = finish

    def done(self) -> bool:
        return all(op.done() for op in self.ops)

    def wait(self) -> T:
        """Returns the result. It may be repeated, but not by two threads at once."""
        wait_all(self.ops)
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result

    def cancel(self) -> None:
        for op in self.ops:
            op.cancel()


Sum: TypeAlias = Pending[torch.Tensor]


def is_mean(op: str) -> bool:
    return recipe(op, 1, 1) == recipe("mean", 1, 1)


def make_recipe(
    op: str, prescale: float, postscale: float, compression: Compression
) -> dict[str, Any]:
    """Returns keywords for `start_sum`, or raises what that would in a backward pass."""
    recipe(op, prescale, postscale, None if isinstance(compression, Compressor) else compression)
    return {"op": op, "prescale": prescale, "postscale": postscale, "compression": compression}


def start_sum(
    worker: Worker,
    tensor: torch.Tensor,
    op: str = "sum",
    *,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: Compression = None,
    timeout: float | None = None,
) -> Sum:
    """Starts an allreduce. The result is `tensor` itself if that is dense, and else a new one."""
    where: dict[str, Any] = {"priority": priority, "group": group, "timeout": timeout}
    if tensor.is_sparse:
        return _start_sparse(worker, tensor, op, prescale * postscale, name, where)

    def finish() -> torch.Tensor:
        if compressor:
            restored = compressor.decompress(wire, context)
            if restored is not tensor:
                tensor.detach().copy_(restored)
        return tensor

    # A protocol is slow to check.
    named = compression is None or isinstance(compression, str | torch.dtype)
    compressor: Any = None if named else compression
    wire, context = compressor.compress(tensor) if compressor else (tensor, None)
    started = worker.allreduce_async(
        wire,
        op,
        prescale=prescale,
        postscale=postscale,
        compression=compression if named and tensor.dtype == torch.float32 else None,
        name=name,
        **where,
    )
    return Pending((started,), finish)


def _start_sparse(
    worker: Worker,
    tensor: torch.Tensor,
    op: str,
    scale: float,
    name: str | None,
    where: dict[str, Any],
) -> Sum:
    """Gathers all members' entries, which each then adds in the same order."""
    mean = is_mean(op)
    if not mean and recipe(op, 1, 1) != recipe("sum", 1, 1):
        raise InvalidArgument(f"sparse tensors can be summed or averaged, not reduced by {op!r}")
    own = tensor.detach().coalesce()
    # The sizes of the sparse dimensions go first, so that members can compare them.
    sizes = list(own.shape[: own.sparse_dim()])
    rows = torch.cat([own.indices().new_tensor([sizes]), own.indices().t()])
    values = worker.allgather_async(own.values(), name=name, **where)
    label = name and f"{name} (indices)"
    indices = worker.allgather_async(rows, return_splits=True, name=label, **where)

    def finish() -> torch.Tensor:
        gathered, counts = indices.wait()
        pieces = torch.from_dlpack(gathered).split(counts)
        # Every member must find the same fault, so each is compared with the first.
        first, *others = (piece[0].tolist() for piece in pieces)
        if other := next((each for each in others if each != first), None):
            raise Mismatch(f"the members' sparse tensors differ in size: {first} and {other}")
        result = torch.sparse_coo_tensor(
            torch.cat([piece[1:] for piece in pieces]).t().to(own.device),
            torch.from_dlpack(values.wait()).to(own.device),
            own.shape,
            check_invariants=False,
        ).coalesce()
        if own.is_cuda:  # The library reuses its memory as soon as it is released.
            torch.cuda.current_stream(own.device).synchronize()
        factor = scale / len(counts) if mean else scale
        return result if factor == 1 else result * factor

    return Pending((values, indices), finish)
