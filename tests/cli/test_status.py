"""`pushmesh status`, and what a node logs when it fails."""

import json
import os
import re
import signal
import socket

import pytest

import pushmesh

NAME = 'a"b\\c\n\x1b[2J\x9b漢'
PRINTED_NAME = 'a"b\\c\\x0a\\x1b[2J\\xc2\\x9b漢'


def ids(entries):
    return [f"{entry['role']} {entry['rank']}" for entry in entries]


def stragglers(team):
    return dict(zip(ids(team["stragglers"]), (s["stage"] for s in team["stragglers"]), strict=True))


def test_a_busy_job_has_links_rates_and_its_slow_server(job):
    source = """
        if serves:
            for request in node:
                time.sleep(0.1 * rank)
                request.respond([])
        while True:
            replies = node.push_pull_many({0: ([bytes(100_000)], []), 1: ([b"x"], [])})
            assert replies[0].trace is None
    """
    running = job(1, 2, source, "--transport=tcp")
    blamed = {"server 1": "process"}
    report = running.report_with(lambda team: team["exchanges"] and stragglers(team) == blamed, 0.5)
    (team,) = report["teams"]
    assert (team["workers"], team["servers"], report["metrics"]) == (1, 2, None)
    worker = team["nodes"][0]
    assert (worker["host"], worker["pid"]) == (socket.gethostname(), running.pids["worker 0"])
    assert ids(worker["links"]) == ["server 0", "server 1"]
    assert {(link["transport"], link["state"]) for link in worker["links"]} == {("tcp", "up")}
    (exchanges,) = worker["operations"]
    assert (exchanges["operation"], exchanges["failed"]) == ("push_pull", 0)
    # One exchange may be under way at either end of the time watched.
    ended = round(exchanges["per_second"] * report["seconds"])
    sent = worker["links"][0]["sent_bytes_per_second"] * report["seconds"]
    assert ended >= 1
    assert sent / 100_000 == pytest.approx(ended, abs=1.1)
    assert team["exchanges"][1]["mean_seconds"]["process"] >= 0.1


@pytest.mark.parametrize(
    ("servers", "meeting"),
    [(0, "node.allreduce(bytearray(4))"), (0, "node.barrier()"), (1, "node.push_pull([b'x'])")],
)
def test_a_worker_that_comes_late_is_a_straggler(job, servers, meeting):
    source = f"""
        while serves:
            for request in node.get_batch():
                request.respond([])
        while True:
            time.sleep(0.05 * rank)
            {meeting}
    """

    def late(team):
        on_average = all("after the first" in each["evidence"] for each in team["stragglers"])
        return on_average and stragglers(team) == {"worker 1": "compute"}

    job(2, servers, source).report_with(late, 0.4)


def test_a_stuck_job_says_who_waits_for_whom_and_a_frozen_node_holds_nothing_up(
    job, watch, eventually
):
    source = f"""
        if rank == 0:
            node.allreduce(bytearray(4), name={NAME!r})
        elif rank == 1:
            node.recv(bytearray(4), src=2)
        time.sleep(1000)
    """
    running = job(3, 0, source, "--peer-timeout=1000")

    def stuck(team):
        both_wait = [node["pending"] for node in team["nodes"]] == [1, 1, 0]
        return both_wait and stragglers(team) == {"worker 2": "compute"}

    (team,) = running.report_with(stuck)["teams"]
    (first,), (second,), none = (node["oldest"] for node in team["nodes"])
    assert (first["operation"], first["name"], none) == ("allreduce", NAME, [])
    assert (ids(first["waits_for"]), ids(second["waits_for"])) == (
        ["worker 1", "worker 2"],
        ["worker 2"],
    )

    (frozen,) = watch([running.pids["worker 2"]])
    frozen.send(signal.SIGSTOP)
    frozen.wait_for_state("T")
    running.report_with(lambda team: stragglers(team) == {"worker 2": "not answering"})
    text = eventually(lambda: "to call it" in (out := running.status("--seconds=0").out) and out)
    assert re.search(rf"\nworker 2 .* {frozen.pid} +not answering\n", text)
    assert re.search(rf'{re.escape(PRINTED_NAME)}"  worker 0 .* s +workers 1-2 to call it\n', text)


