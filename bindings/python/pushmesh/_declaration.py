"""A table's declaration: keywords in torch.optim's spelling, and pushmesh_table_options' fields."""

from collections.abc import Mapping
from typing import Any, TypedDict

from . import _native
from ._adapt import dtype_name
from ._choices import choose
from ._errors import InvalidArgument


class Declaration(TypedDict, total=False):
    """The keywords that declare a table."""

    dtype: object
    dense: bool
    copies: int
    update: str
    consistency: str
    staleness: int
    mean: bool
    init: str
    init_mean: float
    init_scale: float
    seed: int
    lr: float
    weight_decay: float
    maximize: bool
    momentum: float
    dampening: float
    nesterov: bool
    lr_decay: float
    initial_accumulator_value: float
    eps: float
    betas: tuple[float, float]
    amsgrad: bool
    decoupled_weight_decay: bool


_CHOICES = {
    "update": {
        "assign": _native.UPDATE_ASSIGN,
        "add": _native.UPDATE_ADD,
        "sgd": _native.UPDATE_SGD,
        "adagrad": _native.UPDATE_ADAGRAD,
        "adam": _native.UPDATE_ADAM,
    },
    "consistency": {
        "async": _native.CONSISTENCY_ASYNC,
        "sync": _native.CONSISTENCY_SYNC,
        "bounded": _native.CONSISTENCY_BOUNDED,
    },
    "init": {
        "constant": _native.INIT_CONSTANT,
        "uniform": _native.INIT_UNIFORM,
        "normal": _native.INIT_NORMAL,
    },
}
_FLAGS = {
    "dense": _native.TABLE_DENSE,
    "mean": _native.TABLE_MEAN,
    "maximize": _native.TABLE_MAXIMIZE,
    "nesterov": _native.TABLE_NESTEROV,
    "amsgrad": _native.TABLE_AMSGRAD,
    "decoupled_weight_decay": _native.TABLE_DECOUPLED,
}
#: The bits that say a keyword was given. A restored table takes the others from its snapshot.
_FIELDS = {
    "width": _native.FIELD_WIDTH,
    "dtype": _native.FIELD_DTYPE,
    "copies": _native.FIELD_COPIES,
    "update": _native.FIELD_UPDATE,
    "consistency": _native.FIELD_CONSISTENCY,
    "staleness": _native.FIELD_STALENESS,
    "init": _native.FIELD_INITIALIZER,
    "seed": _native.FIELD_SEED,
    "init_mean": _native.FIELD_INIT_MEAN,
    "init_scale": _native.FIELD_INIT_SCALE,
    "weight_decay": _native.FIELD_WEIGHT_DECAY,
    "momentum": _native.FIELD_MOMENTUM,
    "dampening": _native.FIELD_DAMPENING,
    "lr_decay": _native.FIELD_LEARNING_RATE_DECAY,
    "initial_accumulator_value": _native.FIELD_INITIAL_ACCUMULATOR,
    "eps": _native.FIELD_EPSILON,
    "betas": _native.FIELD_BETA1 | _native.FIELD_BETA2,
}

_OPTIMIZER = ("lr", "weight_decay", "maximize")
_ALWAYS = ("width", "dtype", "dense", "copies", "update", "consistency", "init", "init_mean")

#: The further keywords that each choice gives a meaning.
_BROUGHT_BY = {
    "sgd": (*_OPTIMIZER, "momentum", "dampening", "nesterov"),
    "adagrad": (*_OPTIMIZER, "lr_decay", "initial_accumulator_value", "eps"),
    "adam": (*_OPTIMIZER, "betas", "eps", "amsgrad", "decoupled_weight_decay"),
    "sync": ("mean",),
    "bounded": ("staleness",),
    "uniform": ("init_scale", "seed"),
    "normal": ("init_scale", "seed"),
}


def to_keywords(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that have a meaning for a table with these fields."""
    chosen = {
        name: next(word for word, code in choices.items() if code == fields[name])
        for name, choices in _CHOICES.items()
    }
    flags = {name: bool(fields["flags"] & bit) for name, bit in _FLAGS.items()}
    values = {**fields, **chosen, **flags, "betas": (fields["beta1"], fields["beta2"])}
    brought = (name for word in chosen.values() for name in _BROUGHT_BY.get(word, ()))
    return {name: values[name] for name in (*_ALWAYS, *brought)}


def to_fields(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the defaults, and refuses a keyword that would be ignored."""
    codes = {
        name: choose(name, keywords[name], choices)
        for name, choices in _CHOICES.items()
        if name in keywords
    }
    fields = _native.table_defaults(codes.get("update", _native.UPDATE_ASSIGN)) | codes
    fields["stated"] = sum(_FIELDS.get(name, 0) for name in keywords)
    fields["stated_flags"] = sum(_FLAGS.get(name, 0) for name in keywords)
    meaningful = to_keywords(fields)
    for name, value in keywords.items():
        if name not in meaningful:
            chosen = ", ".join(f"{choice}={meaningful[choice]!r}" for choice in _CHOICES)
            raise InvalidArgument(
                f"a table with {chosen} takes no {name!r}, only {', '.join(meaningful)}"
            )
        if name in _FLAGS:
            if value not in (False, True):
                raise InvalidArgument(f"{name} must be True or False, not {value!r:.80}")
            fields["flags"] |= _FLAGS[name] if value else 0
        elif name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise InvalidArgument(f"betas must be a pair of numbers, not {value!r:.80}")
            fields["beta1"], fields["beta2"] = value
        elif name not in codes:
            fields[name] = dtype_name(value) if name == "dtype" else value
    return fields
