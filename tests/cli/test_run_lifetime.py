"""How a job under `pushmesh run` ends."""

import os
import signal

import pytest

# Prints three ids: its own, a child's, and that of a daemon in a session of its own.
FAMILY = """
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    child = subprocess.Popen(["sleep", "1000"])
    daemon = subprocess.check_output(
        "sleep 1000 >/dev/null & echo $!", shell=True, start_new_session=True)
    print(os.getpid(), child.pid, int(daemon), sep="\\n")
    time.sleep(1000)
"""


def test_a_job_with_built_in_servers_ends_cleanly(cli, script):
    program = script("import pushmesh\nwith pushmesh.Worker() as w: w.barrier()")
    result = cli("run", "-w3", "-s2", "--", program)
    assert (result.status, result.out, result.err) == (0, "", "")


@pytest.mark.parametrize(
    ("end", "status", "message"),
    [("exit 3", 3, "exited with status 3"), ("kill -SEGV $$", 139, "was killed by signal 11")],
)
def test_a_failure_gives_its_status_and_stops_the_rest(cli, end, status, message):
    program = f"ulimit -c 0; [ $PUSHMESH_RANK = 1 ] && {end}; sleep 1000"
    result = cli("run", "-w3", "-s1", "--grace=0.2", "--", "sh", "-c", program)
    assert result.status == status
    assert "pushmesh: worker 1 (pid " in result.err
    assert message in result.err


def test_a_servers_failure_counts(cli):
    assert cli("run", "-w1", "--grace=0.2", "--serve", "exit 5", "--", "sleep", 1000).status == 5


def test_a_program_that_cannot_be_run(cli, tmp_path):
    missing = cli("run", "-w2", "-s1", "--", "no-such-program")
    assert missing.status == 127
    assert missing.err == 'pushmesh: cannot run "no-such-program": no such program on PATH\n'
    (tmp_path / "data").touch()
    refused = cli("run", "-w2", "--", tmp_path / "data")
    assert refused.status == 126
    assert "Permission denied" in refused.err
    server = cli("run", "-w1", "--serve", "no-such-program", "--grace=0.2", "--", "sleep", 1000)
    assert server.status == 127
    assert "no-such-program" in server.err


@pytest.mark.parametrize(
    ("end", "status"),
    [("sys.exit(3)", 3), ("os._exit(1)", 1), ("os.kill(os.getpid(), 9)", 137)],
)
def test_the_cause_is_blamed_though_its_victim_exits_first(cli, script, end, status):
    node = script(f"""
        import pushmesh
        with pushmesh.Worker() as worker:
            worker.barrier()
            if rank == 1:
                {end}
            worker.barrier()
    """)
    # Worker 1's wrapper stays until the launcher has reaped worker 0.
    wrapper = script(f"""
        import pathlib
        victim = pathlib.Path("{node}.pid")
        if rank == 0:
            victim.write_text(str(os.getpid()))
        status = subprocess.call("{node}")
        while rank == 1 and os.path.exists("/proc/" + victim.read_text()):
            time.sleep(0.001)
        os._exit(status if status >= 0 else 128 - status)
    """)
    result = cli("run", "-w2", "--", wrapper)
    assert result.status == status
    assert any(
        line.startswith("[worker 0] ") and "PeerLost" in line for line in result.err.splitlines()
    )
    assert "the job failed because worker 1 " in result.err