@pytest.mark.parametrize(
    ("serving", "blamed"),
    [
        ("pass", {"server 0": "queue"}),
        ("request = node.receive()", {"server 0": "process"}),
        ("node.get_batch()", {"worker 1": "compute"}),
    ],
)
def test_a_stuck_exchange_is_blamed_on_its_stage(job, serving, blamed):
    source = f"""
        if serves:
            {serving}
        elif rank == 0:
            node.push_pull([b"x"])
        time.sleep(1000)
    """
    job(2, 1, source).report_with(lambda team: stragglers(team) == blamed)


def test_a_job_is_seen_while_it_assembles_and_after_a_loss(cli, start, eventually):
    options = {"workers": 1, "servers": 2, "token": "secret", "log_level": "off"}
    with pushmesh.Scheduler(scheduler="127.0.0.1:0", **options) as scheduler:
        options["scheduler"] = scheduler.address
        env = {"PUSHMESH_SCHEDULER": scheduler.address, "PUSHMESH_TOKEN": "secret"}
        assert cli("status", "--seconds=0", env=env).out == "No node has joined yet.\n"
        refused = cli("status", env=env | {"PUSHMESH_TOKEN": "guess"})
        assert (refused.status, refused.out) == (1, "")
        assert "token differs" in refused.err
        # No process advertises this form of the address, so the token file is used.
        elsewhere = cli(
            "status", "--scheduler", scheduler.address.replace("127.0.0.1", "localhost")
        )
        assert (elsewhere.status, elsewhere.out) == (1, "")
        assert "or give the scheduler and every node the same PUSHMESH_TOKEN" in elsewhere.err

        def teams():
            return pushmesh.job_report(0, **options)["teams"]

        first = start("server", "--rank=0", env=env)
        assert eventually(teams)[0]["missing"] == "worker 0 and server 1 are missing"
        start("server", "--rank=1", env=env)
        with pushmesh.Worker(**options):
            first.popen.kill()
            lost = eventually(lambda: [node for node in teams()[0]["nodes"] if node["fate"]])
        assert (ids(lost), lost[0]["state"]) == (["server 0"], "absent")
        assert f"pid {first.popen.pid}) was lost" in lost[0]["fate"]


def test_a_name_that_is_not_utf_8_stays_text(cli, start, scheduler, eventually):
    _, env = scheduler(1, 1)
    start("server", env=env | {"PUSHMESH_TEAM": os.fsdecode(b'"\xff\n.')})

    def teams():
        return json.loads(cli("status", "--json", "--seconds=0", env=env).raw)["teams"]

    assert eventually(teams)[0]["name"] == '"\\xff\n.'
    assert cli("status", "--seconds=0", env=env).raw.startswith(b'Team ""\\xff\\x0a." has not')


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf", "soon"])
def test_a_bad_time_is_refused(cli, seconds):
    result = cli("status", f"--seconds={seconds}")
    assert result.status == 2
    assert "--seconds" in result.err


def test_each_node_logs_its_last_operations_when_a_peer_is_lost(job):
    source = f"""
        if serves:
            try:
                for request in node:
                    request.respond([])
            except pushmesh.PeerLost:
                sys.exit()
        for step in range(20):
            node.allreduce(bytearray(4), name=f"step {{step}}")
        for _ in range(100):
            node.push_pull([b"x"])
        node.allreduce(bytearray(4), name={NAME!r})
        if rank == 1:
            node.recv(bytearray(1), src=0)
            os._exit(0)
        last = node.barrier_async()
        node.send(b"x", dst=1)
        try:
            last.wait()
        except pushmesh.PeerLost:
            pass
    """
    lines = job(2, 1, source).process.finish().err.splitlines()
    server, worker = sorted(line for line in lines if "the last operations" in line)
    assert "of server 0, newest first: respond x200 (ok, " in server
    entries = [entry.split(" (")[0] for entry in worker.split("newest first: ")[1].split("; ")]
    assert "barrier (peer_lost, " in worker
    assert len(entries) == 16
    start = entries.index(f'allreduce "{PRINTED_NAME}"')
    assert entries[start + 1 : start + 3] == ["push_pull x100", 'allreduce "step 19"']
