"""Trainers and readers of several ranks, each in a job of their own."""

import contextlib
import functools
import itertools
import math
import os
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import pushmesh
from free_ports import free_port
from pushmesh.torch import ProcessGroupPushmesh, WeightPublisher, WeightSlice, WeightSubscriber
from pushmesh.torch._weights.relay import Relay
from pushmesh.torch._weights.tracker import Tracker
from torch_jobs import DEADLINE, die, fork, on_workers, run_processes
from torch_weights import LOOPBACK, NBYTES, assert_equal, await_withdrawals, blank, sliced, weights


def run_jobs(*jobs, killed=()):
    """Each job is a function of the rank, a number of ranks, and a backend."""

    def member(body, rank, backend):
        dist.init_process_group(backend)
        body(rank)

    bodies = []
    for body, count, backend in jobs:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
        bodies += [
            (functools.partial(member, body, rank, backend), job | {"RANK": rank})
            for rank in range(count)
        ]
    run_processes(bodies, killed)


class Address:
    """Carries an address from one job to another."""

    def __init__(self):
        self._text, self._ready = fork.Array("c", 4096), fork.Event()

    def put(self, address):
        self._text.value = address.encode()
        self._ready.set()

    def get(self):
        assert self._ready.wait(DEADLINE)
        return self._text.value.decode()


def network(seed):
    """No size divides evenly, and some leave ranks with nothing."""
    torch.manual_seed(seed)
    layers = {
        "embedding": nn.Embedding(301, 257),
        "up": nn.Linear(257, 7),
        "norm": nn.BatchNorm1d(7),
        "down": nn.Linear(7, 257),
        "value": nn.Linear(257, 1),
        "head": nn.Linear(257, 301, bias=False),
    }
    layers["head"].weight = layers["embedding"].weight
    layers["norm"].running_mean.normal_()
    return nn.Sequential(OrderedDict(layers))


def fsdp(model, *shape):
    names = ("replicas", "shards")[-len(shape) :]
    return fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def fsdp_over_tensor_parallel(model, *shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    return fully_shard(tensor_parallel(model, mesh["tp"]), mesh=mesh["dp"])


def local(model):
    state = model.state_dict().items()
    return {name: v.to_local() if isinstance(v, DTensor) else v for name, v in state}


def test_from_each_sharding_to_each_other():
    trainers = [
        lambda model: model,
        lambda model: fsdp(model, 6),
        lambda model: fsdp(model, 2, 3),
        lambda model: fsdp_over_tensor_parallel(model, 3, 2),
        lambda model: fsdp_over_tensor_parallel(model, 2, 3),
    ]
    readers = [
        lambda model: model,
        lambda model: fsdp(model, 2),
        lambda model: tensor_parallel(model, init_device_mesh("cpu", (2,))),
    ]
    address, fetched = Address(), fork.Barrier(8)

    def train(rank):
        with WeightPublisher(**LOOPBACK) as publisher:
            if rank == 5:
                address.put(publisher.address)
            for version, shard in enumerate(trainers, 1):
                assert publisher.publish(shard(network(version))) == version
                fetched.wait(DEADLINE)

    def read(_rank):
        with WeightSubscriber(address.get(), **LOOPBACK) as subscriber:
            for version in range(1, len(trainers) + 1):
                for shard in readers:
                    model = shard(network(0))
                    with torch.inference_mode(version % 2 == 0):
                        assert subscriber.fetch(model, newer_than=version - 1) == version
                    assert_equal(local(model), local(shard(network(version))))
                fetched.wait(DEADLINE)

    run_jobs((train, 6, "pushmesh"), (read, 2, "gloo"))


@on_workers(4, "gloo")
def test_placements(rank):
    mesh, pair = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [3, 1])
    kinds = [Replicate(), Shard(0), Shard(1), Shard(-1)]
    layouts = [(mesh, placements) for placements in itertools.product(kinds, repeat=2)]
    layouts += [(mesh, (_StridedShard(1, split_factor=3), Shard(0))), (pair, (Shard(2),))]
    wholes = {
        str(index): torch.arange(5.0 * 12 * 3).view(5, 12, 3) + index
        for index in range(len(layouts))
    }

    def distributed(state, shift):
        return {
            name: distribute_tensor(whole, *layouts[int(name) - shift], src_data_rank=None)
            for name, whole in state.items()
        }

    with (
        WeightPublisher(**LOOPBACK) as publisher,
        WeightSubscriber(publisher.address, group=dist.group.WORLD, **LOOPBACK) as subscriber,
    ):
        publisher.publish(distributed(wholes, 0))
        subscriber.fetch(plain := {name: torch.zeros(5, 12, 3) for name in wholes})
        assert_equal(plain, wholes)
        for shift in (1, 7):
            subscriber.fetch(
                state := distributed({name: w * 0 for name, w in wholes.items()}, shift)
            )
            for name, expected in distributed(wholes, shift).items():
                assert torch.equal(state[name].to_local(), expected.to_local()), name

        # The stages of a pipeline have different names, and replicas' buffers may differ.
        own = {f"stage {rank}": torch.full((2,), rank), "mean": torch.tensor(rank + 1.0)}
        publisher.publish(own | {"split": WeightSlice.shard(torch.full((1,), rank), 0, rank, 4)})
        state = {"stage 3": torch.zeros(2).long(), "mean": torch.zeros(())}
        subscriber.fetch(
            state := state | {"split": torch.zeros(4).long()}, newer_than=1, strict=False
        )
        assert [tensor.tolist() for tensor in state.values()] == [[3, 3], 1, [0, 1, 2, 3]]

        partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
        with pytest.raises(pushmesh.InvalidArgument, match="'x' has the placement Partial"):
            publisher.publish({"x": partial})
        dist.barrier()


