"""Runs seeded trials of kills, pauses and cut links. See docs/internals/contributing.md.

Every trial is a fork of this process, and every node a fork of its trial, so nothing is imported
twice. A seed fixes a trial's scenario, job and plan, but not the timing.
"""

import argparse
import bisect
import collections
import faulthandler
import gc
import itertools
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import scenarios
from chaos_trial import StarvedError, Trial
from forked import libc
from plan import Planner
from sandbox import namespaces_work, sandbox

#: The exit status of a trial that has to be repeated, and how often that may happen.
STARVED, REPEATS = 75, 3

GOLDEN_RATIO = (1 + 5**0.5) / 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="that of the first trial")
    parser.add_argument("--scenario", choices=scenarios.SHARES, help="instead of the seed's")
    parser.add_argument("--jobs", type=int, default=7 * len(os.sched_getaffinity(0)))
    parser.add_argument("--patience", type=float, default=30, help="seconds that make a hang")
    parser.add_argument("--logs", type=Path, default=Path("build/chaos"))
    return parser.parse_args()


def scenario_of(seed):
    """Multiples of the golden ratio spread evenly, so a few dozen seeds reach every scenario."""
    ends = list(itertools.accumulate(scenarios.SHARES.values()))
    return list(scenarios.SHARES)[bisect.bisect(ends, seed * GOLDEN_RATIO % 1 * ends[-1])]


def run_trial(name, seed, patience, namespaces):
    rng = random.Random(f"{name} {seed}")
    scenario = scenarios.load(name)(rng)
    plan = Planner(scenario, rng).plan()
    print(f"{name} {seed}: {scenario.options}", *plan, sep="\n  ", flush=True)
    with sandbox(namespaces):
        Trial(scenario, seed, patience).run(plan)


def fork_trial(log, *arguments):
    """Returns the pid of a child that writes to `log`, and exits with 0 if the trial passes."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()  # Linux shares the cores among sessions, and in one all nodes would starve.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        libc.prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG: it cleans up if the run is cut short.
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o644)
        for stream in 1, 2:
            os.dup2(output, stream)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)  # Nodes inherit both.
        run_trial(*arguments)
        os._exit(0)
    except BaseException as error:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(STARVED if isinstance(error, StarvedError) else 1)
    finally:
        os._exit(1)


class Runner:
    def __init__(self, arguments):
        self._arguments = arguments
        self._namespaces = namespaces_work()
        self._running = {}
        self.tally = collections.defaultdict(collections.Counter)

    def start(self, name, seed, repeats=0):
        while len(self._running) >= self._arguments.jobs:
            self._reap()
        scenarios.load(name)
        gc.freeze()
        log = self._arguments.logs / f"{name}-{seed}.log"
        pid = fork_trial(log, name, seed, self._arguments.patience, self._namespaces)
        self._running[pid] = name, seed, repeats, log

    def finish(self):
        while self._running:
            self._reap()

    def _reap(self):
        pid, status, usage = os.wait4(-1, 0)
        name, seed, repeats, log = self._running.pop(pid)
        self.tally[name].update(cpu=usage.ru_utime + usage.ru_stime)
        if os.waitstatus_to_exitcode(status) == STARVED and repeats < REPEATS:
            self.tally[name].update(repeated=1)
            log.rename(log.with_suffix(f".starved{repeats}.log"))
            self.start(name, seed, repeats + 1)
            return
        self.tally[name].update(trials=1, failed=int(status != 0))
        if status == 0:
            log.unlink()
            return
        cause = log.read_text(errors="replace").rstrip().rpartition("\n")[2]
        print(f"FAILED: {cause}\n  log: {log}")
        print(f"  repeat: make chaos SCENARIO={name} SEED={seed} TRIALS=1", flush=True)


def main():
    arguments = parse_arguments()
    for name in [name for name in os.environ if name.startswith("PUSHMESH_")]:
        del os.environ[name]
    arguments.logs.mkdir(parents=True, exist_ok=True)
    seeds = range(arguments.seed, arguments.seed + arguments.trials)
    trials = [(arguments.scenario or scenario_of(seed), seed) for seed in seeds]
    began, runner = time.monotonic(), Runner(arguments)
    # In the order of the list, so that torch is imported, and forks get dearer, only at the end.
    for name, seed in sorted(trials, key=lambda trial: list(scenarios.SHARES).index(trial[0])):
        runner.start(name, seed)
    runner.finish()
    print(f"{'scenario':14} {'trials':>6} {'failed':>6} {'repeated':>8} {'CPU s each':>10}")
    for name, sums in runner.tally.items():
        cpu = sums["cpu"] / (sums["trials"] + sums["repeated"])
        print(f"{name:14} {sums['trials']:6} {sums['failed']:6} {sums['repeated']:8} {cpu:10.2f}")
    failed = sum(sums["failed"] for sums in runner.tally.values())
    print(f"{failed} of {len(trials)} trials failed, in {time.monotonic() - began:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
