"""Start-up that goes wrong, and machines that are set up badly."""

import contextlib
import ctypes
import os
import resource
import select
import subprocess
import sys

import pytest

from forked import DEADLINE, Process, libc, outcome_of
from lab import NETLAB
from pushmesh import InvalidArgument, Mismatch
from workload import LARGE, Workload, operations, serve


def test_of_two_nodes_that_claim_one_rank_the_newcomer_is_refused(plain_job):
    def claim(parent):
        node = outcome_of(nodes.node, "worker", 0)
        if isinstance(node, Mismatch):
            return os.write(refused, b"!") and node
        with node:
            return node.barrier()

    heard, refused = os.pipe()
    with open(heard, "rb", 0) as refusal, open(refused, "w"):
        nodes = plain_job(2, 0)
        rivals = [nodes.fork("a rival", claim) for _ in range(2)]
        assert select.select([refusal], [], [], DEADLINE)[0]
        nodes.start("worker", 1, lambda worker, _: worker.barrier()).result()
        (error,) = filter(None, [rival.result() for rival in rivals])
    assert all(f"pid {rival.pid}" in str(error) for rival in rivals), error


@pytest.mark.parametrize("role", ["worker", "server"])
def test_an_interface_that_does_not_exist_is_named_beside_those_that_do(plain_job, role):
    nodes = plain_job(1, 1)
    error = nodes.fork(role, lambda _: outcome_of(nodes.node, role, 0, interface="ib9")).result()
    assert type(error) is InvalidArgument
    assert all(name in str(error) for name in ("ib9", "lo (127.0.0.1)")), error


@pytest.mark.usefixtures("netlab")
def test_hosts_whose_names_resolve_to_loopback_and_that_have_two_interfaces():
    script = """
    hosts=$NETLAB_FOLDER/hosts$NETLAB_HOST
    { echo "127.0.1.1 host$NETLAB_HOST"; grep -vw "host$NETLAB_HOST" /etc/hosts; } >"$hosts"
    mount --bind "$hosts" /etc/hosts
    ip link add docker0 index 1000 up type bridge
    ip address add 198.19.0.1/24 dev docker0
    exec "$@" --scheduler=host0:7400 --host-scheduler=1 -w3 --rank="$NETLAB_HOST" --token=lab
    """
    bench = [sys.executable, "-m", "pushmesh", "bench", "allreduce", "--size=1MiB", "--json"]
    command = [NETLAB, "3", "none", "sh", "-ec", script, "sh", *bench, "--iterations=2"]
    assert '"transport":"tcp"' in subprocess.check_output(command, text=True, timeout=DEADLINE)


@pytest.mark.usefixtures("netlab")
def test_a_strict_container_is_enough(job, shim):
    def confine():
        new_mounts, recursive_private = 0x20000, 0x44000
        assert libc.unshare(new_mounts) == 0
        assert libc.mount(None, b"/", None, recursive_private, None) == 0
        assert libc.mount(b"tiny", b"/dev/shm", b"tmpfs", 0, b"size=4k") == 0
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        assert ctypes.CDLL(shim).shim_forbid_placement() == 0
        with pytest.raises(PermissionError):
            os.sched_setaffinity(0, os.sched_getaffinity(0))

    def work(worker, _):
        Workload(worker).perform(operations(worker.num_servers), LARGE, "alloc")

    def contain(_):
        confine()
        with job(2) as nodes:
            members = nodes.start_all("worker", work) + nodes.start_all("server", serve)
            assert not any(member.result() for member in members)
        # The launcher would like to give each process a core.
        bench = ["bench", "allreduce", "-w2", "--size=1MiB", "--iterations=2"]
        subprocess.run([sys.executable, "-m", "pushmesh", *bench], check=True, timeout=DEADLINE)

    with contextlib.closing(Process("the container", contain)) as container:
        container.result()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_any_limit_on_descriptors_works_or_is_named(plain_job, transport):
    def work(worker, _):
        return outcome_of(lambda: Workload(worker).perform(operations(1), LARGE, "alloc"))

    def limited(parent):
        # Numbers below the limit are what counts, so the holes are filled first. A few more leave
        # room afterwards, since the hard limit, which a node would use, cannot be raised again.
        with contextlib.ExitStack() as plugs:
            top = max(map(int, os.listdir("/proc/self/fd"))) + 16
            while (plug := plugs.enter_context(open(os.devnull))).fileno() < top:
                pass
            limit = plug.fileno() + 1 + spare
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            return outcome_of(lambda: close_after(work, nodes.node("worker", 1)))

    def close_after(body, node):
        with node:
            return body(node, None)

    for spare in range(200):  # noqa: B007
        with plain_job(2, 1, transport=transport) as nodes:
            nodes.start("worker", 0, work), nodes.start("server", 0, serve)
            error = nodes.fork("the limited worker", limited).result()
        if error is None:
            return
        assert "ulimit -n" in str(error), error
    pytest.fail("200 descriptors were not enough")
