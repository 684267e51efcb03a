"""Who gets into jobs that real launchers start with no settings, and how their hosts meet."""

import re
from pathlib import Path

import pytest

from compat_jobs import MPIRUN, run

TORCHRUN = "python -m torch.distributed.run"

# Adds $VALUE over the job. With $RIVALS, it stays in the job until so many workers have their sums.
ADD = """
import array, glob, os, subprocess, sys, time
if sys.argv[1:] == ["torch"]:
    import torch.distributed, pushmesh.torch
    torch.distributed.init_process_group("pushmesh")
    worker = pushmesh.torch.default_worker()
else:
    import pushmesh
    worker = pushmesh.Worker()
(total,) = worker.allreduce(array.array("q", [int(os.environ.get("VALUE", 1))]))
open(f"summed-{os.getpid()}", "w").close()
while len(glob.glob("summed-*")) < int(os.environ.get("RIVALS", 0)):
    time.sleep(0.01)
sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
hosts = {line.split()[3].rpartition(":")[0] for line in sockets if f"pid={os.getpid()}," in line}
print(f"sum {total} at {sorted(hosts)}\\n", end="", flush=True)
worker.barrier()
worker.close()
"""

OWN_HOME = "unset PUSHMESH_TOKEN_FILE; export HOME=$PWD/home$NETLAB_HOST; mkdir -p $HOME"
BY_HAND = (
    "export PUSHMESH_HOST_SCHEDULER=1 PUSHMESH_WORKERS=$NETLAB_HOSTS PUSHMESH_RANK=$NETLAB_HOST"
)
STORE = "export MASTER_ADDR=host0 MASTER_PORT=29500 RANK=$NETLAB_HOST WORLD_SIZE=2"
STEP = "export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$NETLAB_HOST"
STEP += " SLURM_STEP_NODELIST='host[0-1]'"

OWN_NAME_IS_LOOPBACK = """
names=$NETLAB_FOLDER/hosts$NETLAB_HOST
{ echo "127.0.1.1 host$NETLAB_HOST"; grep -vw "host$NETLAB_HOST" /etc/hosts; } >"$names"
mount --bind "$names" /etc/hosts
"""

# The default route leads nowhere, so that whatever is sent to another host's vpn0 is lost. So are
# questions to the name server, for which torch's store would wait.
VPN = """
export RES_OPTIONS=attempts:0
ip link add vpn0 index 1000 up type veth peer name vpn1 index 1001
ip link set vpn1 up
ip link set vpn0 arp off
ip address add 198.19.$NETLAB_HOST.1/32 dev vpn0
ip route add default dev vpn0
"""


@pytest.fixture(autouse=True)
def _program(_own_folder, monkeypatch):
    Path("add.py").write_text(ADD)
    monkeypatch.setenv("PUSHMESH_JOIN_TIMEOUT", "120")


def sums(output):
    return sorted(map(int, re.findall(r"sum (\d+) at", output)))


@pytest.mark.parametrize(
    "launch",
    [
        f"{BY_HAND} PUSHMESH_SCHEDULER=host0:7100; set --",
        "export DMLC_NUM_WORKER=2 DMLC_WORKER_ID=$NETLAB_HOST DMLC_PS_ROOT_URI=host0 "
        "DMLC_PS_ROOT_PORT=7100 PUSHMESH_HOST_SCHEDULER=1; set --",
        f"{STORE}; set --",
        f"{STEP} SLURM_JOB_ID=7; set --",
    ],
    ids=["by hand", "DMLC", "torchrun", "srun"],
)
def test_a_host_without_the_token_is_refused_and_either_remedy_works(launch):
    script = f"""
    {OWN_HOME}; {launch}
    if [ $NETLAB_HOST = 0 ]; then python add.py; exec python add.py; fi
    ! python add.py
    PUSHMESH_TOKEN=$(cat home0/.pushmesh-token) python add.py
    cp home0/.pushmesh-token $HOME
    python add.py
    """
    output = run(script, hosts=2)
    assert re.search(
        r"Mismatch: .*copy .* to \S+/home1/.pushmesh-token on host1, or .*_TOKEN", output
    )
    assert sums(output) == [2] * 4


def test_torchs_store_lets_nobody_in():
    script = f"""
    {OWN_HOME}; {STORE}
    if [ $NETLAB_HOST = 1 ]; then ! python add.py torch; touch refused; exit; fi
    python add.py torch & until [ -e refused ]; do sleep 0.05; done; kill $!
    """
    assert "its token differs" in run(script, hosts=2)


