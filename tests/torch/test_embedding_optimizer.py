"""Embedding layers under torch's training tools give what torch.nn.Embedding does, or raise."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from pushmesh import InvalidArgument, Mismatch
from pushmesh.torch import (
    DistributedOptimizer,
    Embedding,
    EmbeddingBag,
    EmbeddingOptimizer,
    broadcast_optimizer_state,
    default_worker,
)
from torch_jobs import on_workers, run_job
from torch_models import sgd

ROWS, WIDTH, STEPS = 30, 4, 8
RULES = {
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.1}),
    "adam": (torch.optim.SparseAdam, {"lr": 0.1}),
}
KEYS = torch.tensor([1, 1, 2])


def open_table(rule="sgd", name="rows", **more):
    declaration = {"update": rule, "init": "normal", "dtype": "float64", **RULES[rule][1], **more}
    return default_worker().table(name, WIDTH, **declaration)


def all_rows(table):
    return torch.from_dlpack(table.pull(range(ROWS))).clone()


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = embedding, nn.Linear(WIDTH, 1, dtype=torch.float64)

    def forward(self, step, rank, part):
        generator = torch.Generator().manual_seed(10_000 * step + 100 * rank + part)
        keys = torch.randint(ROWS, (2, 6), generator=generator)
        if step == 6 or (step == 4 and rank == 0):  # A batch without keys.
            return self.head(keys[:, :WIDTH].double()).sin().sum()
        rows = self.embedding(keys[0]) * self.embedding(keys[1])
        if (step, rank, part) == (2, 0, 0):  # Only this worker's rows overflow.
            rows.register_hook(lambda gradient: gradient * torch.inf)
        return self.head(rows).sin().sum()


def clip(model):
    """As clip_grad_norm_, which takes no sparse gradients."""
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    norm = nn.utils.get_total_norm([each.to_dense() for each in gradients])
    for gradient in gradients:
        gradient.mul_((0.5 / (norm + 1e-6)).clamp(max=1))
    return norm


class Together(torch.optim.Optimizer):
    """Several optimizers as one, for torch.nn.Embedding."""

    def __init__(self, *parts):
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts

    def step(self):
        with torch.sparse.check_sparse_tensor_invariants(False):
            for part in self.parts:
                part.step()


def train(model, optimizer, loss, clip, set_to_none):
    """Returns each step's norm and scale."""
    scaler, history = torch.amp.GradScaler("cpu", growth_interval=3), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in range(STEPS):
        (model if step % 3 == 0 else optimizer).zero_grad(set_to_none)
        for part in range(2):
            scaler.scale(loss(step, part)).backward()
        scaler.unscale_(optimizer)
        norm = clip(model).item()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        history.append((min(torch.inf, norm), scaler.get_scale()))
    return history


def check_training(table, rule, rank, workers, wrap, set_to_none=True):
    start = all_rows(table)
    default_worker().barrier()
    theirs = Model(nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True))
    optimizer, settings = RULES[rule]
    divisor = workers if table.declaration.get("mean") else 1

    def loss(step, part):
        return sum(theirs(step, each, part) for each in range(workers)) / divisor

    both = Together(sgd(theirs.head), optimizer(theirs.embedding.parameters(), **settings))
    expected = train(theirs, both, loss, clip, set_to_none)

    ours = Model(Embedding(table))
    called, stepper = wrap(ours, sgd(ours))
    history = train(
        ours,
        stepper,
        lambda step, part: called(step, rank, part),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
        set_to_none,
    )
    assert_close(history, expected)
    assert history[2] == (torch.inf, history[1][1] / 2)
    assert_close(all_rows(table), theirs.embedding.weight.detach())
    assert_close(ours.head.state_dict(), theirs.head.state_dict())
    assert not torch.allclose(all_rows(table), start)


