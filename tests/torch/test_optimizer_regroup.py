"""After a regroup, training goes on as one process would on the new members' batches."""

import contextlib
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pushmesh
from free_ports import free_port
from pushmesh.torch import (
    CrossBarrier,
    DistributedOptimizer,
    Embedding,
    EmbeddingOptimizer,
    HookState,
    allreduce_hook,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
    default_worker,
)
from torch_jobs import DEADLINE, die, fork, run_processes
from torch_models import assert_same, mlp, sgd, square_loss

WRAPPERS = {
    "optimizer": lambda model, **how: DistributedOptimizer(
        sgd(model), model.named_parameters(), **how
    ),
    "cross barrier": lambda model, **how: CrossBarrier(model, sgd(model), **how),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def run_elastic(body, founders, newcomers=(), killed=(), servers=0, timeout=DEADLINE):
    """Runs `body(worker, is_newcomer)`. A newcomer is a rank, and an event that lets it start."""
    common = {"PUSHMESH_SCHEDULER": f"127.0.0.1:{free_port()}", "PUSHMESH_ELASTIC": 1}
    common |= {f"PUSHMESH_{name}TIMEOUT": DEADLINE for name in ("JOIN_", "PEER_")}
    common |= {"PUSHMESH_REJOIN_TIMEOUT": 0, "PUSHMESH_TIMEOUT": timeout}
    ranks = max([founders, *(rank + 1 for rank, _ in newcomers)])
    all_ready = fork.Barrier(founders)

    def schedule():
        size = {"workers": founders, "max_workers": ranks, "servers": servers}
        with pushmesh.Scheduler(**size) as scheduler, contextlib.suppress(pushmesh.PeerLost):
            scheduler.wait(DEADLINE)

    def serve():
        with pushmesh.Server() as server:
            assert not list(server)

    def work(event):
        assert event is None or event.wait(DEADLINE)
        worker = default_worker()
        if event is None:
            all_ready.wait(DEADLINE)
        body(worker, event is not None)

    workers = [*((rank, None) for rank in range(founders)), *newcomers]
    bodies = [(partial(work, event), common | {"PUSHMESH_RANK": rank}) for rank, event in workers]
    run_processes([*bodies, (schedule, common), *[(serve, common)] * servers], killed)


def take_step(model, optimizer, step, ranks, parts=1):
    """It zeroes the gradients last, so that whatever a failed step has left would count."""
    for part in range(parts):
        (sum(square_loss(model, step, rank, part) for rank in ranks) / len(ranks)).backward()
    optimizer.step()
    optimizer.zero_grad()


def reference(members_by_step, parts=1):
    model = mlp()
    optimizer = sgd(model)
    for step, ranks in enumerate(members_by_step):
        take_step(model, optimizer, step, ranks, parts)
    return model


def share_state(model, optimizer):
    broadcast_parameters(model)
    broadcast_optimizer_state(optimizer)


@each_wrapper
@pytest.mark.parametrize(("victim", "parts"), [(0, 1), (2, 2)])
def test_a_step_that_a_kill_has_broken_is_repeated_by_the_survivors(wrap, victim, parts):
    survivors = [rank for rank in range(3) if rank != victim]
    first_step_applied = fork.Barrier(3)

    def body(worker, _):
        model = mlp()
        optimizer = wrap(model, backward_passes_per_step=parts)
        take_step(model, optimizer, 0, [worker.rank], parts)
        optimizer.state_dict()
        first_step_applied.wait(DEADLINE)
        if worker.rank == victim:
            model[-1].bias.register_hook(lambda _: die())

        def finish_step():
            take_step(model, optimizer, 1, [worker.rank], parts)
            optimizer.synchronize()

        with pytest.raises(pushmesh.PeerLost) as lost:
            finish_step()
        assert lost.value.rank == victim
        worker.regroup()
        share_state(model, optimizer)
        for step in (1, 2):
            take_step(model, optimizer, step, [worker.rank], parts)
        assert_same(model, reference([range(3), survivors, survivors], parts))

    run_elastic(body, 3, killed=[victim])


@each_wrapper
@pytest.mark.parametrize("stage", ["accumulated", "half a pass", "whole pass"])
def test_a_regroup_discards_an_unfinished_step(wrap, stage):
    def fail(_):
        raise KeyError

    def body(worker, _):
        model = mlp()
        optimizer = wrap(model, backward_passes_per_step=2)
        square_loss(model, 7, worker.rank).backward()
        if stage == "whole pass":
            square_loss(model, 8, worker.rank).backward()
        elif stage == "half a pass" and worker.rank == 0:
            with model[0].weight.register_hook(fail), pytest.raises(KeyError):
                square_loss(model, 8, worker.rank).backward()
        worker.regroup()
        if stage == "whole pass":
            with pytest.raises(pushmesh.InvalidArgument, match="between backward"):
                optimizer.step()
        elif stage == "half a pass":
            model.zero_grad()
        take_step(model, optimizer, 0, [worker.rank], 2)
        assert_same(model, reference([range(2)], 2))

    run_elastic(body, 2)


def test_a_regroup_waits_for_the_last_step_of_a_cross_barrier():
    stepped = fork.Event()

    def body(worker, _):
        model = mlp()
        optimizer = CrossBarrier(model, sgd(model))
        for step in range(3):
            assert worker.rank == 0 or stepped.wait(DEADLINE)
            take_step(model, optimizer, step, [worker.rank])
            stepped.set()
            worker.regroup()
        assert_same(model, reference([range(2)] * 3))

    run_elastic(body, 2)


def test_updates_that_a_regroup_cuts_short_are_dropped_with_a_warning():
    def body(worker, _):
        model = mlp()
        optimizer = CrossBarrier(model, sgd(model))
        if worker.rank == 0:
            take_step(model, optimizer, 7, [0])
        worker.regroup()
        with warnings.catch_warnings(record=True, action="always") as warned:
            share_state(model, optimizer)
        assert [str(each.message)[:4] for each in warned] == ([] if worker.rank else ["6 of"])
        take_step(model, optimizer, 0, [worker.rank])
        assert_same(model, reference([range(2)]))

    run_elastic(body, 2)


@each_wrapper
def test_a_newcomer_with_rank_0_takes_the_state_of_the_members(wrap):
    vacant = fork.Event()

    def body(worker, is_newcomer):
        model = mlp(seed=is_newcomer)
        if not is_newcomer:
            # The newcomer has made neither of these, which have the same names.
            wrap(mlp()).close()
            wrap(model)
            optimizer = wrap(model)
            if worker.rank == 0:
                die()
            worker.regroup()
            vacant.set()
            take_step(model, optimizer, 0, [worker.rank])
        worker.regroup(min_workers=3)
        if is_newcomer:
            optimizer = wrap(model)
        share_state(model, optimizer)
        assert broadcast_object(worker.rank) == 1
        for step in (1, 2):
            take_step(model, optimizer, step, [worker.rank])
        assert_same(model, reference([[1, 2], range(3), range(3)]))

    run_elastic(body, 3, [(0, vacant)], killed=[0])


def test_two_models_with_the_same_names_stay_apart_on_a_newcomer():
    began = fork.Event()

    def body(worker, is_newcomer):
        models = [mlp(), mlp()]
        optimizers = [WRAPPERS["optimizer"](model) for model in models]
        if not is_newcomer:
            WRAPPERS["optimizer"](mlp()).close()
            began.set()
        worker.regroup(min_workers=2)
        # The backward pass reaches the models in another order on each worker.
        order = (0, 1) if is_newcomer else (1, 0)
        sum(square_loss(models[i], 0, worker.rank + 2 * i) for i in order).backward()
        for index, optimizer in enumerate(optimizers):
            optimizer.step()
            assert_same(models[index], reference([[2 * index, 2 * index + 1]]))

    run_elastic(body, 1, [(1, began)])


@each_wrapper
def test_names_do_not_depend_on_who_has_collected_a_dropped_model(wrap):
    def body(worker, _):
        model = mlp()
        take_step(model, wrap(model), 0, [worker.rank])
        earlier = weakref.ref(model[0].weight)
        kept, model = model if worker.rank else None, mlp()
        gc.collect()
        assert (earlier() is None) == (kept is None)
        optimizer = wrap(model)
        worker.regroup()
        take_step(model, optimizer, 0, [worker.rank])
        assert_same(model, reference([range(2)]))

    run_elastic(body, 2)


def test_workers_with_different_optimizers_do_not_mix_their_gradients():
    def body(worker, _):
        models = [mlp() for _ in range(2 + worker.rank)]
        optimizers = [WRAPPERS["optimizer"](model) for model in models]
        worker.regroup(timeout=DEADLINE)
        with pytest.raises(pushmesh.Timeout, match=f"open optimizer 2 of {len(optimizers)}"):
            square_loss(models[1], 0, worker.rank).backward()
        worker.barrier(timeout=DEADLINE)

    run_elastic(body, 2, timeout=0.2)


def test_a_root_that_is_no_member_is_refused():
    def body(worker, _):
        if worker.rank == 0:
            die()
        worker.regroup()
        with pytest.raises(pushmesh.InvalidArgument, match=r"root is 0, but the members are \[1\]"):
            broadcast_parameters(mlp(), 0)

    run_elastic(body, 2, killed=[0])


def test_the_ddp_hook_follows_the_members_or_raises():
    stepped, shrunk = fork.Barrier(3), fork.Event()

    def body(worker, is_newcomer):
        def wrapped():
            ddp = DistributedDataParallel(model)
            ddp.register_comm_hook(HookState(worker=worker), allreduce_hook)
            return ddp

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = mlp()
        optimizer, ddp = sgd(model), wrapped()
        if not is_newcomer:
            take_step(ddp, optimizer, 0, [worker.rank])
            stepped.wait(DEADLINE)
            if worker.rank == 2:
                model[-1].bias.register_hook(lambda _: die())
            with pytest.raises(RuntimeError, match="worker 2"):
                take_step(ddp, optimizer, 1, [worker.rank])
            worker.regroup()
            shrunk.set()
            optimizer.zero_grad()
            take_step(ddp, optimizer, 1, [worker.rank])
        worker.regroup(min_workers=3)
        broadcast_parameters(model, worker=worker)
        broadcast_optimizer_state(optimizer, worker=worker)
        with pytest.raises(RuntimeError, match="new DistributedDataParallel"):
            take_step(ddp, optimizer, 2, [worker.rank])
        del ddp
        ddp = wrapped()
        optimizer.zero_grad()
        for step in (2, 3):
            take_step(ddp, optimizer, step, [worker.rank])
        assert_same(model, reference([range(3), range(2), range(3), range(3)]))

    run_elastic(body, 3, [(2, shrunk)], killed=[2])


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_regroup_discards_the_gradients_of_a_synchronous_table(with_optimizer):
    def body(worker, _):
        table = worker.table("rows", 1, update="sgd", lr=1, consistency="sync", mean=True)
        layer = Embedding(table, auto_push=False)
        step = EmbeddingOptimizer(layer).step if with_optimizer else layer.push_gradients
        for repeat in range(2):
            layer(torch.tensor([2])).sum().backward()
            worker.regroup()
            if not repeat:
                with pytest.raises(pushmesh.InvalidArgument, match="between backward"):
                    step()
        layer(torch.tensor([worker.rank])).sum().backward()
        step()
        assert torch.from_dlpack(table.pull(range(3))).flatten().tolist() == [-0.5, -0.5, 0]

    run_elastic(body, 2, servers=1)


def test_a_synchronous_table_is_trained_by_the_members_of_each_step():
    stepped, shrunk = fork.Barrier(3), fork.Event()

    def body(worker, is_newcomer):
        def take_table_step():
            layer(torch.tensor([worker.rank])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        table = worker.table("rows", 1, update="sgd", lr=6, consistency="sync", mean=True)
        layer = Embedding(table)
        optimizer = EmbeddingOptimizer(layer)
        if not is_newcomer:
            take_table_step()
            stepped.wait(DEADLINE)
            if worker.rank == 0:
                die()
            with pytest.raises(pushmesh.PeerLost):
                take_table_step()
            worker.regroup()
            shrunk.set()
            take_table_step()
        worker.regroup(min_workers=3)
        take_table_step()
        assert torch.from_dlpack(table.pull(range(3))).flatten().tolist() == [-4, -7, -7]

    run_elastic(body, 3, [(0, shrunk)], killed=[0], servers=1)
