"""How the backend's processes find each other, and how they part."""

import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import pushmesh
from free_ports import free_port
from pushmesh.torch import ProcessGroupPushmesh, default_worker
from torch_jobs import DEADLINE, die, on_workers, run_command, run_job, run_processes


def count(group=None):
    dist.all_reduce(ones := torch.ones(1), group=group)
    return ones.item()


def test_import_torch_finds_the_backend_and_changes_nothing_else():
    program = """
import sys, torch.distributed as dist
assert "pushmesh" not in sys.modules
store = dist.TCPStore("127.0.0.1", 0, is_master=True)
dist.init_process_group("cpu:gloo", store=store, rank=0, world_size=1)
assert dist.group.WORLD.name() == "gloo"
dist.destroy_process_group()
dist.init_process_group("pushmesh", "pushmesh://")
print(dist.get_backend(), dist.get_rank(), dist.get_world_size())
"""
    assert "pushmesh 0 1\n" in run_command(sys.executable, "-c", program)


@on_workers(2)
def test_one_store_serves_several_jobs_in_turn(rank):
    store = dist.TCPStore("localhost", int(os.environ["MASTER_PORT"]), 2, rank == 0)
    for _ in range(3):
        dist.init_process_group("PushMesh", store=store, rank=1 - rank, world_size=2)
        assert (count(), default_worker().rank) == (2, 1 - rank)
        world = dist.group.WORLD
        dist.destroy_process_group()
        with pytest.raises(pushmesh.Closed):
            world.allreduce(torch.ones(1))


def test_meeting_through_a_file(tmp_path):
    def body(rank):
        with mock.patch("socket.gethostname", return_value="localhost"):
            dist.init_process_group("pushmesh", f"file://{tmp_path}/s", rank=rank, world_size=2)
        assert count() == 2
        dist.destroy_process_group()

    run_job(body)


@on_workers(3, "gloo")
def test_groups_under_another_backend(rank):
    pair = dist.new_group([1, 2], backend="pushmesh")
    everyone = dist.new_group(backend="pushmesh")
    if rank:
        dist.broadcast(x := torch.tensor(rank), 2, pair)
        assert (x, count(pair)) == (2, 2)
    assert (count(everyone), default_worker().rank) == (3, rank)
    default_worker().close()


@pytest.mark.parametrize("method", ["pushmesh://", None])
def test_rank_and_size_from_pushmesh(method):
    def body():
        with pytest.raises(ValueError, match="RANK expected"):
            dist.init_process_group("gloo")
        for backend in ("pushmesh", "cpu:gloo,cuda:pushmesh", "cpu:pushmesh"):
            dist.init_process_group(backend, method)
            assert dist.get_rank() == int(os.environ["PUSHMESH_RANK"])
            assert count() == count(dist.new_group()) == 2
            with pytest.raises(RuntimeError, match="provides no store"):
                dist.new_group(backend="gloo")
            dist.destroy_process_group()

    job = {"PUSHMESH_SCHEDULER": f"127.0.0.1:{free_port()}", "PUSHMESH_HOST_SCHEDULER": 1}
    run_processes([(body, job | {"PUSHMESH_WORKERS": 2, "PUSHMESH_RANK": i}) for i in range(2)])


@on_workers(2)
def test_rank_that_never_joins_is_named(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0)
    if rank == 0:
        with pytest.raises(pushmesh.PeerLost, match="worker 1"):
            dist.init_process_group("pushmesh", None, timedelta(seconds=1), 2, 0, store)


def test_destroying_lets_collectives_end():
    def body(rank):
        dist.init_process_group("pushmesh")
        work = dist.all_reduce(x := torch.ones(5_000_000), async_op=True)
        if rank == 1:
            work.wait()
        dist.destroy_process_group()
        assert x.unique() == 2

    run_job(body)


@on_workers(2, servers=1)
def test_a_job_with_servers_outlasts_its_groups(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0)
    for turn in range(3):
        dist.init_process_group("pushmesh", store=store, rank=rank, world_size=2)
        dist.all_reduce(x := torch.ones(100_000))
        assert (x.unique(), default_worker().num_servers) == (2, 1)
        (dist.send if rank else dist.recv)(message := torch.tensor(rank * turn), 1 - rank)
        assert message == turn
        if rank == 0:
            dist.irecv(torch.tensor(0), 1)  # It must not take the next turn's message.
        dist.barrier()
        dist.destroy_process_group()


