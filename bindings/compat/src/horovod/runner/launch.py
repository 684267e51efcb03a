"""`horovodrun`: becomes `pushmesh run` for one host, and `mpirun` for several.

An elastic job has a driver of its own.
"""

import argparse
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable

import horovod
import pushmesh
from horovod.common.options import elastic_timeout
from pushmesh_compat.processes import become
from pushmesh_compat.variables import say_once

from .config_file import read_flags
from .discovery import Discovery
from .driver import Settings, run_elastic
from .hosts import Host, read_host_list, read_hostfile

_VARIABLES = {
    "--gloo-timeout-seconds": "HOROVOD_GLOO_TIMEOUT_SECONDS",
    "--log-level": "HOROVOD_LOG_LEVEL",
    "--stall-check-shutdown-time-seconds": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    "--start-timeout": "HOROVOD_START_TIMEOUT",
    "--timeline-filename": "HOROVOD_TIMELINE",
}
# The room that an elastic job has if a discovery script may give it any number of slots.
_MAX_NP = 256
_OBSOLETE_VALUES = """--autotune-bayes-opt-max-samples --autotune-gaussian-process-noise
    --autotune-log-file --autotune-steps-per-sample --autotune-warmup-samples --cache-capacity
    --cycle-time-ms --fusion-threshold-mb --num-nccl-streams
    --stall-check-warning-time-seconds --thread-affinity"""
_OBSOLETE_SWITCHES = """--autotune --disable-cache --hierarchical-allgather --hierarchical-allreduce
    --jsrun --log-hide-timestamp --log-with-timestamp --log-without-timestamp --mpi-threads-disable
    --no-autotune --no-hierarchical-allgather --no-hierarchical-allreduce --no-log-hide-timestamp
    --no-mpi-threads-disable --no-timeline-mark-cycles --no-torus-allreduce
    --prefix-output-with-timestamp -prefix-timestamp --timeline-mark-cycles
    --torus-allreduce"""

# Horovod reads none of these, and whatever set them did not start this job's processes.
_OTHER_LAUNCHERS = """DMLC_NUM_SERVER DMLC_NUM_WORKER DMLC_PS_ROOT_URI PMI_RANK PMI_SIZE
    PUSHMESH_RANK RANK WORLD_SIZE"""

# Programs read these before init(), to choose a GPU or a log file.
_WRAPPER = """export HOROVOD_RANK={} HOROVOD_SIZE={} HOROVOD_LOCAL_RANK={} HOROVOD_LOCAL_SIZE={}
if [ -n "$0" ]; then
  mkdir -p "$0/rank.$HOROVOD_RANK" || exit
  log="$0/rank.$HOROVOD_RANK" keep=${{HOROVOD_ELASTIC_FOLDER:+-a}}
  exec > >(tee $keep "$log/stdout") 2> >(tee $keep "$log/stderr" >&2)
  env "$@"; status=$?; exec >&- 2>&-; wait; exit $status
fi
exec env "$@"
"""


class _Obsolete(argparse.Action):
    def __call__(self, *given: object) -> None:
        say_once(f"{given[-1]} has no counterpart here, and is ignored")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "horovodrun", description="Starts a Horovod program on Pushmesh.", allow_abbrev=False
    )
    add, hidden = parser.add_argument, argparse.SUPPRESS
    add("-v", "--version", action="version", version=horovod.__version__)
    add("-cb", "--check-build", action="store_true", help="say what is supported")
    add("-np", "--num-proc", type=int, help="the number of processes")
    hosts = parser.add_mutually_exclusive_group()
    hosts.add_argument("-H", "--hosts", help="such as node1:4,node2:4")
    hosts.add_argument("-hostfile", "--hostfile", help="lines such as: node1 slots=4")
    add("--network-interfaces", "--network-interface", help="the first that a host has is used")
    add("--output-filename", metavar="FOLDER", help="also gets rank.N/stdout and rank.N/stderr")
    add("-p", "--ssh-port", type=int)
    add("-i", "--ssh-identity-file")
    add("--mpi-args", default="", help="further arguments of mpirun")
    add("--binding-args", default="--bind-to none", help="how mpirun binds processes")
    add("--mpi", action="store_true", help="use mpirun on one host too")
    add("--gloo", dest="mpi", action="store_false", default=False, help=hidden)
    add("--tcp", action="store_true", help="turn RDMA off: sets NCCL_IB_DISABLE")
    add("--config-file", metavar="FILE", help="settings in Horovod's YAML; flags come before them")
    add("--no-stall-check", action="store_true", help="let operations wait without a limit")
    add("--stall-check", dest="no_stall_check", action="store_false", default=False, help=hidden)
    add("--verbose", action="store_true", help="show the command that is run")
    for flag, variable in _VARIABLES.items():
        add(flag, dest=variable, metavar="VALUE", help=f"sets {variable}")
    _add_elastic_flags(parser)
    add(*_OBSOLETE_VALUES.split(), action=_Obsolete, help=hidden)
    add(*_OBSOLETE_SWITCHES.split(), action=_Obsolete, nargs=0, help=hidden)
    add("command", nargs=argparse.REMAINDER)
    return parser


