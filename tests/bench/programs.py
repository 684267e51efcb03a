"""The programs that compare.py measures, and how to read what they print."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

Command = tuple[str, ...]
Report = dict[str, Any]

HERE = Path(__file__).parent
BUILT = HERE.resolve().parents[1] / "build/bench"
NETLAB = str(HERE / "netlab.sh")
NETLAB_MEGABITS = 400
NETLAB_RATE = f"{NETLAB_MEGABITS}mbit"
#: The layout of the `hosts_` commands.
HOSTS = PER_HOST = 4
#: Runs a command in a network namespace of its own, with no slow link.
ISOLATED = (NETLAB, "1", "none")
READ_POOL = 256 << 20


@dataclass(frozen=True)
class Workload:
    push: int
    pull: int


@dataclass(frozen=True)
class Sums:
    """What an allreduce adds up, as a flag, and how often it is timed on netlab."""

    flag: str
    iterations: int


@dataclass(frozen=True)
class Programs:
    """Makes command lines. Each prints lines of JSON."""

    folder: Path
    mpirun: str
    seconds: float
    cores: Sequence[int]

    def exchange(self, workload: Workload, transport: str, *options: str) -> Command:
        sizes = (f"--push={workload.push}", f"--pull={workload.pull}")
        return self._bench("exchange", transport, *sizes, *options)

    def allreduce(self, size: int, transport: str, *options: str, workers: int = 2) -> Command:
        layout = (f"-w{workers}", "-s0")
        return self._bench("allreduce", transport, f"--size={size}", *layout, *options)

    def netlab_allreduce(self, sums: Sums, workers: int, servers: int) -> Command:
        bench = self._bench("allreduce", "tcp", sums.flag, f"--iterations={sums.iterations}")
        return on_netlab(workers + servers, *python("netlab_node.py"), str(workers), *bench)

    def limited_flows(self, workload: Workload, streams: int) -> Command:
        """An exchange between two hosts whose link is fast, but limits each connection."""
        bench = self.exchange(workload, "tcp", f"--tcp-streams={streams}", "--iterations=3")
        limit = (str(HERE / "limit_flows.sh"), NETLAB_RATE)
        return (NETLAB, "2", "none", *limit, *python("netlab_node.py"), "1", *bench)

    def netlab_gloo(self, sums: Sums, workers: int) -> Command:
        peer = python("gloo_peer.py", sums.flag, f"--iterations={sums.iterations}")
        return on_netlab(workers, *peer)

    def hosts_collective(self, name: str, size: int) -> Command:
        node = python("netlab_node.py", f"--per-host={PER_HOST}", str(HOSTS))
        return on_netlab(
            HOSTS, *node, *self._bench(name, "auto", f"--size={size}", "--iterations=5")
        )

    def hosts_gloo(self, name: str, size: int) -> Command:
        options = (f"--collective={name}", f"--size={size}", f"--per-host={PER_HOST}")
        return on_netlab(HOSTS, *python("gloo_peer.py", *options, "--iterations=5"))

    def hosts_mpi(self, name: str, size: int) -> Command:
        """mpirun runs on host 0. Its ranks outnumber the cores, so they yield when idle."""
        shell = 'test "$NETLAB_HOST" != 0 || exec "$0" --mca plm_rsh_agent "$NETLAB_RSH" "$@"'
        slots = ",".join(f"host{host}:{PER_HOST}" for host in range(HOSTS))
        options = (
            f"--allow-run-as-root -np {HOSTS * PER_HOST} -H {slots} --bind-to none"
            " --mca mpi_yield_when_idle 1 --mca btl_tcp_if_include eth0"
            f" --mca pml ob1 --mca btl self,{self._mpi_shared_memory},tcp"
        )
        peer = (str(self.folder / "mpi_collective"), name, str(size), "0.001")  # Five rounds.
        return on_netlab(HOSTS, "sh", "-c", shell, self.mpirun, *options.split(), *peer)

    def hosts_fsdp(self) -> Command:
        """malloc keeps freed tensors, as a GPU's allocator does, which saves page faults."""
        malloc = ("env", f"MALLOC_MMAP_THRESHOLD_={32 << 20}", f"MALLOC_TRIM_THRESHOLD_={1 << 30}")
        return on_netlab(HOSTS, *malloc, *python("fsdp_step.py", f"--per-host={PER_HOST}"))

    def many_workers(self, workers: int) -> Command:
        run = (str(self.folder / "pushmesh"), "run", f"-w{workers}", "--transport=tcp")
        return (*run, "--", str(self.folder / "many_workers"))

    def start_up(self, workers: int) -> Command:
        return python("cpu_time.py", *self.many_workers(workers), "start")

    def gloo(self, size: int, workers: int = 2) -> Command:
        iterations = max(5, round(40 * self.seconds))
        counts = (f"--iterations={iterations}", f"--per-host={workers}")
        return python("gloo_peer.py", f"--size={size}", *counts)

    def torch_peer(self, library: str, workload: Workload) -> Command:
        numbers = (workload.push, workload.pull, self.seconds)
        return python("torch_peer.py", library, *map(str, numbers))

    def memcpy(self, workload: Workload) -> Command:
        return self._peer("memcpy_peer", workload.push, workload.pull)

    def bare_copies(self, workload: Workload, nodes: int) -> Command:
        numbers = (nodes, workload.push, workload.pull, self.seconds)
        return python("bare_copies.py", *map(str, numbers))

    def sockets(self, workload: Workload) -> Command:
        return self._peer("socket_peer", workload.push, workload.pull)

    def mpi(self, workload: Workload, transport: str = "shm", ucx: bool = False) -> Command:
        return self._mpirun(transport, ucx) + self._peer("mpi_peer", workload.push, workload.pull)

    def unpaced_mpi(self, workload: Workload) -> Command:
        """Over TCP with Reno, which Pushmesh chooses within a host and Open MPI cannot."""
        reno = 'echo reno >/proc/sys/net/ipv4/tcp_congestion_control && exec "$@"'
        return (*ISOLATED, "sh", "-c", reno, "sh", *self.mpi(workload, "tcp"))

    def mpi_allreduce(self, size: int, transport: str, ucx: bool = False) -> Command:
        return self._mpirun(transport, ucx) + self._peer("mpi_collective", "allreduce", size)

    def python_small(self) -> Command:
        return self._pair(*python("python_small.py"))

    def round_trip(self, language: str, workload: Workload, *options: str) -> Command:
        """Both ends are in `language`; `make bench-LANGUAGE` builds the program."""
        program = python("round_trip.py") if language == "python" else (str(BUILT / language),)
        numbers = (workload.push, workload.pull, self.seconds)
        return self._pair(*program, *map(str, numbers), *options, bind=True)

    def read(self, size: int, pages: int, transport: str) -> Command:
        bench = (sys.executable, "-P", "-m", "pushmesh", "bench", "read", "--json")
        return (*ISOLATED, *bench, *self._read_flags(size, pages, transport))

    def read_peer(self, library: str, size: int, pages: int, transport: str) -> Command:
        peer = python("read_peer.py", library)
        return (*ISOLATED, *peer, *self._read_flags(size, pages, transport))

    def idle(self) -> Command:
        return self._pair(str(self.folder / "idle_node"), str(max(1, round(3 * self.seconds))))

    @cached_property
    def mpi_version(self) -> str:
        banner = output_of((self.mpirun, "--version"))
        version = re.search(r"\((?:Open MPI|OpenRTE)\) (\d\S*)", banner)
        if version is None:
            raise SystemExit(f"{self.mpirun} is not Open MPI's: {banner}")
        return version[1]

    @property
    def _mpi_shared_memory(self) -> str:
        return "sm" if int(self.mpi_version.split(".")[0]) >= 5 else "vader"

    def _bench(self, name: str, transport: str, *options: str) -> Command:
        common = (f"--transport={transport}", f"--seconds={self.seconds}", "--json")
        return (str(self.folder / "pushmesh"), "bench", name, *common, *options)

    def _read_flags(self, size: int, pages: int, transport: str) -> Command:
        work = (f"--size={size}", f"--pages={pages}", f"--pool={READ_POOL}")
        return (*work, f"--transport={transport}", f"--seconds={self.seconds}")

    def _mpirun(self, transport: str, ucx: bool) -> Command:
        """The peers pin themselves, to the same cores as all the rest."""
        layer = "tcp --mca btl_tcp_if_include lo" if transport == "tcp" else self._mpi_shared_memory
        options = "-np 2 --oversubscribe --bind-to none --mca mpi_yield_when_idle 0"
        if ucx:  # Open MPI takes UCX only for an RDMA card, unless it is told otherwise.
            lanes = "tcp -x UCX_NET_DEVICES=lo" if transport == "tcp" else "sm"
            options += " --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
            options += f" -x UCX_TLS=self,{lanes}"
        else:
            options += f" --mca pml ob1 --mca btl self,{layer}"
        root = ("--allow-run-as-root",) if os.geteuid() == 0 else ()
        return (self.mpirun, *root, *options.split())

    def _peer(self, name: str, *work: int | str) -> Command:
        arguments = (*work, self.seconds, *self.cores)
        return (str(self.folder / name), *map(str, arguments))

    def _pair(self, *command: str, bind: bool = False) -> Command:
        """With `bind` each role has a core of its own, as in `pushmesh bench`."""
        worker, server = (("taskset", "-c", str(core)) if bind else () for core in self.cores)
        run = (str(self.folder / "pushmesh"), "run", "-w", "1", "-s", "1", "--transport=shm")
        return (*run, "--serve", shlex.join(server + command), "--", *worker, *command)


