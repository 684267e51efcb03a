"""Groups that change their members."""

import contextlib
import gc
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from pushmesh import Cancelled, Closed, InvalidArgument, Mismatch, PeerLost, Timeout
from pushmesh.torch import (
    ProcessGroupPushmesh,
    ReconfigureOptions,
    _bootstrap,
    _flight_recorder,
    _meeting,
    allreduce_hook,
    default_worker,
)
from torch_jobs import DEADLINE, ROOT, die, run_command, run_job
from torch_models import adam, mlp, square_loss, train
from torch_reconfiguring import (
    SHORT,
    Board,
    assert_mean_gradients,
    assert_members,
    reconfigure,
    reconfiguring,
    start_alone,
)

RECONFIGURATIONS = int(os.environ.get("PUSHMESH_RECONFIGURATIONS", 40))


def every_kind_of_ddp():
    """Returns each model with the tolerance of its gradients."""
    forms = [{}, {"bucket_cap_mb": 0.001}, {"gradient_as_bucket_view": True}]
    forms += [{"find_unused_parameters": True}, {"static_graph": True}, {}, {}]
    *plain, hooked, halved = [DistributedDataParallel(mlp(), **form) for form in forms]
    hooked.register_comm_hook(None, allreduce_hook)
    halved.register_comm_hook(None, fp16_compress_hook)
    return [*((model, 1e-12) for model in (*plain, hooked)), (halved, 2e-3)]


@pytest.mark.parametrize(("victim", "updating"), [(0, False), (2, True), (3, False)])
def test_ddp_goes_on_without_a_killed_rank(victim, updating, tmp_path):
    def member(rank):
        dist.init_process_group("pushmesh")  # Rank 0 has the store, and the scheduler.
        handles = (board := Board(tmp_path)).handles(rank, 4)
        models, everyone = every_kind_of_ddp(), [0, 1, 2, 3]
        for model, tolerance in models * 2:
            assert_mean_gradients(model, rank, everyone, tolerance)
        losses = [square_loss(model, 0, rank) for model, _ in models]
        board.meet("ready", rank, everyone)
        if rank == victim:
            die()
        for loss in losses:
            with pytest.raises(PeerLost) as lost:
                loss.backward()
            assert (lost.value.role, lost.value.rank) == ("worker", victim)

        everyone.remove(victim)
        reconfigure(1, [handles[each] for each in everyone])
        assert_members(rank, everyone)
        for model, tolerance in models:
            if updating:
                model._update_process_group(dist.group.WORLD)
            for _ in range(3):
                assert_mean_gradients(model, rank, everyone, tolerance)
        dist.destroy_process_group()

    run_job(member, 4, killed=[victim], PUSHMESH_INTERFACE="lo")


@reconfiguring(3, "pushmesh", killed=[0])
def test_a_loss_is_named_by_its_present_rank(rank, tmp_path):
    handles = (board := Board(tmp_path)).handles(rank, 3)
    reconfigure(1, handles[::-1])
    model = DistributedDataParallel(mlp())
    loss = square_loss(model, 0, rank)
    board.meet("ready", rank, range(3))
    if rank == 0:
        die()
    with pytest.raises(PeerLost) as lost:
        loss.backward()
    assert (lost.value.role, lost.value.rank) == ("worker", 2)


@reconfiguring(2, "pushmesh", killed=[1])
def test_a_hook_may_deal_with_a_loss_itself(rank, tmp_path):
    def forgiving(_, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda _: bucket.buffer())

    (model := DistributedDataParallel(mlp())).register_comm_hook(None, forgiving)
    Board(tmp_path).meet("ready", rank, range(2))
    if rank == 1:
        die()
    square_loss(model, 0, rank).backward()
    assert all(each.grad.any() for each in model.parameters())


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
@reconfiguring(3)
def test_a_newcomer_whose_buckets_have_another_order(rank, order, tmp_path):
    if rank == 2:
        start_alone()
    else:
        dist.init_process_group("pushmesh", world_size=2)
    model = DistributedDataParallel(mlp())
    for _ in range(0 if rank == 2 else 2):
        assert_mean_gradients(model, rank, [0, 1])
    handles = Board(tmp_path).handles(rank, 3)
    reconfigure(1, [handles[each] for each in order])
    assert_members(rank, order)
    for each in (model, DistributedDataParallel(mlp())):
        for _ in range(3):
            assert_mean_gradients(each, rank, order)
    assert (default_worker().rank, default_worker().num_workers) == (order.index(rank), 3)
    dist.destroy_process_group()