def test_hosts_that_share_a_home_need_nothing():
    script = f"unset PUSHMESH_TOKEN_FILE; export HOME=$PWD; {BY_HAND}; python add.py"
    output = run(script, hosts=4, PUSHMESH_SCHEDULER="host0:7100")
    assert sums(output) == [4] * 4
    assert output.count("sum 4 at []") == 3, "only the scheduler still listens"


def test_a_job_is_open_only_if_it_says_so():
    script = f"{OWN_HOME}; {BY_HAND}; python add.py"
    output = run(script, hosts=2, PUSHMESH_SCHEDULER="host0:7100", PUSHMESH_INSECURE=1)
    assert (sums(output), output.count("anyone who can reach")) == ([2, 2], 1)
    assert not list(Path().glob("home*/.pushmesh*"))


@pytest.mark.parametrize(
    "command",
    [
        f"{TORCHRUN} --nproc-per-node 2 --master-addr host0 --master-port 29500 add.py",
        f"{TORCHRUN} --nproc-per-node 2 --master-addr host0 --master-port 29500 add.py torch",
        f"{MPIRUN} -np 2 python add.py",
    ],
    ids=["torchrun", "backend", "mpirun"],
)
def test_a_job_on_one_host_listens_only_on_loopback(command):
    assert run(command, hosts=1).count("sum 2 at ['127.0.0.1']") == 2


def test_two_torchrun_jobs_whose_ports_collide_both_run():
    job = f"{TORCHRUN} --nproc-per-node 2 --master-port"
    script = f"VALUE=1 {job} 35000 add.py & VALUE=100 {job} 55000 add.py; wait $!"
    assert sums(run(script, hosts=1, RIVALS=4)) == [2, 2, 200, 200]


@pytest.mark.parametrize("other_user", ["", "PUSHMESH_TOKEN=other"])
def test_two_steps_whose_ports_collide_both_run(other_user):
    script = f"""
    {STEP}
    SLURM_JOB_ID=7 python add.py & SLURM_JOB_ID=20007 VALUE=100 {other_user} python add.py; wait $!
    """
    assert sums(run(script, hosts=2, RIVALS=4)) == [2, 2, 200, 200]


def test_a_worker_of_another_run_is_refused_by_a_scheduler_that_both_name():
    script = f"""
    {STORE} PUSHMESH_SCHEDULER=host0:7100 PUSHMESH_HOST_SCHEDULER=1
    [ $NETLAB_HOST = 0 ] || ! MASTER_PORT=29501 VALUE=100 python add.py
    python add.py
    """
    output = run(script, hosts=2)
    assert ('belongs to the job "MASTER_PORT 29501"' in output, sums(output)) == (True, [2, 2])


def test_a_second_job_of_the_same_name_does_not_start():
    script = """
    export MASTER_ADDR=localhost WORLD_SIZE=2
    RANK=0 python add.py &
    until [ $(ss -Hltn | wc -l) -ge 3 ]; do sleep 0.05; done
    ! RANK=0 VALUE=100 python add.py
    RANK=1 python add.py; wait $!
    """
    output = run(script, hosts=1)
    assert ("is also called" in output, sums(output)) == (True, [2, 2])


@pytest.mark.parametrize("stale", ["RANK=0 WORLD_SIZE=1", "DMLC_NUM_WORKER=1"])
def test_stale_variables_lose_to_the_launcher(stale):
    output = run(f"{stale} {MPIRUN} -np 2 python add.py")
    assert sums(output) == [2, 2]
    assert "disagree" in run(f"! {MPIRUN} -np 2 env {stale} python add.py")


def test_horovodrun_forwards_no_other_launchers_variables():
    script = """
    export RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost PUSHMESH_RANK=0 PUSHMESH_WORKERS=1
    test $NETLAB_HOST != 0 ||
      horovodrun -np 2 -H host0:1,host1:1 --mpi-args="--mca plm_rsh_agent $NETLAB_RSH" python add.py
    """
    assert sums(run(script, hosts=2)) == [2, 2]


def test_torchrun_wins_inside_a_step():
    script = f"{STEP} SLURM_JOB_ID=7; {TORCHRUN} --nproc-per-node $((1 + 2 * NETLAB_HOST)) add.py"
    assert sums(run(script, hosts=2)) == [1, 3, 3, 3]


