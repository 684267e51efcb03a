"""One call's rows and choices of experts: what each server is sent, and the sum of the answers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._errors import InvalidArgument
from .._types import TensorLike
from ._frameworks import framework_of, on_host
from ._messages import Indices, encode_run

#: On the host, outputs are summed this many elements at a time, so that the products stay in cache.
_BLOCK = 1 << 17


class Share(NamedTuple):
    """The request to one server."""

    experts: list[int]
    push: TensorLike
    pull: TensorLike
    meta: bytes
    #: The number of rows in `pull`.
    size: int
    #: Where those rows stand in the router's flattened choices, and in the batch's buffers.
    positions: Indices
    places: Indices


def _positions_by_expert(choices: Indices) -> dict[int, Indices]:
    """Where each expert stands in the router's flattened choices."""
    order = choices.argsort(kind="stable")
    ascending = choices[order]
    ends = [*((ascending[1:] != ascending[:-1]).nonzero()[0] + 1).tolist(), len(order)]
    starts = [0, *ends[:-1]]
    experts = ascending[starts].tolist()
    if experts[0] < 0:
        raise InvalidArgument(f"experts are numbered from 0, but one is {experts[0]}")
    return {e: order[start:end] for e, start, end in zip(experts, starts, ends, strict=True)}


class Batch:
    """It copies its arguments, since a request that was overtaken outlasts its call."""

    def __init__(
        self, rows: TensorLike, experts: TensorLike, weights: TensorLike, layer: int
    ) -> None:
        self._framework = framework_of(rows)
        try:
            choices = on_host(experts)
            self._rows, self._weights = self._framework.operands(rows, weights)
        except InvalidArgument:
            raise
        except (TypeError, ValueError) as error:
            raise InvalidArgument(
                f"experts and weights must be arrays of real numbers: {error}"
            ) from None
        if choices.dtype.kind not in "iu":
            raise InvalidArgument(f"experts must be integers, not {choices.dtype}")
        shapes = tuple(rows.shape), choices.shape, tuple(self._weights.shape)
        if (
            rows.ndim != 2
            or choices.ndim != 2
            or len(choices) != len(rows)
            or shapes[1] != shapes[2]
        ):
            raise InvalidArgument(
                "rows, experts and weights must have the shapes (n, width), (n, k) and (n, k), "
                "not {}, {} and {}".format(*shapes)
            )
        if not isinstance(layer, int | np.integer) or layer < 0:
            raise InvalidArgument(f"layer must be an integer from 0, not {layer!r:.80}")
        self.layer = int(layer)
        self.positions = _positions_by_expert(choices.ravel()) if choices.size else {}
        #: Other calls and threads send this batch's rows again, whatever stream they are on.
        self.stream = self._framework.stream_of(rows)
        # Each round of requests pulls into a new buffer. `_places` indexes their rows in turn.
        self._buffers: list[TensorLike] = []
        self._places = np.empty(choices.size, np.intp)

    def divide(self, assignments: Iterable[list[int]]) -> Iterator[Share]:
        """Makes a request for each list of experts."""
        groups = [(experts, [self.positions[e] for e in experts]) for experts in assignments]
        positions = np.concatenate([part for _, parts in groups for part in parts])
        first = sum(earlier.shape[0] for earlier in self._buffers)
        buffer = self._framework.empty(self._rows, len(positions))
        self._buffers.append(buffer)
        places = np.arange(first, first + len(positions))
        rows, end = positions // self._weights.shape[1], 0
        for experts, parts in groups:
            counts = [len(part) for part in parts]
            start, end = end, end + sum(counts)
            push, indices = self._each_once(rows[start:end])
            meta = encode_run(self.layer, experts, counts, indices)
            span = slice(start, end)
            yield Share(
                experts, push, buffer[span], meta, end - start, positions[span], places[span]
            )

    def accept(self, share: Share) -> None:
        """Says that its outputs have arrived."""
        self._places[share.positions] = share.places

    def combine(self) -> TensorLike:
        """Each row's sum, in the router's order. How the experts were divided does not matter."""
        framework, rows, weights = self._framework, self._rows, self._weights
        (count, k), width = weights.shape, rows.shape[1]
        with self.stream:
            buffers = self._buffers or [framework.empty(rows, 0)]
            outputs = buffers[0] if len(buffers) == 1 else framework.join(buffers)
            if count * k * width <= _BLOCK or not getattr(rows, "is_cpu", True):
                return framework.weighted_sum(framework.take(outputs, self._places), weights)
            sums, step = framework.empty(rows, count), max(_BLOCK // (k * width), 1)
            for i in range(0, count, step):
                terms = framework.take(outputs, self._places[i * k : (i + step) * k])
                sums[i : i + step] = framework.weighted_sum(terms, weights[i : i + step])
            return sums

    def release(self) -> None:
        """Lets go of the outputs."""
        self._buffers.clear()

    def _each_once(self, wanted: Indices) -> tuple[TensorLike, Indices]:
        """The rows that are wanted at all, and where each wanted one is among those."""
        count = self._rows.shape[0]
        if count == 1 or len(needed := np.bincount(wanted).nonzero()[0]) == count:
            return self._rows, wanted
        return self._framework.take(self._rows, needed), needed.searchsorted(wanted)
