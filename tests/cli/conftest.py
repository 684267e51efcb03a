"""Runs the `pushmesh` that is on PATH. Every wait has a deadline, and none is a measurement."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

DEADLINE = 120


class Process:
    """A running `pushmesh`, in a session of its own. Its output is bytes."""

    def __init__(self, arguments, env, **options):
        program = shutil.which("pushmesh")
        assert program, "pushmesh is not on PATH; `make test-python` installs it"
        inherited = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.popen = subprocess.Popen(
            [program, *map(str, arguments)],
            env=inherited | env,
            bufsize=0,
            start_new_session=True,
            **pipes | options,
        )

    def read_until(self, end, fd=None):
        fd = self.popen.stdout.fileno() if fd is None else fd
        text = b""
        while not text.endswith(end):
            assert select.select([fd], [], [], DEADLINE)[0], f"no {end} after {text}"
            byte = os.read(fd, 1)
            assert byte, f"the output ended after {text}: {self.finish().err}"
            text += byte
        return text

    def line(self):
        return self.read_until(b"\n").decode().rstrip("\n")

    def numbers(self, lines):
        """The numbers that end the next lines of output."""
        return [int(self.line().split()[-1]) for _ in range(lines)]

    def finish(self, stdin=None):
        out, err = self.popen.communicate(stdin, timeout=DEADLINE)
        self.status = self.popen.returncode
        self.raw = out or b""
        self.out = self.raw.decode(errors="replace")
        self.err = (err or b"").decode(errors="replace")
        return self

    def reports(self):
        """The lines of JSON of a benchmark that has finished without complaint."""
        assert (self.status, self.err) == (0, "")
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(*arguments, env=None, **options):
            process = Process(arguments, env or {}, **options)
            stack.enter_context(process.popen)
            stack.callback(process.popen.kill)
            return process

        yield start


@pytest.fixture
def cli(start):
    """Runs `pushmesh` to its end."""
    return lambda *arguments, **options: start(*arguments, **options).finish()


@pytest.fixture
def script(tmp_path):
    """Makes an executable of Python source, in which `rank` and common modules are defined."""

    def script(source):
        path = tmp_path / f"script{len(list(tmp_path.iterdir()))}"
        header = (
            "import os, signal, subprocess, sys, time\nrank = int(os.getenv('PUSHMESH_RANK', 0))\n"
        )
        path.with_suffix(".py").write_text(header + textwrap.dedent(source))
        path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{path}.py" "$@"\n')
        path.chmod(0o755)
        return path

    return script


@pytest.fixture
def scheduler(start):
    """Starts a scheduler, and returns it with the variables that lead nodes to it."""

    def scheduler(workers, servers, *options):
        process = start(
            "scheduler", "--scheduler=127.0.0.1:0", "-w", workers, "-s", servers, *options
        )
        return process, {"PUSHMESH_SCHEDULER": process.line().removeprefix("listening at ")}

    return scheduler


@pytest.fixture(scope="session")
def faulty_library(tmp_path_factory):
    here = Path(__file__).parent
    library = tmp_path_factory.mktemp("faulty") / "faulty.so"
    flags = ["-shared", "-fPIC", f"-I{here.parents[1]}/capi/include", "-o", library]
    subprocess.check_call([os.getenv("CC", "cc"), here / "faulty_library.c", *flags])
    return library


class Watched:
    """A process that the test did not start directly. Its descriptor outlasts reuse of the id."""

    def __init__(self, pid):
        self.pid = pid
        self.fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)

    def state(self):
        """R for running, S for asleep, T for stopped, and Z for ended."""
        try:
            return os.pread(self.fd, 4096, 0).decode().rpartition(") ")[2][0].replace("X", "Z")
        except ProcessLookupError:
            return "Z"

    def ended(self):
        return self.state() == "Z"

    def send(self, number):
        if not self.ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait_for_state(self, state):
        deadline = time.monotonic() + DEADLINE
        while self.state() != state:
            assert time.monotonic() < deadline, f"{self.pid} is still in state {self.state()}"
            time.sleep(0.005)


@pytest.fixture
def watch():
    watched = []

    def watch(pids):
        watched.extend(map(Watched, pids))
        return watched[-len(pids) :]

    yield watch
    for process in watched:
        process.send(signal.SIGKILL)
        os.close(process.fd)


def eventually(look):
    """What `look()` returns once that is true. A busy machine can make any one look miss."""
    deadline = time.monotonic() + DEADLINE
    while not (found := look()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.05)
    return found


class Job:
    """A job under `pushmesh run` whose nodes have each printed their name and pid."""

    def __init__(self, process, nodes, cli):
        self.process, self.cli = process, cli
        lines = [process.line().removeprefix("[").split("] ") for _ in range(nodes)]
        self.pids = {name: int(pid) for name, pid in lines}

    def status(self, *arguments):
        return self.cli("status", self.process.popen.pid, *arguments)

    def report_with(self, wanted, seconds=0):
        """The first report whose team is as `wanted`."""

        def look():
            result = self.status("--json", "--seconds", seconds)
            print(result.out, result.err)
            report = json.loads(result.out) if result.status == 0 else None
            return report if report and wanted(report["teams"][0]) else None

        return eventually(look)


@pytest.fixture
def job(start, cli, script):
    """Runs `source` as each worker's and server's program, with `node` open."""
    opening = (
        "import pushmesh\nserves = os.environ['PUSHMESH_ROLE'] == 'server'\n"
        "node = pushmesh.Server() if serves else pushmesh.Worker()\nprint(os.getpid())\n"
    )

    def job(workers, servers, source, *options):
        program = script(opening + textwrap.dedent(source))
        serve = ["--serve", program] if servers else []
        process = start("run", "-w", workers, "-s", servers, *serve, *options, "--", program)
        return Job(process, workers + servers, cli)

    return job


@pytest.fixture(name="eventually")
def eventually_fixture():
    return eventually
