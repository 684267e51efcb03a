"""Plays scenarios on drivers, one process to a node."""

import contextlib
import itertools
import os
import select
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from scenario_list import Step

ROOT = Path(__file__).resolve().parents[2]
DRIVERS = ROOT / "build/conformance"
CUDA_DOUBLE = ROOT / "build/release/tests/gpu"
LANGUAGES = ("c", "python", "java", "rust")
PATIENCE = 60  # Seconds for one answer.


class Failure(Exception):
    pass


class Driver:
    def __init__(self, language):
        path = DRIVERS / language
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing: run `make conformance-{language}`")
        self.language = language
        folders = [str(CUDA_DOUBLE), os.environ.get("LD_LIBRARY_PATH")]
        settings = os.environ | {
            "LD_LIBRARY_PATH": ":".join(filter(None, folders)),
            "CUDA_DOUBLE_STRICT": "1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([path], env=settings, text=True, **pipes)

    def ask(self, command):
        with contextlib.suppress(BrokenPipeError):
            print(command, file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            return f"nothing-in-{PATIENCE}-s"
        return self.process.stdout.readline().rstrip("\n") or f"exit-{self.process.wait()}"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def end(self):
        """Returns the exit status."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.kill()
            self.process.stdout.close()


class Pool:
    """Keeps drivers from job to job, since some take long to start."""

    def __init__(self):
        self._idle = defaultdict(list)

    def take(self, language):
        return self._idle[language].pop() if self._idle[language] else Driver(language)

    def give_back(self, driver):
        if driver.process.poll() is None:
            self._idle[driver.language].append(driver)
        else:
            driver.end()

    def end(self):
        """Returns the drivers that did not exit with 0."""
        ends = [(one.language, one.end()) for one in itertools.chain(*self._idle.values())]
        return [end for end in ends if end[1] != 0]


def casts(job, languages):
    """Each is a title, and a language for every node of `job`."""
    nodes = job.nodes()
    if job.mix == "pairs":
        for worker, server in itertools.product(languages, repeat=2):
            yield f"{worker}-{server}", {n: worker if n[0] == "w" else server for n in nodes}
    elif job.mix == "mixed":
        for shift in range(len(languages)):
            cast = {n: languages[(i + shift) % len(languages)] for i, n in enumerate(nodes)}
            yield "+".join(cast.values()), cast
    else:
        raise ValueError(f"job {job.name} must be `pairs` or `mixed`")


class Performance:
    """A job on drivers. Worker 0's holds the scheduler too."""

    def __init__(self, pool, job, cast):
        self._pool, self._job = pool, job
        self._drivers = {node: pool.take(language) for node, language in cast.items()}
        self._threads = ThreadPoolExecutor(len(cast))
        self._address = ""
        self._folder = tempfile.TemporaryDirectory()

    def start(self):
        size = {key: self._job.options[key] for key in ("workers", "servers")}
        opening = {"as": "scheduler", "scheduler": "127.0.0.1:0", **size}
        answer = self._take(Step("start", "w0", "scheduler", opening))
        self._address = answer.partition("address=")[2]
        ranks = {key: self._job.options.get(f"max_{key}", count) for key, count in size.items()}
        steps = []
        for node in self._drivers:
            options = {"as": "node", "scheduler": "$address", "rank": node[1:], **self._job.options}
            verb = "worker" if node[0] == "w" else "server"
            steps.append(Step("start", node, verb, options, exact={"rank": node[1:], **ranks}))
        self._phase(steps)

    def play(self, scenario):
        made = []
        for phase in scenario.phases:
            self._phase(phase)
            made += [(s.node, name) for s in phase for name in s.arguments.get("as", "").split(",")]
        self._drop(reversed(made))

    def finish(self):
        self._drop((node, "node") for node in self._drivers)
        self._drop([("w0", "scheduler")])

    def release(self):
        self._threads.shutdown()
        self._folder.cleanup()
        for driver in self._drivers.values():
            self._pool.give_back(driver)

    def abandon(self):
        for driver in self._drivers.values():
            driver.kill()

    def _drop(self, objects):
        self._phase([Step("end", node, "drop", {"on": name}) for node, name in objects if name])

    def _phase(self, steps):
        def take_all(node):
            for step in steps:
                if step.node == node:
                    self._take(step)

        runs = [self._threads.submit(take_all, node) for node in {step.node for step in steps}]
        for run in wait(runs, return_when=FIRST_EXCEPTION).done:
            run.result()

    def _take(self, step):
        driver = self._drivers[step.node]
        if step.verb == "kill":
            driver.kill()
        if driver.process.returncode is not None and step.verb in ("kill", "drop"):
            return "ok"
        command = step.command().replace("$address", self._address)
        answer = driver.ask(command.replace("$folder", self._folder.name))
        if objection := step.objection(answer):
            raise Failure(f"{step.place}: {step.node} in {driver.language}: {objection}")
        return answer


def failures_of(pool, job, cast, most=5):
    """Plays all of `job`. After a failure it goes on with fresh drivers, `most` times."""
    failures, waiting = [], list(job.scenarios)
    while waiting and len(failures) < most:
        performance, title = Performance(pool, job, cast), None
        try:
            performance.start()
            while waiting:
                title = waiting[0].name
                performance.play(waiting.pop(0))
            performance.finish()
        except BaseException as error:
            performance.abandon()
            if not isinstance(error, Failure):
                raise
            failures.append(f"{title or 'the start'}\n{error}")
            if title is None:
                break
        finally:
            performance.release()
    return failures