@pytest.mark.parametrize("set_to_none", [True, False])
@on_workers(1, servers=2)
def test_scaling_clipping_accumulation_and_a_schedule(rank, set_to_none):
    def wrap(model, dense):
        return model, EmbeddingOptimizer(model, dense)

    for rule in RULES:
        check_training(open_table(rule, rule), rule, rank, 1, wrap, set_to_none)


@on_workers(3, "pushmesh", servers=2)
def test_beside_ddp_all_workers_clip_and_skip_alike(rank):
    def wrap(model, dense):
        optimizer = EmbeddingOptimizer(model, dense)
        return DistributedDataParallel(model), optimizer

    for rule in RULES:
        check_training(open_table(rule, rule, consistency="sync", mean=True), rule, rank, 3, wrap)


@on_workers(2, servers=1)
def test_beside_a_distributed_optimizer(rank):
    def wrap(model, dense):
        EmbeddingOptimizer(model)  # The later one takes over.
        summing = DistributedOptimizer(dense, backward_passes_per_step=2)
        return model, EmbeddingOptimizer([model.embedding, model.head], summing)

    check_training(open_table("adam", consistency="sync", mean=True), "adam", rank, 2, wrap)


@on_workers(2, servers=2)
def test_all_skip_the_step_in_which_one_worker_overflows(rank):
    table = open_table(consistency="sync", momentum=0)
    expected, scaler = all_rows(table), torch.amp.GradScaler("cpu")
    optimizer = EmbeddingOptimizer(layer := Embedding(table))
    for factor in (torch.inf if rank else 1, 1):
        optimizer.zero_grad()
        scaler.scale(layer(KEYS + rank).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    expected[1:4] -= torch.tensor([[0.2], [0.3], [0.1]], dtype=torch.float64)
    assert_close(all_rows(table), expected)
    assert (scaler.get_scale(), table.stats().step) == (2**15, 1)


@on_workers(3, servers=1)
def test_workers_with_fewer_passes_and_one_that_has_left(rank):
    table = open_table(consistency="sync", momentum=0, mean=True)
    expected = all_rows(table)
    default_worker().barrier()
    if rank == 1:
        table.leave()
        return
    layer = EmbeddingBag(table, "sum")
    optimizer = EmbeddingOptimizer(layer, group=default_worker().group([2, 0]))
    for _ in range(rank):
        layer(KEYS[None]).sum().backward()
    optimizer.step()
    expected[1:3] -= torch.tensor([[0.2], [0.1]], dtype=torch.float64)
    assert_close(all_rows(table), expected)

    nn.utils.clip_grad_value_(layer.parameters(), 0.5 + rank)
    with pytest.raises(Mismatch, match=r"worker 2 has one of norm .* worker 0 has one of norm"):
        optimizer.step()
    assert table.stats().step == 1


@pytest.mark.parametrize("ddp", [True, False])
@on_workers(2, servers=1)
def test_an_asynchronous_table_cannot_set_replicas_apart(rank, ddp):
    if ddp:
        dist.init_process_group("pushmesh")
    model = Model(Embedding(table := open_table()))
    optimizer = EmbeddingOptimizer(model, sgd(model) if ddp else DistributedOptimizer(sgd(model)))
    called = DistributedDataParallel(model) if ddp else model
    for step in range(2):
        model.zero_grad(set_to_none=False)
        called(step, rank, 0).backward()
        optimizer.step()
    called(3, rank, 0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    with pytest.raises(InvalidArgument, match="consistency='sync'"):
        optimizer.step()
    default_worker().barrier()
    assert table.stats().step == 4


@on_workers(2, servers=1)
def test_a_worker_without_gradients_holds_no_bounded_table_up(rank):
    table = open_table(consistency="bounded", staleness=0)
    optimizer = EmbeddingOptimizer(layer := Embedding(table))
    if rank == 0:
        layer(KEYS).sum().backward()
    optimizer.step()
    assert table.stats().step == 2


@on_workers(1, servers=1)
def test_without_an_optimizer_a_scaled_loss_raises_before_a_row_changes(rank):
    table = open_table(momentum=0)
    start, anchor = all_rows(table), torch.ones((), requires_grad=True)

    def plain(layer, scaler):
        scaler.scale(layer(KEYS).sum()).backward()

    def in_a_list(layer, scaler):
        torch.autograd.backward(scaler.scale([layer(KEYS).sum()]))

    def checkpointed(layer, scaler):
        rows = checkpoint(lambda x: layer(KEYS) * x, anchor, use_reentrant=True)
        scaler.scale(rows.sum()).backward()

    def in_stages(layer, scaler):
        rows = layer(KEYS)
        scaler.scale((cut := rows.detach().requires_grad_()).sum()).backward()
        rows.backward(cut.grad)

    def cached(layer, scaler):
        with torch.no_grad():
            rows = layer(KEYS)
        scaler.scale(rows.requires_grad_().sum()).backward()
        layer(KEYS).backward(rows.grad)

    def after_another_lookup(layer, scaler):
        loss = scaler.scale(checkpoint(lambda x: layer(KEYS) * x, anchor, use_reentrant=True).sum())
        with torch.no_grad():
            layer(KEYS)
        loss.backward()

    def scaled_first(layer, scaler):
        gradient = scaler.scale(torch.ones(len(KEYS), WIDTH))
        layer(KEYS).backward(gradient)

    layers = Embedding(table), Embedding(table, auto_push=False)

    class Later(torch.amp.GradScaler):
        def scale(self, outputs):
            return tree_map(lambda each: each * 1024, outputs)

    ways = plain, in_a_list, checkpointed, in_stages, cached, after_another_lookup, scaled_first
    for layer in layers:
        for backward in ways:
            for scaler in (torch.amp.GradScaler("cpu"), ShardedGradScaler("cpu"), Later("cpu")):
                with pytest.raises(InvalidArgument, match=r"GradScaler.*EmbeddingOptimizer"):
                    backward(layer, scaler)
                layer.push_gradients()
    assert torch.equal(all_rows(table), start)

    # Neither a scaler that is gone nor one that has ended its step is in the way.
    del scaler
    gc.collect()
    updated = torch.amp.GradScaler("cpu")
    updated.scale(anchor)
    updated.update(2.0)
    EmbeddingOptimizer(Embedding(table))  # Nor is an optimizer that is gone.
    plain(Embedding(table), torch.amp.GradScaler("cpu", enabled=False))
    start[1:3] -= torch.tensor([[0.2], [0.1]], dtype=torch.float64)
    assert_close(all_rows(table), start)


@on_workers(1, servers=1)
def test_a_layer_outside_the_model_shares_the_tables_step(rank):
    table = open_table("adagrad")
    theirs = nn.Embedding.from_pretrained(all_rows(table), freeze=False)
    before, inside = Embedding(table), Embedding(table)
    optimizer, after = EmbeddingOptimizer(inside), Embedding(table, auto_push=False)
    for layers in ([theirs] * 3, [before, inside, after]):
        sum(layer(KEYS + i).sin().sum() for i, layer in enumerate(layers)).backward()
    with pytest.raises(InvalidArgument, match="call its step"):
        after.push_gradients()
    assert table.stats().step == 0
    optimizer.step()
    torch.optim.Adagrad(theirs.parameters(), **RULES["adagrad"][1]).step()
    assert table.stats().step == 1
    assert_close(all_rows(table), theirs.weight.detach())


@on_workers(1, servers=1)
def test_requires_grad_freezes_and_thaws_a_layer(rank):
    table = open_table(momentum=0)
    ours, start = Embedding(table), all_rows(table)
    theirs = nn.Embedding.from_pretrained(start.clone(), freeze=False)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    scale = torch.ones((), requires_grad=True)
    for trains in (False, True):
        for layer in (ours, theirs):
            (layer.requires_grad_(trains)(KEYS) * scale).sum().backward()
        optimizer.step()
        assert_close(all_rows(table), theirs.weight.detach())
        assert torch.equal(all_rows(table), start) != trains


@on_workers(1, servers=1)
def test_a_gradient_without_keys_has_every_norm(rank):
    used, idle = model = nn.ModuleList(Embedding(open_table(name=n, momentum=0)) for n in "ab")
    optimizer = EmbeddingOptimizer(model)
    (used(KEYS) + idle(KEYS)).sum().backward()
    optimizer.step()
    expected = all_rows(idle.table)
    for empty_batch in (False, True):
        optimizer.zero_grad(set_to_none=empty_batch)
        used(KEYS).sum().backward()
        if empty_batch:
            idle(KEYS[:0]).sum().backward()
        for parameter in model.parameters():
            parameter.grad = parameter.grad * 2
        assert nn.utils.clip_grad_norm_(model.parameters(), 1, torch.inf) == 4
        nn.utils.clip_grad_value_(model.parameters(), 1)
        optimizer.step()
    assert torch.equal(all_rows(idle.table), expected)


@on_workers(1, servers=1)
def test_schedulers_that_cycle_momentum_are_told_not_to(rank):
    schedulers = (
        partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=10),
        partial(torch.optim.lr_scheduler.CyclicLR, base_lr=0.02, max_lr=0.5),
    )
    for rule in RULES:
        for dense in (torch.optim.AdamW, torch.optim.SGD):
            for scheduler in schedulers:
                model = Model(Embedding(open_table(rule, rule)))
                optimizer = EmbeddingOptimizer(model, dense(model.parameters()))
                with pytest.raises(InvalidArgument, match="cycle_momentum=False"):
                    scheduler(optimizer)
                scheduler(optimizer, cycle_momentum=False)
                assert model.embedding.table.lr == pytest.approx(0.02)
                assert optimizer.param_groups[-1].get("betas") is None


@on_workers(1, servers=1)
def test_a_pass_through_checkpoints_is_one_step(rank):
    table = open_table("adagrad")
    theirs = nn.Embedding.from_pretrained(all_rows(table), freeze=False)
    for layer in (theirs, Embedding(table)):
        x = torch.ones(WIDTH, requires_grad=True)
        for _ in range(2):
            x = checkpoint(lambda x, layer=layer: layer(KEYS) * x, x, use_reentrant=True)
        x.sum().backward()
    torch.optim.Adagrad(theirs.parameters(), **RULES["adagrad"][1]).step()
    assert table.stats().step == 1
    assert_close(all_rows(table), theirs.weight.detach())


@on_workers(1, servers=1)
def test_the_learning_rate_is_the_tables(rank):
    tables = [open_table(name=name, momentum=0, init="constant") for name in "ab"]
    layers = nn.ModuleList(Embedding(table) for table in [*tables, tables[0]])
    optimizer = EmbeddingOptimizer(layers)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    tables[1].lr = 4
    sum(layer(torch.tensor(-(2**63))).sum() for layer in layers).backward()
    optimizer.step()
    assert [torch.from_dlpack(t.pull([2**63]))[0, 0].item() for t in tables] == [-0.2, -4]
    schedule.step()
    assert [table.lr for table in tables] == [0.05, 2]
    saved = copy.deepcopy(optimizer.state_dict())
    schedule.step()
    optimizer.load_state_dict(saved)
    assert [table.lr for table in tables] == [0.05, 2]
    optimizer.param_groups[0].update(lr=torch.tensor(3.0))
    assert (tables[0].lr, "lr: 3.0" in repr(optimizer)) == (3, True)


def test_a_schedule_goes_on_from_the_restored_learning_rate(tmp_path):
    def train(rank, resume):
        worker = default_worker()
        table = open_table(momentum=0, init="constant", lr=8, consistency="sync", mean=True)
        layer = Embedding(table)
        optimizer = EmbeddingOptimizer(layer)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        worker.barrier()  # A new schedule reads the rate, and writes it back.
        if resume and rank == 0:
            worker.restore_tables("latest")
        worker.barrier()
        assert optimizer.param_groups[0]["lr"] == (2 if resume else 8)
        assert optimizer.state_dict()["param_groups"][0]["lr"] == table.lr
        for _ in range(2):
            optimizer.zero_grad()
            layer(torch.tensor(0)).sum().backward()
            optimizer.step()
            schedule.step()
        assert all_rows(table)[0, 0] == (-15 if resume else -12)
        if rank == 0:
            worker.save_tables("latest")
        worker.barrier()

    for resume in (False, True):
        run_job(partial(train, resume=resume), servers=1, PUSHMESH_SNAPSHOT_DIR=tmp_path)


@on_workers(2, servers=1)
def test_the_state_of_both_optimizers_is_broadcast(rank):
    model = Model(Embedding(open_table(name=f"rows {rank}")))
    optimizer = EmbeddingOptimizer(model, sgd(model))
    if rank == 0:
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model(0, 0, 0).backward()
        optimizer.step()
        schedule.step()
    broadcast_optimizer_state(optimizer)
    rates = [(group["initial_lr"], group["lr"]) for group in optimizer.param_groups]
    assert (rates, model.embedding.table.lr) == ([(0.05, 0.025), (0.1, 0.05)], 0.05)
    assert optimizer.state[model.head.bias]["momentum_buffer"].item() != 0


@on_workers(2, servers=1)
def test_the_model_is_saved_copied_cast_and_collected_as_before(rank):
    table = open_table(consistency="sync", momentum=0)
    model = Model(Embedding(table))
    state, start = model.state_dict(), all_rows(table)
    optimizer = EmbeddingOptimizer(model)
    assert list(model.state_dict()) == list(state)
    for assign in (False, True):
        model.load_state_dict(state, assign=assign)
    copy.deepcopy(model).embedding(KEYS).sum().backward()
    assert nn.utils.clip_grad_norm_(model.float().parameters(), 100).item() == pytest.approx(
        80**0.5
    )
    optimizer.step()
    start[1:3] -= torch.tensor([[0.4], [0.2]], dtype=torch.float64)
    assert_close(all_rows(table), start)
    alive = weakref.ref(table)
    del table, model, optimizer
    gc.collect()
    assert alive() is None


@on_workers(1, servers=1)
def test_misuse_is_named(rank):
    model, early = Model(Embedding(open_table())), Embedding(open_table(), auto_push=False)
    optimizer = EmbeddingOptimizer(model)
    early(KEYS).sum().backward()

    def replace_the_table():
        model.embedding.table = open_table()
        model.embedding(KEYS).sum().backward()

    for text, call in {
        "not their parameters": lambda: EmbeddingOptimizer(model.parameters()),
        "no Embedding": lambda: EmbeddingOptimizer(model.head),
        "push_gradients": lambda: EmbeddingOptimizer(early),
        "no other optimizer can train": lambda: torch.optim.Adam(model.parameters()),
        "wrap the other": lambda: DistributedOptimizer(optimizer),
        "call its step": model.embedding.push_gradients,
        "no optimizer for other": lambda: optimizer.add_param_group({"params": model.head.bias}),
        "momentum is part": lambda: optimizer.param_groups[0].update(momentum=0.5),
        "row for each key": lambda: setattr(next(model.parameters()), "grad", torch.ones(3)),
        "LBFGS": lambda: EmbeddingOptimizer(model, torch.optim.LBFGS(model.head.parameters())),
        "has 0 param groups": lambda: optimizer.load_state_dict({"param_groups": []}),
        "state_dict": lambda: copy.deepcopy(optimizer),
        "new EmbeddingOptimizer": replace_the_table,
    }.items():
        with pytest.raises(InvalidArgument, match=text):
            call()
    assert early.table.stats().step == 0
