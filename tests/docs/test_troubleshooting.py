"""Finds each quotation of docs/guides/troubleshooting.md in the error that its mistake brings.

Where that takes a card, a minute or another release, one string of the source must have the words.
"""

import re
import signal
import socket

import numpy as np
import pytest

import pushmesh
from free_ports import free_address
from manual import ROOT, nodes
from pushmesh import Scheduler, Server, Worker
from python_jobs import DEADLINE, Job, Program, freeze, in_thread

IDLE_WORKER = "with pushmesh.Worker(): print('ready'); input()"


def error_of(function, *arguments, **keywords):
    with pytest.raises(pushmesh.Error) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def last_words(code):
    """For a mistake that changes its process."""
    return Program(code, {}).finish(status=1)


def bad_options():
    yield error_of(Worker, peer_timout=1)
    yield error_of(Worker, workers=2)
    yield error_of(Worker, scheduler=free_address(), workers=2, interface="no-such")
    yield error_of(Worker, scheduler=free_address(), workers=2, join_timeout=0.1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield error_of(Scheduler, scheduler=f"127.0.0.1:{taken.getsockname()[1]}")
    yield last_words(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (12, 12))
        pushmesh.Worker(scheduler="{free_address()}", workers=2)
    """)


def bad_start_ups():
    with Scheduler(scheduler="127.0.0.1:0", workers=2, join_timeout=0.1) as scheduler:
        yield error_of(scheduler.wait, DEADLINE)
    with Job(2, 0, token="secret") as job:
        for role, mistake in [
            (Worker, {"token": "guess"}),
            (Worker, {"workers": 3}),
            (Server, {"servers": None}),
        ]:
            yield error_of(job.start(role, **mistake).result, DEADLINE)
        job.join(Worker, Worker)
        yield error_of(job.start(Worker, rank=0).result, DEADLINE)
    with Job(2, 0) as job:
        first = job.start(Worker, rank=0, transport="tcp")
        yield error_of(job.start(Worker, rank=1, transport="shm").result, DEADLINE)
        job.enter_context(first.result(DEADLINE))


def bad_collectives():
    with Job(2, 0) as job:
        first, second = job.join(Worker, Worker)
        yield error_of(first.allreduce, b"read-only")
        yield error_of(first.send, np.ones(1), 1, timeout=0.1)
        first.allreduce_async(np.ones(4))
        yield error_of(second.allreduce, np.ones(5))
        pending = first.allreduce_async(np.ones(4), name="layer1")
        first.barrier_async(group=first.group([0, 1]))  # Follows that call on the link.
        second.barrier(group=second.group([0, 1]))
        yield error_of(second.allreduce, np.ones(4), name="layer_1", timeout=0.1)
        second.close()
        yield error_of(pending.wait, DEADLINE)


def bad_exchanges():
    with Job(memory_limit="1MiB") as job:
        worker, server = job.join(Worker, Server)
        op = worker.push_pull_async(pull=[np.ones(4)])
        yield error_of(server.receive(DEADLINE).respond, [np.ones(3)])
        op = worker.push_pull_async()
        server.receive(DEADLINE)
        yield error_of(op.wait, DEADLINE)
        op = worker.push_pull_async([np.ones(1 << 20)])
        yield error_of(server.receive, DEADLINE)
    yield last_words("""
        code = "import pushmesh; pushmesh.Worker().push_pull(pull=[bytearray(1)])"
        run = ["-m", "pushmesh", "run", "-w1", "-s1", "--", sys.executable, "-c", code]
        os.execv(sys.executable, [sys.executable, *run])
    """)
    yield last_words("""
        worker = pushmesh.Worker()
        if os.fork() == 0:
            worker.barrier()
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)


def losses():
    for strike, peer_timeout in ((lambda peer: peer.signal(signal.SIGKILL), DEADLINE), (freeze, 2)):
        with Job(2, 0, peer_timeout=peer_timeout) as job:
            peer = job.run(IDLE_WORKER, rank=1)
            worker = job.join(Worker)
            peer.expect("ready")
            strike(peer)
            yield error_of(worker.allreduce, np.ones(1))


@pytest.fixture(scope="module")
def errors():
    groups = (bad_options, bad_start_ups, bad_collectives, bad_exchanges, losses)
    return [error for group in groups for error in in_thread(list, group()).result(4 * DEADLINE)]


@pytest.fixture(scope="module")
def literals():
    """The core's strings, with adjacent ones joined."""
    source = "".join(file.read_text() for file in sorted(ROOT.glob("core/**/*.cc")))
    return re.findall(r'"((?:[^"\\\n]|\\.)*)"', re.sub(r'"\n\s*"', "", source))


def quotations():
    """The text in quotation marks that fills the first cell of a row."""
    cells = (
        row.children[0].children[0] for row in nodes(ROOT / "docs/guides/troubleshooting.md", "tr")
    )
    return [match[1] for cell in cells if (match := re.fullmatch('"(.*)"', cell.content))]


@pytest.mark.parametrize("quotation", quotations())
def test_the_page_quotes_a_real_error(quotation, errors, literals):
    pattern = re.compile(".*".join(map(re.escape, quotation.split("..."))))
    assert any(map(pattern.search, errors + literals)), "\n".join(errors)
