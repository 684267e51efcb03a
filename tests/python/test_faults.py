"""Processes that die, freeze, fork, are interrupted or just end."""

import contextlib
import os
import random
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

from pushmesh import PeerLost, Server, Worker
from python_jobs import DEADLINE, ECHO_SERVER, FATES, doomed_job, footprint, freeze, wait_until

LARGE = 48 << 20  # More than rings and socket buffers hold.


@FATES
@pytest.mark.parametrize("size", [1, LARGE], ids=["waiting", "mid-transfer"])
def test_a_worker_loses_its_server(job, fate, size):
    nodes = doomed_job(job, fate)
    server = nodes.run(ECHO_SERVER)
    worker = nodes.join(Worker)
    worker.push_pull()
    freeze(server)
    op = worker.push_pull_async([bytes(size)], [bytearray(size)])
    server.signal(fate)
    for call in (op.wait, worker.push_pull, lambda: worker.barrier("all")):
        with pytest.raises(PeerLost, match="server 0") as error:
            call()
        assert (error.value.role, error.value.rank) == ("server", 0)


@FATES
def test_a_server_loses_a_worker_in_the_middle_of_an_answer(job, fate):
    nodes = doomed_job(job, fate)
    worker = nodes.run(f"pushmesh.Worker().push_pull([], [bytearray({LARGE})])")
    server = nodes.join(Server)
    request = server.receive(DEADLINE)
    freeze(worker)
    op = request.respond_async([bytes(LARGE)])
    worker.signal(fate)
    for call in (op.wait, lambda: list(server)):
        with pytest.raises(PeerLost, match="worker 0") as error:
            call()
        assert (error.value.role, error.value.rank) == ("worker", 0)
    assert list(server) == []
    server.close()
    with pytest.raises(PeerLost, match="worker 0"):
        nodes.scheduler.wait(DEADLINE)


def test_a_server_goes_on_after_a_worker_is_killed_while_pushing(job):
    nodes = job(2, 1)
    code = f"""
    worker, x = pushmesh.Worker(), bytes({LARGE})
    while True:
        for op in [worker.push_pull_async([x]) for _ in range(3)]:
            op.wait()
    """
    victim = nodes.run(code, rank=1)
    worker, server = nodes.join(Worker, Server)
    server.receive(DEADLINE).respond()
    victim.signal(signal.SIGKILL)
    with pytest.raises(PeerLost, match="worker 1"):
        server.receive(DEADLINE, tag=1)
    op = worker.push_pull_async(tag=1)
    server.receive(DEADLINE, tag=1).respond(meta=b"fine")
    assert op.wait().meta == b"fine"


WAITS = {
    "start-up": ("", "pushmesh.Worker()"),
    "scheduler": ("s = pushmesh.Scheduler(scheduler='127.0.0.1:0')", "s.wait()"),
    "push_pull": ("w = pushmesh.Worker()", "w.push_pull()"),
    "barrier": ("w = pushmesh.Worker()", "w.barrier('all')"),
    "wait": ("op = pushmesh.Worker().push_pull_async()", "op.wait(1000)"),
    "wait_any": ("op = pushmesh.Worker().push_pull_async()", "pushmesh.wait_any([op])"),
    "poll": ("w = pushmesh.Worker()", "w.completion_queue().poll()"),
    "loop": ("s = pushmesh.Server()", "list(s)"),
    "get_batch": ("s = pushmesh.Server()", "s.get_batch()"),
}


@pytest.mark.parametrize(
    ("wait", "number"),
    [(wait, signal.SIGINT) for wait in WAITS]
    + [(wait, signal.SIGTERM) for wait in ("start-up", "push_pull", "loop")],
)
def test_a_signal_ends_a_wait(plain_job, wait, number):
    setup, call = WAITS[wait]
    nodes = plain_job(join_timeout=10 * DEADLINE, timeout=10 * DEADLINE)
    program = nodes.run(f"{setup}\nprint('waiting')\n{call}")
    if wait not in ("start-up", "scheduler"):
        nodes.join(Server if "Worker" in setup else Worker)
    program.expect("waiting")
    program.wait_asleep()
    program.signal(number)
    output = program.finish(-number)
    assert ("KeyboardInterrupt" in output) == (number == signal.SIGINT)