def _add_elastic_flags(parser: argparse.ArgumentParser) -> None:
    about = "--min-np or a discovery script makes a job elastic. It then runs on this host."
    add = parser.add_argument_group("elastic training", about).add_argument
    add("--min-np", "--min-num-proc", type=int, help="training waits below this; by default -np")
    add("--max-np", "--max-num-proc", type=int, help="no more processes are started")
    add("--host-discovery-script", metavar="COMMAND", help="prints HOST:SLOTS, every second")
    add("--slots-per-host", "--slots", type=int, help="for a HOST that it prints without SLOTS")
    add("--elastic-timeout", type=int, metavar="SECONDS", help="how long to wait for --min-np")
    add("--reset-limit", type=int, help="the job fails at the next change of workers after these")
    about = "replaces a failed process after MIN seconds, which double with each failure up to MAX"
    add("--blacklist-cooldown-range", type=int, nargs=2, metavar=("MIN", "MAX"), help=about)


def _elastic_settings(args: argparse.Namespace) -> Settings:
    min_np = args.num_proc if args.min_np is None else args.min_np
    if not 1 <= min_np <= args.num_proc <= (args.num_proc if args.max_np is None else args.max_np):
        raise ValueError("an elastic job needs 1 <= --min-np <= -np <= --max-np")
    cooldown = args.blacklist_cooldown_range
    if cooldown and not 1 <= cooldown[0] <= cooldown[1]:
        raise ValueError("--blacklist-cooldown-range needs 1 <= MIN <= MAX")
    if min(args.elastic_timeout or 0, args.reset_limit or 0, args.slots_per_host or 0) < 0:
        raise ValueError("--elastic-timeout, --reset-limit and --slots-per-host cannot be negative")
    if args.mpi:
        raise ValueError("--mpi cannot start an elastic job")
    timeout = args.elastic_timeout or elastic_timeout()
    for_workers = {"MIN_NP": min_np, "TIMEOUT": timeout, "RESET_LIMIT": args.reset_limit}
    os.environ |= {f"HOROVOD_ELASTIC_{k}": str(v) for k, v in for_workers.items() if v is not None}
    slots, room = _elastic_slots(args)
    command = _wrapped(args, *["$PUSHMESH_RANK", "$HOROVOD_SIZE"] * 2)
    return Settings(command, slots, args.num_proc, min_np, args.max_np or room, timeout, cooldown)


def _elastic_slots(args: argparse.Namespace) -> tuple[Callable[[], int], int]:
    """Returns what tells the number of slots, and the most that there can be."""
    if args.host_discovery_script:
        if args.hosts or args.hostfile:
            raise ValueError("give hosts or a discovery script, not both")
        discovery = Discovery(args.host_discovery_script, args.slots_per_host)
        return discovery.slots, max(_MAX_NP, discovery.slots())
    hosts = _hosts(args)
    if others := [host.name for host in hosts if not host.is_here]:
        raise ValueError(
            f"an elastic horovodrun starts only local workers, and {others[0]} is another host: "
            "run `pushmesh scheduler`, and give workers HOROVOD_ELASTIC=1 and PUSHMESH_SCHEDULER"
        )
    slots = max(args.num_proc, sum(host.slots or 1 for host in hosts))
    return lambda: slots, slots


def _hosts(args: argparse.Namespace) -> list[Host]:
    if args.hostfile:
        hosts = read_hostfile(args.hostfile)
    else:
        hosts = read_host_list(args.hosts or f"localhost:{args.num_proc}")
    slots = sum(host.slots or 1 for host in hosts)
    if slots >= args.num_proc:
        for host in hosts:
            host.slots = host.slots or (None if host.name.startswith("+") else 1)
    elif all(host.slots for host in hosts):  # Otherwise mpirun counts the cores.
        raise ValueError(f"-np is {args.num_proc}, but the hosts have {slots} slots")
    return hosts


