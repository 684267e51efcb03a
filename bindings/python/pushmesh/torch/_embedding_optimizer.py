"""An optimizer whose step pushes the gradients of embedding layers."""

import weakref
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from .._errors import InvalidArgument
from .._group import Group
from .._table import Table
from .._worker import Worker
from ._embedding import Layer
from ._gradients import is_summed
from ._regroups import stale_step
from ._sums import wait_all
from ._table_gradients import TableGradients
from ._table_parameter import Rows, TableParameter, no_rows
from ._wrapper import Loss

#: The hooks of each table's optimizer, which a later one removes.
_hooks: weakref.WeakKeyDictionary[Table, list[RemovableHandle]] = weakref.WeakKeyDictionary()

#: What schedulers read and set in every param group when they cycle momentum.
_MOMENTUM_KEYS = ("momentum", "betas", "base_momentum", "max_momentum")


class _FixedMomentum(InvalidArgument, KeyError):
    """A KeyError too, so that a group's `get` returns its default."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it.


class _ParamGroup(UserDict[str, Any]):
    """Its "lr" is the table's own, which a restore or the program may set too."""

    def __init__(self, table: Table, parameter: TableParameter) -> None:
        self._table = table
        self.data = {"params": [parameter], "lr": table.lr}

    def __getitem__(self, key: str) -> Any:  # noqa: ANN401
        self._refuse_momentum(key)
        return self._table.lr if key == "lr" else self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:  # noqa: ANN401
        self._refuse_momentum(key)
        if key == "lr":
            self._table.lr = float(value)
        elif key in self._table.declaration:
            raise InvalidArgument(f"{key} is part of the declaration of table {self._table.name!r}")
        else:
            self.data[key] = value

    def _refuse_momentum(self, key: str) -> None:
        if key in _MOMENTUM_KEYS:
            raise _FixedMomentum(
                f"momentum is part of the declaration of table {self._table.name!r}, so its param "
                f"group has no {key!r}: pass cycle_momentum=False to OneCycleLR or CyclicLR"
            )

    def __repr__(self) -> str:
        return repr(dict(self))


