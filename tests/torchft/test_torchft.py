"""The process group for torchft, under its real lighthouse and Manager."""

import functools
import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

from pushmesh import Cancelled, Closed, InvalidArgument, PeerLost, Timeout
from pushmesh.torch.torchft import ProcessGroupPushmesh
from torch_jobs import DEADLINE, die, on_workers, run_processes
from torch_models import assert_same, mlp, sgd, square_loss, train
from torch_reconfiguring import SHORT, Board

PATIENCE = timedelta(seconds=DEADLINE)


def lighthouse(folder, replicas=3):
    server = LighthouseServer(
        "127.0.0.1:0", min_replicas=2, join_timeout_ms=1000 * DEADLINE, heartbeat_timeout_ms=3000
    )
    port = server.address().rpartition(":")[2]
    (board := Board(folder)).store.set("lighthouse", f"http://127.0.0.1:{port}")
    board.store.wait([f"done/{each}" for each in range(replicas)])
    server.shutdown()


def start_manager(number, board, group, **options):
    """Also returns its store, which must be kept."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=board.store.get("lighthouse").decode(),
        replica_id=f"replica{number}",
        hostname="127.0.0.1",
        timeout=PATIENCE,
        quorum_timeout=PATIENCE,
        **options,
    )
    return manager, store


def replica(number, folder, is_victim=False, comes_back=False):
    """Logs whose gradients are in each step, and compares the result with a single process's."""
    board = Board(folder)
    if comes_back:
        board.store.wait(["the others went on"])
    model = mlp(seed=1 if comes_back else 0)
    optimizer, group = sgd(model), ProcessGroupPushmesh(PATIENCE)

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager, _store = start_manager(
        number,
        board,
        group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        checkpoint_transport=PGTransport(group, PATIENCE, torch.device("cpu")),
    )
    wrapped = torchft.DistributedDataParallel(manager, model, bucket_cap_mb=0.001)
    stepper = torchft.Optimizer(manager, optimizer)
    if not comes_back:
        board.meet("started", number, range(3))
    steps_of_three = 0
    while steps_of_three < 3:
        stepper.zero_grad()
        size, counts = manager.num_participants(), manager.is_participating()  # Not while healing.
        step = manager.current_step()
        if is_victim and step >= 2 and size == 3:
            model[0].weight.register_hook(lambda _: die())
        square_loss(wrapped, step, number).backward()
        stepper.step()
        if manager.current_step() > step:
            board.store.set(f"size/{step}", str(size))
            if counts:
                board.store.set(f"step/{step}/{number}", "")
            if size == 2 and board.store.check(["killed"]):
                board.store.set("the others went on", str(step))
            steps_of_three += size == 3 and board.store.check(["the others went on"])
        else:
            lost = manager.errored().original_exception
            assert (type(lost), lost.role, lost.rank) == (PeerLost, "worker", 0)
            board.store.set("killed", "")
    board.meet("done", number, range(3))
    manager.shutdown()
    group.shutdown()

    reference_optimizer = sgd(reference := mlp())
    for step in range(manager.current_step()):
        members = [each for each in range(3) if board.store.check([f"step/{step}/{each}"])]
        size = int(board.store.get(f"size/{step}"))
        reference_optimizer.zero_grad()
        (sum(square_loss(reference, step, each) for each in members) / size).backward()
        reference_optimizer.step()
    assert_same(model, reference)


def test_a_replica_group_is_killed_comes_back_and_heals(tmp_path):
    """The victim is rank 0 of the quorum, which has its store and its scheduler."""
    bodies = [
        functools.partial(replica, 0, tmp_path, is_victim=True),
        functools.partial(replica, 0, tmp_path, comes_back=True),
        *(functools.partial(replica, number, tmp_path) for number in (1, 2)),
        functools.partial(lighthouse, tmp_path),
    ]
    run_processes([(body, {}) for body in bodies], killed=[0])


def test_a_replica_group_is_killed_while_its_quorum_forms(tmp_path):
    """It is rank 1 of the first quorum, which needs two. A spare then takes its place."""

    def member(number):
        board, model = Board(tmp_path), mlp()
        group = ProcessGroupPushmesh(PATIENCE if number else timedelta(seconds=SHORT))
        if number == 1:
            group.configure = lambda *_: die()
        if number == 2:
            board.store.wait(["failed"])
        state = {"load_state_dict": model.load_state_dict, "state_dict": model.state_dict}
        manager, _store = start_manager(number, board, group, init_sync=False, **state)
        wrapped = torchft.DistributedDataParallel(manager, model, bucket_cap_mb=0.001)
        stepper = torchft.Optimizer(manager, sgd(model))
        if number != 2:
            train(wrapped, stepper, [number], steps=1)
            lost = manager.errored().original_exception
            assert manager.current_step() == 0
            assert isinstance(lost, dist.DistError) or lost.rank == 1  # The store may be slow too.
            group.set_timeout(PATIENCE)
            board.store.set("failed", "")
        train(wrapped, stepper, [number], steps=1)
        assert_same(model, train(reference := mlp(), sgd(reference), [0, 2], steps=1))
        board.meet("done", number // 2, range(2))
        manager.shutdown()

    bodies = [functools.partial(member, number) for number in range(3)]
    bodies.append(functools.partial(lighthouse, tmp_path, replicas=2))
    run_processes([(body, {}) for body in bodies], killed=[1])


@on_workers(2)
def test_calls_aborts_and_time_outs(rank, tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = (board := Board(tmp_path)).meet("port", rank, range(2), str(store.port))[0]
    group, quorums = ProcessGroupPushmesh(PATIENCE), itertools.count()

    def configure():
        group.configure(f"127.0.0.1:{port}/{next(quorums)}", f"replica{rank}", 1 - rank, 2)
        assert (group.rank(), group.size(), group.errored()) == (1 - rank, 2, None)
        group.allreduce([total := torch.ones(3)], dist.ReduceOp.SUM).wait()
        group.broadcast_one(first := torch.tensor(rank), 0).wait()
        pieces = [torch.zeros(1) for _ in range(2)]
        group.allgather(
            [pieces], [torch.full((1,), float(rank))], dist.distributed_c10d.AllgatherOptions()
        ).wait()
        assert (total.tolist(), first, pieces) == ([2, 2, 2], 1, [1, 0])
        group.barrier().wait()

    with pytest.raises(Closed, match="no quorum"):
        group.barrier()
    configure()
    if rank == 0:
        group.set_timeout(timedelta(seconds=SHORT))
        with pytest.raises(Timeout):
            group.barrier().wait()
        group.set_timeout(PATIENCE)
        pending = group.barrier()
        group.abort()
        with pytest.raises(Cancelled):
            pending.wait()
        assert isinstance(group.errored(), Cancelled)
    board.meet("aborted", rank, range(2))
    configure()
    worker = group.parent.communicator.worker
    group.shutdown()
    with pytest.raises(Closed):
        worker.barrier()


def test_a_bad_time_out_is_refused():
    with pytest.raises(InvalidArgument, match="timedelta"):
        ProcessGroupPushmesh(60)
