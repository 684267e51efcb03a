"""`pushmesh bench train`, with tiny models."""

import json
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import pushmesh
from free_ports import free_port
from pushmesh._bench_train import command, models, report, stopwatch, worker
from torch_jobs import DEADLINE, job_environment, run_command, run_processes

NATIVE = Path(pushmesh.__file__).parent / "bin/pushmesh"
TINY = ["--shrink=32", "--batch=4", "--iterations=3"]
TRAINERS = ["gloo", "ddp", "optimizer", "cross-barrier", "dense", "sparse"]
PHASES = ["forward_ms", "backward_ms", "communication_ms", "update_ms"]


def join(*arguments, workers=2, servers=0, status=0, prepare=lambda: None):
    """Runs the command as each node of a job, and returns their outputs."""

    def node(role, rank):
        prepare()
        own = [each(rank) if callable(each) else each for each in arguments]
        assert command.main([*TINY, *own, f"--role={role}", f"--rank={rank}"]) == status

    job = {"SCHEDULER": f"127.0.0.1:{free_port()}", "HOST_SCHEDULER": 1, "TRANSPORT": "tcp"}
    job |= {"WORKERS": workers, "SERVERS": servers, "PEER_TIMEOUT": DEADLINE}
    variables = {f"PUSHMESH_{name}": value for name, value in job.items()}
    roles = [("worker", i) for i in range(workers)] + [("server", i) for i in range(servers)]
    return run_processes([(partial(node, *each), variables) for each in roles])


