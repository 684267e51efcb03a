"""Results: their statistics, their tables, and reading them back."""

import json
import math
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from .._errors import InvalidArgument

#: Milliseconds in each step, by what they were spent on.
Samples: TypeAlias = dict[str, list[float]]
#: One model's training by one trainer, as --json prints it.
Result: TypeAlias = dict[str, Any]

#: That of a worker that is alone.
NO_TRANSPORT = "none"

_OBJECT = re.compile(r'\{\s*"')
#: Tells a broken result from other text with braces, whichever member has been sorted first.
_MEMBER = re.compile(
    r'"benchmark"\s*:\s*"train"|"by_worker"\s*:\s*\[|"transport"\s*:\s*"[^"]*"\s*,\s*"trainer"'
    r'|"(batch|backward)_ms"\s*:\s*\{\s*"(min|max)"'
)

_WORKER_TIMES = ("forward", "backward", "communication", "update", "batch")
_SERVER_TIMES = ("straggler", "summation")
_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "variance": statistics.pvariance,
    "stdev": statistics.pstdev,
}


def write(text: str) -> None:
    """In one piece, since workers may share their output."""
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def throughput(times: Samples, batch: int) -> float:
    return batch * 1e3 / statistics.fmean(times["batch"])


def summarize(workers: Sequence[Samples], servers: Sequence[Samples], batch: int) -> Result:
    pooled = {name: [time for each in workers for time in each[name]] for name in workers[0]}
    rates = [throughput(each, batch) for each in workers]
    steps = sorted(pooled["batch"])
    return {
        "samples_per_second": sum(rates),
        **{f"p{n}_us": 1e3 * steps[math.ceil(n * len(steps) / 100) - 1] for n in (50, 99)},
        "all": _describe(pooled),
        "by_worker": [
            {"samples_per_second": rate, **_describe(each)}
            for rate, each in zip(rates, workers, strict=True)
        ],
        "by_server": [_describe(each) for each in servers],
    }


def _describe(samples: Samples) -> dict[str, dict[str, float]]:
    return {
        f"{name}_ms": {label: compute(values) for label, compute in _STATISTICS.items()}
        for name, values in samples.items()
    }


def tables(result: Result) -> str:
    heading = (
        "\n{model} by {trainer}: {job}, transport {transport}, batches of {batch} on {device}, "
        "{samples_per_second:.1f} samples/s in all"
    )
    job = " and ".join(_counted(result[f"{role}s"], role) for role in ("worker", "server"))
    workers = [*enumerate(result["by_worker"]), ("all", result["all"])]
    lines = [heading.format_map(result | {"job": job}), *_table("worker", workers, _WORKER_TIMES)]
    if any(server["summation_ms"]["max"] for server in result["by_server"]):
        lines += _table("server", list(enumerate(result["by_server"])), _SERVER_TIMES)
    elif result["by_server"]:
        lines.append("The servers added nothing.")
    return "\n".join([*lines, ""])


def _counted(count: int, noun: str) -> str:
    return f"{count:d} {noun}{'' if count == 1 else 's'}"


def _table(role: str, nodes: Sequence[tuple[object, Result]], names: Sequence[str]) -> list[str]:
    row = "{:<14}{:>7}" + " {:>11}" * len(_STATISTICS)
    return [row.format("ms in a step", role, *_STATISTICS)] + [
        row.format(name, rank, *(f"{node[f'{name}_ms'][each]:.3f}" for each in _STATISTICS))
        for name in names
        for rank, node in nodes
    ]


def read(file: str) -> Iterator[Result]:
    """The results in what --json printed, however it was spaced, sorted or saved since.

    They may be inside other objects. A launcher's prefixes, other benchmarks' results and other
    text are skipped.
    """
    try:
        data = Path(file).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {file!r}: {error.strerror}") from None
    text, found = data.decode(json.detect_encoding(data), errors="replace"), False
    for position, result in _results(text):
        try:
            if isinstance(result, ValueError):
                raise result
            tables(result)
            if not 0 < result["all"]["batch_ms"]["mean"] < math.inf:
                raise ValueError("a step has no duration")
        except (LookupError, TypeError, ValueError) as error:
            number = text.count("\n", 0, position) + 1
            raise InvalidArgument(f"line {number} of {file!r} is damaged: {error!r}") from None
        found = True
        yield result
    if not found:
        raise InvalidArgument(f"{file!r} has no output of `pushmesh bench train --json`")


def _results(text: str) -> Iterator[tuple[int, Result | ValueError]]:
    """Each result, or the error of a broken one, with where its outermost object begins."""
    for position, outermost in _objects(text):
        unread: list[object] = [outermost]
        while unread:
            match value := unread.pop():
                case ValueError():
                    yield position, value
                case dict() if value.get("benchmark") == "train":
                    yield position, value
                case {"batch_ms": dict(times)} if times.keys() == _STATISTICS.keys():
                    yield position, ValueError("its beginning is missing")
                case dict():
                    unread += reversed(value.values())
                case list():
                    unread += reversed(value)
                case str():  # A log in JSON quotes the lines that a program printed.
                    unread += reversed([each for _, each in _objects(value)])


def _objects(text: str) -> Iterator[tuple[int, Result | ValueError]]:
    """Where each JSON object begins, and its value, or the error if it is a broken result."""
    decoder, end = json.JSONDecoder(), 0
    while start := _OBJECT.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            end = max(error.pos, start.end())
            line_end = text.find("\n", end)
            if _MEMBER.search(text, start.start(), len(text) if line_end < 0 else line_end):
                yield start.start(), ValueError(error.msg)
        else:
            yield start.start(), value
