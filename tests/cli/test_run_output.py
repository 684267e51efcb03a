"""What the processes of `pushmesh run` are given, and what becomes of their output."""

import json
import os
import pty
import signal

import pytest

PRINT_ENVIRONMENT = "import json; print(json.dumps(dict(os.environ)))"


def by_prefix(text):
    lines = {}
    for line in text.splitlines():
        prefix, _, rest = line.partition("] ")
        lines.setdefault(prefix[1:], []).append(rest)
    return lines


def test_each_process_learns_its_place(cli, script):
    program = script(PRINT_ENVIRONMENT)
    stale = {"PUSHMESH_RANK": "7", "PUSHMESH_ROLE": "x", "PUSHMESH_TEAMS": "3", "KEPT": "yes"}
    stale["PUSHMESH_TOKEN"] = "mine"
    result = cli(
        "run", "-w2", "-s3", "--peer-timeout=9", "--serve", program, "--", program, env=stale
    )
    assert result.status == 0
    seen = {name: json.loads(lines[0]) for name, lines in by_prefix(result.out).items()}
    assert sorted(seen) == ["server 0", "server 1", "server 2", "worker 0", "worker 1"]
    first = seen["worker 0"]
    assert first["PUSHMESH_SCHEDULER"].startswith("127.0.0.1:")
    for name, variables in seen.items():
        role, rank = name.split()
        assert variables["KEPT"] == "yes"
        assert variables["PYTHONUNBUFFERED"] == "1"
        assert {key[9:]: value for key, value in variables.items() if key[:9] == "PUSHMESH_"} == {
            "ROLE": role,
            "RANK": rank,
            "WORKERS": "2",
            "SERVERS": "3",
            "PEER_TIMEOUT": "9",
            "SCHEDULER": first["PUSHMESH_SCHEDULER"],
            "TOKEN": first["PUSHMESH_TOKEN"],
            "OUTER_TOKEN": "mine",
            "TOKEN_FILE": os.environ["PUSHMESH_TOKEN_FILE"],
        }


def test_every_job_has_a_new_token(cli):
    tokens = {cli("run", "-w1", "--", "printenv", "PUSHMESH_TOKEN").out for _ in range(2)}
    assert len(tokens) == 2


def test_a_job_listens_on_loopback_only(cli, script):
    listeners = script("""
        import contextlib, glob, pushmesh
        with pushmesh.Worker() as worker:
            files = set()
            for path in glob.glob(f"/proc/{os.getppid()}/fd/*") + glob.glob("/proc/self/fd/*"):
                with contextlib.suppress(FileNotFoundError):
                    files.add(os.readlink(path))
            for table in glob.glob("/proc/net/tcp*"):
                for row in map(str.split, open(table)):
                    if row[3] == "0A" and f"socket:[{row[9]}]" in files:
                        print(row[1])
            worker.barrier()
    """)
    result = cli("run", "-w2", "--transport=tcp", "--", listeners)
    assert (result.status, result.err) == (0, "")
    addresses = {line.split()[-1] for line in result.out.splitlines()}
    assert len(addresses) == 3, "the scheduler's, and one for each worker"
    assert {address.split(":")[0] for address in addresses} == {"0100007F"}


def test_settings_in_the_environment_count(cli):
    env = {"PUSHMESH_WORKERS": " 2 ", "PYTHONUNBUFFERED": ""}
    result = cli("run", "--", "printenv", "PYTHONUNBUFFERED", env=env)
    assert by_prefix(result.out) == {"worker 0": [""], "worker 1": [""]}


def test_arguments_arrive_untouched(cli):
    arguments = ["[a,b]", "", "--help", "--", "-w", "two words", "$HOME", "++", "é"]
    result = cli("run", "-w1", "--", "printf", r"%s\n", *arguments)
    assert by_prefix(result.out) == {"worker 0": arguments}


def test_serve_is_a_shell_command_and_implies_a_server(cli):
    result = cli("run", "-w1", "--serve", "echo $PUSHMESH_ROLE 'a  b' | tr a A", "--", "true")
    assert (result.status, result.out) == (0, "[server 0] server A  b\n")


def test_only_worker_0_reads_the_input(start):
    result = start("run", "-w3", "--", "cat").finish(b"hello\n")
    assert (result.status, result.out) == (0, "[worker 0] hello\n")


def test_children_inherit_no_stray_descriptors_or_blocked_signals(cli):
    result = cli("run", "-w2", "--", "ls", "/proc/self/fd")
    assert by_prefix(result.out)["worker 1"] == ["0", "1", "2", "3"]  # The last is ls's own.
    result = cli("run", "-w1", "--", "grep", "SigBlk", "/proc/self/status")
    assert int(result.out.split()[-1], 16) == 0


def test_lines_stay_whole_and_streams_stay_apart(cli, script):
    program = script("""
        for number in range(300):
            for piece in (str(rank) * 3000, f" {number}", "\\n"):
                os.write(1 + number % 2, piece.encode())
    """)
    result = cli("run", "-w4", "--", program)
    for stream, first in ((result.out, 0), (result.err, 1)):
        assert by_prefix(stream) == {
            f"worker {rank}": [f"{str(rank) * 3000} {number}" for number in range(first, 300, 2)]
            for rank in range(4)
        }


@pytest.mark.parametrize(
    "expression",
    [
        "b'no newline'",
        "bytes(range(256)).replace(b'\\n', b'')",
        "b'x' * 20_000_000",
        "b'%s {} \\r'",
    ],
)
def test_any_bytes_pass_and_a_last_line_is_ended(cli, script, expression):
    result = cli("run", "-w1", "--", script(f"sys.stdout.buffer.write({expression})"))
    intact = result.raw == b"[worker 0] " + eval(expression) + b"\n"
    assert intact, result.raw[:100]


def test_very_long_lines_of_two_workers_are_cut_but_not_mixed(cli, script):
    lines = by_prefix(cli("run", "-w2", "--", script("print(str(rank) * 10_000_000)")).out)
    for rank in "01":
        whole = "".join(lines[f"worker {rank}"])
        assert (len(whole), set(whole)) == (10_000_000, {rank})


def test_a_terminal_shows_a_prompt_and_takes_the_answer(start, script):
    ours, theirs = pty.openpty()
    program = script("print('name? ', end=''); print('hello', sys.stdin.readline())")
    process = start("run", "-w1", "--", program, stdin=theirs, stdout=theirs)
    assert process.read_until(b"name? ", ours) == b"[worker 0] name? "
    os.write(ours, b"Ada\n")
    assert process.read_until(b"hello Ada", ours) == b"Ada\r\nhello Ada"
    assert process.finish().status == 0
    os.close(ours)
    os.close(theirs)


def test_a_closed_pipe_ends_the_job_as_it_would_the_program(start):
    process = start("run", "-w2", "--", "yes")
    assert process.line().endswith("] y")
    process.popen.stdout.close()
    assert process.finish().status == 128 + signal.SIGPIPE


def test_closed_standard_streams_do_no_harm(cli, tmp_path):
    program = ["sh", "-c", f"echo lost && echo kept > {tmp_path}/file"]
    result = cli("run", "-w1", "--", *program, preexec_fn=lambda: os.closerange(0, 3))
    assert result.status == 0
    assert (tmp_path / "file").read_text() == "kept\n"
