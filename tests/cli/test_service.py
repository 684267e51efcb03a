"""The command on jobs whose servers come and go."""

import json
import re
import signal

import pytest

import pushmesh

DEADLINE = 120
SERVICE = ("--max-workers", 2, "--max-servers", 4)


def error_line(process):
    return process.read_until(b"\n", process.popen.stderr.fileno()).decode().rstrip("\n")


def wait_for_servers(worker, *ranks):
    known = worker.server_ranks
    while known != ranks:
        known = worker.watch_servers(known, timeout=DEADLINE)


def echo(worker, server):
    return worker.push_pull(server=server, meta=b"ping").meta == b"ping"


@pytest.fixture
def service(scheduler, start):
    """A scheduler, its variables, its one server, and a worker in this process."""
    coordinator, env = scheduler(0, 1, *SERVICE)
    server = start("server", env=env)
    with pushmesh.Worker(scheduler=env["PUSHMESH_SCHEDULER"], drain_grace=0) as worker:
        yield coordinator, env, server, worker


def test_a_server_drains_at_a_signal_unless_it_holds_an_only_copy(service, start):
    _, env, first, worker = service
    start("server", "--elastic=1", env=env)
    wait_for_servers(worker, 0, 1)
    worker.table("bias", width=1, update="add")
    first.popen.send_signal(signal.SIGUSR1)
    assert re.search("bias.*the server goes on", error_line(first))
    assert echo(worker, 0)

    worker.drop_table("bias")
    first.popen.send_signal(signal.SIGUSR1)
    assert (first.finish().status, first.err) == (0, "pushmesh: draining\n")
    assert worker.server_ranks == (1,)
    assert echo(worker, 1)


def test_a_server_that_was_given_up_says_so_and_exits(scheduler, start):
    coordinator, env = scheduler(0, 1, *SERVICE, "--peer-timeout=2")
    server = start("server", "--peer-timeout=2", env=env)
    with pushmesh.Worker(scheduler=env["PUSHMESH_SCHEDULER"], peer_timeout=2) as worker:
        assert echo(worker, 0)
        server.popen.send_signal(signal.SIGSTOP)
        assert "server 0" in error_line(coordinator)
        wait_for_servers(worker)
        server.popen.send_signal(signal.SIGCONT)
        assert server.finish().status == 1
    assert re.search("(gave|given) .*up", server.err.splitlines()[-1])


def test_status_counts_the_nodes_that_are_there_and_names_a_lost_newcomer(service, start, cli):
    coordinator, env, _, worker = service
    spare = start("server", "--elastic=1", "--rank=2", env=env)
    wait_for_servers(worker, 0, 2)
    watch = worker.watch_servers_async()
    text = cli("status", coordinator.popen.pid, "--seconds=0").out
    assert "has 1 worker and 2 servers" in text
    assert "watch_servers" not in text

    spare.popen.kill()
    assert watch.wait(DEADLINE) == (0,)
    assert "server 2" in error_line(coordinator)
    text = cli("status", coordinator.popen.pid, "--seconds=0").out
    assert "has 1 worker and 1 server," in text
    assert re.search("server 2 +absent: .*lost", text)


def test_status_blames_a_draining_server_for_its_request_and_no_worker(scheduler, eventually):
    _, env = scheduler(0, 1, *SERVICE)
    options = {"scheduler": env["PUSHMESH_SCHEDULER"]}
    with (
        pushmesh.Server(**options) as server,
        pushmesh.Worker(**options, drain_grace="inf") as worker,
    ):
        reply = worker.push_pull_async(server=0)
        request = server.receive(DEADLINE)
        server.drain()

        def team_after_a_long_drain():
            (team,) = pushmesh.job_report(0, **options)["teams"]
            waits = [wait for node in team["nodes"] for wait in node["oldest"]]
            return any(w["operation"] == "drain" and w["seconds"] > 1.5 for w in waits) and team

        stragglers = eventually(team_after_a_long_drain)["stragglers"]
        assert [(one["role"], one["stage"]) for one in stragglers] == [("server", "process")]
        request.respond()
        reply.wait(DEADLINE)


def test_status_follows_a_scheduler_that_is_started_again(service, start, cli, eventually, watch):
    coordinator, env, server, worker = service
    assert echo(worker, 0)
    server.popen.send_signal(signal.SIGSTOP)
    watch([server.popen.pid])[0].wait_for_state("T")
    coordinator.popen.kill()
    coordinator.finish()
    start("scheduler", env=env).line()
    eventually(lambda: "waits for server 0" in cli("status", "--seconds=0", env=env).out)

    def team_if_whole():
        result = cli("status", server.popen.pid, "--seconds=0", "--json")
        team = json.loads(result.out)["teams"][0] if result.status == 0 else None
        if not team or team["missing"]:
            return None
        return all(node["state"] == "answering" for node in team["nodes"]) and team

    server.popen.send_signal(signal.SIGCONT)
    team = eventually(team_if_whole)
    assert len(team["nodes"]) == 2


def test_run_starts_a_service_that_outsiders_join_and_that_ends_when_drained(start):
    launcher = start("run", "-w", 0, "-s", 1, *SERVICE, "--restart", 1)
    address = error_line(launcher).removeprefix("pushmesh: listening at ")
    start("server", "--elastic=1", "--rank=1", "--scheduler", address)
    for _ in range(2):
        with pushmesh.Worker(scheduler=address) as worker:
            wait_for_servers(worker, 0, 1)
            assert echo(worker, 0)
            assert echo(worker, 1)
    launcher.popen.send_signal(signal.SIGUSR1)
    assert (launcher.finish().status, launcher.err) == (0, "[server 0] pushmesh: draining\n")


@pytest.mark.parametrize(
    "options", [["--max-servers=3"], ["--max-workers=2"], ["--restart=1", "--grace=0.1"]]
)
def test_run_outlasts_a_drained_server_and_ends_with_its_workers(cli, script, options):
    server = script("""
        import pushmesh
        print("started")
        with pushmesh.Server() as server:
            for request in server:
                if request.meta == b"drain":
                    server.drain()
                request.respond(meta=str(os.getpid()).encode())
    """)
    worker = script("""
        import pushmesh
        with pushmesh.Worker() as worker:
            pid = int(worker.push_pull(server=0, meta=b"drain").meta)
            while os.path.exists(f"/proc/{pid}"):
                time.sleep(0.01)
            worker.push_pull(server=1)
            print(worker.server_ranks, os.getenv("PUSHMESH_REJOIN_TIMEOUT"))
    """)
    job = cli("run", "-w1", "-s2", "--drain-grace=0", *options, "--serve", server, "--", worker)
    assert job.status == 0, job.err
    assert job.out.count("started") == 2
    assert f"(1,) {None if '--restart=1' in options else 0}" in job.out
    assert re.fullmatch("(pushmesh: listening at .*\n)?", job.err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-workers=2"], "needs servers"),
        (["--max-workers=2", "-s1", "--", "true"], "no workers' command"),
        (["-s1"], "set max_workers"),
    ],
)
def test_run_says_what_a_service_needs(cli, arguments, cause):
    result = cli("run", "-w0", *arguments)
    assert result.status == 2
    assert cause in result.err
