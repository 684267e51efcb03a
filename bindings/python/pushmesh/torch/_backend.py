"""The "pushmesh" backend of torch.distributed: its collectives, and how its groups are made."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidArgument, Mismatch
from .._op import Op
from . import _job
from ._meeting import new_job
from ._process_group import Options, ProcessGroupBase, only
from ._sums import start_sum
from ._work import Work

Tensors = list[torch.Tensor]

_KIND = dist.ReduceOp.RedOpType
_REDUCTIONS = {
    _KIND.SUM: "sum",
    _KIND.AVG: "mean",
    _KIND.MIN: "min",
    _KIND.MAX: "max",
    _KIND.PRODUCT: "product",
    _KIND.PREMUL_SUM: "sum",
}
_BITWISE = {
    _KIND.BAND: torch.bitwise_and,
    _KIND.BOR: torch.bitwise_or,
    _KIND.BXOR: torch.bitwise_xor,
}


def create_group(options: Options, pg_options: object) -> "ProcessGroupPushmesh":
    """Called by `init_process_group`, and by `new_group` on the new group's members."""
    store, index, size = options.store, options.group_rank, options.group_size
    ranks, timeout = options.global_ranks_in_group, _job.seconds(options.timeout)
    if not ranks:
        worker, owner = _job.world_worker(store, index, size, timeout), True
    elif running := _job.running_worker(dist.get_rank(), dist.get_world_size()):
        worker, owner = running, False
    elif size == dist.get_world_size():
        worker, owner = _job.default_worker(), False
    else:
        worker, owner = new_job(store, index, size, timeout), True
    group = worker.group(range(size) if owner else ranks, f"torch {options.group_id}")
    return ProcessGroupPushmesh(worker, group, store, timeout, owner)


def _reduction(options: Options) -> tuple[str, float]:
    """The name of a call's reduction, and what its inputs are multiplied by."""
    kind = options.reduceOp.op if options else _KIND.SUM
    name = _REDUCTIONS.get(kind)
    if name is None:
        raise InvalidArgument(f"ReduceOp.{kind.name} works only in all_reduce")
    scaled = name == "sum" and kind == _KIND.PREMUL_SUM
    return name, float(options.reduceOp.__getstate__()[1]) if scaled else 1.0


