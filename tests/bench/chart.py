"""Draws the README's chart, as SVG, from what `compare.py --json` has saved."""

import argparse
import json
from html import escape
from pathlib import Path

# A row's name, its label, and the peers behind its `others`.
BARS = [
    ("shm-afd-alloc", "Attention/FFN layer, shared memory, with alloc", "Open MPI"),
    ("field-shm-afd", "Attention/FFN layer, shared memory", "Open MPI, UCX, torch RPC"),
    ("field-tcp-afd", "Attention/FFN layer, TCP", "Open MPI, UCX, Gloo"),
    ("field-shm-bulk", "64 MiB, shared memory", "Open MPI, UCX, torch RPC"),
    ("field-tcp-bulk", "64 MiB, TCP", "Open MPI, UCX, Gloo"),
    ("field-shm-small", "8 bytes, shared memory", "Open MPI, UCX, torch RPC"),
    ("field-allreduce-25m", "Allreduce of 25 MiB, shared memory", "Open MPI, UCX"),
    ("allreduce-tcp-25m", "Allreduce of 25 MiB, TCP", "Open MPI, Gloo"),
    ("netlab-25m-8+8", "The same, 8 workers and 8 servers, 400 Mbit/s", "Gloo"),
]
WIDTH, TOP, STEP, AXIS, SPAN = 780, 62, 28, 330, 290
AHEAD, BEHIND = "#2b7bba", "#c8553d"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(results: dict[str, list[float]]) -> str:
    """`results` holds each row's medians: ours, and then the peers'."""
    bars = []
    for name, label, peers in BARS:
        ours, *others = results[name]
        best, peer = min(zip(others, peers.split(", "), strict=True))
        bars.append((label, best / ours, peer))
    scale = SPAN / max(1, *(speed for _, speed, _ in bars))
    bottom, level = TOP + STEP * len(bars), AXIS + scale
    shapes = [
        f'<rect width="{WIDTH}" height="{bottom + 12}" fill="white"/>',
        text(WIDTH / 2, 24, "Pushmesh's speed, as a multiple of the fastest peer's", "middle"),
        text(level, TOP - 10, "level", "middle"),
    ]
    for index, (label, speed, peer) in enumerate(bars):
        y, colour = TOP + STEP * index, AHEAD if speed >= 1 else BEHIND
        length = speed * scale
        shapes += [
            text(AXIS - 10, y + 18, label, "end"),
            f'<rect x="{AXIS}" y="{y + 4}" width="{length:.0f}" height="20" fill="{colour}"/>',
            text(max(AXIS + length, level) + 8, y + 18, f"{speed:.2f} \u00d7 {peer}"),
        ]
    shapes.append(f'<path d="M{level:.0f} {TOP - 4}V{bottom}" stroke="black"/>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 12}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    if missing := [name for name, _, _ in BARS if name not in results]:
        parser.error(f"{arguments.results} lacks the rows {', '.join(missing)}")
    arguments.chart.write_text(draw(results), encoding="utf-8")


if __name__ == "__main__":
    main()
