"""`pushmesh bench` of the collectives and of sendrecv: what they do, and never how fast."""

import os

import pytest

ALLREDUCE = ("bench", "allreduce", "--iterations=4")
SENDRECV = ("bench", "sendrecv", "--iterations=12")


@pytest.mark.parametrize("alloc", [False, True])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_allreduce_report_is_complete_and_consistent(cli, transport, alloc):
    options = ["-w3", "-s1", "--transport", transport, "--json", *["--alloc"] * alloc]
    (report,) = cli(*ALLREDUCE, "--size=1 MB", *options).reports()
    expected = {"size": 10**6, "tensors": 1, "dtype": "float32", "iterations": 4}
    job = {"workers": 3, "servers": 1, "transport": transport, "alloc": alloc}
    assert report.items() >= (expected | job).items()
    assert 0 < report["p50_us"] <= report["p99_us"] <= report["max_us"]
    algorithm = report["algbw_bytes_per_second"]
    assert algorithm == pytest.approx(1e12 / report["mean_us"], rel=0.01)
    assert report["busbw_bytes_per_second"] == pytest.approx(algorithm * 4 / 3, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-w1", {"workers": 1, "transport": "none", "busbw_bytes_per_second": 0}),
        ("-w5 --dtype fp16", {"dtype": "float16"}),
        ("-w5 --dtype float8_e5m2", {"dtype": "float8_e5m2"}),
        ("--dtype float8_e4m3fn", {"dtype": "float8_e4m3fn"}),
        ("--dtype float64", {"dtype": "float64"}),
        ("--dtype complex128", {"dtype": "complex128"}),
        ("--dtype int8", {"dtype": "int8", "prepared": False}),
        ("-w3 -s1 --prepared", {"prepared": True}),
        ("-w3 --dtype bf16 --schedule RING", {"dtype": "bfloat16", "schedule": "ring"}),
        ("-s1 --transport tcp --compression bf16", {"compression": "bfloat16"}),
    ],
)
def test_allreduce_options(cli, arguments, expected):
    reports = cli(*ALLREDUCE, "--json", "--size=0,16,256k:1M:4", *arguments.split()).reports()
    assert [report["size"] for report in reports] == [0, 16, 1 << 18, 1 << 20]
    assert all(report.items() >= expected.items() for report in reports)


@pytest.mark.parametrize("flags", [[], ["--prepared", "--alloc", "--transport=tcp"]])
@pytest.mark.parametrize("name", ["allgather", "reduce_scatter", "broadcast", "alltoall"])
def test_the_other_collectives_round_sizes_down_to_equal_pieces(cli, name, flags):
    options = ["-w3", "--size=0,16,1M", "--iterations=2", "--json", *flags]
    reports = cli("bench", name, *options).reports()
    sizes, share = ([0, 16, 1 << 20], 1) if name == "broadcast" else ([0, 12, 1048572], 2 / 3)
    assert [(each["benchmark"], each["size"]) for each in reports] == [(name, n) for n in sizes]
    algorithm, bus = (reports[-1][f"{kind}_bytes_per_second"] for kind in ("algbw", "busbw"))
    assert bus == pytest.approx(algorithm * share, rel=0.01)


@pytest.mark.parametrize(
    ("name", "size", "complaint"),
    [
        ("allgather", 7007, "wrong data in round 1: element 1000 of 7007"),
        ("reduce_scatter", 1001, "wrong sum in round 1: element 142 of 143"),
        ("broadcast", 1001, "wrong data in round 1"),
        ("alltoall", 1001, "wrong data from worker 0 in round 1: element 142 of 143"),
    ],
)
def test_wrong_results_fail_the_other_collectives(cli, faulty_library, name, size, complaint):
    env = {"LD_PRELOAD": str(faulty_library), "FAULT": f"flipped {name}"}
    result = cli("bench", name, "-w7", "--dtype=uint8", f"--size={size}", env=env)
    assert (result.status, result.out) == (1, "")
    assert complaint in result.err