def test_meeting_ignores_what_earlier_attempts_left_in_the_store(tmp_path):
    def attempt(size, present, killed=()):
        def body(rank):
            store = dist.FileStore(str(tmp_path / "store"), -1)
            if killed:  # As soon as it has written to the store.
                known = store.num_keys()
                threading.Thread(target=die_when, args=[lambda: store.num_keys() > known]).start()
            dist.init_process_group("pushmesh", store=store, rank=rank, world_size=size)
            assert count() == size
            dist.destroy_process_group()

        def die_when(condition):
            while not condition():
                pass
            die()

        run_processes([(functools.partial(body, rank), {}) for rank in present], killed)

    attempt(3, [1], killed=[0])
    attempt(3, [0], killed=[0])
    for size in (3, 2, 4, 1, 3):
        attempt(size, range(size))


@on_workers(2, PUSHMESH_TIMEOUT="0.05")
def test_a_timeout_is_used_as_given(rank):
    dist.init_process_group("pushmesh", timeout=dist.default_pg_timeout)
    by_options = dist.new_group()
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
    if rank == 0:
        with pytest.raises(pushmesh.Timeout, match=r"after 0\.05 s"):
            count(by_options)
        assert not work.is_completed()
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    assert count() == 2 if rank else work.wait()
    dist.destroy_process_group()


def test_rank_0_that_never_comes_is_named():
    def body():
        with pytest.raises(pushmesh.PeerLost, match="worker 0 did not answer"):
            ProcessGroupPushmesh(dist.HashStore(), 1, 2, timedelta(milliseconds=50))

    run_processes([(body, {})])


def test_all_who_came_name_the_rank_that_did_not():
    def body():
        store = dist.HashStore()
        with ThreadPoolExecutor() as pool:
            last = pool.submit(ProcessGroupPushmesh, store, 2, 3, timedelta(seconds=DEADLINE))
            while not (store.num_keys() or last.done()):  # Until it has asked for rank 0.
                os.sched_yield()
            first = pool.submit(ProcessGroupPushmesh, store, 0, 3, timedelta(milliseconds=200))
        for error in first.exception(), last.exception():
            assert (type(error), error.role, error.rank) == (pushmesh.PeerLost, "worker", 1)

    run_processes([(body, {})])


@on_workers(2)
def test_a_group_on_its_own_store_outlasts_the_default_one(rank, tmp_path):
    side = ProcessGroupPushmesh(dist.FileStore(str(tmp_path / "store"), 2), 1 - rank, 2)
    dist.init_process_group("gloo")
    dist.barrier()  # Rank 1 may still need the store, which ends with rank 0's group.
    dist.destroy_process_group()
    dist.broadcast(x := torch.tensor(rank), 0, side)
    assert x == 1
    dist.destroy_process_group(side)
    with pytest.raises(pushmesh.Closed):
        count(side)


def as_frameworks_do(store, rank, size):
    timeout = timedelta(seconds=DEADLINE)
    group, _ = c10d._new_process_group_helper(
        size, rank, [], "pushmesh", store, "w", timeout=timeout
    )
    c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    return group


@pytest.mark.parametrize("make", [ProcessGroupPushmesh, as_frameworks_do])
@pytest.mark.parametrize("launcher", ["torchrun", "gloo", "pushmesh run"])
def test_a_group_belongs_to_its_store(make, launcher, tmp_path):
    """Two jobs of two, whose ranks 0 make a third. So all three have one rank and size."""

    def body(job, rank):
        def side_group(name):
            return make(dist.FileStore(str(tmp_path / name), 2), job, 2)

        early = side_group("early") if rank == 0 and make is ProcessGroupPushmesh else None
        dist.init_process_group("gloo" if launcher == "gloo" else "pushmesh")
        own = default_worker()
        for side in (early, side_group("late")) if rank == 0 else ():
            if side:
                dist.broadcast(weights := torch.tensor(40 + job), 1, side)
                assert (weights, side.rank()) == (41, job)
                side.shutdown()
        assert default_worker() is own
        dist.all_reduce(total := torch.tensor(job), group=dist.new_group(backend="pushmesh"))
        assert (total, count()) == (2 * job, 2)
        dist.destroy_process_group()

    bodies = []
    for job in range(2):
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
        if launcher == "pushmesh run":
            common |= {"PUSHMESH_SCHEDULER": f"127.0.0.1:{free_port()}", "PUSHMESH_OUTER_TOKEN": ""}
            common |= {"PUSHMESH_HOST_SCHEDULER": 1, "PUSHMESH_TOKEN": f"token {job}"}
            common |= {"PUSHMESH_METRICS": free_port()}
        bodies += [(functools.partial(body, job, i), common | {"RANK": i}) for i in range(2)]
    run_processes(bodies)
