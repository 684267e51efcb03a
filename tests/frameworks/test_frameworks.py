"""Training frameworks lose on Pushmesh what they lose on Gloo. They run on a simulated host."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NETLAB_TIMEOUT": "900"}


def losses(program, backend, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    program = ROOT / f"examples/python/frameworks/with_{program}.py"
    command = [*torchrun, "--nproc-per-node=2", program, backend, *arguments]
    job = subprocess.run(
        [ROOT / "tests/bench/netlab.sh", "1", "none", *command],
        env=os.environ | OFFLINE,
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    (line,) = (each for each in job.stdout.splitlines() if each.startswith('{"backend"'))
    report = json.loads(line)
    assert (report["backend"], report["workers"]) == (backend, 2)
    return report["losses"]


@pytest.mark.parametrize(
    "run",
    [
        "trainer",
        "trainer compile",
        "accelerate",
        "lightning",
        *(f"deepspeed {i}" for i in range(4)),
    ],
)
def test_the_losses_are_those_of_gloo(run):
    program, *arguments = run.split()
    expected = losses(program, "gloo", *arguments)
    assert len(set(expected)) == 8
    assert losses(program, "pushmesh", *arguments) == pytest.approx(expected, rel=1e-5)
