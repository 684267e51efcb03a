"""Runs a `pushmesh bench` command as the nodes that belong on this host of netlab.sh.

    netlab.sh HOSTS RATE python netlab_node.py [--per-host N] WORKER_HOSTS pushmesh bench ...

The first WORKER_HOSTS hosts have N workers each, and the others a server, which reports its peak
memory.
"""

import argparse
import json
import os
import resource
import subprocess
import sys


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-host", type=int, default=1)
    parser.add_argument("worker_hosts", type=int)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    host, hosts = int(os.environ["NETLAB_HOST"]), int(os.environ["NETLAB_HOSTS"])
    each, worker_hosts = arguments.per_host, arguments.worker_hosts
    role = "worker" if host < worker_hosts else "server"
    ranks = range(host * each, (host + 1) * each) if role == "worker" else [host - worker_hosts]
    job = ["--scheduler=host0:7400", "--host-scheduler=1", "--join-timeout=60"]
    place = [f"-w{worker_hosts * each}", f"-s{hosts - worker_hosts}", f"--role={role}"]
    nodes = [subprocess.Popen([*arguments.command, *job, *place, f"--rank={n}"]) for n in ranks]
    status = max((node.wait() for node in nodes), key=abs)
    if role == "server":
        kibibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        # One write, because the hosts share their output.
        os.write(1, f"{json.dumps({'server_peak_mb': kibibytes * 1024 / 1e6})}\n".encode())
    return status


if __name__ == "__main__":
    sys.exit(main())
