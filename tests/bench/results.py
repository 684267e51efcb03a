"""The latest medians of each row, which the benchmarks leave for chart.py."""

import json
from pathlib import Path

FILE = Path(__file__).resolve().parents[2] / "build/bench.json"

#: By a row's name: Pushmesh's figure, and then those of the peers.
Medians = dict[str, list[float]]


def load() -> Medians:
    return dict(json.loads(FILE.read_text())) if FILE.exists() else {}


def save(medians: Medians) -> None:
    FILE.write_text(json.dumps(load() | medians))