@on_workers(2)
def test_the_ranks_of_a_group_succeed_or_fail_together(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, is_master=rank == 0)
    group = ProcessGroupPushmesh(store, rank, 2)  # There is no default group.
    with (
        WeightPublisher(group=group, **LOOPBACK) as publisher,
        WeightSubscriber(publisher.address, group=group, **LOOPBACK) as subscriber,
    ):
        publisher.publish(weights(1))
        for state, version, error, words in [
            (
                {"x": torch.ones(1 + rank)},
                None,
                pushmesh.Mismatch,
                r"\(1,\) on rank 0, but .*\(2,\)",
            ),
            ({"x": torch.ones(1)}, 5 + rank, pushmesh.Mismatch, "version 5, but rank 1 6"),
            ({"x": rank or torch.ones(1)}, None, pushmesh.InvalidArgument, "is a int"),
        ]:
            with pytest.raises(error, match=words):
                publisher.publish(state, version)

        state = sliced(blank(), 0, rank, 2)
        with pytest.raises(pushmesh.Mismatch, match="no 'extra'"):
            subscriber.fetch(state | ({"extra": torch.ones(1)} if rank else {}))
        assert_equal(state, sliced(blank(), 0, rank, 2))
        assert subscriber.fetch(state) == 1
        assert_equal(state, sliced(weights(1), 0, rank, 2))
        assert publisher.publish(weights(2)) == 2
    group.shutdown()


@on_workers(2, "gloo")
def test_the_ranks_of_a_group_agree_on_what_to_fetch(rank):
    with (
        WeightPublisher(**LOOPBACK) as publisher,
        WeightSubscriber(publisher.address, group=dist.group.WORLD, **LOOPBACK) as subscriber,
    ):
        state = blank()
        for version in (1, 2):
            publisher.publish(weights(version))
        for version, words in [(1 + rank, "1 and 2"), (rank or None, "the latest and 1")]:
            with pytest.raises(pushmesh.Mismatch, match=f"different versions: {words}"):
                subscriber.fetch(state, version=version)
        # Both wait for version 3, so neither has only heard of the other's time-out.
        with pytest.raises(pushmesh.Timeout, match=r"^trainer rank 0"):
            subscriber.fetch(state, newer_than=2 * rank, timeout=0)
        assert subscriber.fetch(state, newer_than=rank) == 2


