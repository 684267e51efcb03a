"""The rows of compare.py: what is set against what, and the targets."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from programs import Command, Programs, Report, Sums, Workload

SMALL = Workload(8, 8)
AFD = Workload(128 * 7168, 128 * 7168 * 2)
BULK = Workload(64 << 20, 8)
PAGE = 4 << 10
BUCKET = 25 << 20

# The targets against Gloo on netlab, by workers and servers.
LAYOUTS = {(4, 0): 1.03, (4, 2): 0.87, (4, 4): 0.72, (8, 8): 0.63}
ONE_BUCKET = Sums(f"--size={BUCKET}", iterations=5)
RESNET = Sums("--preset=resnet50", iterations=2)


@dataclass(frozen=True)
class Figure:
    """One field of a program's output; the largest, if it prints several."""

    command: Callable[[Programs], Command]
    field: str = "p50_us"
    kind: str | None = None
    unit: float = 1
    #: Another field, by which it is divided.
    over: str | None = None

    def read(self, reports: list[Report]) -> float:
        chosen = (report for report in reports if self.kind in (None, report.get("kind")))
        values = (
            float(report[self.field]) / (report[self.over] if self.over else 1)
            for report in chosen
            if self.field in report
        )
        return max(values) / self.unit


@dataclass(frozen=True)
class Row:
    """A target for `ours`, or for its ratio to the least of `others` or its difference from it."""

    name: str
    meaning: str
    ours: Figure
    others: list[Figure]
    target: float | None
    at_least: bool = False
    difference: bool = False

    def figures(self) -> list[Figure]:
        return [self.ours, *self.others]

    def result(self, ours: float, *others: float) -> float:
        if not others:
            return ours
        other = min(others)
        return ours - other if self.difference else ours / other


def exchange(workload: Workload, transport: str, *options: str) -> Figure:
    return Figure(lambda programs: programs.exchange(workload, transport, *options))


def against_mpi(name: str, workload: Workload, target: float, *options: str) -> Row:
    peer = Figure(partial(Programs.mpi, workload=workload))
    return Row(name, "us / Open MPI's", exchange(workload, "shm", *options), [peer], target)


def against_sockets(name: str, workload: Workload, target: float) -> Row:
    peer = Figure(partial(Programs.sockets, workload=workload))
    return Row(name, "us / plain sockets'", exchange(workload, "tcp"), [peer], target)


def tracing(name: str, flag: Callable[[Programs], str]) -> Row:
    """By the bytes moved in all, which unlike a median count the pauses to hand a timeline over."""
    traced = Figure(
        lambda programs: programs.exchange(AFD, "shm", flag(programs)), "bytes_per_second", unit=1e9
    )
    return Row(name, "GB/s / untraced", traced, [afd_rate()], 0.95, at_least=True)


def from_python(kind: str) -> Row:
    ours = Figure(Programs.python_small, kind=kind)
    in_c = exchange(SMALL, "shm", "--no-bind")  # `pushmesh run` binds nothing either.
    return Row(f"python-{kind}", "small, us - C's", ours, [in_c], 10, difference=True)


def language_rows(language: str, allowance: float) -> list[Row]:
    """The small round trip may take `allowance` microseconds more than C's, and afd 5% more."""

    def figures(workload: Workload) -> tuple[Figure, list[Figure]]:
        ours = Figure(partial(Programs.round_trip, language=language, workload=workload))
        return ours, [exchange(workload, "shm")]

    name = f"languages-{language}"
    return [
        Row(f"{name}-small", "us - C's", *figures(SMALL), allowance, difference=True),
        Row(f"{name}-afd", "us / C's", *figures(AFD), 1.05),
    ]


def prepared_from_python() -> Row:
    ours = Figure(lambda programs: programs.round_trip("python", SMALL, "--prepared"))
    in_c = exchange(SMALL, "shm", "--prepared")
    return Row("languages-python-prepared", "us - C's", ours, [in_c], 1.5, difference=True)


def afd_rate(*options: str) -> Figure:
    return Figure(exchange(AFD, "shm", *options).command, "bytes_per_second", unit=1e9)


