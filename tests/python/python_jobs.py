"""Jobs for the tests: nodes in this process, and programs in others."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest

import pushmesh

#: Seconds after which a test gives up on something that should happen at once.
DEADLINE = 60

ROOT = Path(__file__).parents[2]

ECHO_SERVER = """
with pushmesh.Server() as server:
    print("ready")
    for request in server:
        request.respond(request.tensors[: len(request.pulls)], meta=request.meta)
"""


def run(*command, status=0, timeout=DEADLINE):
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout if status == 0 else result.stderr


def in_thread(function, *arguments, **keywords):
    """Starts a call on a daemon thread, so that one that hangs fails only its own test."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait_until(condition):
    """Polls for something that has no event to wait on."""
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def task_state(task):
    """The kernel's letter for a process or thread: S is asleep, T stopped."""
    return Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()[0]


def thread_states(pid):
    states = set()
    for task in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            states.add(task_state(task))
    return states


def footprint(pid):
    """Resident KiB apart from shared rings, which fill up slowly; descriptors; and threads."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return int(status["RssAnon"].split()[0]), descriptors, int(status["Threads"])


FATES = pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])


def doomed_job(job, fate, *size, **options):
    # A kill has to be noticed by other means than the peer time-out.
    return job(*size, **options, peer_timeout=1.5 if fate == signal.SIGSTOP else 10 * DEADLINE)


def freeze(program):
    program.signal(signal.SIGSTOP)
    wait_until(lambda: thread_states(program.pid) == {"T"})


class Program:
    """Python code in its own process, with `pushmesh` imported and options in its environment."""

    def __init__(self, code, options):
        variables = {f"PUSHMESH_{name.upper()}": str(value) for name, value in options.items()}
        prelude = (
            "import ctypes, os, signal, sys, threading, pushmesh\n"
            # PR_SET_PDEATHSIG: not even a frozen program outlives the tests.
            "ctypes.CDLL(None).prctl(1, signal.SIGKILL)\n"
            # A shell that starts the tests in the background makes them ignore Ctrl-C.
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-X", "dev", "-c", prelude + textwrap.dedent(code)],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.pid = self.process.pid
        self.output = ""
        self._lines = queue.SimpleQueue()
        self._reader = in_thread(self._read)

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line
                self._lines.put(line)
        self._lines.put(None)

    def expect(self, text):
        """Returns the next line of output that contains `text`."""
        while (line := self._lines.get(timeout=DEADLINE)) is not None:
            if text in line:
                return line
        raise AssertionError(f"the program ended without saying {text!r}:\n{self.output}")

    def proceed(self, line=""):
        """Lets an `input()` in the program return `line`."""
        print(line, file=self.process.stdin, flush=True)

    def wait_asleep(self):
        wait_until(lambda: task_state(self.pid) == "S")

    def wait_idle(self):
        """Waits until no thread runs, so that none is ending, or keeps the GIL from the others."""
        wait_until(lambda: thread_states(self.pid) == {"S"})
        self.wait_asleep()  # It was looked at first, and may have got the GIL since.

    def signal(self, number):
        self.process.send_signal(number)

    def finish(self, status=0):
        """Checks how the program ends, and returns all its output."""
        actual = self.process.wait(DEADLINE)
        self._reader.result(DEADLINE)
        assert actual == status, self.output
        assert "Exception ignored" not in self.output
        return self.output

    def close(self):
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


class Job(contextlib.ExitStack):
    """A scheduler, and whatever nodes and programs a test adds. All are gone when it ends."""

    def __init__(self, workers=1, servers=1, **options):
        super().__init__()
        self.options = {"workers": workers, "servers": servers, "join_timeout": DEADLINE} | options
        if "scheduler" not in options:
            self.scheduler = self.enter_context(
                pushmesh.Scheduler(scheduler="127.0.0.1:0", **self.options)
            )
            self.options["scheduler"] = self.scheduler.address
        self.options.setdefault("timeout", DEADLINE)

    def run(self, code, **options):
        return self.enter_context(contextlib.closing(Program(code, self.options | options)))

    def start(self, role, **options):
        """Returns the future of a node that is joining."""
        return in_thread(role, **self.options | options)

    def join(self, *roles):
        """Returns a node of each of the classes in `roles`, ranked in that order."""
        futures = [self.start(role, rank=roles[:i].count(role)) for i, role in enumerate(roles)]
        nodes = [self.enter_context(future.result(2 * DEADLINE)) for future in futures]
        return nodes if len(nodes) > 1 else nodes[0]