def test_waiting_nodes_leave_the_scheduler_its_port():
    """The scheduler's is one of few ports that they can get, and it starts after many dials."""
    script = """
    echo 40000 40031 >/proc/sys/net/ipv4/ip_local_port_range
    export PUSHMESH_SCHEDULER=127.0.0.1:40010 PUSHMESH_WORKERS=4
    for _ in 1 2 3 4; do python add.py & done
    until [ $(awk '/^Tcp: [0-9]/ { print $6 }' /proc/net/snmp) -ge 120 ]; do sleep 0.1; done
    echo 41000 42000 >/proc/sys/net/ipv4/ip_local_port_range
    pushmesh scheduler; wait
    """
    assert sums(run(script, hosts=1)) == [4] * 4


@pytest.mark.parametrize("program", ["add.py", "add.py torch"])
def test_hosts_whose_default_route_is_a_vpns(program):
    script = f"{OWN_NAME_IS_LOOPBACK}{VPN}{STORE}; python {program}"
    assert sums(run(script, hosts=2, PUSHMESH_TCP_STREAMS=2)) == [2, 2]


@pytest.mark.parametrize("method", ["file:///proc/self/cwd/store", "tcp://host0:29500"])
def test_the_backend_keeps_to_the_interface_with_any_store(method):
    """Host names, and the way to the store, lead over eth0."""
    how = f'"{method}", rank=int(os.environ["NETLAB_HOST"]), world_size=2'
    Path("add.py").write_text(ADD.replace('("pushmesh")', f'("pushmesh", {how})'))
    script = """
    [ $NETLAB_HOST = 1 ] || ip link add fast0 type veth peer name fast0 netns host1
    until ip link set fast0 up 2>/dev/null; do sleep 0.05; done
    ip address add 198.19.1.$((NETLAB_HOST + 1))/24 dev fast0
    PUSHMESH_INTERFACE=fast0 python add.py torch
    """
    output = run(script, hosts=2)
    assert sums(output) == [2, 2]
    assert ("198.19.1.1" in output, "198.18.0." in output) == (True, False), output


def test_mpirun_on_hosts_whose_default_route_is_a_vpns():
    script = f"""{VPN}
    touch ready$NETLAB_HOST; [ $NETLAB_HOST = 0 ] || exit 0
    until [ -e ready1 ]; do sleep 0.05; done
    {MPIRUN} --mca plm_rsh_agent $NETLAB_RSH \
      --prtemca prte_if_include eth0 -x PATH -H host0,host1 -np 2 python add.py
    """
    assert sums(run(script, hosts=2)) == [2, 2]


def test_peers_that_reach_the_scheduler_on_networks_that_they_do_not_share():
    script = f"""{VPN}
    if [ $NETLAB_HOST = 0 ]; then
      for i in 1 2; do
        ip link add own$i up type veth peer name spoke netns host$i
        ip address add 198.19.10$i.1/24 dev own$i
      done
    else
      until ip link set spoke up 2>/dev/null; do sleep 0.05; done
      ip address add 198.19.10$NETLAB_HOST.2/24 dev spoke
      export PUSHMESH_SCHEDULER=198.19.10$NETLAB_HOST.1:7100
    fi
    {BY_HAND}; python add.py
    """
    assert sums(run(script, hosts=3, PUSHMESH_SCHEDULER="host0:7100")) == [3] * 3


@pytest.mark.parametrize("working", ["198.18.0.1", "fd00::1"])
def test_every_address_of_the_schedulers_name_is_tried(working):
    if ":" in working and not Path("/proc/net/if_inet6").exists():
        pytest.skip("this machine has no IPv6")
    script = f"""{VPN}
    [[ {working} != *:* ]] || ip address add fd00::$((NETLAB_HOST + 1))/64 dev eth0 nodad
    names=$NETLAB_FOLDER/hosts$NETLAB_HOST
    printf '%s head\\n' 198.19.7.7 198.18.0.77 {working} >"$names"
    mount --bind "$names" /etc/hosts
    echo 'multi on' >"$names.conf"
    {BY_HAND} RESOLV_HOST_CONF=$names.conf; python add.py
    """
    assert sums(run(script, hosts=2, PUSHMESH_SCHEDULER="head:7100")) == [2, 2]
