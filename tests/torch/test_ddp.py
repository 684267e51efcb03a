"""DistributedDataParallel and its relatives, on the backend and through the hook."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from pushmesh import PeerLost
from pushmesh.torch import HookState, allreduce_hook, default_worker
from torch_jobs import die, on_workers
from torch_models import Branches, adam, assert_same, branch_loss, mlp, sgd, square_loss, train
from torch_reconfiguring import Board

ROUTES = pytest.mark.parametrize("backend", ["pushmesh", "gloo"], ids=["backend", "hook"])


def parallel(model, **keywords):
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.001, **keywords)
    if dist.get_backend() == "gloo":
        wrapped.register_comm_hook(None, allreduce_hook)
    return wrapped


def single(make, workers, **how):
    return train(model := make(), sgd(model), range(workers), **how)


@ROUTES
@on_workers(3)
def test_same_parameters_as_one_process(rank, backend):
    def dense_loss(model, step, rank, part):
        return branch_loss(model, 0, 0) if rank else branch_loss(model, 1, 0)

    def sparse_loss(model, step, rank, part):
        return model(torch.tensor([step, rank])).square().mean()

    def dense():
        del (model := Branches()).table
        return model

    dist.init_process_group(backend)
    for keywords in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        train(parallel(model := mlp(rank), **keywords), sgd(model), [rank])
        assert_same(model, single(mlp, 3))
    train(parallel(model := dense(), find_unused_parameters=True), sgd(model), [rank], dense_loss)
    assert_same(model, single(dense, 3, loss=dense_loss))
    train(parallel(model := Branches().table), sgd(model), [rank], sparse_loss)
    assert_same(model, single(lambda: Branches().table, 3, loss=sparse_loss))
    dist.destroy_process_group()


@on_workers(3, "pushmesh")
def test_joining_divides_as_on_gloo(rank):
    def gradients(group, by_initial_size):
        model, seen = DistributedDataParallel(mlp(), process_group=group), []
        with model.join(divide_by_initial_world_size=by_initial_size):
            for step in range(1 + rank):
                model.zero_grad()
                square_loss(model, step, rank).backward()
                seen.append([each.grad.clone() for each in model.parameters()])
        return seen

    gloo = dist.new_group(backend="gloo")
    for by_initial_size in (False, True):
        assert_close(gradients(None, by_initial_size), gradients(gloo, by_initial_size))


@on_workers(2, "pushmesh")
def test_the_built_in_hooks(rank):
    def gradients(group, kind):
        model = DistributedDataParallel(mlp(), process_group=group)
        model._register_builtin_comm_hook(kind)
        square_loss(model, 0, rank).backward()
        return [each.grad for each in model.parameters()]

    gloo = dist.new_group(backend="gloo")
    for kind in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
        assert_close(gradients(None, kind), gradients(gloo, kind))


@on_workers(2, "pushmesh")
def test_uneven_inputs_and_a_hook_of_torch(rank):
    def loss(model, step, rank, part):
        return square_loss(model, step, rank) * (rank == 1 or step < 2)

    wrapped = parallel(model := mlp())
    with wrapped.join():
        train(wrapped, sgd(model), [rank], steps=2 + rank)
    assert_same(model, single(mlp, 2, loss=loss, steps=3))

    (wrapped := parallel(model := mlp())).register_comm_hook(None, fp16_compress_hook)
    train(wrapped, sgd(model), [rank])
    assert_same(model, single(mlp, 2), 1e-3)


@on_workers(2, "pushmesh")
def test_hook_that_waits_in_a_callback(rank):
    def in_two_halves(_, bucket):
        first, second = bucket.buffer().div_(2).chunk(2)

        def rest(_):
            dist.all_reduce(second, async_op=True).get_future().wait()
            return bucket.buffer()

        return dist.all_reduce(first, async_op=True).get_future().then(rest)

    (wrapped := DistributedDataParallel(model := mlp())).register_comm_hook(None, in_two_halves)
    train(wrapped, sgd(model), [rank], steps=20)
    assert_same(model, single(mlp, 2, steps=20))


@on_workers(2, "pushmesh")
def test_fully_sharded(rank):
    fully_shard(model := mlp(), mesh=init_device_mesh("cpu", (2,)))
    train(model, adam(model), [rank])
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    reference = mlp()
    torch.testing.assert_close(whole, train(reference, adam(reference), [0, 1]).state_dict())


@ROUTES
@on_workers(2, servers=2)
def test_servers(rank, backend):
    dist.init_process_group(backend)
    model = torch.nn.Linear(100_000, 1, bias=False)
    wrapped = DistributedDataParallel(model)
    if backend == "gloo":
        wrapped.register_comm_hook(HookState(compression="bfloat16"), allreduce_hook)
    wrapped(torch.full((100_000,), 0.1)).backward()
    expected = torch.tensor(0.1).to(torch.bfloat16 if backend == "gloo" else torch.float32)
    assert model.weight.grad.unique().item() == expected.item()
    assert default_worker().num_servers == 2
    default_worker().close()


@on_workers(2, "pushmesh", servers=2, killed=[2, 3])
def test_the_servers_do_the_adding(rank):
    wrapped = DistributedDataParallel(torch.nn.Linear(100_000, 1))
    dist.barrier()
    kills = [default_worker().push_pull_async(server=server) for server in (0, 1) if rank == 0]
    with pytest.raises(RuntimeError, match="server"):  # noqa: PT012
        for _ in range(10_000):
            wrapped(torch.ones(100_000)).backward()
    for kill in kills:  # Closing would withdraw a request that its server has yet to take.
        with pytest.raises(PeerLost):
            kill.wait()


@ROUTES
@on_workers(3, killed=[1])
def test_peer_killed_in_the_backward_pass(rank, backend, tmp_path):
    dist.init_process_group(backend)
    wrapped = parallel(model := mlp())
    train(wrapped, sgd(model), [rank], steps=2)
    loss = square_loss(wrapped, 2, rank)
    Board(tmp_path).meet("ready", rank, range(3))  # The death could fail another's barrier.
    if rank == 1:
        model[0].weight.register_hook(lambda _: die())
    with pytest.raises(PeerLost, match="worker 1") as lost:
        loss.backward()
    assert (lost.value.role, lost.value.rank) == ("worker", 1)