def _flatten(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


class ProcessGroupPushmesh(ProcessGroupBase):
    """The names of methods and parameters are torch's."""

    def allreduce(
        self, tensors: Tensors, opts: Options = None, *more: object, **named: object
    ) -> Work:
        if type(opts) is not dist.AllreduceOptions or type(tensors) is not list:
            return self._short_form("allreduce", tensors, opts, *more, **named)
        tensor = only(tensors)
        # A blocking call is the fastest, since it wakes no other thread.
        if not opts.asyncOp and tensor.is_cpu and not tensor.is_sparse:
            op = _REDUCTIONS.get(kind := opts.reduceOp.op)
            if op and (op != "sum" or kind == _KIND.SUM):
                self._worker.allreduce(tensor, op, group=self._group, timeout=self._begin(opts))
                return Work(tensors, ())
        return self.allreduce_coalesced(tensors, opts)

    def _short_form(self, method: str, first: object, *rest: object, **named: object) -> Work:
        """Has torch turn a call such as `allreduce(tensor, ReduceOp.MAX)` into the full one."""
        given = [argument for argument in rest if argument is not None]
        work: Work = getattr(dist.ProcessGroup, method)(self, first, *given, **named)
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        if opts and opts.reduceOp.op in _BITWISE:
            return self._allreduce_bits(tensors, _BITWISE[opts.reduceOp.op], opts)
        (op, scale), where = _reduction(opts), self._where(opts)
        sums = [start_sum(self._worker, each, op, prescale=scale, **where) for each in tensors]

        def finish() -> None:
            for tensor, started in zip(tensors, sums, strict=True):
                if tensor.is_sparse:
                    tensor.copy_(started.wait())

        ops = [each for started in sums for each in started.ops]
        return self._track(tensors, ops, finish if len(ops) > len(sums) else None)

    def _allreduce_bits(self, tensors: Tensors, combine: Callable[..., Any], opts: Options) -> Work:
        own = _flatten(tensors)
        if own.is_floating_point():
            raise InvalidArgument(f"ReduceOp.{opts.reduceOp.op.name} is not for {own.dtype}")
        rows = own.new_empty(self._group.size, own.numel())
        op = self._worker.allgather_async(own, out=rows, **self._where(opts))
        return self._track(tensors, [op], lambda: _spread(functools.reduce(combine, rows), tensors))

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        (op, scale), root = _reduction(opts), self._member(opts.rootRank)
        where = self._where(opts)
        started = self._worker.reduce_async(only(tensors), root, op, prescale=scale, **where)
        return self._track(tensors, [started])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        pieces = self._one_each(only(inputs))
        return self.reduce_scatter_single(only(outputs), _flatten(pieces), opts)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Options = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        (op, scale), where = _reduction(opts), self._where(opts)
        ops = [
            self._worker.reduce_scatter_async(
                _apart(whole, piece), op, out=piece, prescale=scale, **where
            )
            for piece, whole in zip(outputs, inputs, strict=True)
        ]
        return self._track(outputs, ops)

    def broadcast(
        self, tensors: Tensors, opts: Options = None, *more: object, **named: object
    ) -> Work:
        if type(opts) is not dist.BroadcastOptions:
            return self._short_form("broadcast", tensors, opts, *more, **named)
        root = self._member(opts.rootRank)
        op = self._worker.broadcast_async(only(tensors), root, **self._where(opts))
        return self._track(tensors, [op])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        start = functools.partial(self._worker.allgather_async, only(inputs).reshape(-1))
        return self._fill(only(outputs), start, opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Options = None
    ) -> Work:
        pieces = list(chain.from_iterable(self._one_each(outputs)))
        whole = inputs[0].new_empty(sum(piece.numel() for piece in pieces))
        op = self._worker.allgather_async(_flatten(inputs), out=whole, **self._where(opts))
        return self._track(pieces, [op], lambda: _spread(whole, pieces))

    def all_gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Options = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        where = self._where(opts)
        ops = [
            self._worker.allgather_async(piece, out=whole, **where)
            for whole, piece in zip(outputs, inputs, strict=True)
        ]
        return self._track(outputs, ops)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        root = self._member(opts.rootRank)
        start = functools.partial(self._worker.gather_async, only(inputs).reshape(-1), root)
        if opts.rootRank == self._group.index:
            return self._fill(only(outputs), start, opts)
        return self._track(inputs, [start(**self._where(opts))])

    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Options) -> Work:
        root, is_root = self._member(opts.rootRank), opts.rootRank == self._group.index
        out = output if is_root else None
        op = self._worker.gather_async(input, root, out=out, **self._where(opts))
        return self._track([output if is_root else input], [op])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        root, is_root = self._member(opts.rootRank), opts.rootRank == self._group.index
        whole = _flatten(self._one_each(only(inputs))) if is_root else None
        op = self._worker.scatter_async(whole, root, out=only(outputs), **self._where(opts))
        return self._track(outputs, [op])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        sizes = [piece.numel() for piece in self._one_each(inputs)]
        start = functools.partial(self._worker.alltoall_async, _flatten(inputs), sizes)
        return self._fill(outputs, start, opts)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Options = None,
    ) -> Work:
        op = self._worker.alltoall_async(
            _apart(input, output),
            input_split_sizes or None,
            out=output,
            return_splits=True,
            **self._where(opts),
        )
        return self._track([output], [op], lambda: _check_sizes(op, output_split_sizes, "rows"))

    # Earlier releases of torch call these.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _one_each(self, pieces: list[Any]) -> list[Any]:
        if len(pieces) != self._group.size:
            raise InvalidArgument(
                f"the list must have a tensor for each of the group's {self._group.size} members, "
                f"but has {len(pieces)}"
            )
        return pieces

    def _fill(self, pieces: Tensors, start: Callable[..., Op[Any]], opts: Options) -> Work:
        """Starts an operation that joins something from each member, to be put into `pieces`."""
        sizes = [piece.numel() for piece in self._one_each(pieces)]
        whole = pieces[0].new_empty(sum(sizes))
        op = start(out=whole, return_splits=True, **self._where(opts))

        def finish() -> None:
            _check_sizes(op, sizes, "elements")
            _spread(whole, pieces)

        return self._track(pieces, [op], finish)


def _apart(tensor: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """NCCL lets an output be a piece of the input, which the library does not."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return tensor.detach().clone() if start <= output.data_ptr() < end else tensor


def _spread(whole: torch.Tensor, pieces: Tensors) -> None:
    for piece, part in zip(pieces, whole.split([each.numel() for each in pieces]), strict=True):
        piece.copy_(part.view(piece.shape))
    if whole.is_cuda:  # It may have been allocated on another stream.
        whole.record_stream(torch.cuda.current_stream(whole.device))


def _check_sizes(op: Op[Any], expected: Sequence[int], unit: str) -> None:
    if expected and (sizes := list(op.wait()[1])) != list(expected):
        raise Mismatch(f"the members sent {sizes} {unit}, where this one expects {list(expected)}")