class EmbeddingOptimizer(torch.optim.Optimizer):
    """Trains the tables of a model's Embedding and EmbeddingBag layers, by their update rules.

    Backward passes then only accumulate gradients, and `step` pushes them. Each table gets a
    parameter in the model, whose `grad` has the rows in use, so GradScaler, clipping, `zero_grad`
    and schedulers work as with torch.nn.Embedding.

    Each backward pass ends by combining the workers' gradients of synchronous tables, so all
    workers clip alike and skip the same steps. All of them must call `step`.

    Args:
        model: A module, or several. Each table has a param group, whose "lr" is `table.lr`.
        optimizer: That of the other parameters. Its groups come first, and it steps and is skipped
            with the tables.
        group: The workers that push to the synchronous tables, if others have called `leave`.
    """

    _steps_tables = True

    def __init__(
        self,
        model: torch.nn.Module | Iterable[torch.nn.Module],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        group: Group | None = None,
    ) -> None:
        _check_other(optimizer)
        modules = _as_module(model)
        layers = _trainable_layers(modules)
        dense = [each for each in modules.parameters() if not isinstance(each, TableParameter)]
        tables = list(dict.fromkeys(layer.table for layer in layers))
        shared = [each for each in tables if _is(each, "sync")]
        if len({id(each._worker) for each in shared}) > 1:
            raise InvalidArgument("the synchronous tables of one optimizer must be one worker's")

        device = dense[0].device if dense else torch.device("cpu")
        self._parameters: dict[Table, TableParameter] = {}
        for layer in layers:
            self._parameters[layer.table] = layer._adopt_parameter(self, device)
        self._table_groups = [_ParamGroup(*pair) for pair in self._parameters.items()]
        self.optimizer, self._dense = optimizer, dense
        # As when an optimizer is unpickled, this makes its hooks and leaves its groups alone.
        self.__setstate__({"defaults": dict(optimizer.defaults) if optimizer else {}})

        for table, parameter in self._parameters.items():
            parameter.on_local = None
            for hook in _hooks.pop(table, []):
                hook.remove()
        self._shared = self._share(shared, group, dense) if shared else None

    def _share(
        self, tables: list[Table], group: Group | None, dense: list[torch.Tensor]
    ) -> TableGradients:
        parameters = {table: self._parameters[table] for table in tables}
        shared = TableGradients(cast(Worker, tables[0]._worker), group, parameters)
        # A worker whose batch uses no table must have the others' gradients before it clips.
        arm = _weakly(shared)
        hooks = [
            each.register_post_accumulate_grad_hook(arm) for each in dense if each.requires_grad
        ]
        for table, parameter in parameters.items():
            parameter.on_local, _hooks[table] = arm, hooks
        return shared

    @property
    def param_groups(self) -> list[Any]:
        return [*(self.optimizer.param_groups if self.optimizer else ()), *self._table_groups]

    @property
    def state(self) -> dict[torch.Tensor, Any]:
        """The tables' own is on the servers."""
        return self.optimizer.state if self.optimizer else {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self.optimizer:
            raise InvalidArgument("this EmbeddingOptimizer has no optimizer for other parameters")
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.optimizer:
            self.optimizer.zero_grad(set_to_none)
        for parameter in self._parameters.values():
            parameter.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The other optimizer's, and the tables' groups. Their state is in a snapshot."""
        own = self.optimizer.state_dict() if self.optimizer else {"state": {}, "param_groups": []}
        groups = [{**group, "params": []} for group in self._table_groups]
        return {**own, "param_groups": [*own["param_groups"], *groups]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, count = state_dict["param_groups"], len(self._table_groups)
        if len(groups) != len(self.param_groups):
            raise InvalidArgument(
                f"the state has {len(groups)} param groups, but this optimizer has "
                f"{len(self.param_groups)}, of which {count} are for tables"
            )
        if self.optimizer:
            self.optimizer.load_state_dict({**state_dict, "param_groups": groups[:-count]})
        for group, saved in zip(self._table_groups, groups[-count:], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})

    def __getstate__(self) -> dict[str, Any]:
        raise InvalidArgument("an EmbeddingOptimizer cannot be copied: save its state_dict()")

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss:
        """Pushes each table's gradient as one step, and returns when the servers have taken it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if [each for each in self._parameters.values() if each.follow_regroup()]:
            raise stale_step()
        due: dict[Table, Rows | None] = self._shared.shares() if self._shared else {}
        for table, parameter in self._parameters.items():
            if table not in due:
                if parameter.was_read and table._worker.num_workers > 1:
                    self._check_no_replicas(table)
                # Other workers would wait for one that fell behind on a bounded table.
                idle = no_rows(table) if _is(table, "bounded") else None
                due[table] = parameter.rows_for_step() or idle
        wait_all([table.push_async(*rows) for table, rows in due.items() if rows])
        if self.optimizer:
            self.optimizer.step()
        return loss

    def _check_no_replicas(self, table: Table) -> None:
        """A norm or an overflow that is one worker's alone would set its dense parameters apart."""
        distributed = dist.is_initialized() and dist.get_world_size() > 1
        groups = self.optimizer.param_groups if self.optimizer else []
        dense = [*self._dense, *(each for group in groups for each in group["params"])]
        if any(each.requires_grad and (distributed or is_summed(each)) for each in dense):
            raise InvalidArgument(
                f"each worker has its own gradient of table {table.name!r}, so clipping or a "
                "GradScaler would make the workers' copies of the other parameters differ: declare "
                "the table with consistency='sync' and mean=True"
            )


def _is(table: Table, consistency: str) -> bool:
    """Whether the table has that consistency, and there are other workers to keep it with."""
    return table.declaration["consistency"] == consistency and table._worker.num_workers > 1


def _weakly(shared: TableGradients) -> Callable[..., None]:
    """So that a model does not keep its optimizer, nor a table's parameter the table."""
    reference = weakref.ref(shared)

    def arm(*_: object) -> None:
        if alive := reference():
            alive.arm()

    return arm


def _check_other(optimizer: object) -> None:
    if isinstance(optimizer, EmbeddingOptimizer | torch.optim.LBFGS):
        raise InvalidArgument(f"{type(optimizer).__name__} cannot step together with tables")
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise InvalidArgument(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r:.80}")


def _as_module(model: object) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    items = list(model) if isinstance(model, Iterable) else [model]
    if not items or not all(isinstance(each, torch.nn.Module) for each in items):
        raise InvalidArgument("an EmbeddingOptimizer takes a model or layers, not their parameters")
    return torch.nn.ModuleList(items)


def _trainable_layers(model: torch.nn.Module) -> list[Layer]:
    """Frozen ones too, since they may be thawed."""
    layers = [m for m in model.modules() if isinstance(m, Layer) and m.table.lr is not None]
    if not layers:
        raise InvalidArgument(
            "the model has no Embedding or EmbeddingBag whose pushmesh table has an optimizer"
        )
    return layers