@reconfiguring(4)
def test_two_jobs_merge_and_part(rank, tmp_path):
    store = f"file://{tmp_path}/store{rank // 2}"
    dist.init_process_group("pushmesh", store, rank=rank % 2, world_size=2)
    model = DistributedDataParallel(mlp())
    for _ in range(2):
        assert_mean_gradients(model, rank, [0, 1] if rank < 2 else [2, 3])
    handles = (board := Board(tmp_path)).handles(rank, 4)
    board.meet("trained", rank, range(4))
    reconfigure(1, set(handles))
    assert_mean_gradients(model, rank, range(4))
    ranks = board.meet("rank", rank, range(4), str(dist.get_rank()))
    assert sorted(ranks) == ["0", "1", "2", "3"]
    reconfigure(2, handles[rank % 2 :: 2])
    assert_mean_gradients(model, rank, [1, 3] if rank % 2 else [0, 2])
    dist.destroy_process_group()


@reconfiguring(2, "pushmesh")
def test_after_an_abort_and_after_a_time_out(rank, tmp_path):
    handles, group = (board := Board(tmp_path)).handles(rank, 2), dist.group.WORLD
    model = DistributedDataParallel(mlp())
    if rank == 0:
        pending = dist.all_reduce(torch.ones(1), async_op=True)
        group.abort()
        with pytest.raises(Cancelled):
            pending.wait()
        for call in (dist.barrier, default_worker):
            with pytest.raises(Closed):
                call()
    board.meet("aborted", rank, range(2))
    reconfigure(1, handles)
    assert_mean_gradients(model, rank, [0, 1])

    loss = square_loss(model, 0, rank)
    if rank == 0:
        group.set_timeout(timedelta(seconds=SHORT))
        with pytest.raises(Timeout):
            loss.backward()
        group.set_timeout(timedelta(seconds=DEADLINE))
    board.meet("timed out", rank, range(2))
    reconfigure(2, handles)
    assert_mean_gradients(model, rank, [0, 1])


@reconfiguring(3, "pushmesh", killed=[0], PUSHMESH_CANCEL_TIMEOUT=SHORT)
def test_a_frozen_rank_is_left_behind(rank, tmp_path):
    handles = (board := Board(tmp_path)).handles(rank, 3)
    frozen = int(board.meet("pid", rank, range(3), str(os.getpid()))[0])
    if rank == 0:
        os.kill(frozen, signal.SIGSTOP)
    dist.group.WORLD.set_timeout(timedelta(seconds=SHORT))
    with pytest.raises(Timeout):
        dist.all_reduce(torch.ones(100_000))
    dist.group.WORLD.set_timeout(timedelta(seconds=DEADLINE))
    board.meet("timed out", rank, [1, 2])
    reconfigure(1, handles[1:])
    assert_members(rank, [1, 2])
    if rank == 1:
        os.kill(frozen, signal.SIGKILL)


@reconfiguring(3, "pushmesh", killed=[1])
def test_a_loss_in_the_first_pass_of_a_static_graph(rank, tmp_path):
    """Afterwards, a parameter that no pass uses would raise the old PeerLost in every step."""
    handles, modules = (board := Board(tmp_path)).handles(rank, 3), [mlp(), mlp()]
    modules[1].unused = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
    whole, partial = (DistributedDataParallel(each, static_graph=True) for each in modules)
    losses = [square_loss(model, 0, rank) for model in (whole, partial)]
    board.meet("ready", rank, range(3))
    if rank == 1:
        die()
    for loss in losses:
        with pytest.raises(PeerLost):
            loss.backward()
    reconfigure(1, handles[::2])
    assert_mean_gradients(whole, rank, [0, 2])
    with pytest.raises(Mismatch, match="new DistributedDataParallel"):
        square_loss(partial, 0, rank).backward()
    partial = DistributedDataParallel(modules[1], static_graph=True)
    expected = train(reference := mlp(), adam(reference), [0, 2], steps=3)
    train(partial, adam(partial), [rank], steps=3)
    torch.testing.assert_close(modules[1][0].weight, expected[0].weight)


@pytest.mark.parametrize("hook", [None, allreduce_hook])
@reconfiguring(1, "pushmesh")
def test_a_forward_pass_from_before_is_refused(rank, hook, tmp_path):
    model = DistributedDataParallel(mlp())
    if hook:
        model.register_comm_hook(None, hook)
    loss = square_loss(model, 0, rank)
    reconfigure(1, Board(tmp_path).handles(rank, 1))
    with pytest.raises(InvalidArgument, match="forward pass ran before"):
        loss.backward()
    assert_mean_gradients(model, rank, [0])