@pytest.mark.parametrize("flags", [[], ["--prepared"]])
def test_resnet_has_the_published_number_of_parameters(cli, flags):
    (report,) = cli(*ALLREDUCE, "--json", "--preset=ResNet50", "--dtype=int8", *flags).reports()
    assert (report["tensors"], report["size"]) == (161, 25_557_032)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_sendrecv_report_is_complete_and_consistent(cli, transport):
    options = ["--size=0,300k", "--window=5", "--transport", transport, "--json"]
    empty, report = cli(*SENDRECV, *options).reports()
    expected = {"size": 307200, "window": 5, "transport": transport, "iterations": 12}
    assert report.items() >= expected.items()
    assert 0 < report["p50_us"] <= report["p99_us"] <= report["max_us"]
    rate = report["algbw_bytes_per_second"]
    assert report["gbit_per_second"] == pytest.approx(rate * 8e-9, abs=1e-5)
    assert rate > empty["algbw_bytes_per_second"] == 0


@pytest.mark.parametrize(
    ("name", "first", "unit"), [("allreduce", 2, "GB/s"), ("sendrecv", 1, "Gbit/s")]
)
def test_without_arguments_they_sweep_and_print_a_table(cli, name, first, unit):
    result = cli("bench", name, "--seconds=0.01")
    assert result.status == 0
    _, heading, *rows = result.out.split("\n\n")[1].splitlines()
    assert heading.endswith(unit)
    assert [row.split()[0] for row in rows] == [str(8**n) for n in range(first, 9)]


def test_allreduce_joins_a_job_with_either_kind_of_server(start, scheduler):
    coordinator, env = scheduler(2, 2, "--transport=tcp")
    env["PUSHMESH_TRANSPORT"] = "tcp"
    others = [start("bench", "allreduce", "--role=server", env=env), start("server", env=env)]
    workers = [start(*ALLREDUCE, "--size=1M", "--json", "--rank", n, env=env) for n in range(2)]
    (report,) = workers[0].finish().reports()
    assert (report["workers"], report["servers"]) == (2, 2)
    assert [node.finish().reports() for node in (workers[1], *others)] == [[], [], []]
    assert coordinator.finish().status == 0


@pytest.mark.parametrize("command", [ALLREDUCE, SENDRECV])
def test_workers_must_agree_on_the_iterations(start, scheduler, command):
    _, env = scheduler(2, 0)
    for node in [start(*command, "--size=8", f"--iterations={n}", env=env) for n in (3, 4)]:
        assert node.finish().status == 1
        assert "the same arguments" in node.err


@pytest.mark.parametrize("command", [ALLREDUCE, SENDRECV])
def test_sizes_beyond_the_memory_are_refused(cli, command):
    result = cli(*command, "--size", "100000G")
    assert result.status == 1
    assert "GiB of memory" in result.err


@pytest.mark.parametrize(
    ("arguments", "fault", "complaint"),
    [
        ((*ALLREDUCE, "--dtype=uint8"), "flipped sum", "round 1: element 1000 of 1001"),
        ((*ALLREDUCE, "--dtype=uint8"), "stale sum", "wrong sum in round 2"),
        (SENDRECV, "flipped send", "byte 1000 of 1001"),
        (SENDRECV, "stale send", "byte 0 of 1001"),
    ],
)
def test_wrong_results_fail_them(cli, faulty_library, arguments, fault, complaint):
    result = cli(*arguments, "--size=1001", env={"LD_PRELOAD": str(faulty_library), "FAULT": fault})
    assert (result.status, result.out) == (1, "")
    assert complaint in result.err


@pytest.mark.parametrize(
    ("arguments", "bound"), [("-w2", True), ("-w2 --no-bind", False), ("-w3", False)]
)
def test_processes_get_cores_of_their_own_if_there_are_enough(start, arguments, bound):
    cores = set(sorted(os.sched_getaffinity(0))[:2])
    process = start(
        *("bench", "allreduce", "--json", "--seconds=0.2", "--size", ",".join("8" * 1000)),
        *arguments.split(),
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    process.line()
    (supervisor,) = children(process.popen.pid)
    shares = sorted(sorted(os.sched_getaffinity(pid)) for pid in children(supervisor))
    if bound and len(cores) == 2:
        assert shares == [[core] for core in sorted(cores)]
    else:
        assert shares == [sorted(cores)] * int(arguments[2])


def children(parent):
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b") ")[2].split()[1]) == parent:
                    found.append(int(name))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return found