def test_a_process_that_ignores_sigterm_is_killed(start, script, watch):
    program = script("""
        signal.signal(signal.SIGTERM, lambda *_: print("refused"))
        print(os.getpid())
        sys.exit(4) if sys.stdin.readline() else time.sleep(1000)
    """)
    process = start("run", "-w2", "--grace=1", "--", program)
    workers = watch(process.numbers(2))
    assert process.finish(b"fail\n").status == 4
    assert process.out == "[worker 1] refused\n"
    assert all(worker.ended() for worker in workers)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_signals_are_forwarded(start, script, number):
    program = script(f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print("ready")
        print(signal.sigwait([{number}]).value)
    """)
    process = start(
        "run", "-w2", "--", program, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    assert all(process.line().endswith("ready") for _ in range(2))
    process.popen.send_signal(number)
    assert process.numbers(2) == [number, number]
    assert process.finish().status == (0 if number == signal.SIGUSR1 else 128 + number)


def test_nohup_is_respected(start):
    process = start(
        *("run", "-w1", "--", "sh", "-c", "echo ready; cat"),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    process.line()
    process.popen.send_signal(signal.SIGHUP)
    assert (process.finish(b"alive\n").status, process.out) == (0, "[worker 0] alive\n")


def test_ctrl_z_stops_the_job_until_it_is_continued(start, watch):
    process = start("run", "-w1", "--", "sh", "-c", "echo $$; exec cat")
    worker, launcher = watch([*process.numbers(1), process.popen.pid])
    launcher.send(signal.SIGTSTP)
    worker.wait_for_state("T")
    launcher.wait_for_state("T")
    process.popen.send_signal(signal.SIGCONT)
    assert (process.finish(b"back\n").status, process.out) == (0, "[worker 0] back\n")


@pytest.mark.parametrize("end", ["exit", "interrupt", "kill", "kill group", "kill supervisor"])
def test_nothing_survives(start, script, watch, end):
    process = start("run", "-w2", "--", script(FAMILY))
    family = watch(process.numbers(6))
    launcher = process.popen.pid
    if end == "exit":
        for each in [each for each in family if os.getpgid(each.pid) == each.pid]:
            each.wait_for_state("S")  # Python would not see a signal just before its sleep.
            each.send(signal.SIGUSR1)
    elif end == "kill group":
        os.killpg(launcher, signal.SIGKILL)
    elif end == "kill supervisor":
        os.kill(os.getsid(family[0].pid), signal.SIGKILL)
    else:
        os.kill(launcher, signal.SIGINT if end == "interrupt" else signal.SIGKILL)
    statuses = {"exit": 0, "interrupt": 130, "kill supervisor": 137}
    assert process.finish().status == statuses.get(end, -signal.SIGKILL)
    assert all(each.ended() for each in family)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_reader_that_stops_reading_keeps_nothing_alive(start, watch, number):
    process = start("run", "-w1", "--", "sh", "-c", "echo $$; exec yes")
    (pid,) = process.numbers(1)
    worker, supervisor = watch([pid, os.getsid(pid)])
    worker.wait_for_state("S")  # `yes` sleeps only when its pipe is full.
    process.popen.send_signal(number)
    worker.wait_for_state("Z")
    supervisor.wait_for_state("Z")


def test_servers_do_not_wait_for_workers_that_never_joined(cli):
    result = cli("run", "-w2", "-s2", "--", "true")
    assert result.status == 0
    assert "worker 1 exited without joining the job" in result.err


def test_a_server_that_never_joins_is_stopped_after_the_workers(cli):
    result = cli("run", "-w1", "--grace=1", "--serve", "sleep 1000", "--", "true")
    assert result.status == 0
    assert "never joined" in result.err


@pytest.mark.parametrize(
    ("options", "absent"), [(["-w2"], "worker 1"), (["-w1", "--serve", "true"], "server 0")]
)
def test_workers_do_not_wait_for_a_process_that_never_joined(cli, script, options, absent):
    program = script("""
        if rank == 0:
            import pushmesh
            with pushmesh.Worker() as w:
                w.push_pull([b"x"], [], server=0) if w.num_servers else w.barrier()
    """)
    result = cli("run", *options, "--", program)
    assert result.status == 1
    assert "PeerLost" in result.err
    assert f"{absent} exited without joining the job" in result.err


@pytest.mark.parametrize("join", ["", "import pushmesh; worker = pushmesh.Worker()"])
def test_one_worker_may_outlast_the_others(start, script, join):
    program = script(f"{join}\nif rank == 0: time.sleep(3); print('done')")
    result = start("run", "-w2", "--grace=0", "--", program).finish()
    assert (result.status, result.out, result.err) == (0, "[worker 0] done\n", "")
