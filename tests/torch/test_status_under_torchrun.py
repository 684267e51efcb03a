"""`pushmesh status` needs no arguments for a job that torchrun started."""

import json
import os
import sys
import uuid

from free_ports import free_port
from torch_jobs import run_command

PROGRAM = """
import subprocess
import torch.distributed as dist
import pushmesh

def show_status(rank):
    if rank == 1:
        subprocess.run(["pushmesh", "status", "--json", "--seconds=0"], env=SHELL, check=True)

with pushmesh.Worker() as worker:
    show_status(worker.rank)
    worker.barrier()
dist.init_process_group("pushmesh")
show_status(dist.get_rank())
dist.barrier()
dist.destroy_process_group()
"""


def test_status_finds_plain_workers_and_the_backend(tmp_path):
    # The name hides the machine's other jobs. Nothing else of this job is in the user's shell.
    name = {"PUSHMESH_JOB_NAME": uuid.uuid4().hex}
    shell = name | {"PATH": os.environ["PATH"]}
    (program := tmp_path / "train.py").write_text(f"SHELL = {shell!r}{PROGRAM}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    output = run_command(*torchrun, f"--master-port={free_port()}", program, **name)
    plain, backend = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    for report in (plain, backend):
        (team,) = report["teams"]
        assert (team["assembled"], team["workers"]) == (True, 2)