@pytest.mark.parametrize("victim", [0, 2])
def test_a_member_dies_before_it_reconfigures(victim, tmp_path):
    def member(rank):
        start_alone()
        handles = Board(tmp_path).handles(rank, 3)
        if rank == victim:
            die()
        with pytest.raises(PeerLost, match="is gone") as lost:
            reconfigure(1, handles)
        assert (lost.value.role, lost.value.rank) == ("worker", victim)
        with pytest.raises(Closed, match="until it has been reconfigured"):
            dist.barrier()
        del handles[victim]
        reconfigure(2, handles)
        assert_members(rank, [each for each in range(3) if each != victim])

    run_job(member, 3, killed=[victim], PUSHMESH_INTERFACE="lo")


@reconfiguring(2, "pushmesh")
def test_reconfigurations_that_fail_can_be_tried_again(rank, tmp_path):
    handles, group = (board := Board(tmp_path)).handles(rank, 2), dist.group.WORLD
    with pytest.raises(PeerLost, match="did not call reconfigure") as lost:
        reconfigure(1 + rank, handles, seconds=SHORT)
    assert lost.value.rank == 1 - rank

    other = ProcessGroupPushmesh(dist.HashStore(), 0, 1)
    with pytest.raises(Mismatch, match="different handles"):
        reconfigure(3, [*handles, other.get_reconfigure_handle()] if rank else handles)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reconfigure, 4 + rank, handles)
        while not waiting.done():
            group.abort()
            threading.Event().wait(0.01)
        assert isinstance(waiting.exception(), Cancelled)
    board.meet("aborted", rank, range(2))
    reconfigure(6, handles)
    assert_members(rank, [0, 1])


@reconfiguring(1)
def test_bad_arguments_change_nothing(rank):
    group, other = (ProcessGroupPushmesh(dist.HashStore(), 0, 1) for _ in range(2))
    own = group.get_reconfigure_handle()
    reconfigure(1, [own], group)
    for arguments, reason in [
        ((1, [own]), "has been used"),
        (("2", [own]), "uuid must be an integer"),
        ((2, own), "a list or a set"),
        ((2, []), "own"),
        ((2, [other.get_reconfigure_handle()]), "own"),
        ((2, [own, own]), "twice"),
        ((2, [own, "gloo:0:1:localhost:1"]), "get_reconfigure_handle"),
        ((2, [own[:-9]]), "get_reconfigure_handle"),
        ((2, [own.encode()]), "get_reconfigure_handle"),
        ((2, [own], 5), "timedelta"),
    ]:
        with pytest.raises(InvalidArgument, match=reason):
            group.reconfigure(ReconfigureOptions(*arguments))
        dist.all_reduce(torch.ones(1), group=group)
    group.shutdown()
    with pytest.raises(Closed, match="destroyed"):
        reconfigure(2, [own], group)


@reconfiguring(3)
def test_subgroups_are_made_anew(rank, tmp_path):
    if rank == 2:
        start_alone()
    else:
        dist.init_process_group("pushmesh", world_size=2)
    old = [dist.new_group() for _ in range(1 if rank == 2 else 3)]
    reconfigure(1, Board(tmp_path).handles(rank, 3))
    with pytest.raises(Closed, match="make a new one"):
        dist.barrier(old[0])
    for ranks in ([1, 2], [0, 2], [1, 2]):
        group = dist.new_group(ranks)
        if rank in ranks:
            assert_members(rank, ranks, group)
    dist.destroy_process_group()


@reconfiguring(3, "pushmesh")
def test_a_subgroup_changes_on_its_own(rank, tmp_path):
    handles = Board(tmp_path).handles(rank, 3, group := dist.new_group())
    if rank != 1:
        reconfigure(1, [handles[2], handles[0]], group)
        assert_members(rank, [2, 0], group)
        dist.broadcast(value := torch.tensor(rank), src=2, group=group)
        assert value == 2
    assert_members(rank, [0, 1, 2])


@reconfiguring(2, "pushmesh", servers=1)
def test_a_job_with_servers_is_left(rank, tmp_path):
    (model := DistributedDataParallel(mlp())).register_comm_hook(None, allreduce_hook)
    reconfigure(1, Board(tmp_path).handles(rank, 2))
    assert_mean_gradients(model, rank, [0, 1])
    assert default_worker().num_servers == 0


