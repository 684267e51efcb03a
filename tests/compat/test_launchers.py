"""Plain Pushmesh programs under the launchers of clusters, with no settings of their own."""

import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from compat_jobs import MPIRUN, ROOT, run

SUM = 'python "$PROGRAMS/sum_ranks.py"'


def sums(output):
    return Counter(re.findall(r"worker (\d) on (\S+) has (\d+)", output))


def test_mpirun_on_one_host_runs_programs_in_a_row_and_side_by_side():
    Path("wrapper.sh").write_text(f"{SUM} && {SUM}")
    output = run(f"{MPIRUN} -np 3 bash wrapper.sh & {MPIRUN} -np 2 bash wrapper.sh; wait $!")
    assert (output.count("has 6"), output.count("has 3")) == (12, 8), output


def test_mpirun_across_hosts_when_its_own_has_no_rank():
    Path("wrapper.sh").write_text(f"{SUM} && {SUM}")
    script = f"""
    test $NETLAB_HOST != 0 || {MPIRUN} --mca plm_rsh_agent $NETLAB_RSH -x PATH -x PROGRAMS \
      -H host1:1,host2:2 -np 3 bash wrapper.sh
    """
    expected = {("0", "host1", "6"): 4, ("1", "host2", "6"): 4, ("2", "host2", "6"): 4}
    assert sums(run(script, hosts=3)) == expected


def test_status_finds_the_job_of_mpirun_on_each_host():
    Path("watched.py").write_text(
        "import os, subprocess, pushmesh\n"
        "with pushmesh.Worker() as worker:\n"
        "    shell = {'PATH': os.environ['PATH']}\n"
        "    subprocess.run(['pushmesh', 'status', '--seconds=0'], env=shell, check=True)\n"
        "    worker.barrier()\n"
    )
    script = f"""
    test $NETLAB_HOST != 0 || {MPIRUN} --mca plm_rsh_agent $NETLAB_RSH -x PATH \
      -H host0:1,host1:2 -np 3 python watched.py
    """
    assert run(script, hosts=2).count("The job has 3 workers") == 3


def test_one_mpirun_starts_workers_and_servers():
    worker = "python -c 'import pushmesh; print(pushmesh.Worker())'"
    script = f"{MPIRUN} -np 2 {worker} : -np 1 pushmesh server"
    assert run(script, PUSHMESH_WORKERS=2, PUSHMESH_SERVERS=1).count("(workers=2, servers=1)") == 2


def test_a_rank_under_mpirun_says_that_worker_0_never_came():
    output = run(f"{MPIRUN} -np 1 true : -np 1 {SUM}", status=1, PUSHMESH_JOIN_TIMEOUT=0.1)
    assert "worker 0, which runs the scheduler under mpirun, did not start" in output


def test_torchrun():
    output = run(f"python -m torch.distributed.run --nproc-per-node 2 --no-python {SUM}", hosts=1)
    assert sums(output) == {("0", "host0", "3"): 2, ("1", "host0", "3"): 2}


@pytest.mark.parametrize("launcher", [f"{MPIRUN} -np 2", "pushmesh run -w 2 -s 1 --"])
def test_torch_initializes_again_and_by_device(launcher):
    Path("again.py").write_text(
        "import torch, torch.distributed as dist\n"
        "for backend in 'pushmesh', 'cpu:gloo,cuda:pushmesh', 'pushmesh':\n"
        "    dist.init_process_group(backend)\n"
        "    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))\n"
        "    print(f'has {total}\\n', end='', flush=True)\n"
        "    dist.destroy_process_group()\n"
    )
    assert run(f"{launcher} python again.py").count("has 3") == 6


def test_torchrun_restarts_after_a_rank_died_before_init():
    Path("late.py").write_text(
        "import os, time, torch, torch.distributed as dist\n"
        "if os.environ['RANK'] == '1' and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    store, _, _ = next(dist.rendezvous('env://'))\n"
        "    while not any('answered' in key for key in store.list_keys()):\n"
        "        time.sleep(0.01)\n"
        "    os._exit(3)\n"
        "dist.init_process_group('pushmesh')\n"
        "dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))\n"
        "print(f'has {total}\\n', end='', flush=True)\n"
    )
    torchrun = "python -m torch.distributed.run --nproc-per-node 2 --max-restarts 1"
    assert run(f"{torchrun} --master-addr 127.0.0.1 late.py", hosts=1).count("has 3") == 2


def test_the_variables_of_open_mpi_4_without_libpmix():
    Path("libpmix.so.2").write_text("The loader gives up at this, before the system's.")
    mpirun = "7.0;tcp://198.18.0.1,172.17.0.1:51413;tcp6://[fd00::1]:4000"
    settings = {"OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": 8, "OMPI_MCA_orte_hnp_uri": mpirun}
    settings |= {"OMPI_MCA_orte_precondition_transports": "c41d-3100", "LD_LIBRARY_PATH": "."}
    script = f"OMPI_COMM_WORLD_RANK=$NETLAB_HOST {SUM}"
    output = run(script, hosts=2, OMPI_MCA_orte_local_daemon_uri=mpirun, **settings)
    assert sums(output) == {("0", "host0", "3"): 2, ("1", "host1", "3"): 2}
    output = run(script, hosts=1, status=1, OMPI_MCA_orte_local_daemon_uri="7.1;", **settings)
    assert "libpmix, which cannot be loaded" in output


def test_the_variables_of_srun():
    script = f"SLURM_PROCID=$NETLAB_HOST SLURM_STEP_NODELIST='host[0-1]' {SUM}"
    output = run(script, hosts=2, SLURM_JOB_ID=4711, SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=2)
    assert sums(output) == {("0", "host0", "3"): 2, ("1", "host1", "3"): 2}


def test_the_kubernetes_job_configures_its_pods():
    service, job = yaml.safe_load_all((ROOT / "packaging/kubernetes/job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    assert (service["spec"]["clusterIP"], job["spec"]["completionMode"]) == ("None", "Indexed")
    given = {entry["name"]: entry for entry in pod["containers"][0]["env"]}
    assert "job-completion-index" in given["PUSHMESH_RANK"]["valueFrom"]["fieldRef"]["fieldPath"]
    values = {name: entry["value"] for name, entry in given.items() if "value" in entry}
    size = job["spec"]["completions"]
    assert job["spec"]["parallelism"] == size
    # Kubernetes gives the pod of index 0 this name.
    first = f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    script = f"""
    test $NETLAB_HOST != 0 || echo "198.18.0.1 {first}" >>/etc/hosts
    PUSHMESH_RANK=$NETLAB_HOST {SUM}
    """
    assert len(sums(run(script, hosts=size, **values))) == size
