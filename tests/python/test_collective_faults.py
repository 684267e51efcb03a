"""Collectives among workers that disagree, leave, die, freeze or are interrupted."""

import signal

import numpy as np
import pytest

from pushmesh import Cancelled, Mismatch, PeerLost, RemoteError, Timeout, Worker
from python_jobs import DEADLINE, FATES, doomed_job, footprint, freeze
from python_teams import IDLE_SERVER, on_every_worker

LARGE = 6 << 20  # Elements of 8 bytes: more than rings and socket buffers hold.


@pytest.mark.parametrize("size", [6, 120_000])
@on_every_worker
def test_disagreements_fail_everyone_with_both_values(w, size):
    x, odd = np.ones(size, np.float32), w.rank == 1
    cases = [
        (lambda: w.broadcast(x) if odd else w.allreduce(x), "allreduce", "broadcast"),
        (lambda: w.allreduce(x, "max" if odd else "sum"), "sum", "max"),
        (lambda: w.allreduce(x, postscale=0.5 if odd else 1), "sum", "postscale 0.5"),
        (lambda: w.allreduce(x, schedule="ring" if odd else "auto"), "sum", "ring"),
        (lambda: w.allreduce(x, compression="bf16" if odd else None), "sum", "bfloat16"),
        (lambda: w.allreduce(x[:5] if odd else x), f"[{size}]", "[5]"),
        (lambda: w.allreduce(x.reshape(2, -1) if odd else x), f"[{size}]", f"{size // 2}]"),
        (lambda: w.allreduce(x.view(np.int32) if odd else x), "float32", "int32"),
        (lambda: w.broadcast(x, 2 if odd else 0), "root 0", "root 2"),
        (lambda: w.allgather(x.reshape(-1, 2 if odd else 3)), "3]", "2]"),
        (lambda: w.allgather(x, out=x[:4].copy() if odd else None), "has 4", f"{3 * size}"),
        (lambda: w.scatter(x, out=x[:1].copy()), f"{size} elements", "have 3"),
    ]
    for call, *values in cases:
        with pytest.raises(Mismatch) as error:
            call()
        assert all(value in str(error.value) for value in values), error.value
        assert (w.allreduce(np.ones(size)) == 3).all()


@on_every_worker
def test_a_cancelled_call_fails_also_those_who_come_later(w):
    x = np.ones(100_000)
    if w.rank == 0:
        op = w.allreduce_async(x)
        op.cancel()
    w.barrier()
    with pytest.raises(RemoteError if w.rank else Cancelled, match="worker 0" if w.rank else None):
        w.allreduce(x) if w.rank else op.wait()
    assert (w.allreduce(np.ones(100_000)) == 3).all()


def test_names_that_differ_are_listed_at_the_time_out(job):
    first, second = job(2, 0).join(Worker, Worker)
    op = second.allreduce_async(np.ones(1), name="layer-1")
    sent = second.send_async(b"", 0)
    first.recv(bytearray(0))  # So the name has arrived.
    sent.wait()
    with pytest.raises(Timeout, match=r'"layer1".*worker 1.*"layer-1" from worker 1'):
        first.allreduce(np.ones(1), name="layer1", timeout=0.05)
    first.close()
    with pytest.raises(PeerLost, match=r'"layer-1".*worker 0.*closed without calling it'):
        op.wait()


def test_a_worker_with_fewer_steps_is_named_when_it_closes(job):
    nodes = job(2, 0)
    short = nodes.run("with pushmesh.Worker() as w: w.allreduce(bytearray(1), name='g')", rank=1)
    worker = nodes.join(Worker)
    assert worker.allreduce(bytearray([5]), name="g") == bytes([5])
    with pytest.raises(PeerLost, match=r'"g".*worker 1.*closed without calling it.*join') as error:
        worker.allreduce(bytearray(1), name="g")
    assert (error.value.role, error.value.rank) == ("worker", 1)
    short.finish()


@pytest.mark.parametrize("servers", [0, 1])
def test_workers_that_exit_as_soon_as_they_have_their_result_harm_nobody(job, servers):
    nodes = job(3, servers)
    code = """
    w = pushmesh.Worker()
    assert w.allreduce(bytearray([1]) * (8 << 20)).count(3) == 8 << 20
    """
    programs = [nodes.run(code) for _ in range(3)]
    programs += [nodes.run(IDLE_SERVER) for _ in range(servers)]
    assert [program.finish() for program in programs] == [""] * len(programs)
    nodes.scheduler.wait(DEADLINE)


@FATES
def test_a_worker_is_lost_in_the_middle_of_an_allreduce(job, fate):
    nodes = doomed_job(job, fate, 3, 0)
    code = f"""
    import numpy as np
    w = pushmesh.Worker()
    op = w.allreduce_async(np.ones({LARGE}))
    w.send(b"", 0)
    op.wait()
    """
    victim = nodes.run(code, rank=2)
    survivors = nodes.join(Worker, Worker)
    survivors[0].recv(bytearray(0), 2)
    freeze(victim)
    ops = [worker.allreduce_async(np.ones(LARGE)) for worker in survivors]
    victim.signal(fate)
    for call in (ops[0].wait, ops[1].wait, lambda: survivors[0].recv(bytearray(1), 2)):
        with pytest.raises(PeerLost, match="worker 2") as error:
            call()
        assert (error.value.role, error.value.rank) == ("worker", 2)
    ops = [w.allreduce_async(np.ones(100_000), group=w.group([0, 1])) for w in survivors]
    assert all((op.wait() == 2).all() for op in ops)


