"""The timeline, metrics, and pinned threads."""

import collections
import contextlib
import http.client
import json
import os
import re
import resource
import socket
import subprocess
from pathlib import Path

import pytest

import pushmesh

NAME = 'a"b\\c\n\x1b漢'
STAGES = ["send", "queue", "process", "reply", "receive"]

STEPS = f"""
    import pushmesh
    if os.environ["PUSHMESH_ROLE"] == "server":
        for request in pushmesh.Server():
            request.respond([])
        sys.exit()
    with pushmesh.Worker() as worker:
        for step in range(30):
            worker.push_pull([bytes(100_000)])
            names = [{NAME!r}, "twin"]
            for op in [worker.allreduce_async(bytearray(8), name=name) for name in names]:
                op.wait()
            time.sleep(0.01)
"""

# Worker 1 and the server read clocks that are days from the scheduler's, and from each other.
ELSEWHERE = ["unshare", "--user", "--map-current-user", "--time", "--monotonic"]


def slices_of(path):
    """By node and name, in order of time."""
    events = json.loads(path.read_bytes())["traceEvents"]
    nodes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = collections.defaultdict(list)
    free_from = collections.defaultdict(float)
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], e["dur"])):
        assert event["ts"] >= free_from[event["tid"]] - 1e-3, "slices of one track overlap"
        free_from[event["tid"]] = event["ts"] + event["dur"]
        slices[nodes[event["pid"]].split(" (")[0], event["name"]].append(event)
    return slices


@pytest.mark.parametrize("clocks", ["one", "several"])
def test_a_timeline_has_a_whole_job_on_one_clock(cli, script, tmp_path, clocks):
    program = script(STEPS)
    worker = server = f"exec {program}"
    if clocks == "several":
        if subprocess.run([*ELSEWHERE, "1", "true"], check=False).returncode != 0:
            pytest.skip("time namespaces are forbidden here")
        worker = f"exec {' '.join(ELSEWHERE)} $((PUSHMESH_RANK * 100000)) {program}"
        server = f"exec {' '.join(ELSEWHERE)} 300000 {program}"
    path = tmp_path / "a timeline.json"
    began = pushmesh.clock_ns() / 1e3
    options = ["-w2", "--transport=tcp", "--timeline", path, "--serve", server]
    result = cli("run", *options, "--", "sh", "-c", worker)
    ended = pushmesh.clock_ns() / 1e3
    assert (result.status, result.err) == (0, "")

    slices = slices_of(path)
    assert all(began < event["ts"] < ended for events in slices.values() for event in events)
    for name in ["push_pull", f'allreduce "{NAME}"', 'allreduce "twin"', "send", "receive"]:
        assert [len(slices[f"worker {rank}", name]) for rank in (0, 1)] == [30, 30]
    assert [len(slices["server 0", name]) for name in ["respond", *STAGES[1:4]]] == [60] * 4
    flows = collections.defaultdict(dict)
    for events in slices.values():
        for event in (event for event in events if "bind_id" in event):
            flows[event["bind_id"]]["out" if "flow_out" in event else "in"] = event
    assert len(flows) == 120
    assert all(flow["out"]["ts"] <= flow["in"]["ts"] for flow in flows.values())
    if clocks == "one":
        for pair in zip(*(slices[f"worker {r}", 'allreduce "twin"'] for r in (0, 1)), strict=True):
            assert max(e["ts"] for e in pair) <= min(e["ts"] + e["dur"] for e in pair)


def test_status_records_a_stretch_of_a_running_job(job, tmp_path, eventually):
    running = job(1, 0, "while True: node.barrier(); time.sleep(0.005)")
    path = tmp_path / "stretch.json"

    def barriers():
        assert running.status("--seconds=0.3", "--timeline", path).status == 0
        return slices_of(path)["worker 0", "barrier"]

    eventually(barriers)
    missing = running.status("--timeline", tmp_path / "no" / "such")
    assert missing.status == 1
    assert "no/such" in missing.err


def test_a_replacement_takes_its_place_on_the_timeline(cli, script, tmp_path):
    program = script(f"""
        import pushmesh
        with pushmesh.Worker() as worker:
            if rank == 0:
                try:
                    worker.barrier()
                except pushmesh.PeerLost:
                    pass
            elif not os.path.exists("{tmp_path}/died"):
                open("{tmp_path}/died", "w").close()
                os._exit(1)
            worker.regroup(min_workers=2)
            worker.allreduce(bytearray(4))
    """)
    path = tmp_path / "timeline.json"
    options = ["-w2", "--restart=1", "--rejoin-timeout=0.1", "--timeline", path]
    assert cli("run", *options, "--", program).status == 0
    slices = slices_of(path)
    assert slices["worker 0", "barrier"][0]["args"] == {"error": "peer_lost"}
    assert [len(slices["worker 1", name]) for name in ("regroup", "allreduce")] == [1, 1]


def test_spans_beyond_the_bound_are_counted(tmp_path):
    path = tmp_path / "timeline.json"
    with pushmesh.Worker(
        scheduler="127.0.0.1:0", host_scheduler=1, workers=1, timeline=str(path)
    ) as w:
        for _ in range(60_000):
            w.barrier()
    events = json.loads(path.read_bytes())["traceEvents"]
    dropped = sum(event["args"]["count"] for event in events if event["name"] == "spans dropped")
    assert dropped + sum(event["name"] == "barrier" for event in events) == 60_000


