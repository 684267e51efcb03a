"""What DistributedOptimizer can do because its gradients are there when backward() returns."""

import pytest
import torch

from pushmesh import Worker
from pushmesh.torch import (
    DistributedOptimizer,
    allgather_object,
    broadcast_parameters,
    default_worker,
)
from torch_jobs import on_workers
from torch_models import Branches, assert_same, batch, branch_loss, check, mlp, sgd, square_loss


def wrap(model, optimizer):
    return DistributedOptimizer(optimizer)


@on_workers(2)
def test_clipping_and_uncounted_passes(rank):
    def clip(model):
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01

    check(wrap, rank, 2, before=clip, parts=2)
    check(wrap, rank, 2, Branches, loss=branch_loss, parts=3)


@on_workers(2)
def test_all_workers_skip_a_step_that_overflows_on_one(rank):
    def run(wrap, ranks):
        model = mlp()
        optimizer = wrap(model, torch.optim.Adam(model.parameters(), fused=True))
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(4):
            loss = sum(square_loss(model, step, each) for each in ranks) / len(ranks)
            scaler.scale(loss * (torch.inf if step == 1 and 1 in ranks else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 512
        return model

    assert_same(run(wrap, [rank]), run(lambda _, plain: plain, [0, 1]))


@on_workers(2)
def test_lbfgs(rank):
    def run(wrap, ranks):
        model = mlp()
        plain = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = wrap(model, plain)

        def closure():
            optimizer.zero_grad()
            loss = sum(square_loss(model, 0, each) for each in ranks) / len(ranks)
            loss.backward()
            return loss

        optimizer.step(closure)
        return model

    assert_same(run(wrap, [rank]), run(lambda _, plain: plain, [0, 1]), 1e-9)


@on_workers(2)
def test_two_optimizers_reached_in_different_orders(rank):
    def run(wrap, ranks):
        models = torch.nn.ModuleList([Branches(), Branches()])
        optimizers = [wrap(model, sgd(model)) for model in models]
        loss = 0
        for each in ranks:
            for index in (each, 1 - each):
                loss += models[index](batch(index, each), each).square().mean() / len(ranks)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return models

    assert_same(run(wrap, [rank]), run(lambda _, plain: plain, [0, 1]))


@on_workers(2)
def test_lazy_modules_of_two_optimizers_reached_in_different_orders(rank):
    torch.manual_seed(rank)
    models = torch.nn.ModuleList(torch.nn.LazyLinear(3).double() for _ in range(2))
    # The mark that this leaves outlasts the forward pass, which comes before the optimizers.
    with pytest.warns(UserWarning, match='"0.weight" is uninitialized'):
        broadcast_parameters(models.state_dict())
    loss = square_loss(models[rank], 0, rank) + square_loss(models[1 - rank], 0, rank)
    optimizers = [wrap(model, sgd(model)) for model in models]
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(*allgather_object(models.state_dict()), rtol=0, atol=0)


@on_workers(2)
def test_assigned_gradients(rank):
    weight = torch.zeros(3, requires_grad=True)
    optimizer = DistributedOptimizer(torch.optim.SGD([weight], lr=1), op="sum")
    weight.grad = torch.full((3,), 1.0 + rank)
    optimizer.synchronize()
    optimizer.synchronize()
    optimizer.step()
    assert weight.tolist() == [-3] * 3

    # A program's own buffer of gradients stays in use.
    buffer = torch.zeros(6)
    weight.grad = buffer[::2]
    weight.sum().backward()
    assert buffer.tolist() == [2, 0] * 3


@on_workers(1)
def test_sums_overlap_the_pass_and_first_layers_come_first(rank):
    events = []

    class Spy(Worker):
        def allreduce_async(self, tensor, op, **keywords):
            events.append((keywords["name"], keywords["priority"]))
            return super().allreduce_async(tensor, op, **keywords)

    # Neither the names nor the order of registration is that of the layers.
    layers = {name: torch.nn.Linear(6, 6, bias=False).double() for name in "bac"}
    model = torch.nn.ModuleDict(layers)
    DistributedOptimizer(sgd(model), model.named_parameters(), worker=Spy())
    hidden = model["c"](batch(0, 0))
    hidden.register_hook(lambda _: events.append(("first layer's turn", None)))
    model["b"](model["a"](hidden)).sum().backward()
    expected = [("b.weight", 0), ("a.weight", 1), ("first layer's turn", None), ("c.weight", 2)]
    assert events[:4] == expected
    assert default_worker() is default_worker()


@on_workers(2)
def test_a_buffer_of_gradients_that_is_no_views_base(rank):
    weight, buffer = torch.nn.Parameter(torch.ones(2)), torch.zeros(4)
    optimizer = DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    weight.grad = torch.zeros(2)
    weight.grad.data = buffer[:2]
    for _ in range(3):
        buffer.zero_()
        (weight * (1 + 2 * rank)).sum().backward()
        optimizer.step()
        assert buffer.tolist() == [2, 2, 0, 0]