def parse(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@pytest.fixture
def here(capsys):
    """Runs the command in this process, and returns its status, output and errors."""

    def run(*arguments):
        with mock.patch.dict(os.environ, job_environment()):
            return command.main([str(each) for each in arguments]), *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def results():
    return parse(join("--json", servers=2)[0])


def test_the_models_have_their_stated_sizes():
    with torch.device("meta"):
        sizes = {name: [p.numel() for p in m(1).parameters()] for name, m in models.BY_NAME.items()}
    assert (len(sizes["resnet50"]), sum(sizes["resnet50"])) == (161, 25_557_032)
    assert sizes["embedding"] == [1024 * 1024] + 8 * [1024 * 1024, 1024]
    assert sum(sizes["lstm"]) == 7_535_133


def test_every_trainer_takes_the_same_steps(results):
    for model in ("resnet50", "lstm", "embedding"):
        losses = {each["trainer"]: each["loss"] for each in results if each["model"] == model}
        assert list(losses) == TRAINERS[: None if model == "embedding" else -1]
        assert all(loss > 0 for loss in losses.values())
        # With BatchNorm over so few values, a difference in rounding soon grows to any size.
        if model != "resnet50":
            assert losses == pytest.approx(dict.fromkeys(losses, losses["gloo"]), rel=1e-5)


def test_the_figures_add_up(results):
    for result in results:
        assert (result["transport"], result["workers"], result["servers"]) == ("tcp", 2, 2)
        for node in (*result["by_worker"], result["all"]):
            means = [node[phase]["mean"] for phase in PHASES]
            assert min(means) > 0
            assert sum(means) == pytest.approx(node["batch_ms"]["mean"])


def test_servers_report_the_adding_that_they_do(results):
    for result in results:
        if result["model"] == "embedding" and result["trainer"] in ("dense", "sparse", "gloo"):
            for name in ("straggler_ms", "summation_ms"):
                spent = sum(server[name]["mean"] for server in result["by_server"])
                assert (spent > 0) == (result["trainer"] != "gloo")


def test_statistics():
    summary = report.summarize([{"batch": [1, 3]}, {"batch": [4, 4]}], [{"summation": [5]}], 8)
    assert summary["all"]["batch_ms"] == pytest.approx(
        {"min": 1, "max": 4, "mean": 3, "variance": 1.5, "stdev": 1.5**0.5}
    )
    assert [each["samples_per_second"] for each in summary["by_worker"]] == [4000, 2000]
    assert [summary[key] for key in ("samples_per_second", "p50_us", "p99_us")] == [6e3, 3e3, 4e3]
    assert summary["by_server"][0]["summation_ms"]["variance"] == 0


def test_waits_count_as_communication_wherever_they_fall():
    """On a clock that moves only in a wait, by 1 s, and in the optimizer, by 1,000."""
    now = [0]

    def ticking(function, seconds):
        def call(*arguments, **keywords):
            now[0] += seconds
            return function(*arguments, **keywords)

        return call

    def prepare():
        stopwatch.time = mock.Mock(perf_counter=lambda: now[0])
        pushmesh.Op.wait = ticking(pushmesh.Op.wait, 1)
        pushmesh.Table.pull = ticking(pushmesh.Table.pull, 1)
        sgd = sys.modules["torch.optim.sgd"]
        sgd.sgd = ticking(sgd.sgd, 1000)

    trainers = f"--trainer={','.join(TRAINERS[2:])}"
    measured = parse(join("--json", "--model=embedding", trainers, servers=1, prepare=prepare)[0])
    assert len(measured) == 4
    for result in measured:
        forward, backward, waits, update = (result["all"][phase] for phase in PHASES)
        assert forward["max"] == backward["max"] == update["max"] % 1e6 == 0
        assert 16e3 <= waits["min"] <= waits["max"] < 1e6
        assert (update["min"] > 0) == (result["trainer"] in ("optimizer", "cross-barrier"))


def test_every_worker_prints_its_throughput_and_the_first_prints_tables():
    arguments = ("--model=Embedding", "--shrink=8", "--trainer=Cross_Barrier")
    first, second, server = join(*arguments, servers=1)
    assert re.fullmatch(r"worker 1: embedding by cross-barrier, [\d.]+ samples/s\n", second)
    assert first.startswith("worker 0: embedding by cross-barrier")
    assert server == ""
    rows = re.findall(r"^(\w+) +(\w+)(?: +[\d.]+){5}$", first, re.MULTILINE)
    names = [phase.removesuffix("_ms") for phase in PHASES] + ["batch"]
    by_worker = [(name, rank) for name in names for rank in ("0", "1", "all")]
    assert rows == [*by_worker, ("straggler", "0"), ("summation", "0")]


def test_a_trainer_that_does_not_sum_is_caught():
    def prepare():
        training = mock.MagicMock()
        training.side_effect = lambda _, model, *__: mock.MagicMock(
            __enter__=lambda _: (model, torch.optim.SGD(model.parameters(), 1e-3))
        )
        worker.training = training

    for output in join("--model=embedding", "--trainer=ddp", status=1, prepare=prepare):
        assert "workers 0 and 1 have different parameters" in output


def test_workers_with_different_arguments_say_so():
    for output in join(lambda rank: f"--batch={2 + rank}", status=1):
        assert re.search("worker 0 .*batch=2.* worker 1 .*batch=3", output)


def bars(file):
    """The titles and heights of each panel's bars."""
    return {
        panel[0].text: {bar[0].text: float(bar.get("height")) for bar in panel.findall("{*}rect")}
        for panel in ElementTree.parse(file).findall("{*}g")
    }


def test_the_native_command_leads_to_a_sweep_of_own_jobs(tmp_path):
    chart, path = tmp_path / "a b.svg", f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    sweep = ("-w", "1,2", "--transport=shm", "--model=embedding", "--trainer=sparse")
    output = run_command(NATIVE, "bench", "train", *TINY, *sweep, "--chart", chart, PATH=path)
    assert sorted(re.findall(r"^worker (\d): ", output, re.MULTILINE)) == ["0", "0", "1"]
    assert re.findall(r"(\d) workers? and 1 server, transport shm", output) == ["1", "2"]
    titles = [title.partition(":")[0] for title in bars(chart)["embedding, transport shm"]]
    assert titles == ["sparse on 1", "sparse on 2"]


@pytest.mark.parametrize("python", [None, f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"'])
def test_the_native_command_says_that_it_needs_the_package(tmp_path, python):
    if python:
        (tmp_path / "python3").write_text(python)
        (tmp_path / "python3").chmod(0o755)
    words = [NATIVE, "bench", "train"]
    result = subprocess.run(words, env={"PATH": tmp_path}, capture_output=True, timeout=DEADLINE)
    assert result.returncode == 1
    assert b"part of the Python package" in result.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_job_ends_with_the_command(number, status):
    words = [sys.executable, "-m", "pushmesh", "bench", "train", "-w1", "--log-level=debug"]
    # The log shows that the launcher has started. The pipe ends when that has, after its nodes.
    with subprocess.Popen(
        [*words, "--iterations=1000000", "--shrink=32"],
        env=job_environment(),
        stderr=subprocess.PIPE,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stderr.readline()
            process.send_signal(number)
            process.communicate(timeout=DEADLINE)
        finally:
            process.kill()
    assert process.returncode == status


def test_saved_results_are_drawn_by_transport(results, here, tmp_path):
    def line(transport, workers, milliseconds):
        result = json.loads(json.dumps(results[0]))
        result["all"]["batch_ms"]["mean"] = milliseconds
        changes = {"model": "<a&b>", "transport": transport, "workers": workers}
        return f"[worker 0] {json.dumps(result | changes)}\na warning\n"

    saved, chart = tmp_path / "saved", tmp_path / "chart.svg"
    saved.write_text(line("none", 1, 10) + line("shm", 2, 20) + line("tcp", 2, 40))
    status, output, _ = here("--read", saved, "--chart", chart)
    assert (status, output.count("The servers added nothing")) == (0, 3)
    assert bars(chart) == {
        "<a&b>, transport shm": {"gloo on 1: 10.0 ms": 45, "gloo on 2: 20.0 ms": 90},
        "<a&b>, transport tcp": {"gloo on 1: 10.0 ms": 45, "gloo on 2: 40.0 ms": 180},
    }
    saved.write_text(line("shm", 2, 20) + line("shm", "two", 20))
    status, output, errors = here("--read", saved)
    assert (status, output) == (2, "")
    assert "line 3 of" in errors

    one = results[0]
    spaced = [
        json.dumps(one, separators=(",", ":")),
        json.dumps(one, separators=(" , ", "\t: ")),
        json.dumps(one, indent=2, sort_keys=True),
        json.dumps([one, {"benchmark": "store"}, one]),
        f'{{"a" warning}}\n{{rank 0}} {json.dumps(one)}{json.dumps(one)}',
    ]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        saved.write_text("\n".join(spaced), encoding, newline="\r\n")
        status, output, _ = here("--read", saved, "--json")
        assert (status, [json.loads(each) for each in output.splitlines()]) == (0, [one] * 7)
    foreign = [
        '{"step": 1, "batch_ms": 3.2}',
        '{"step": 2, "batch_ms": {"mean": 3.2}}',
        '{"step": 3, "trainer": "mine", "batch_ms": nan}',
    ]
    nested = [{"host": "a", "result": one}, {"runs": [{"n": one}]}, {"log": json.dumps(one)}]
    saved.write_text("\n".join([*foreign, *map(json.dumps, nested)]))
    status, output, _ = here("--read", saved, "--json")
    assert (status, [json.loads(each) for each in output.splitlines()]) == (0, [one] * 3)
    for damaged in [*(whole[:200] for whole in spaced[:3]), spaced[0][30:]]:
        saved.write_text(f"{spaced[0]}\n{damaged}\n{spaced[0]}\n")
        status, output, errors = here("--read", saved)
        assert (status, output) == (2, "")
        assert "line 2 of" in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model vgg", "none of resnet50, lstm, embedding"),
        ("--trainer ddp,,gloo", "'' is none of"),
        ("--trainer dense -s 0", "needs a server"),
        ("--trainer sparse --model lstm", "needs --model embedding"),
        ("--trainer nccl", "needs --device cuda"),
        ("--device tpu", "cuda:N"),
        ("-w 2,0", "'0' is not a number from 1"),
        ("--batch 1.5", "--batch"),
        ("--shrink 65", "from 1 to 64"),
        ("--transport shm,pigeon", "pigeon"),
        ("--peer-timeout soon", "soon"),
        ("--role server", "PUSHMESH_SCHEDULER"),
        ("--scheduler 127.0.0.1:1 -w 1,2", "--read"),
        ("--chart chart.png", "must end in .svg"),
        ("--chart no/such/chart.svg", "no folder 'no/such'"),
        ("--read no/such/file", "cannot read"),
        ("--read /dev/null", "has no output"),
        ("--wrokers 2", "--wrokers"),
    ],
)
def test_bad_arguments_are_named(here, arguments, cause):
    status, output, errors = here(*arguments.split())
    assert (status, output) == (2, "")
    assert cause in errors