def scale_rows() -> list[Row]:
    """Every one of 8 workers exchanges afd with every one of 8 servers."""
    ours, with_alloc = afd_rate("-w8", "-s8"), afd_rate("-w8", "-s8", "--alloc")
    bare = Figure(partial(Programs.bare_copies, workload=AFD, nodes=8), ours.field, unit=ours.unit)
    return [
        Row("scale-pair", "GB/s / one pair's", ours, [afd_rate()], 0.5, at_least=True),
        Row("scale-bare", "GB/s / bare copies'", ours, [bare], 0.8, at_least=True),
        Row("scale-bare-alloc", "GB/s / bare copies'", with_alloc, [bare], None),
    ]


def allreduce(name: str, size: int, transport: str, target: float, *options: str) -> Row:
    ours = Figure(lambda programs: programs.allreduce(size, transport, *options))
    mpi = Figure(partial(Programs.mpi_allreduce, size=size, transport=transport))
    if transport == "shm":
        return Row(name, "us / Open MPI's", ours, [mpi], target)
    gloo = Figure(partial(Programs.gloo, size=size))
    return Row(name, "us / Open MPI's, Gloo's", ours, [mpi, gloo], target)


def netlab_rows(name: str, sums: Sums, allowance: float) -> list[Row]:
    rows = []
    for (workers, servers), target in LAYOUTS.items():
        ours = partial(Programs.netlab_allreduce, sums=sums, workers=workers, servers=servers)
        gloo = partial(Programs.netlab_gloo, sums=sums, workers=workers)
        figures = Figure(ours, unit=1e3), [Figure(gloo, unit=1e3)]
        rows.append(Row(f"{name}-{workers}+{servers}", "ms / Gloo's", *figures, target * allowance))
    return rows


def server_memory() -> Row:
    """The target is half of one copy of the model, of which the servers are sent eight."""
    command = partial(Programs.netlab_allreduce, sums=RESNET, workers=8, servers=8)
    peak = Figure(command, "server_peak_mb")
    return Row("netlab-resnet-8+8-memory", "a server's peak MB", peak, [], 51)


ROWS = [
    against_mpi("shm-small", SMALL, 2.0),
    against_mpi("shm-afd", AFD, 1.1),
    against_mpi("shm-afd-alloc", AFD, 0.7, "--alloc"),
    against_mpi("shm-bulk", BULK, 0.7),
    against_sockets("tcp-small", SMALL, 1.4),
    against_sockets("tcp-afd", AFD, 1.15),
    against_sockets("tcp-bulk", BULK, 1.1),
    tracing("trace-afd", lambda programs: "--trace"),
    tracing("trace-timeline-afd", lambda programs: f"--timeline={programs.folder.parent}/afd.json"),
    from_python("numpy"),
    from_python("torch"),
    *language_rows("rust", 0.3),
    *language_rows("java", 2),
    *language_rows("python", 6),
    prepared_from_python(),
    Row("idle-cpu", "% of a core", Figure(Programs.idle, "cpu_percent"), [], 1),
    Row("idle-memory", "resident MB", Figure(Programs.idle, "rss_mb"), [], 30),
    *scale_rows(),
    allreduce("allreduce-shm-4k", PAGE, "shm", 1.5),
    allreduce("allreduce-shm-25m", BUCKET, "shm", 0.55),
    allreduce("allreduce-shm-25m-alloc", BUCKET, "shm", 0.4, "--alloc"),
    allreduce("allreduce-tcp-25m", BUCKET, "tcp", 0.95),
    *netlab_rows("netlab-25m", ONE_BUCKET, 1),
    *netlab_rows("netlab-resnet", RESNET, 1.1),
    server_memory(),
]


def select(rows: list[Row], patterns: list[str]) -> list[Row]:
    """A pattern is a row's name, a glob, or a word that stands between a name's dashes."""

    def matches(row: Row, pattern: str) -> bool:
        return fnmatchcase(row.name, pattern) or pattern in row.name.split("-")

    patterns = " ".join(patterns).lower().replace(",", " ").split() or ["*"]
    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            names = ", ".join(row.name for row in rows)
            raise SystemExit(f'no row matches "{pattern}"; the rows are {names}')
    return [row for row in rows if any(matches(row, pattern) for pattern in patterns)]