def test_an_interrupted_call_is_cancelled_and_the_worker_goes_on(job):
    nodes = job()
    worker = nodes.run("""
    with pushmesh.Worker() as worker:
        y = bytearray(1)
        try:
            worker.push_pull([], [y])
        except KeyboardInterrupt:
            print("interrupted")
        worker.push_pull()
        assert y == bytes(1)
        y.clear()
    """)
    server = nodes.join(Server)
    request = server.receive(DEADLINE)
    worker.signal(signal.SIGINT)
    worker.expect("interrupted")
    request.respond([b"x"])
    server.receive(DEADLINE).respond()
    worker.finish()


def test_a_busy_server_misses_no_interrupt(plain_job):
    nodes = plain_job()
    server = nodes.run("""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pushmesh.Server() as server:
        for turn in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + turn * 1e-7)
                for request in server:
                    request.respond(request.tensors)
            except KeyboardInterrupt:
                pass
    """)
    nodes.run("""
    worker, y = pushmesh.Worker(), bytearray(1)
    while True:
        try:
            worker.push_pull(b"x", y)
        except pushmesh.RemoteError:
            pass
    """)
    server.finish()


def test_what_a_program_completed_is_delivered_though_it_never_closes(job):
    nodes = job()
    server = nodes.run(f"s = pushmesh.Server(); s.receive().respond([b'x' * {LARGE}])")
    y = np.zeros(LARGE, np.uint8)
    nodes.join(Worker).push_pull([], [y])
    assert (y == ord("x")).all()
    server.finish()


def test_exit_with_operations_in_flight_and_daemon_threads_at_work(job):
    nodes = job(1, 2)
    servers = [nodes.run(ECHO_SERVER, rank=0)]
    code = """
    server = pushmesh.Server()
    threading.Thread(target=server.receive, kwargs={"tag": 1}, daemon=True).start()
    kept = server.receive().tensors, server.receive(), server.alloc(4, "int8").__dlpack__()
    """
    servers.append(nodes.run(code, rank=1))
    worker = nodes.run(f"""
    worker = pushmesh.Worker()
    for op in [worker.push_pull_async([b"x"], server=1) for _ in range(2)]:
        try:
            op.wait()
        except pushmesh.RemoteError:
            pass
    busy = threading.Event()
    def work():
        while True:
            worker.push_pull([b"x"], [bytearray(1)])
            busy.set()
    for target in (work, worker.completion_queue().poll):
        threading.Thread(target=target, daemon=True).start()
    busy.wait()
    worker.push_pull_async([bytes({LARGE})], [bytearray({LARGE})])
    kept = worker.push_pull_async([bytes({LARGE})], [bytearray({LARGE})])
    """)
    assert worker.finish() == ""
    assert servers[1].finish() == ""
    assert servers[0].process.wait(DEADLINE) in (0, 1)  # Its answer may have lost its worker.


def test_forked_children_do_not_disturb_their_parent(job):
    nodes = job()
    server = nodes.run("""
    import warnings
    warnings.simplefilter("ignore")
    with pushmesh.Server() as server:
        for request in server:
            if os.fork() == 0:
                for call in (request.respond, server.receive, server.barrier):
                    try:
                        call()
                    except pushmesh.Closed:
                        continue
                    os._exit(1)
                sys.exit()
            assert os.wait()[1] == 0
            request.respond(request.tensors)
    """)
    worker = nodes.run("""
    import warnings
    warnings.simplefilter("ignore")
    with pushmesh.Worker() as worker:
        for turn in range(3):
            y = bytearray(1)
            op = worker.push_pull_async([bytes([turn])], [y])
            if os.fork() == 0:
                try:
                    worker.push_pull()
                except pushmesh.Closed:
                    del os.environ["PUSHMESH_SCHEDULER"]
                    with pushmesh.Worker(servers=0) as own:
                        own.barrier()
                    sys.exit()
                os._exit(1)
            assert os.wait()[1] == 0
            op.wait()
            assert y[0] == turn
    """)
    assert (worker.finish(), server.finish()) == ("", "")