@reconfiguring(2, "pushmesh")
def test_shards_are_refused_once_their_rank_has_changed(rank, tmp_path):
    def sharded():
        mesh = init_device_mesh("cpu", (2,))
        return fully_shard(mlp(), mesh=mesh), distribute_tensor(torch.arange(4), mesh, [Shard(0)])

    def check(model, tensor):
        assert (tensor + 1).full_tensor().tolist() == [1, 2, 3, 4]
        train(model, adam(model), [rank], steps=2)
        whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
        expected = train(reference := mlp(), adam(reference), [0, 1], steps=2).state_dict()
        torch.testing.assert_close(whole, expected)

    handles = Board(tmp_path).handles(rank, 2)
    model, tensor = sharded()
    dist.barrier()
    reconfigure(1, handles)
    check(model, tensor)
    dist.barrier()
    reconfigure(2, handles[::-1])
    with pytest.raises(Closed, match="sharded before"):
        square_loss(model, 0, rank)
    with pytest.raises(RuntimeError, match="since this DeviceMesh was made"):
        tensor.full_tensor()
    check(*sharded())


@reconfiguring(2)
def test_a_compiled_backward_pass_divides_by_the_new_size(rank, tmp_path):
    start_alone()
    torch._dynamo.config.optimize_ddp = "python_reducer"
    model = DistributedDataParallel(mlp())
    handles, compiler = Board(tmp_path).handles(rank, 2), torch.compile(backend="eager")
    for uuid, members in enumerate([[rank], [0, 1]]):
        reconfigure(uuid, [handles[each] for each in members])
        with torch._dynamo.compiled_autograd._enable(compiler):
            assert_mean_gradients(model, rank, members)


@reconfiguring(2, "pushmesh")
def test_nobody_dials_for_the_scheduler_of_a_rank_0_that_has_left(rank, tmp_path):
    """Members that do are slow to hang up, which holds up rank 0's reconfiguration."""

    def dials():
        with contextlib.suppress(OSError):  # A thread may end meanwhile.
            names = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
            return "pushmesh-member\n" in names
        return True

    assert dials()
    (board := Board(tmp_path)).meet("ready", rank, range(2))
    if rank == 0:
        dist.group.WORLD.abort()
    while dials():  # The job has a deadline.
        threading.Event().wait(0.01)
    board.meet("done", rank, range(2))


@reconfiguring(2, "pushmesh")
def test_a_member_that_stalls_after_asking_still_gets_the_answer(rank, tmp_path):
    notifying, first_worker = _bootstrap._notifying, _meeting.first_worker

    @contextlib.contextmanager
    def ask_and_stall(*question):
        with notifying(*question) as ops:
            ops[0].wait()
            os.kill(late, signal.SIGSTOP)
            yield ops

    def resume_and_join(*job):
        os.kill(late, signal.SIGCONT)
        return first_worker(*job)

    handles = (board := Board(tmp_path)).handles(rank, 2)
    late = int(board.meet("pid", rank, range(2), str(os.getpid()))[1])
    if rank == 1:
        _bootstrap._notifying = ask_and_stall
    else:
        _meeting.first_worker = resume_and_join
        while ") T " not in Path(f"/proc/{late}/stat").read_text():  # The job has a deadline.
            threading.Event().wait(0.01)
    reconfigure(0, handles, seconds=DEADLINE / 4)
    assert_members(rank, [0, 1])


def test_members_on_two_hosts():
    netlab, tests = ROOT / "tests/bench/netlab.sh", Path(__file__).parent
    program = (sys.executable, tests / "torch_reconfiguring.py")
    run_command(netlab, 2, "none", *program, PYTHONPATH=str(ROOT / "tests/support"))


def holdings():
    _flight_recorder._entries.clear()  # It is bounded, but far from full.
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "tens of objects": len(gc.get_objects()) // 10,
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": sum(line.split()[1].endswith("s") for line in maps),
    }


@reconfiguring(2, "pushmesh")
def test_nothing_is_left_behind(rank, tmp_path):
    handles, model = Board(tmp_path).handles(rank, 2), DistributedDataParallel(mlp())
    workers, counts = weakref.WeakSet(), []
    for uuid in range(RECONFIGURATIONS + 1):
        reconfigure(uuid, handles[:: 1 if uuid % 2 else -1])
        assert_mean_gradients(model, rank, [0, 1])
        workers.add(default_worker())
        loss = square_loss(model, 0, rank)
        if uuid % 3 == 0 and rank == 0:
            with pytest.raises(PeerLost):
                loss.backward()  # The other has left for the next.
        if uuid in (4, RECONFIGURATIONS):
            reconfigure(-uuid, [handles[rank]])
            counts.append(holdings())
    # The other member's last connection may not have been seen to close yet.
    assert all(counts[1][kind] <= count + 2 for kind, count in counts[0].items()), counts
    assert not workers
