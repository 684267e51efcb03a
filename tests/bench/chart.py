"""Prints the README's chart, as SVG, from the results that the benchmarks have saved."""

from html import escape
from math import log10

import results

# A row's name, its label, and the peers behind its other figures.
BARS = [
    ("field-shm-afd", "Attention/FFN layer, shared memory", "Open MPI, UCX, torch RPC"),
    ("field-tcp-afd", "Attention/FFN layer, TCP", "Open MPI, UCX, Gloo"),
    ("read-shm-4k", "4,096 KV pages of 4 KiB, shared memory", "NIXL, Mooncake"),
    ("read-tcp-4k", "4,096 KV pages of 4 KiB, TCP", "NIXL, Mooncake"),
    ("read-tcp-64k", "1,024 KV pages of 64 KiB, TCP", "NIXL, Mooncake"),
    ("step_resnet50", "DDP step of ResNet-50, with 4 servers", "Gloo"),
    ("hosts-fsdp", "FSDP2 step, 4 hosts of 4 workers", "Gloo"),
    ("small", "8 bytes each way, torch.distributed", "Gloo"),
    ("field-shm-small", "8 bytes each way, C", "Open MPI, UCX, torch RPC"),
    ("recovery", "DDP's recovery from a killed rank", "Gloo, torchrun"),
]
TITLE = "Pushmesh's speed as a multiple of the fastest peer's, on a logarithmic scale"
WIDTH, TOP, STEP = 780, 62, 28
#: Where the labels end, where a speed of 1 lies, and the length of the longest bar.
LABELS, LEVEL, SPAN = 290, 350, 300
AHEAD, BEHIND = "#2b7bba", "#c8553d"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(medians: results.Medians) -> str:
    bars = []
    for name, label, peers in BARS:
        ours, *others = medians[name]
        best, peer = min(zip(others, peers.split(", "), strict=True))
        bars.append((label, best / ours, peer))
    decade = SPAN / max(1, *(log10(speed) for _, speed, _ in bars))
    bottom = TOP + STEP * len(bars)
    shapes = [
        f'<rect width="{WIDTH}" height="{bottom + 12}" fill="white"/>',
        text(WIDTH / 2, 24, TITLE, "middle"),
        text(LEVEL, TOP - 10, "as fast as the peer", "middle"),
    ]
    for index, (label, speed, peer) in enumerate(bars):
        y, colour = TOP + STEP * index, AHEAD if speed >= 1 else BEHIND
        left, right = sorted([LEVEL, round(LEVEL + decade * log10(speed))])
        shapes += [
            text(LABELS, y + 18, label, "end"),
            f'<rect x="{left}" y="{y + 4}" width="{right - left}" height="20" fill="{colour}"/>',
            text(right + 8, y + 18, f"{speed:.{1 if speed >= 2 else 2}f} \u00d7 {peer}"),
        ]
    shapes.append(f'<path d="M{LEVEL} {TOP - 4}V{bottom}" stroke="black"/>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 12}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>"])


def main() -> None:
    medians = results.load()
    if missing := [name for name, _, _ in BARS if name not in medians]:
        raise SystemExit(f"run `make bench bench-torch` for the rows {', '.join(missing)}")
    print(draw(medians))


if __name__ == "__main__":
    main()
