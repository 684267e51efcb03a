import copy
import gc
import io
import pickle
import time
import weakref

import pytest
import torch
from torch import nn

import pushmesh
from pushmesh import _delivery
from pushmesh.torch import CrossBarrier, broadcast_optimizer_state, default_worker
from torch_jobs import DEADLINE, fork, on_workers, run_job
from torch_models import adam, assert_same, batch, check, mlp, sgd, square_loss, train


def test_the_next_pass_begins_while_a_later_layer_is_still_being_summed():
    began = fork.Event()

    def body(rank):
        def loss(model, step, rank, part=0):
            # The branches are independent, so that a worker can hold back the second alone.
            first = square_loss(model[0], step, rank)
            return first, square_loss(model[1], step, rank)

        model, reference = (nn.ModuleList([mlp(0), mlp(1)]) for _ in range(2))
        optimizer = CrossBarrier(model, sgd(model))
        first, second = loss(model, 0, rank)
        first.backward()
        if rank == 1:
            assert began.wait(DEADLINE)
        second.backward()
        optimizer.step()
        output = model[0](batch(1, 0))
        began.set()

        train(reference, sgd(reference), [0, 1], lambda *where: sum(loss(*where)), steps=1)
        torch.testing.assert_close(output, reference[0](batch(1, 0)))
        assert_same(model, reference)

    run_job(body)


@pytest.mark.parametrize("ending", ["close", "worker", "exit", "dropped"])
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_every_worker_ends_however_late_the_last_gradient_is(ending, steps):
    leaving = fork.Barrier(3 if steps else 1)

    def body(rank):
        def loss(model, step, rank, part):
            if rank == 2 and step == steps - 1:
                model[0].weight.register_hook(delay)
            return square_loss(model, step, rank)

        def delay(_):
            leaving.wait(DEADLINE)
            time.sleep(0.1)  # Gives the others the time to leave, were they to.

        model, reference = mlp(), mlp()
        optimizer = CrossBarrier(model, sgd(model))
        train(reference, sgd(reference), range(3), steps=steps)
        train(model, optimizer, [rank], loss, steps)
        if ending == "dropped" and rank < 2:
            model = optimizer = None
            gc.collect()
        if rank < 2:
            leaving.wait(DEADLINE)
        if ending != "exit":
            (optimizer if ending == "close" else default_worker()).close()
        if ending in ("close", "worker") or rank == 2:
            assert_same(model, reference)

    run_job(body, 3)


@pytest.mark.parametrize("ending", ["close", "regroup", "discard"])
def test_a_worker_that_has_dropped_its_model_waits_for_a_late_one(ending):
    dropped = fork.Event()

    def body(rank):
        _delivery.LINGER_SECONDS = 0  # That limit is not for sums.
        model, reference = mlp(), mlp()
        optimizer = CrossBarrier(model, sgd(model))
        if ending == "discard":
            square_loss(model, 0, rank).backward()
        if rank == 1:
            assert dropped.wait(DEADLINE)
            time.sleep(0.1)  # Gives the other the time to leave, were it to.
        if ending == "discard":
            optimizer.zero_grad()
        else:
            train(model, optimizer, [rank], steps=1)
            train(reference, sgd(reference), [0, 1], steps=1)
        if rank == 0:
            model = optimizer = None
            gc.collect()
            dropped.set()
        getattr(default_worker(), "regroup" if ending == "regroup" else "close")()
        if rank == 1:
            assert_same(model, reference)

    assert run_job(body) == ["", ""]


@on_workers(2)
def test_a_finalizer_sees_the_last_update_and_can_close(rank):
    class Trainer:
        def __del__(self):
            saved.append(self.model[0].weight.clone().detach())
            self.optimizer.close()

    saved, trainer, reference = [], Trainer(), mlp()
    trainer.cycle, trainer.model = trainer, mlp()
    trainer.optimizer = CrossBarrier(trainer.model, sgd(trainer.model))
    train(trainer.model, trainer.optimizer, [rank], steps=1)
    del trainer
    gc.collect()
    train(reference, sgd(reference), [0, 1], steps=1)
    torch.testing.assert_close(saved, [reference[0].weight])


@on_workers(2)
def test_a_parameter_with_attributes_can_be_saved_before_the_step(rank):
    model = mlp()
    model[0].weight.decays = False
    with CrossBarrier(model, sgd(model)) as optimizer:
        square_loss(model, 0, rank).backward()
        assert vars(pickle.loads(pickle.dumps(model))[0].weight) == {"decays": False}
        optimizer.step()


