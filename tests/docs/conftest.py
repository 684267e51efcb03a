import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from manual import BLOCKS, ROOT
from python_jobs import DEADLINE, Job

HERE = Path(__file__).parent

#: What stands for the reader's own programs, which the pages name.
PROGRAMS = {
    "train.py": """
        with pushmesh.Worker() as worker:
            total = worker.allreduce(array.array("i", [1]))
            print(f"the sum is {total[0]}, with {worker.num_servers} servers")
    """,
    "attention.py": """
        with pushmesh.Worker() as worker:
            answers = [worker.push_pull(server=s).meta for s in range(worker.num_servers)]
            print("the answers are", *map(bytes.decode, answers))
    """,
    "ffn.py": """
        with pushmesh.Server() as server:
            for request in server:
                request.respond(meta=b"ffn%d" % server.rank)
    """,
}


class Shell(contextlib.ExitStack):
    """Runs scripts that stop at their first error. Nothing that they start outlives the test."""

    def start(self, script, **variables):
        process = self.enter_context(
            subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", script],
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
        )
        self.callback(self._kill, process)
        return process

    def finish(self, process):
        """Returns the output."""
        output, _ = process.communicate(timeout=4 * DEADLINE)
        assert process.returncode == 0, output
        return output

    def __call__(self, script, **variables):
        return self.finish(self.start(script, **variables))

    @staticmethod
    def _kill(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(autouse=True)
def _readers_folder(tmp_path, monkeypatch):
    """A new folder that looks like a clone, and an environment that belongs to no job."""
    for name in list(os.environ):
        if name.startswith(("PUSHMESH_", "DMLC_", "OMPI_", "SLURM_", "MASTER_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PUSHMESH_TOKEN_FILE", str(tmp_path / ".pushmesh-token"))
    monkeypatch.chdir(tmp_path)
    for folder in ("build", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    for name, body in PROGRAMS.items():
        Path(name).write_text("import array, pushmesh" + textwrap.dedent(body))


@pytest.fixture
def blocks(request):
    """For `test_NAME`, the code of the blocks marked `test=NAME`, in the order of the pages."""
    name = request.function.__name__.removeprefix("test_")
    found = [block.code for block in BLOCKS if block.marks.get("test") == name]
    assert found, f"no block is marked test={name}"
    return found


@pytest.fixture
def shell():
    with Shell() as shell:
        yield shell


@pytest.fixture
def job():
    with contextlib.ExitStack() as jobs:
        yield lambda *size, **options: jobs.enter_context(Job(*size, **options))


@pytest.fixture
def scaffold():
    """Writes the file `name` from scaffolds/, with the next fragment for each line BLOCK."""

    def write(name, fragments):
        first, *others = (HERE / "scaffolds" / f"{name}.in").read_text().split("BLOCK\n")
        pairs = zip(fragments, others, strict=True)
        Path(name).write_text(first + "".join(fragment + rest for fragment, rest in pairs))

    return write


@pytest.fixture
def launched(job, monkeypatch):
    """Makes a job that `Worker()` joins, as under a launcher."""

    def launch(*size, **options):
        made = job(*size, **options)
        for name, value in made.options.items():
            monkeypatch.setenv(f"PUSHMESH_{name.upper()}", str(value))
        return made

    return launch
