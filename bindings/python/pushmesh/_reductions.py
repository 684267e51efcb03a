"""Collectives that combine the members' tensors, element by element."""

from functools import partial

from . import _native
from ._group import Group, Membership
from ._native import OP_WILL_WAIT
from ._op import CompletionQueue, Op, submit
from ._prepared import preparing
from ._recipe import recipe
from ._types import StreamLike, TensorLike


class Reductions(Membership):
    """The part of a worker that reduces."""

    def allreduce(
        self,
        tensor: TensorLike,
        op: str = "sum",
        *,
        out: TensorLike | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        compression: object = None,
        schedule: str = "auto",
        name: str | None = None,
        priority: int = 0,
        group: Group | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> TensorLike:
        """Reduces `tensor` over all workers, in place, and returns it.

        Args:
            tensor: Of one shape and dtype on every member.
            op: "sum", "mean" ("avg", "average"), "min", "max" or "product" ("prod"), in any case.
            out: Receives the result and is returned, while `tensor` stays as it is.
            prescale: Multiplies each floating input.
            postscale: Multiplies a floating result.
            compression: "float16" ("fp16", "f16", "half"), "bfloat16" ("bf16") or such a dtype, in
                which float32 then travels between hosts.
            schedule: "auto", or "ring" to go round a ring of the workers.
            name: Calls match by name, in any order. Without one they match in order.
            priority: Higher overtakes lower.
            group: Who takes part, if not all workers.
            timeout: Seconds until the operation is cancelled; by default the `timeout` option.
            stream: The CUDA stream whose queued work comes first: by default that of the GPU
                tensors, which for torch is the current one. False if they are ready.
        """
        how = recipe(op, prescale, postscale, compression, schedule)
        options = (OP_WILL_WAIT, priority, timeout, 0, name, group, stream)
        _native.allreduce(self._handle, tensor, out, how, options)
        return tensor if out is None else out

    def allreduce_async(
        self,
        tensor: TensorLike,
        op: str = "sum",
        *,
        out: TensorLike | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        compression: object = None,
        schedule: str = "auto",
        name: str | None = None,
        priority: int = 0,
        group: Group | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[TensorLike]:
        """Like `allreduce`, but returns at once."""
        how = recipe(op, prescale, postscale, compression, schedule)
        start = partial(_native.allreduce, self._handle, tensor, out, how)
        result = tensor if out is None else out
        return submit(
            self, start, (0, priority, timeout, 0, name, group, stream), lambda _: result, queue
        )

    def reduce(
        self,
        tensor: TensorLike,
        root: int = 0,
        op: str = "sum",
        *,
        out: TensorLike | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        name: str | None = None,
        priority: int = 0,
        group: Group | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> TensorLike | None:
        """Like `allreduce`, but only `root` gets the result.

        The others keep their `tensor`, ignore `out`, and return None.
        """
        options = (OP_WILL_WAIT, priority, timeout, 0, name, group, stream)
        _native.reduce(self._handle, tensor, out, root, recipe(op, prescale, postscale), options)
        return self._at_root(root, tensor, out)

    def reduce_async(
        self,
        tensor: TensorLike,
        root: int = 0,
        op: str = "sum",
        *,
        out: TensorLike | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        name: str | None = None,
        priority: int = 0,
        group: Group | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[TensorLike | None]:
        """Like `reduce`, but returns at once."""
        how = recipe(op, prescale, postscale)
        start = partial(_native.reduce, self._handle, tensor, out, root, how)
        options = (0, priority, timeout, 0, name, group, stream)
        return submit(self, start, options, lambda _: self._at_root(root, tensor, out), queue)

    def reduce_scatter(
        self,
        tensor: TensorLike,
        op: str = "sum",
        *,
        out: TensorLike | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        name: str | None = None,
        priority: int = 0,
        group: Group | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> TensorLike:
        """Reduces `tensor`, and returns this member's piece of the result.

        Each member gets the next piece, as large as its `out`. Without `out` it gets an equal share
        of the rows in a new Tensor, and the first members one more if some are left over.
        """
        piece = self._make_piece(tensor, group) if out is None else out
        how = recipe(op, prescale, postscale)
        options = (OP_WILL_WAIT, priority, timeout, 0, name, group, stream)
        _native.reduce_scatter(self._handle, tensor, piece, how, options)
        return piece

    def reduce_scatter_async(
        self,
        tensor: TensorLike,
        op: str = "sum",
        *,
        out: TensorLike | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        name: str | None = None,
        priority: int = 0,
        group: Group | None = None,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[TensorLike]:
        """Like `reduce_scatter`, but returns at once."""
        piece = self._make_piece(tensor, group) if out is None else out
        how = recipe(op, prescale, postscale)
        start = partial(_native.reduce_scatter, self._handle, tensor, piece, how)
        return submit(
            self, start, (0, priority, timeout, 0, name, group, stream), lambda _: piece, queue
        )

    prepare_allreduce = preparing(allreduce)
    prepare_reduce = preparing(reduce)
    prepare_reduce_scatter = preparing(reduce_scatter)

    def _at_root(self, root: int, tensor: TensorLike, out: TensorLike | None) -> TensorLike | None:
        if root != self.rank:
            return None
        return tensor if out is None else out

    def _make_piece(self, tensor: TensorLike, group: Group | None) -> _native.Tensor:
        if isinstance(group, Group):
            return _native.make_piece(self._handle, tensor, group.index, group.size)
        ranks = self.member_ranks
        return _native.make_piece(self._handle, tensor, ranks.index(self.rank), len(ranks))