@on_workers(2, "gloo")
def test_an_error_of_one_rank_is_raised_on_all(rank):
    with pytest.raises(pushmesh.InvalidArgument, match="max_snapshots"):
        WeightPublisher(max_snapshots=3 - rank, **LOOPBACK)
    publisher = WeightPublisher(**LOOPBACK)
    subscriber = WeightSubscriber(
        publisher.address, group=dist.group.WORLD, atomic=True, **LOOPBACK
    )
    publisher.publish(weights(1))
    for wrong in [{"state": 3}, {"timeout": -1}, {"version": "1"}]:
        with pytest.raises(pushmesh.InvalidArgument, match="must be"):
            subscriber.fetch(**{"state": blank()} | (wrong if rank else {}))
    full = mock.patch(
        "pushmesh.torch._weights.subscriber._on_host", side_effect=MemoryError("full")
    )
    with (
        full if rank else contextlib.nullcontext(),
        pytest.raises(MemoryError if rank else pushmesh.RemoteError, match="full"),
    ):
        subscriber.fetch(blank())
    assert subscriber.fetch(blank()) == 1
    for each, call in [(subscriber, subscriber.fetch), (publisher, publisher.publish)]:
        if rank:
            each.close()
        with pytest.raises(pushmesh.Closed, match="is closed"):
            call(blank())
        each.close()


@on_workers(2, "gloo")
def test_a_group_starts_again_if_one_rank_loses_the_version(rank):
    def publish_twice(*arguments):
        Relay.add = add
        add(*arguments)
        Tracker.trim = lambda self, count, _: trim(self, count, math.inf)  # Leases have lapsed.
        for version in (2, 3):
            publisher.publish(weights(version))
        await_withdrawals()

    add, trim, addresses = Relay.add, Tracker.trim, [None]
    if rank == 1:
        publisher = WeightPublisher(collective=False, **LOOPBACK)
        publisher.publish(weights(1))
        addresses, Relay.add = [publisher.address], publish_twice
    dist.broadcast_object_list(addresses, 1)
    mesh = init_device_mesh("cpu", (2,))
    state = {name: distribute_tensor(zeros, mesh, [Shard(0)]) for name, zeros in blank().items()}
    with WeightSubscriber(addresses[0], **LOOPBACK) as subscriber:
        assert subscriber.fetch(state) == 3
        assert sum(subscriber.received) == NBYTES // 2
        assert_equal({name: value.full_tensor() for name, value in state.items()}, weights(3))


@on_workers(2, "gloo")
def test_a_module_that_fsdp_has_gathered_never_runs_on_old_weights(rank):
    def layers(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    model, batch = layers(0), torch.ones(1, 4)
    fsdp(model[0], 2)
    state = fsdp(model, 2).state_dict()
    with (
        torch.no_grad(),
        WeightPublisher(**LOOPBACK) as publisher,
        WeightSubscriber(publisher.address, **LOOPBACK) as subscriber,
    ):
        for version, target in [(1, state), (2, model)]:
            publisher.publish(layers(version))
            subscriber.fetch(target, version=version)
            assert torch.equal(model(batch), layers(version)(batch))
        for stale in (state, dict(model.named_parameters())):
            with pytest.raises(pushmesh.InvalidArgument, match="FSDPSequential that is unsharded"):
                subscriber.fetch(stale)
        model.reshard()
        assert subscriber.fetch(state, version=1) == 1
        assert torch.equal(model(batch), layers(1)(batch))


def test_a_dead_rank_of_the_trainer_is_named():
    address, pid, done = Address(), fork.Value("i"), fork.Event()

    def train(rank):
        publisher = WeightPublisher(**LOOPBACK)
        publisher.publish(sliced(weights(1), 0, rank, 2))
        dist.barrier()
        if rank == 0:
            assert done.wait(DEADLINE)
            return
        pid.value = os.getpid()
        publisher.close()
        address.put(publisher.address)
        die()

    def read(_rank):
        with WeightSubscriber(address.get(), **LOOPBACK) as subscriber:
            with pytest.raises(pushmesh.PeerLost, match=rf"trainer rank 1 \(.*pid {pid.value}\)"):
                subscriber.fetch(blank())
            assert subscriber.version is None
        done.set()

    run_jobs((train, 2, "gloo"), (read, 1, "gloo"), killed=[1])