@FATES
def test_a_server_is_lost_in_the_middle_of_an_allreduce(plain_job, fate):
    nodes = doomed_job(plain_job, fate, 2, 1, transport="tcp")  # On one host it has no part.
    server = nodes.run(IDLE_SERVER)
    workers = nodes.join(Worker, Worker)
    for op in [worker.allreduce_async(np.ones(100_000)) for worker in workers]:
        op.wait()
    freeze(server)
    ops = [worker.allreduce_async(np.ones(LARGE)) for worker in workers]
    server.signal(fate)
    for op in ops:
        with pytest.raises(PeerLost, match="server 0") as error:
            op.wait()
        assert (error.value.role, error.value.rank) == ("server", 0)


def test_ctrl_c_cancels_each_call_and_the_job_goes_on(job):
    nodes = job(2, 0)
    calls = ["w.allreduce(x)", "w.allgather(x)", "w.send(x, 0)", "w.recv(x)"]
    code = f"""
    with pushmesh.Worker() as w:
        x = bytearray(1 << 20)
        for call in [compile(call, "call", "exec") for call in {calls}]:
            try:
                print("waiting")
                exec(call)
            except KeyboardInterrupt:
                x.append(0)  # Nothing holds it.
                print("interrupted")
        w.allreduce(bytearray([1]), name="after")
        print("waiting")
        w.join()
    """
    program = nodes.run(code, rank=1)
    worker = nodes.join(Worker)

    def interrupt():
        program.expect("waiting")
        program.wait_asleep()
        program.signal(signal.SIGINT)

    for _ in calls:
        interrupt()
        program.expect("interrupted")
    for call in (worker.allreduce, worker.allgather):
        with pytest.raises(RemoteError, match="worker 1"):
            call(bytearray(1 << 20))
    assert worker.allreduce(bytearray([2]), name="after") == bytes([3])
    interrupt()
    assert "KeyboardInterrupt" in program.finish(-signal.SIGINT)


def test_memory_descriptors_and_threads_stay_flat(job):
    nodes = job(2, 1)
    code = """
    import contextlib, numpy as np
    with pushmesh.Worker() as w:
        for lap in range(2):
            for turn in range(1500):
                x, group = np.ones(2048), w.group([1, 0])
                w.allreduce(x, name=f"{lap} {turn}", group=group)
                w.allreduce_async(x[:4].copy(), "MEAN")
                np.from_dlpack(w.alltoall(x[:3], [1, 2], return_splits=True)[0])
                w.reduce_scatter(x[:4])
                w.send(x[:4], 1, turn) if w.rank == 0 else w.recv(x, None, turn, allow_short=True)
                with contextlib.suppress(pushmesh.Mismatch):
                    w.broadcast(x, w.rank)
                with contextlib.suppress(pushmesh.InvalidArgument):
                    w.alltoall(x, [1, 2], out=b"read-only")
            print("measure")
            input()
    """
    programs = [nodes.run(code), nodes.run(code), nodes.run(IDLE_SERVER)]
    footprints = []
    for _ in range(2):
        for worker in programs[:2]:
            worker.expect("measure")
        footprints.append([footprint(program.pid) for program in programs])
        for worker in programs[:2]:
            worker.proceed()
    for before, after in zip(*footprints, strict=True):
        assert after[0] - before[0] < 150  # One Tensor leaked per turn would be more.
        assert after[1:] == before[1:]
    for program in programs:
        program.finish()


def test_names_that_no_peer_calls_take_bounded_memory(plain_job):
    nodes = plain_job(2, 0, log_level="off")
    code = """
    import itertools
    w = pushmesh.Worker()
    names = itertools.count()
    while input():
        for _ in range(40):
            for name in itertools.islice(names, 500):
                w.allreduce_async(bytearray(1), name=f"{name:0200}").cancel()
            # Messages that wait for a peer that lags behind would count as well.
            total = w.allreduce(bytearray([1]), name="total")
        print("sum", total[0])
    """
    quitter = nodes.run(code, rank=0)
    peer = nodes.run(
        "w = pushmesh.Worker()\nwhile True: w.allreduce(bytearray([1]), name='total')", rank=1
    )

    def sizes_after(batches):
        for _ in range(batches):
            quitter.proceed("more")
            assert quitter.expect("sum") == "sum 2\n"
        return np.array([footprint(program.pid)[0] for program in (quitter, peer)])

    full = sizes_after(2)
    # KiB. To keep these names would take 16 MB for their letters alone.
    assert max(sizes_after(4) - full) < 6000
