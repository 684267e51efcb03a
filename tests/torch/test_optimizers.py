"""What holds for both DistributedOptimizer and CrossBarrier."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pushmesh
from pushmesh.torch import (
    CrossBarrier,
    DistributedOptimizer,
    allgather_object,
    broadcast_parameters,
    default_worker,
)
from torch_jobs import die, on_workers
from torch_models import (
    Branches,
    adam,
    assert_same,
    batch,
    branch_loss,
    check,
    mlp,
    sgd,
    square_loss,
    train,
)
from torch_reconfiguring import Board


def distributed(model, optimizer, **keywords):
    return DistributedOptimizer(optimizer, model.named_parameters(), **keywords)


pytestmark = pytest.mark.parametrize("wrap", [distributed, CrossBarrier])


@on_workers(3)
def test_same_parameters_as_one_process(rank, wrap):
    for optimize in (sgd, adam, lambda model: torch.optim.RMSprop(model.parameters())):
        check(wrap, rank, 3, optimize=optimize)
    check(partial(wrap, op="Sum", postscale=1 / 3), rank, 3)
    check(partial(wrap, prescale=0.25, postscale=4), rank, 3)


@on_workers(3)
def test_unused_and_sparse_parameters(rank, wrap):
    model = check(wrap, rank, 3, Branches, loss=branch_loss, steps=9)
    assert_same(model.heads[2], Branches().heads[2], 0)
    check(partial(wrap, sparse_as_dense=True), rank, 3, Branches, loss=branch_loss, steps=9)
    twice = partial(wrap, backward_passes_per_step=2)
    check(twice, rank, 3, Branches, loss=branch_loss, steps=9, parts=2)


def _ramp(*shape, dtype=torch.float64):
    return torch.linspace(0.1, 0.9, torch.Size(shape).numel()).to(dtype).view(shape)


# Parameters, and what they make of six numbers.
ODD_GRADIENTS = {
    "conjugated": (lambda: [_ramp(6) * (1 + 2j)], lambda x, p: (p.conj() * (x + 1j)).real),
    "negated": (lambda: [_ramp(1)], lambda x, p: (torch.complex(x[:1], p).conj() * 1j).real + x),
    "without memory": (lambda: [_ramp(6)], lambda x, p: p.sgn() * x),
    "transposed": (lambda: [_ramp(6, 2).t()], lambda x, p: p @ x),
    "empty": (lambda: [_ramp(0, 6)], lambda x, p: p @ x),
    "shared by two": (lambda: [_ramp(6), _ramp(6)], lambda x, p, q: p[None] + q[None] + x),
    "still being read": (lambda: [_ramp(1, 6), _ramp(6)], lambda x, p, q: p * x + q[None]),
    "of another dtype": (lambda: [_ramp(6, dtype=torch.float32)], lambda x, p: p.double() * x),
    "sparse and complex": (
        lambda: [_ramp(6) * (1 + 2j)],
        lambda x, p: (p.gather(0, x.argsort()[:2], sparse_grad=True).conj() * (x[0] + 1j)).real,
    ),
    "COO": (lambda: [_ramp(3, 6).triu().to_sparse()], lambda x, p: torch.sparse.mm(p, x[:, None])),
    "CSR": (lambda: [_ramp(3, 6).triu().to_sparse_csr()], lambda x, p: p.to_dense() @ x),
}


@on_workers(2)
def test_whatever_autograd_produces(rank, wrap):
    def run(wrap, ranks, case):
        make, output = ODD_GRADIENTS[case]
        model = nn.ParameterList(make())
        if case == "of another dtype":
            model[0].grad_dtype = torch.float64

        def loss(model, step, rank, part):
            if (step, rank) == (1, 0):  # This worker stands in for the other's gradient.
                return torch.zeros((), requires_grad=True)
            return output(batch(step, rank)[0], *model).square().sum()

        optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=0.05))
        return train(model, optimizer, ranks, loss, steps=3).state_dict()

    for case in ODD_GRADIENTS:
        expected = run(lambda _, plain: plain, [0, 1], case)
        for as_dense in (False, True):
            actual = run(partial(wrap, sparse_as_dense=as_dense), [rank], case)
            torch.testing.assert_close(actual, expected, msg=lambda text, at=case: f"{at}: {text}")

    model = nn.ParameterList([_ramp(2, 3), _ramp(2, 3).to_sparse_csr()])
    optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=1))
    model[0].grad = torch.tensor(rank + 0.5).double().expand(2, 3)
    optimizer.step()
    optimizer.zero_grad()
    # A dense gradient, which torch's optimizers cannot add to a sparse parameter.
    (model[1] @ torch.full((3, 1), rank + 0.5).double()).sum().backward()
    optimizer.step()
    torch.testing.assert_close([each.to_dense() for each in model], [_ramp(2, 3) - 1] * 2)


@on_workers(2)
def test_sparse_adam_gets_sparse_gradients_that_travelled_as_dense_ones(rank, wrap):
    def loss(model, step, rank, part):
        return model(torch.tensor([step, rank])).square().sum()

    def make():
        return Branches().table

    def optimize(model):
        return torch.optim.SparseAdam(model.parameters())

    check(partial(wrap, sparse_as_dense=True), rank, 2, make, optimize, loss=loss)


@on_workers(2)
def test_lazy_modules(rank, wrap):
    def lazy():
        return nn.LazyLinear(3, dtype=torch.float64)

    def make():
        torch.manual_seed(0)
        layers = nn.LazyConv1d(5, 1), nn.LazyInstanceNorm1d(track_running_stats=False), lazy()
        return nn.Sequential(nn.Unflatten(0, (1, 5)), *layers).double()

    def run(wrap, ranks):
        model = make()
        return train(model, wrap(model, adam(model)), ranks)

    assert_same(run(wrap, [rank]), run(lambda _, plain: plain, [0, 1]), 1e-8)

    # Each worker draws its own values. Worker 0 first meets the second layer in its second step,
    # the third is frozen, and the last is never used.
    torch.manual_seed(rank)
    models = nn.ModuleList(lazy() for _ in range(4))
    for parameter in models[2].parameters():
        parameter.requires_grad = False
    optimizer = wrap(models, sgd(models))
    broadcast_parameters(models)

    def loss(models, step, rank, part):
        return square_loss(models[(step + rank) % 2], step, rank) + square_loss(models[2], 0, 0)

    train(models, optimizer, [rank], loss, steps=3)
    first, second = allgather_object(models[:3].state_dict())
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert models[3].has_uninitialized_params()


@on_workers(2)
def test_accumulation(rank, wrap):
    for passes in (3, 5):  # The last step of an epoch may have fewer passes than it should.
        summing = partial(wrap, backward_passes_per_step=passes, op="sum", prescale=0.5)
        check(summing, rank, 2, parts=3)

    model, reference = mlp(), mlp()
    optimizer = wrap(model, sgd(model), op="sum", postscale=0.5)
    for step in range(3):
        with optimizer.no_sync():
            square_loss(model, step, rank, 0).backward()
        square_loss(model, step, rank, 1).backward()
        optimizer.step()
        model.zero_grad()
    assert_same(model, train(reference, sgd(reference), [0, 1], steps=3, parts=2))

    square_loss(model, 0, rank).backward()
    with pytest.raises(pushmesh.InvalidArgument, match="backward_passes_per_step"):
        square_loss(model, 0, rank).backward()


@pytest.mark.parametrize("reentrant", [False, True])
@on_workers(2)
def test_checkpoints(rank, wrap, reentrant):
    def loss(model, step, rank, part):
        x = batch(step, rank, part).requires_grad_()
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x.square().mean()

    summing = partial(wrap, backward_passes_per_step=2, op="sum", postscale=0.5)
    check(summing, rank, 2, loss=loss, parts=2)


@on_workers(2)
def test_channels_last(rank, wrap):
    def make():
        torch.manual_seed(0)
        return nn.Conv2d(2, 4, 2).double().to(memory_format=torch.channels_last)

    def loss(model, step, rank, part):
        return model(batch(step, rank).view(1, 2, 3, 5)).square().mean()

    check(wrap, rank, 2, make, loss=loss)


@pytest.mark.parametrize("on_wrapper", [False, True])
@on_workers(2)
def test_schedule(rank, wrap, on_wrapper):
    warnings.simplefilter("error")

    def run(wrap, ranks):
        model = mlp()
        groups = [{"params": model[0].parameters()}, {"params": model[2:].parameters()}]
        plain = torch.optim.Adam(groups, lr=torch.tensor(0.01, dtype=torch.float64))
        optimizer = wrap(model, plain)
        scheduled = optimizer if on_wrapper else plain
        schedule = torch.optim.lr_scheduler.OneCycleLR(scheduled, [0.1, 0.01], total_steps=7)
        return train(model, optimizer, ranks, after=lambda _: schedule.step())

    assert_same(run(wrap, [rank]), run(lambda _, plain: plain, [0, 1]))


@on_workers(2)
def test_thawed_added_and_wrapped_again(rank, wrap):
    def run(wrap, ranks):
        model = mlp()
        model[2].requires_grad_(False)
        optimizer = wrap(model, sgd(model[2:]))
        train(model, optimizer, ranks, steps=2)
        model[2].requires_grad_(True)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        train(model, optimizer, ranks, steps=2)
        return train(model, wrap(model, adam(model)), ranks, steps=2)

    summing = partial(wrap, op="sum", prescale=0.5)
    assert_same(run(summing, [rank]), run(lambda _, plain: plain, [0, 1]))


@on_workers(2)
def test_dropped_gradients_and_a_worker_without_data(rank, wrap):
    model, reference = mlp(), mlp()
    optimizer, plain = wrap(model, sgd(model)), sgd(reference)
    square_loss(model, 7, rank).backward()
    optimizer.zero_grad()
    if rank == 1:
        square_loss(model, 0, 1).backward()
    optimizer.step()
    (square_loss(reference, 0, 1) / 2).backward()
    plain.step()
    assert_same(model, reference)


@on_workers(2)
def test_a_worker_joins_when_it_runs_out_of_data(rank, wrap):
    def loss(model, step, rank, part):
        return square_loss(model, step, rank) * (rank == 1 or step < 2)

    model, reference = mlp(), mlp()
    train(model, wrap(model, sgd(model)), [rank], steps=2 + 2 * rank)
    broadcast_parameters(model, root=default_worker().join())
    assert_same(model, train(reference, sgd(reference), [0, 1], loss, steps=4))


@on_workers(3)
def test_group(rank, wrap):
    worker = default_worker()
    if rank > 0:
        check(partial(wrap, worker=worker, group=worker.group([1, 2])), rank - 1, 2)
    check(wrap, rank, 3)


@on_workers(2, servers=2)
def test_compression_through_servers(rank, wrap):
    class Half:
        compress = staticmethod(lambda tensor: (tensor.half(), tensor.dtype))
        decompress = staticmethod(lambda tensor, dtype: tensor.to(dtype))

    def step(compression):
        model = nn.Linear(100_000, 1, bias=False)
        nn.init.zeros_(model.weight)
        plain = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = wrap(model, plain, compression=compression)
        model(torch.full((100_000,), -0.1)).backward()
        optimizer.step()
        return model.weight.unique().item()

    tenth = torch.tensor(0.1)
    assert step(None) == tenth.item()
    assert step(" FP16 ") == step(Half) == tenth.half().item()
    assert step(torch.bfloat16) == tenth.bfloat16().item()
    check(partial(wrap, compression="float16"), rank, 2)  # It leaves float64 alone.
    default_worker().close()


@on_workers(1)
def test_stands_in_for_the_optimizer(rank, wrap):
    model, calls = mlp(), []
    optimizer = wrap(model, adam(model))
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(model, optimizer, [0], steps=2)
    assert calls == [1, 1]
    assert "AdamW" in repr(optimizer)
    for clone in (pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)):
        assert type(clone) is torch.optim.AdamW
        assert [state["step"] for state in clone.state.values()] == [2] * 6

    saved, weights = copy.deepcopy((optimizer.state_dict(), model.state_dict()))
    expected = copy.deepcopy(train(model, optimizer, [0]))
    train(model, optimizer, [0], steps=1)
    optimizer.load_state_dict(saved)
    model.load_state_dict(weights)
    assert_same(train(model, optimizer, [0]), expected, 0)

    def closure():
        (loss := square_loss(model, 0, 0)).backward()
        return loss

    assert optimizer.step(closure) > 0
    with optimizer:
        pass
    with pytest.raises(pushmesh.Closed):
        optimizer.step()
    default_worker().close()
    train(model, sgd(model), [0])


@on_workers(1)
def test_bad_arguments(rank, wrap):
    model = mlp()
    for keywords, message in [
        ({"op": "adasum"}, "op must be one of"),
        ({"compression": "zip"}, "compression must be one of"),
        ({"backward_passes_per_step": 0}, "1 or more"),
        ({"worker": 0}, "must be a pushmesh.Worker"),
    ]:
        with pytest.raises(pushmesh.InvalidArgument, match=message):
            wrap(model, sgd(model), **keywords)
    with pytest.raises(pushmesh.InvalidArgument, match=r"must be a torch\.optim\.Optimizer"):
        wrap(model, model.parameters())
    with pytest.raises(pushmesh.InvalidArgument, match="sums its gradients already"):
        wrap(model, wrap(model, sgd(model)))
    with pytest.raises(pushmesh.InvalidArgument, match=r"named_parameters\(\)"):
        DistributedOptimizer(sgd(model), model.parameters())


@on_workers(2)
def test_different_models(rank, wrap):
    model = nn.Linear(6, 3 + rank).double()
    with pytest.raises(pushmesh.Mismatch, match=r"weight|bias"):
        train(model, wrap(model, sgd(model)), [rank])


@on_workers(3, killed=[1])
def test_peer_killed_in_the_backward_pass(rank, wrap, tmp_path):
    model = mlp()
    optimizer = wrap(model, sgd(model))
    train(model, optimizer, [rank], steps=2).state_dict()
    Board(tmp_path).meet("ready", rank, range(3))  # The death could fail another's barrier.
    if rank == 1:
        model[2].weight.register_hook(lambda _: die())
    with pytest.raises(pushmesh.PeerLost, match="worker 1"):
        train(model, optimizer, [rank])