def test_a_job_outlives_its_timeline(cli, script, tmp_path):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    program = script(
        "import pushmesh\nwith pushmesh.Worker() as w:\n for _ in range(99): w.barrier()"
    )
    path = tmp_path / "timeline.json"
    result = cli("run", "-w1", "--timeline", path, "--", program, preexec_fn=small_files)
    assert result.status == 0
    assert result.err.count("cannot write the timeline") == 1
    assert json.loads(path.read_bytes())["traceEvents"]
    quiet = ["-w1", "--log-level=off", "--timeline", path]
    assert "timeline" not in cli("run", *quiet, "--", program, preexec_fn=small_files).err
    unwritable = cli("run", "-w1", "--timeline", tmp_path, "--", "true")
    assert unwritable.status == 1
    assert "Is a directory" in unwritable.err


def fetch(address, method="GET", path="/metrics"):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def samples_of(page):
    """Values by name and labels. Every line must keep to the exposition format."""
    label = r'(\w+)="((?:[^"\\\n]|\\["\\n])*)"'
    samples, families = {}, []
    for line in page.removesuffix("\n").split("\n"):
        if described := re.fullmatch(r"# (HELP|TYPE) (\w+) .+", line):
            families += [described[2]] if described[1] == "TYPE" else []
            continue
        name, labels, *_, value = re.fullmatch(rf"(\w+)\{{((?:{label},?)*)\}} (\S+)", line).groups()
        key = (name.removeprefix("pushmesh_"), *(text for _, text in re.findall(label, labels)))
        assert name == families[-1]
        assert key not in samples
        samples[key] = float(value)
    assert len(set(families)) == len(families)
    return samples


def test_metrics_count_what_nodes_did_whatever_else_connects(start, scheduler, eventually):
    _, env = scheduler(1, 1, "--metrics=0")
    team = 'q"\\\n.'
    labelled = 'q\\"\\\\\\\\x0a.'
    server = start("server", "--team", team, env=env)
    options = {"scheduler": env["PUSHMESH_SCHEDULER"], "team": team, "log_level": "off"}
    address = pushmesh.job_report(0, **options)["metrics"]
    host, port = address.split(":")
    assert host == "127.0.0.1"

    def samples_with(*key, value):
        samples = samples_of(fetch(address)[1])
        return samples if samples[key] == value else None

    with pushmesh.Worker(trace=True, **options) as worker, contextlib.ExitStack() as stack:
        for _ in range(7):
            worker.push_pull([bytes(100_000)])
        with pytest.raises(pushmesh.RemoteError):
            worker.push_pull([], [bytearray(1)])
        for start_of_request in [b"", b"GET /metr", b"\xff" * 9000] * 10:
            stack.enter_context(socket.create_connection((host, port))).sendall(start_of_request)
        assert (fetch(address, "DELETE")[0], fetch(address, path="/")[0]) == (405, 404)

        node = (labelled, "worker", "0")
        samples = eventually(lambda: samples_with("node_up", *node, value=1))
        assert samples["operations_total", *node, "push_pull"] == 8
        assert samples["operation_failures_total", *node, "push_pull"] == 1
        assert samples["timed_exchanges_total", *node, "server", "0"] == 7
        assert samples["exchange_stage_seconds_total", *node, "server", "0", "process"] > 0
        assert 700_000 < samples["sent_bytes_total", *node, "shm"] < 710_000
        assert samples["links", *node, "shm", "up"] == 1
        server.popen.kill()
        eventually(lambda: samples_with("node_up", labelled, "server", "0", value=0))


def test_a_port_for_metrics_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = cli("run", "-w1", "--metrics", port, "--", "true")
    assert result.status == 1
    assert f"option metrics: the scheduler cannot listen at 127.0.0.1:{port}" in result.err


def test_the_librarys_threads_are_pinned_and_the_applications_are_not(job, tmp_path):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("it takes two cores to tell")
    # A snapshot makes a server start a thread late, from the application's.
    source = """
        if serves:
            node.receive()
        node.table("t", width=1)
        node.save_tables("s")
        input()  # Until the server, too, has printed its pid.
        print("saved")
        time.sleep(1000)
    """
    running = job(1, 1, source, f"--cores= {max(allowed)} ", "--snapshot-dir", tmp_path)
    running.process.popen.stdin.write(b"\n")
    assert running.process.line() == "[worker 0] saved"
    names = set()
    for pid in running.pids.values():
        assert os.sched_getaffinity(pid) == allowed
        for thread in Path(f"/proc/{pid}/task").iterdir():
            name = (thread / "comm").read_text().strip()
            if name.startswith(("pushmesh", "ZMQ")):
                names.add(name)
                assert os.sched_getaffinity(int(thread.name)) == {max(allowed)}, name
    assert names >= {"pushmesh", "pushmesh-member", "pushmesh-disk"}


@pytest.mark.parametrize("cores", ["-1", "3-1", "0,", "0 1", "all", "1024", "0-1023"])
def test_wrong_cores_are_refused(cores):
    if cores == "0-1023" and os.cpu_count() >= 1024:
        pytest.skip("this machine has them all")
    with pytest.raises(
        pushmesh.InvalidArgument, match=r"option cores: .*(not a list|no core 1023)"
    ):
        pushmesh.Worker(cores=cores)


def test_where_pinning_is_forbidden_a_node_warns_and_works(script, tmp_path):
    source = tmp_path / "forbid.c"
    source.write_text("#include <errno.h>\nint sched_setaffinity() { errno = EPERM; return -1; }")
    library = source.with_suffix(".so")
    subprocess.check_call([os.getenv("CC", "cc"), "-shared", "-fPIC", "-o", library, source])
    program = script("import pushmesh\npushmesh.Worker(cores=0).barrier()")
    result = subprocess.run(
        [program], env={"LD_PRELOAD": library}, capture_output=True, text=True, check=True
    )
    assert "option cores is ignored: pinning is forbidden here: Operation not" in result.stderr