@on_workers(2)
def test_a_dropped_model_is_freed_with_the_updates_that_it_is_owed(rank):
    model, reference = mlp(), mlp()
    train(model, CrossBarrier(model, sgd(model)), [rank], steps=1)
    CrossBarrier(model, sgd(model)).close()  # Only the updates now refer to the first.
    gc.collect()
    train(reference, sgd(reference), [0, 1], steps=1)
    assert_same(model, reference)

    train(model, CrossBarrier(model, adam(model)), [rank], steps=2)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@on_workers(2)
def test_parameters_that_are_used_outside_their_modules(rank):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.attention = nn.MultiheadAttention(6, 2)
            self.tied = nn.Linear(3, 6)
            self.gains = nn.ParameterList([torch.ones(6)])
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
            self.lstm = nn.LSTM(6, 6)

        def forward(self, x):
            x = self.lstm(self.normed(x * self.gains[0]))[0]
            return self.attention(x, x, x)[0] @ self.tied.weight

    check(CrossBarrier, rank, 2, lambda: Model().double())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@on_workers(2)
def test_scripted_and_compiled_models(rank):
    if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it.
        check(CrossBarrier, rank, 2, lambda: nn.Sequential(torch.jit.script(mlp())))
        model = torch.jit.script(mlp())
        with pytest.raises(pushmesh.InvalidArgument, match="TorchScript"):
            CrossBarrier(model, sgd(model))
    check(CrossBarrier, rank, 2, lambda: torch.compile(mlp(), backend="eager"))


@on_workers(2)
def test_whatever_reads_the_model_sees_the_update(rank):
    def saved(model):
        torch.save(model, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def evaluated(model):
        with torch.inference_mode(), torch.autocast("cpu"):
            model(batch(0, 0))
        return model

    model, reference = mlp(), mlp()
    plain, single = adam(model), adam(reference)
    optimizer = CrossBarrier(model, plain)

    def advance():
        train(model, optimizer, [rank], steps=1)
        train(reference, single, [0, 1], steps=1)

    for read in (evaluated, copy.deepcopy, saved):
        advance()
        result = read(model)
        assert {type(parameter) for parameter in result.parameters()} == {nn.Parameter}
        assert_same(result, reference)
    for holder in (optimizer, plain):
        advance()
        torch.testing.assert_close(holder.state_dict()["state"], single.state_dict()["state"])
    advance()
    broadcast_optimizer_state(optimizer)
    advance()
    assert str(model[4].bias) == str(reference[4].bias)
    advance()
    assert optimizer.state[model[4].bias]["step"] == single.state[reference[4].bias]["step"]

    def clamp(model):
        model[2].weight.data.clamp_(-0.05, 0.05)

    check(CrossBarrier, rank, 2, after=clamp)


@on_workers(2)
def test_views_from_before_a_step_see_its_update(rank):
    model, reference = mlp(), mlp()
    optimizer, single = CrossBarrier(model, sgd(model)), sgd(reference)
    state, array = model[0].state_dict(), model[4].bias.detach().numpy()
    for _ in range(3):
        train(model, optimizer, [rank], steps=1)
        train(reference, single, [0, 1], steps=1)
        torch.testing.assert_close(state, reference[0].state_dict())
        torch.testing.assert_close(array, reference[4].bias.detach().numpy())


@on_workers(2)
def test_optimizer_that_counts_steps_in_its_groups(rank):
    class Decaying(torch.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                for parameter in group["params"]:
                    parameter.data -= 0.1 / group["step"] * parameter.grad

    check(CrossBarrier, rank, 2, optimize=lambda model: Decaying(model.parameters(), {}))


@on_workers(1)
def test_refuses_what_needs_all_gradients_at_once(rank):
    model, reference = mlp(), mlp()
    with pytest.raises(pushmesh.InvalidArgument, match="LBFGS"):
        CrossBarrier(model, torch.optim.LBFGS(model.parameters()))
    optimizer, scaler = CrossBarrier(model, sgd(model)), torch.amp.GradScaler("cpu", init_scale=1)
    scaler.scale(square_loss(model, 0, 0)).backward()
    with pytest.raises(pushmesh.InvalidArgument, match="clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(pushmesh.InvalidArgument, match="GradScaler"):
        scaler.step(optimizer)
    optimizer.step()
    assert_same(model, train(reference, sgd(reference), [0], steps=1))


@on_workers(1)
def test_use_that_it_cannot_see_is_an_error(rank):
    model = nn.Linear(6, 3).double()
    optimizer = CrossBarrier(model, sgd(model))
    train(model, optimizer, [0], steps=1)
    with torch._C.DisableTorchFunctionSubclass():
        loss = model.weight.sum()
    with pytest.raises(pushmesh.InvalidArgument, match='"weight" was used before its update'):
        loss.backward()