def test_a_death_is_noticed_though_a_forked_child_lives_on(job):
    nodes = job(peer_timeout=10 * DEADLINE)
    worker = nodes.run("""
    worker = pushmesh.Worker()
    if os.fork() == 0:
        print("child")
    sys.stdin.read()
    """)
    server = nodes.join(Server)
    worker.expect("child")
    worker.signal(signal.SIGKILL)
    with pytest.raises(PeerLost, match="worker 0"):
        server.receive(DEADLINE)


def listening_ports(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    tables = [table.read_text() for table in Path(f"/proc/{pid}/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listeners = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return [int(row[1].rpartition(":")[2], 16) for row in listeners]


def test_junk_on_the_ports_of_a_job_is_dropped(plain_job):
    nodes = plain_job(transport="tcp")
    server = nodes.run(ECHO_SERVER)
    wait_until(lambda: listening_ports(server.pid))
    ports = [*listening_ports(server.pid), int(nodes.scheduler.address.rpartition(":")[2])]

    def send_junk():
        for port in ports:
            for junk in (b"", b"GET / HTTP/1.0\r\n\r\n", random.Random(1).randbytes(4096)):
                nodes.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(junk)
                with socket.create_connection(("127.0.0.1", port)) as brief:
                    brief.sendall(junk[:7])

    send_junk()
    with nodes.join(Worker) as worker:
        send_junk()
        assert worker.push_pull(meta=b"fine").meta == b"fine"
    server.finish()
    nodes.scheduler.wait(DEADLINE)


def test_memory_descriptors_and_threads_stay_flat(job):
    nodes = job()
    server = nodes.run("""
    with pushmesh.Server() as server:
        for request in server:
            request.keys, request.pulls, request.tensors[0].__dlpack__(max_version=(1, 0))
            if request.tag:
                request.fail("no")
            else:
                request.respond_async(request.tensors, meta=request.meta)
    """)
    worker = nodes.run("""
    import contextlib, numpy as np
    with pushmesh.Worker(trace=True) as worker:
        queue = worker.completion_queue()
        for _ in range(2):
            for turn in range(4000):
                x, y = np.arange(64), np.zeros(64, int)
                reply = worker.push_pull({turn: x}, [y], meta=b"%100d" % turn)
                reply.meta, reply.shapes, reply.trace
                worker.push_pull_async([bytes(512)], [bytearray(512)])
                worker.push_pull_async([x], [y], tag=1, queue=queue)
                queue.poll()
                with contextlib.suppress(pushmesh.InvalidArgument):
                    worker.push_pull([x, x], [y, b"read-only"])
            print("measure")
            input()
    """)
    footprints = []
    for _ in range(2):
        worker.expect("measure")
        footprints.append([footprint(program.pid) for program in (worker, server)])
        worker.proceed()
    for before, after in zip(*footprints, strict=True):
        assert after[0] - before[0] < 200  # One small object leaked per turn would be more.
        assert after[1:] == before[1:]
    worker.finish()


def test_nodes_leave_no_descriptors_or_threads_behind(plain_job):
    program = plain_job().run("""
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(1) as pool:
        for turn in range(6):
            with pushmesh.Scheduler(scheduler="127.0.0.1:0") as scheduler:
                starting = pool.submit(pushmesh.Server, scheduler=scheduler.address)
                with pushmesh.Worker(scheduler=scheduler.address) as w, starting.result() as s:
                    op = w.push_pull_async([w.alloc(1 << 20, "int8")])
                    s.receive().respond()
                    op.wait()
            del scheduler, starting, w, s, op
            print("measure")
            input()
    """)
    counts = set()
    for _ in range(6):
        program.expect("measure")
        program.wait_idle()  # A thread that has been joined is counted until it has quite ended.
        counts.add(footprint(program.pid)[1:])
        program.proceed()
    program.finish()
    assert len(counts) == 1
