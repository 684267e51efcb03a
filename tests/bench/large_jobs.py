"""The rows of compare.py for hosts that have several workers, and for jobs of many workers."""

from functools import partial

from rows import Figure, Row

from programs import HOSTS, NETLAB_MEGABITS, Programs

SIZE = 16 << 20
#: The share of SIZE that must cross a host's link in its busier direction.
CROSSING = {
    "allgather": (HOSTS - 1) / HOSTS,
    "reduce_scatter": (HOSTS - 1) / HOSTS,
    "broadcast": 1,
    "allreduce": 2 * (HOSTS - 1) / HOSTS,
}
MANY = 128
#: The most bytes that a worker may send for one call.
BYTES = {"allreduce": 80_000, "allgather": 16_000, "alltoall": 32_000}


def collective_rows(name: str, crossing: float) -> list[Row]:
    ours, *peers = (
        Figure(partial(command, name=name, size=SIZE), unit=1e3)
        for command in (Programs.hosts_collective, Programs.hosts_gloo, Programs.hosts_mpi)
    )
    over_need = Figure(ours.command, unit=crossing * SIZE * 8 / NETLAB_MEGABITS)
    return [
        Row(f"hosts-{name}", "time / the bytes' time", over_need, [], 1.25),
        Row(f"hosts-{name}-peers", "ms / Gloo's, Open MPI's", ours, peers, None),
    ]


def fsdp_row() -> Row:
    ours, gloo = (Figure(Programs.hosts_fsdp, kind=kind, unit=1e3) for kind in ("pushmesh", "gloo"))
    return Row("hosts-fsdp", "a step's ms / Gloo's", ours, [gloo], 0.6)


def count(kind: str, field: str) -> Figure:
    return Figure(partial(Programs.many_workers, workers=MANY), field, kind)


def bytes_rows(name: str, target: int) -> list[Row]:
    return [
        Row(f"many-{name}", "bytes from worker 0", count(name, "worker_0"), [], target),
        Row(f"many-{name}-busiest", "bytes from the busiest", count(name, "most"), [], target),
    ]


def start_row() -> Row:
    large, small = (
        Figure(partial(Programs.start_up, workers=workers), "cpu_seconds") for workers in (256, 64)
    )
    return Row("many-start", "CPU s, 256 workers / 64", large, [small], 6)


ROWS = [
    *(row for name, crossing in CROSSING.items() for row in collective_rows(name, crossing)),
    fsdp_row(),
    *(row for name, target in BYTES.items() for row in bytes_rows(name, target)),
    Row("many-descriptors", "the most of any worker", count("descriptors", "most"), [], 40),
    start_row(),
]
