"""The example, by each route, against its training in a single process."""

import re
import sys
from functools import partial

import pytest
import torch

from free_ports import free_port
from torch_jobs import ROOT, run_command, run_job

EXAMPLE = ROOT / "examples/python/digits.py"


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE.parent)
        import digits

    def run(route, file, _rank):
        sys.argv = [str(EXAMPLE), route, "--epochs=3", f"--save={file}"]
        digits.main()

    return run


@pytest.fixture(scope="module")
def check(example, tmp_path_factory):
    reference = tmp_path_factory.mktemp("digits") / "single.pt"
    run_job(partial(example, "single", reference), 1)

    def check(file, output):
        torch.testing.assert_close(torch.load(file), torch.load(reference), rtol=0, atol=1e-5)
        assert float(re.search(r"accuracy (\S+)%", output)[1]) > 80

    return check


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("route", ["ddp", "hook", "optimizer", "cross-barrier"])
def test_route(example, check, tmp_path, route, workers):
    file = tmp_path / "parameters.pt"
    check(file, run_job(partial(example, route, file), workers)[0])


def test_under_torchrun(check, tmp_path):
    file = tmp_path / "parameters.pt"
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    address = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    check(file, run_command(*torchrun, *address, EXAMPLE, "ddp", "--epochs=3", f"--save={file}"))


def test_under_pushmesh_run(check, tmp_path):
    file = tmp_path / "parameters.pt"
    run = (sys.executable, "-m", "pushmesh", "run", "-w2", "-s1", "--transport=tcp", "--")
    worker = (sys.executable, EXAMPLE, "cross-barrier", "--epochs=3", f"--save={file}")
    check(file, run_command(*run, *worker))
