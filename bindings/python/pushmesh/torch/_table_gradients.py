"""Gives all workers the whole gradient of each synchronous table, as DDP does a sparse one's.

Every worker then finds the same overflow and the same norm, so their GradScalers and their dense
parameters stay alike. A round is an allgather of what each has, and then of the keys and rows.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch

from .._errors import Mismatch
from .._group import Group
from .._table import Table
from .._worker import Worker
from ._backward import BackwardEnd
from ._sums import wait_all
from ._table_parameter import Rows, TableParameter, coalesce, no_rows

# A worker's announcement has its rank, whether it is in `step`, and a number for each table: after
# a pass its count of keys, and in `step` its gradient's norm. Either is _NONE without a gradient.
_RANK, _IN_STEP, _TABLES = 0, 1, 2
_NONE = -1

# Norms that GPUs of different kinds have clipped may differ by rounding.
_NORM_TOLERANCE = 1e-4


class TableGradients:
    def __init__(
        self, worker: Worker, group: Group | None, parameters: dict[Table, TableParameter]
    ) -> None:
        self._rank = worker.rank
        self._parameters = dict(sorted(parameters.items(), key=lambda item: item[0].name))
        self._name = f"gradients of table {next(iter(self._parameters)).name}"
        self._allgather = partial(worker.allgather_async, group=group)
        self._backward_end = BackwardEnd(self._end_pass)

    def arm(self) -> None:
        """Call it from a hook, to have a round at the end of that backward pass."""
        self._backward_end.arm()

    def _end_pass(self) -> Iterator[bool]:
        own = {}
        for table, parameter in self._parameters.items():
            parameter.follow_regroup()
            if parameter.local:
                own[table], parameter.local = coalesce(parameter.local), []
        counts = [len(own[table][0]) if table in own else _NONE for table in self._parameters]
        announcing = self._allgather(self._announcement(False, counts), name=self._name)
        yield True
        yield from self._gather(torch.from_dlpack(announcing.wait()), own)

    def _announcement(self, in_step: bool, numbers: list[int] | list[float]) -> torch.Tensor:
        return torch.tensor([[self._rank, in_step, *numbers]], dtype=torch.float64, device="cpu")

    def _gather(self, announced: torch.Tensor, own: dict[Table, Rows]) -> Iterator[bool]:
        gathered, ops = {}, []
        columns = announced[announced[:, _IN_STEP] == 0, _TABLES:].T.long().tolist()
        for table, counts in zip(self._parameters, columns, strict=True):
            if max(counts) == _NONE:
                continue
            total = sum(count for count in counts if count != _NONE)
            keys, rows = own.get(table) or no_rows(table)
            gathered[table] = keys.new_empty(total), rows.new_empty(total, table.width)
            ops += [
                self._allgather(keys, out=gathered[table][0], name=f"keys of table {table.name}"),
                self._allgather(rows, out=gathered[table][1], name=f"rows of table {table.name}"),
            ]
        yield True
        wait_all(ops)
        for table, (keys, rows) in gathered.items():
            mean = table.declaration["mean"]
            self._parameters[table].add((keys, rows.div_(len(announced)) if mean else rows))

    def shares(self) -> dict[Table, Rows | None]:
        """Waits until all workers are in `step`, and returns what this one is to push.

        Until then it takes part in the rounds of workers that make more backward passes.
        """
        while True:
            whole = {table: each.rows_for_step() for table, each in self._parameters.items()}
            norms = [_norm(rows[1]) if rows else _NONE for rows in whole.values()]
            announcing = self._allgather(self._announcement(True, norms), name=self._name)
            announced = torch.from_dlpack(announcing.wait())
            if announced[:, _IN_STEP].all():
                break
            for _ in self._gather(announced, {}):
                pass
        ranks = announced[:, _RANK].long().tolist()
        for table, column in zip(whole, announced[:, _TABLES:].T.tolist(), strict=True):
            _check_alike(table, dict(zip(ranks, column, strict=True)))
        index = ranks.index(self._rank)
        return {t: rows and _share(t, rows, index, len(ranks)) for t, rows in whole.items()}


def _norm(rows: torch.Tensor) -> float:
    norm: float = torch.linalg.vector_norm(rows, dtype=torch.float64).item()
    return math.inf if math.isnan(norm) else norm


def _check_alike(table: Table, norms: dict[int, float]) -> None:
    """Every worker must find the same fault, so each is compared with the first."""

    def describe(rank: int) -> str:
        gradient = "none" if norms[rank] == _NONE else f"one of norm {norms[rank]:g}"
        return f"worker {rank} has {gradient}"

    first = next(iter(norms))
    for rank, norm in norms.items():
        if not math.isclose(norm, norms[first], rel_tol=_NORM_TOLERANCE):
            raise Mismatch(
                f"the workers' gradients of table {table.name!r} differ: {describe(first)}, and "
                f"{describe(rank)}. All must zero, unscale and clip alike, after their last "
                "backward pass through the model"
            )


def _share(table: Table, whole: Rows, index: int, count: int) -> Rows:
    """Each worker pushes other rows, so that the servers receive the gradient once."""
    keys, rows = (each.tensor_split(count)[index] for each in whole)
    return keys, rows * count if table.declaration["mean"] else rows