def python(script: str, *arguments: str) -> Command:
    return (sys.executable, str(HERE / script), *arguments)


def on_netlab(hosts: int, *command: str) -> Command:
    return (NETLAB, str(hosts), NETLAB_RATE, *command)


def netlab_obstacle() -> str | None:
    """Why netlab.sh cannot run here, if it cannot."""
    trial = subprocess.run(on_netlab(1, "true"), capture_output=True, text=True, check=False)
    if trial.returncode == 0:
        return None
    return trial.stderr.strip() or f"netlab.sh exited with {trial.returncode}"


def output_of(command: Command) -> str:
    try:
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=600)
    except (OSError, subprocess.SubprocessError) as error:
        raise SystemExit(f"cannot measure `{shlex.join(command)}`: {error}") from error


def reports_of(command: Command) -> list[Report]:
    """Runs `command`, and returns the objects that it printed, with or without a rank's prefix."""
    reports = [json.loads(text) for text in re.findall(r"\{.*\}", output_of(command))]
    if not reports:
        raise SystemExit(f"`{shlex.join(command)}` printed no result")
    return reports


def two_cores() -> list[int]:
    """Two cores that we may use, and not two threads of one core if that can be avoided."""
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        raise SystemExit("the comparison needs two cores, because its programs spin")

    def siblings(core: int) -> str:
        path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return path.read_text() if path.exists() else str(core)

    return [first, next((core for core in others if siblings(core) != siblings(first)), others[0])]
