"""What a table's second copy costs a push: `pushmesh bench store` with one copy and with two.

Both jobs have one worker and two servers on this host, and they take turns.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys

TARGET = 1.7


def push_microseconds(copies: int, flags: list[str]) -> float:
    command = [sys.executable, "-m", "pushmesh", "bench", "store", "--json", "--servers=2"]
    lines = subprocess.check_output([*command, f"--copies={copies}", *flags]).splitlines()
    (push,) = (row for row in map(json.loads, lines) if row["operation"] == "push")
    return float(push["p50_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to measure each job")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) <= 0:
        parser.error("every number must be above 0")
    for transport, (update, batch) in itertools.product(
        ("shm", "tcp"), (("sgd", 16), ("sgd", 4096), ("adam", 4096))
    ):
        flags = [f"--transport={transport}", f"--update={update}", f"--batch={batch}"]
        flags += ["--rows=1000000", f"--seconds={arguments.seconds}"]
        rounds = [
            (push_microseconds(1, flags), push_microseconds(2, flags))
            for _ in range(arguments.rounds)
        ]
        one, two = map(statistics.median, zip(*rounds, strict=True))
        ratios = [second / first for first, second in rounds]
        print(
            f"{transport}, {update}, {batch:,} rows: two copies cost {two / one:.2f} times one "
            f"(target: at most {TARGET}), {min(ratios):.2f} to {max(ratios):.2f} by round: "
            f"{two:,.1f} us against {one:,.1f} us"
        )


if __name__ == "__main__":
    main()
