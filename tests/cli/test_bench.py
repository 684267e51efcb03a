"""`pushmesh bench exchange`. These check what it does, and never how fast."""

import signal

import pytest

BENCH = ("bench", "exchange", "--iterations=8")
STAGES = "submit req_send req_recv process rsp_send rsp_recv return net_cost"


def sizes_of(result):
    return [(report["push"], report["pull"]) for report in result.reports()]


@pytest.mark.parametrize("alloc", [False, True])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_report_is_complete_and_consistent(cli, transport, alloc):
    options = ["--transport", transport, "--json", *["--alloc"] * alloc]
    (report,) = cli(*BENCH, "--push", "300k", "--pull", "1 MB", *options).reports()
    expected = {"push": 307200, "pull": 10**6, "transport": transport, "alloc": alloc}
    assert report.items() >= (expected | {"workers": 1, "servers": 1, "iterations": 8}).items()
    assert report["prepared"] is False
    assert 0 < report["p50_us"] <= report["p99_us"] <= report["max_us"]
    assert report["bytes_per_second"] == pytest.approx(1307200e6 / report["mean_us"], rel=0.01)
    assert list(report["stages"]) == STAGES.split()
    assert sum(stage["mean_us"] for stage in report["stages"].values()) > 0


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("--push 8,1k --pull 4", [(8, 4), (1024, 4)]),
        ("--push 1,2 --pull 3,4", [(1, 3), (2, 4)]),
        ("--pull 1k:5k", [(0, 1024), (0, 2048), (0, 4096), (0, 5120)]),
        ("--push 0:100:10,7", [(0, 0), (1, 0), (10, 0), (100, 0), (7, 0)]),
        ("--preset echo --push 5,100k", [(5, 5), (102400, 102400)]),
        ("--preset push --push 5", [(5, 0)]),
        ("--preset pull --pull 5", [(0, 5)]),
        ("--preset registered --push 5,0,100k", [(5, 5), (0, 0), (102400, 102400)]),
        ("--preset AFD", [(917504, 1835008)]),
    ],
)
@pytest.mark.parametrize("layout", ["-w1 -s1", "-w3 -s2"])
def test_sizes_and_presets(cli, arguments, layout, sizes):
    assert sizes_of(cli(*BENCH, "--json", *arguments.split(), *layout.split())) == sizes


@pytest.mark.parametrize(
    "arguments", ["", "--preset echo -w3 -s2", "--preset registered -w2", "--transport tcp"]
)
def test_prepared_exchanges(cli, arguments):
    options = ["--prepared", "--json", "--push=8,0,300k", "--pull=8,0,300k", *arguments.split()]
    reports = cli(*BENCH, *options).reports()
    assert [(one["pull"], one["prepared"]) for one in reports] == [
        (size, True) for size in (8, 0, 307200)
    ]
    assert all(one["stages"]["net_cost"]["mean_us"] != 0 for one in reports)


@pytest.mark.parametrize("function", ["op_start_and_wait", "server_respond_and_receive"])
def test_only_prepared_exchanges_make_the_prepared_calls(cli, faulty_library, function):
    env = {"LD_PRELOAD": str(faulty_library), "FAULT": f"missing pushmesh_{function}"}
    assert cli(*BENCH, "--push=8", env=env).status == 0
    result = cli(*BENCH, "--push=8", "--prepared", env=env)
    assert result.status != 0
    assert env["FAULT"] in result.err


def test_without_arguments_it_sweeps_and_prints_two_tables(cli):
    result = cli("bench", "exchange", "--seconds=0.01")
    assert result.status == 0
    _, round_trips, stages = (part.splitlines() for part in result.out.split("\n\n"))
    assert round_trips[1].split()[-5:] == ["mean", "p50", "p99", "max", "GB/s"]
    assert [row.split()[0] for row in round_trips[2:]] == [str(8**n) for n in range(1, 9)]
    assert stages[1].split()[4:] == STAGES.split()
    assert len(stages) == 2 + 2 * 8


def test_it_joins_a_job_as_worker_or_server(start, scheduler):
    coordinator, env = scheduler(2, 1)
    server = start("bench", "exchange", "--role", "server", env=env)
    workers = [start(*BENCH, "--push=9", "--json", "--rank", rank, env=env) for rank in range(2)]
    (report,) = workers[0].finish().reports()
    assert (report["workers"], report["push"]) == (2, 9)
    assert workers[1].finish().reports() == server.finish().reports() == []
    assert coordinator.finish().status == 0


def test_workers_must_agree(start, scheduler):
    _, env = scheduler(2, 1)
    nodes = [
        start(*BENCH, argument, env=env) for argument in ("--push=1", "--push=2", "--role=server")
    ]
    for node in nodes:
        assert node.finish().status == 1
        assert "the same arguments" in node.err


def test_the_built_in_server_is_not_mistaken_for_a_benchmark(cli):
    result = cli("run", "-w1", "-s1", "--", "pushmesh", *BENCH)
    assert result.status == 1
    assert "--role server" in result.err


def test_sizes_beyond_the_memory_are_refused(cli):
    result = cli(*BENCH, "--push", "100000G")
    assert result.status == 1
    assert "GiB of memory" in result.err


def test_ctrl_c_ends_it(start):
    process = start("bench", "exchange", "--json", "--seconds=0.2", "--push", ",".join("8" * 1000))
    process.line()
    process.popen.send_signal(signal.SIGINT)
    assert process.finish().status == 130


@pytest.mark.parametrize("preset", ["push", "registered"])
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("flipped push", "wrong data from worker 0: byte 1000 of 1001"),
        ("flipped pull", "wrong data from server 0: byte 1000 of 1001"),
        ("stale push", "wrong data from worker 0: byte 0 of 1001"),
        ("stale pull", "wrong data from server 0: byte 0 of 1001"),
    ],
)
def test_wrong_bytes_fail_it(cli, faulty_library, preset, fault, complaint):
    env = {"LD_PRELOAD": str(faulty_library), "FAULT": fault}
    result = cli(*BENCH, "--push=1001", "--pull=1001", "--preset", preset, env=env)
    assert (result.status, result.out) == (1, "")
    assert complaint in result.err
