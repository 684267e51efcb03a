"""One trial: a random job at random work, which meets a fault at a random moment.

    trial.py kill|freeze|cut SEED

Every worker must get a PeerLost that names a node it cannot reach, and then goes on calling. Every
call must end, every result that is reported must be exact, and nothing may touch the buffers of a
failed call, even when a frozen node wakes. A seed fixes all but the timing.
"""

import contextlib
import functools
import os
import random
import signal
import sys
import time

import lab
from forked import DEADLINE, SHORT_PEER_TIMEOUT, Job, assert_lost, libc
from pushmesh import Timeout
from workload import LARGE, MEMORIES, SMALL, Workload, is_given_up, operations, run, serve

UNTOUCHED = 0x5EED


def work(worker, parent, seed):
    """Tells when it is under way, and its first error. Returns the buffers of failed calls."""
    choice = random.Random(seed).choice
    own_choice = random.Random(f"{seed} {worker.rank}").choice
    load = Workload(worker)
    worker.barrier()
    parent.tell()
    failed, abandoned = False, []
    while not parent.has_spoken():
        name, rows = choice(operations(worker.num_servers)), choice([SMALL, LARGE, 8 * LARGE])
        calls = load.calls(name, rows, own_choice([*MEMORIES, "alloc"]))
        for call, error in zip(calls, run(calls), strict=True):
            if error is None:
                continue
            assert not isinstance(error, Timeout), error
            if not failed:
                parent.tell((name, error, time.monotonic()))
            failed = True
            if call.out is not None and len(abandoned) < 4 and "do not reuse" not in str(error):
                call.out[:] = UNTOUCHED
                abandoned.append((call.out, error))
    parent.hear()
    return abandoned


def live(job, role, rank, host, seed, parent):
    if host is not None:
        lab.enter(host)
    with job.node(role, rank) as node:
        if role == "server":
            parent.tell()
            return serve(node)
        abandoned = work(node, parent, seed)
    parent.hear()
    for buffer, error in abandoned:
        assert (buffer == UNTOUCHED).all(), f"a buffer was written after: {error}"
    return None


def strike(fault, nodes, hosts, victim):
    """Returns the nodes that the others have lost."""
    if fault == "cut":
        lab.cut_off(hosts[victim])
        return {node for node in nodes if hosts[node] == hosts[victim]}
    nodes[victim].signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    return {victim}


def main(fault, seed):
    libc.prctl(36, 1)  # PR_SET_CHILD_SUBREAPER: what a node leaves running becomes our child.
    rng = random.Random(f"{fault} {seed}")
    # Now and then more than 8 workers, whose collectives are decided by the first.
    workers, servers = rng.choice([2, 2, 3, 3, 4, 4, 5, 9]), rng.randrange(3)
    members = [("worker", r) for r in range(workers)] + [("server", r) for r in range(servers)]
    victim = rng.choice(members)
    options = {"transport": rng.choice(["auto", "auto", "tcp"])}
    options["tcp_streams"] = 1 + 2 * (seed % 2)
    options["timeout"] = DEADLINE / 2  # So that a hang says what it waits for.
    if fault != "kill":
        options["peer_timeout"] = SHORT_PEER_TIMEOUT
    hosts = dict.fromkeys(members)
    if "NETLAB_HOST" in os.environ:
        options["host"] = os.environ["NETLAB_ADDRESS"]
        used = rng.randint(2 if fault == "cut" else 1, lab.HOSTS)
        while len(set(hosts.values()) - {None}) < min(used, 2):
            hosts = {member: rng.randrange(used) for member in members}
    print(f"{fault} {seed}: {victim} of {hosts}, {options['transport']}", flush=True)

    with Job(workers, servers, token="trial", **options) as job:
        nodes = {
            member: job.fork(
                str(member), functools.partial(live, job, *member, hosts[member], seed)
            )
            for member in members
        }
        for node in nodes.values():
            node.hear()
        time.sleep(rng.uniform(0, 0.3))
        struck_at = time.monotonic()
        lost = strike(fault, nodes, hosts, victim)
        unreachable = {m: set(members) - lost if m in lost else lost for m in members}
        witnesses = [m for m in members[:workers] if fault == "cut" or m not in lost]
        slowest = 0
        for member in witnesses:
            name, error, noticed_at = nodes[member].hear()
            print(f"{member} in {name}: {error}", flush=True)
            assert_lost(error, *unreachable[member])
            slowest = max(slowest, noticed_at - struck_at)

        if fault == "kill":
            assert nodes.pop(victim).wait() == -signal.SIGKILL
        elif fault == "freeze":
            nodes[victim].signal(signal.SIGCONT)
            if victim[0] == "worker" and not is_given_up(error := nodes[victim].hear()[1]):
                assert_lost(error, *members)
        # Those that were lost end first, so that what they write late is seen.
        order = sorted(nodes, key=lambda member: (member not in lost, member[0] == "server"))
        for member in order:
            if member[0] == "worker":
                nodes[member].tell("stop")
        for member in order:
            if member[0] == "worker":
                nodes[member].tell("check")
            for error in nodes[member].result() or []:
                if not (member in lost and is_given_up(error)):
                    assert_lost(error, *unreachable[member])
        job.scheduler.close()
        with contextlib.suppress(ChildProcessError):
            raise AssertionError(f"a process is left: {os.waitpid(-1, os.WNOHANG)}")
    print(f"noticed within {slowest:.3f} s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
