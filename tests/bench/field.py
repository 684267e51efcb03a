"""The rows of compare.py that set Pushmesh against the fastest of all peers, at every size."""

from functools import partial

from rows import AFD, BUCKET, BULK, PAGE, SMALL, Figure, Row, exchange

from programs import Programs, Workload

WORKLOADS = {"small": SMALL, "afd": AFD, "bulk": BULK}
SWEEP = {"8": 8, "512": 512} | {
    name: int(name[:-1]) << {"k": 10, "m": 20, "g": 30}[name[-1]]
    for name in ("4k", "8k", "16k", "32k", "64k", "256k", "1m", "8m", "64m", "1g")
}
CROWD = 8
TCP_TARGETS = {"small": 1, "afd": 0.8, "bulk": 0.9}


def mpis(workload: Workload, transport: str) -> list[Figure]:
    """Open MPI on its own transports, and on UCX."""
    command = partial(Programs.mpi, workload=workload, transport=transport)
    return [Figure(partial(command, ucx=ucx)) for ucx in (False, True)]


def workload_rows(name: str, workload: Workload) -> list[Row]:
    shm, tcp = exchange(workload, "shm"), exchange(workload, "tcp")
    rpc, gloo = (
        Figure(partial(Programs.torch_peer, library=library, workload=workload))
        for library in ("rpc", "gloo")
    )
    floor = Figure(partial(Programs.memcpy, workload=workload))
    near, far = [*mpis(workload, "shm"), rpc], [*mpis(workload, "tcp"), gloo]
    return [
        Row(f"field-shm-{name}", "us / MPI, UCX, RPC", shm, near, 1.25 if name == "small" else 1),
        Row(f"field-tcp-{name}", "us / MPI, UCX, Gloo", tcp, far, TCP_TARGETS[name]),
        Row(f"field-floor-{name}", "us / one memcpy's", shm, [floor], None),
    ]


def prepared_row() -> Row:
    ours = exchange(SMALL, "shm", "--prepared")
    return Row("field-shm-small-prepared", "us / MPI, UCX", ours, mpis(SMALL, "shm"), 1)


def allreduce_row(name: str, size: int, target: float, *options: str) -> Row:
    ours = Figure(lambda programs: programs.allreduce(size, "shm", *options))
    command = partial(Programs.mpi_allreduce, size=size, transport="shm")
    peers = [Figure(partial(command, ucx=ucx)) for ucx in (False, True)]
    return Row(f"field-allreduce-{name}", "us / MPI, UCX", ours, peers, target)


def crowd_row(name: str, size: int) -> Row:
    ours = Figure(lambda programs: programs.allreduce(size, "shm", workers=CROWD))
    gloo = Figure(partial(Programs.gloo, size=size, workers=CROWD))
    return Row(f"field-crowd-{name}", f"{CROWD} workers, us / Gloo's", ours, [gloo], 1)


def tail_row(transport: str) -> Row:
    ours, peer = (
        Figure(median.command, "p99_us", over="p50_us")
        for median in (exchange(AFD, transport), mpis(AFD, transport)[0])
    )
    target = 1 if transport == "tcp" else None
    return Row(f"field-tail-{transport}", "afd's p99/p50 / MPI's", ours, [peer], target)


def unpaced_row(name: str, workload: Workload) -> Row:
    peer = Figure(partial(Programs.unpaced_mpi, workload=workload))
    return Row(f"unpaced-{name}", "us / MPI's with Reno", exchange(workload, "tcp"), [peer], None)


def sweep_row(transport: str, name: str, size: int) -> Row:
    workload = Workload(size, 8)
    target = 1 if transport == "tcp" or size >= 64 << 10 else None
    ours, peers = exchange(workload, transport), mpis(workload, transport)
    return Row(f"sweep-{transport}-{name}", "us / MPI, UCX", ours, peers, target)


def stream_rows() -> list[Row]:
    """Several streams against one: where each flow is limited, and where no core is to spare."""
    four, one = (
        Figure(partial(Programs.limited_flows, workload=Workload(BUCKET, 8), streams=streams))
        for streams in (4, 1)
    )
    rows = [Row("streams-limited", "4 streams, us / 1's", four, [one], None)]
    for name, workload in WORKLOADS.items():
        two = exchange(workload, "tcp", "--tcp-streams=2")
        one = exchange(workload, "tcp")
        rows.append(Row(f"streams-{name}", "2 streams, us / 1's", two, [one], None))
    return rows


ROWS = [
    *(row for name, workload in WORKLOADS.items() for row in workload_rows(name, workload)),
    prepared_row(),
    allreduce_row("4k", PAGE, 0.8),
    allreduce_row("4k-prepared", PAGE, 0.8, "--prepared"),
    allreduce_row("25m", BUCKET, 1),
    crowd_row("4k", PAGE),
    crowd_row("25m", BUCKET),
    *map(tail_row, ("shm", "tcp")),
    unpaced_row("afd", AFD),
    unpaced_row("8m", Workload(SWEEP["8m"], 8)),
    unpaced_row("bulk", BULK),
    *stream_rows(),
    *(sweep_row(link, name, size) for link in ("shm", "tcp") for name, size in SWEEP.items()),
]
