"""Starts jobs as their users would, and makes sure that none outlives its test."""

import contextlib
import functools
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
NETLAB = ROOT / "tests/bench/netlab.sh"
MPI = ROOT / "build/mpi/bin"
MPIRUN = f"{shlex.quote(str(MPI / 'mpirun'))} --allow-run-as-root --oversubscribe --bind-to none"
DEADLINE = 280


def environment(**variables):
    own = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(MPI)]),
        "PROGRAMS": PROGRAMS,
        "OMP_NUM_THREADS": 1,
        "CUDA_VISIBLE_DEVICES": "",
        "NETLAB_TIMEOUT": DEADLINE - 10,
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    return os.environ | {name: str(value) for name, value in (own | variables).items()}


@contextlib.contextmanager
def started(script, hosts=0, **variables):
    """Starts a bash script: here, or once on each of `hosts` netlab hosts."""
    if hosts and (obstacle := _netlab_obstacle()):
        pytest.skip(obstacle)
    command = [*([NETLAB, str(hosts), "none"] if hosts else []), "bash", "-euc", script]
    with subprocess.Popen(
        command,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def run(script, hosts=0, status=0, **variables):
    """Returns what the script wrote, once it and all that share its output have ended."""
    with started(script, hosts, **variables) as process:
        output = process.communicate(timeout=DEADLINE)[0]
    assert process.returncode == status, output
    return output


@functools.cache
def _netlab_obstacle():
    trial = subprocess.run([NETLAB, "1", "none", "true"], capture_output=True, text=True)
    assert trial.returncode in (0, 125), trial.stderr
    return trial.stderr.strip() if trial.returncode else None