def _host_arguments(hosts: list[Host]) -> list[str]:
    if all(host.fits_host_list for host in hosts):
        return ["-H", ",".join(f"{host.name}:{host.slots}" for host in hosts)]
    # The file has no name: this process becomes mpirun, so nobody would be left to delete it.
    with tempfile.TemporaryFile("w") as file:
        file.writelines(host.as_line() for host in hosts)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return ["--hostfile", f"/proc/self/fd/{descriptor}"]


def _wrapped(args: argparse.Namespace, *place: str) -> list[str]:
    words = args.command[1:] if args.command[0] == "--" else args.command
    return ["bash", "-c", _WRAPPER.format(*place), args.output_filename or "", *words]


def _on_this_host(args: argparse.Namespace) -> list[str]:
    command = _wrapped(args, *["$PUSHMESH_RANK", "$PUSHMESH_WORKERS"] * 2)
    return [sys.executable, "-m", "pushmesh", "run", "-w", str(args.num_proc), "--", *command]


def _through_mpirun(args: argparse.Namespace, hosts: list[Host]) -> list[str]:
    if not shutil.which("mpirun"):
        raise ValueError(
            "several hosts, and --mpi, need Open MPI's mpirun, which is not on PATH; "
            "srun and torchrun can also start the program"
        )
    words = ["mpirun", "--allow-run-as-root", "--tag-output", "-np", str(args.num_proc)]
    words += _host_arguments(hosts)
    words += shlex.split(args.binding_args)
    ssh = ["-p", str(args.ssh_port)] if args.ssh_port else []
    ssh += ["-i", args.ssh_identity_file] if args.ssh_identity_file else []
    if ssh:
        words += ["--mca", "plm_rsh_args", " ".join(ssh)]
    for name in sorted(os.environ):
        if name.isidentifier() and not re.match(r"OMPI_|PMIX_|PRTE_|HOSTNAME$|OLDPWD$|_$", name):
            words += ["-x", name]
    place = (f"$OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return [*words, *shlex.split(args.mpi_args), *_wrapped(args, *place)]


def _forget_other_launchers() -> None:
    stale = _OTHER_LAUNCHERS.split()
    if "RANK" in os.environ:
        stale.append("MASTER_ADDR")
    if "PUSHMESH_RANK" in os.environ:
        stale += ["PUSHMESH_ROLE", "PUSHMESH_SCHEDULER", "PUSHMESH_SERVERS", "PUSHMESH_WORKERS"]
    for name in stale:
        os.environ.pop(name, None)


def _export(args: argparse.Namespace) -> None:
    for variable in _VARIABLES.values():
        if getattr(args, variable) is not None:
            os.environ[variable] = getattr(args, variable)
    if args.network_interfaces:
        os.environ["NCCL_SOCKET_IFNAME"] = "=" + args.network_interfaces
    if args.tcp:
        os.environ["NCCL_IB_DISABLE"] = "1"
    if args.no_stall_check:
        os.environ["HOROVOD_STALL_CHECK_DISABLE"] = "1"


def run_commandline() -> None:
    parser = _parser()
    args = parser.parse_args()
    if args.check_build:
        print(f"Horovod {horovod.__version__}'s interface on Pushmesh {pushmesh.__version__}")
        print("Frameworks:\n    [ ] TensorFlow\n    [X] PyTorch\n    [ ] MXNet")
        print("`pushmesh info` lists the transports.")
        return
    if args.num_proc is None or args.num_proc < 1 or args.command in ([], ["--"]):
        parser.error("give -np with 1 or more processes, and a command")
    _forget_other_launchers()
    try:
        if args.config_file:  # Of a flag that is given twice, the later counts.
            args = parser.parse_args([*read_flags(args.config_file), *sys.argv[1:]])
        _export(args)
        if args.min_np is not None or args.host_discovery_script:
            sys.exit(run_elastic(_elastic_settings(args)))
        if args.max_np or args.reset_limit is not None or args.blacklist_cooldown_range:
            say_once("the job is not elastic without --min-np or --host-discovery-script")
        hosts = _hosts(args)
        here = all(host.is_here for host in hosts)
        command = _on_this_host(args) if here and not args.mpi else _through_mpirun(args, hosts)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.verbose:
        print(shlex.join(command), file=sys.stderr)
    become(command)


if __name__ == "__main__":
    run_commandline()
