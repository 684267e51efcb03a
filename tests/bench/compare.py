"""Measures Pushmesh beside Open MPI, Gloo, NIXL and others, and sets the results against targets.

Every round runs each program once, so that a change in the machine's speed hits all alike. A figure
is the median over the rounds. A missed target is reported, and is no failure.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import field
import large_jobs
import reads
import results
from quiet import QuietRuns
from rows import ROWS, Row, select

from programs import (
    ISOLATED,
    NETLAB,
    NETLAB_RATE,
    Command,
    Programs,
    Report,
    netlab_obstacle,
    reports_of,
    two_cores,
)


def measure(
    commands: list[Command], rounds: int, what: str, run: Callable[[Command], list[Report]]
) -> dict[Command, list[list[Report]]]:
    """Goes back and forth through `commands`, so that none always follows the same other."""
    measured: dict[Command, list[list[Report]]] = {command: [] for command in commands}
    for index in range(rounds if commands else 0):
        print(f"{what} {index + 1} of {rounds}", file=sys.stderr, flush=True)
        for command in list(measured)[:: 1 if index % 2 == 0 else -1]:
            measured[command].append(run(command))
    return measured


def table_line(row: Row, medians: list[float], rounds: list[tuple[float, ...]]) -> str:
    """`rounds` holds the row's figures in each round."""
    result = row.result(*medians)
    by_round = [row.result(*values) for values in rounds]
    cells = [
        row.name,
        row.meaning,
        f"{medians[0]:.2f}",
        ", ".join(f"{other:.2f}" for other in medians[1:]),
        f"{result:.2f}",
        f"{min(by_round):.2f} to {max(by_round):.2f}",
    ]
    if row.target is None:
        return format_cells([*cells, "", ""])
    met = result >= row.target if row.at_least else result <= row.target
    target = f"{'>=' if row.at_least else '<='} {row.target:g}"
    return format_cells([*cells, target, "met" if met else "MISSED"])


def format_cells(cells: list[str]) -> str:
    return "{:<26} {:<23} {:>10} {:>30} {:>7} {:>15} {:>8}  {}".format(*cells).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="names, globs or words such as shm; default: all")
    parser.add_argument("--programs", type=Path, default=Path("build/release/bin"))
    parser.add_argument("--mpirun", default="mpirun")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--netlab-rounds", type=int, default=1, help="its links are slow but steady"
    )
    parser.add_argument("--attempts", type=int, default=3, help="at a run that a busy host spoils")
    parser.add_argument("--seconds", type=float, default=0.5, help="timed, a program and round")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.netlab_rounds, arguments.attempts) < 1:
        parser.error("--rounds, --netlab-rounds and --attempts must be at least 1")
    rows = select(ROWS + field.ROWS + large_jobs.ROWS + reads.ROWS, arguments.rows)

    cores = two_cores()
    os.sched_setaffinity(0, cores)
    programs = Programs(arguments.programs.resolve(), arguments.mpirun, arguments.seconds, cores)
    commands = [figure.command(programs) for row in rows for figure in row.figures()]
    obstacle = netlab_obstacle() if any(command[0] == NETLAB for command in commands) else None
    if obstacle is not None:
        commands = [command for command in commands if command[0] != NETLAB]
    slow = [command for command in commands if command[0] == NETLAB and command[:3] != ISOLATED]
    direct = [command for command in commands if command not in slow]
    quiet = QuietRuns(cores, arguments.attempts)
    measured = measure(direct, arguments.rounds, "round", quiet.run)
    measured |= measure(slow, arguments.netlab_rounds, "netlab round", reports_of)

    print(f"\nOn cores {cores[0]} and {cores[1]}")
    if direct:
        stolen = statistics.mean(quiet.shares)
        print(f"Medians of {arguments.rounds} rounds, of which a hypervisor took {stolen:.1%}")
    if slow or obstacle:
        print(obstacle or f"netlab: links of {NETLAB_RATE}, rounds: {arguments.netlab_rounds}")
    if any(programs.mpirun in command for command in measured):
        print(f"Open MPI {programs.mpi_version} ({programs.mpirun})")
    print(format_cells(["row", "figure", "Pushmesh", "other", "result", "by round", "target", ""]))
    medians = {}
    for row in rows:
        if row.ours.command(programs) not in measured:
            print(format_cells([row.name, row.meaning, "", "", "", "", "", "NOT RUN"]))
            continue
        columns = [[*map(each.read, measured[each.command(programs)])] for each in row.figures()]
        medians[row.name] = [statistics.median(column) for column in columns]
        print(table_line(row, medians[row.name], list(zip(*columns, strict=True))))
    results.save(medians)


if __name__ == "__main__":
    main()
