"""What publishers and subscribers take, and what they refuse."""

import gc
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import pushmesh
from pushmesh.torch import WeightPublisher, WeightSlice, WeightSubscriber
from pushmesh.torch._weights.boxes import Box
from pushmesh.torch._weights.checksum import checksum
from torch_jobs import DEADLINE, on_workers
from torch_weights import LOOPBACK, NBYTES, assert_equal, await_withdrawals, blank, sliced, weights


@pytest.fixture
def publisher():
    with WeightPublisher(**LOOPBACK) as publisher:
        yield publisher


@pytest.fixture
def subscriber(publisher):
    with WeightSubscriber(publisher.address, **LOOPBACK) as subscriber:
        yield subscriber


def tied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(50, 8), nn.BatchNorm1d(8), nn.Linear(8, 50, bias=False))
    model[2].weight = model[0].weight
    for _ in range(seed):
        model(torch.arange(9))
    return model


def test_a_module_arrives_in_place_with_its_buffers_and_its_tied_weights_once(
    publisher, subscriber
):
    trained, served = tied_model(2), tied_model(1)
    address = served[0].weight.data_ptr()
    assert publisher.publish(trained) == subscriber.fetch(served) == subscriber.version == 1
    assert_equal(served.state_dict(), trained.state_dict())
    assert served[2].weight.data_ptr() == address
    assert subscriber.received == (50 * 8 * 4 + 4 * 8 * 4 + 8, 0)

    untied = {name: torch.zeros_like(value) for name, value in trained.state_dict().items()}
    subscriber.fetch(untied)
    assert_equal(untied, trained.state_dict())
    del untied["0.weight"]
    assert subscriber.fetch(untied) == 1


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_any_dtype_shape_and_strides_from_the_trainer_and_from_a_reader(transport):
    def dense(tensor):
        return tensor

    def reversed_dimensions(tensor):
        order = range(tensor.dim())[::-1]
        return tensor.permute(*order).contiguous().permute(*order) if tensor.dim() else tensor

    def columns_of_a_wider_one(tensor):
        return torch.cat([tensor] * 3, -1).chunk(3, -1)[1] if tensor.dim() else tensor

    def make(form, fill):
        shapes = [(), (1,), (0, 3), (5, 1), (3, 70_001), (7, 3, 5, 2)]
        dtypes = [torch.bool, torch.int64, torch.bfloat16, torch.complex64, torch.float8_e4m3fn]
        torch.manual_seed(0)
        return {
            f"{shape} {dtype}": form((torch.rand(shape) * 3 * fill).floor().to(dtype))
            for shape, dtype in itertools.product(shapes, dtypes)
        }

    options = LOOPBACK | {"transport": transport}
    forms = (dense, reversed_dimensions, columns_of_a_wider_one)
    with (
        WeightPublisher(**options) as publisher,
        WeightSubscriber(publisher.address, **options) as first,
        WeightSubscriber(publisher.address, **options) as second,
    ):
        for source, *targets in itertools.permutations(forms):
            publisher.publish(make(source, 1))
            for subscriber, target in zip((first, second), targets, strict=True):
                with torch.inference_mode():
                    state = make(target, 0)
                subscriber.fetch(state)
                assert_equal(state, make(dense, 1))
            assert second.received.from_readers > 0


def test_thousands_of_small_tensors_from_a_reader_with_other_slices(publisher, subscriber):
    source = {f"{index:01000}": torch.full((2,), index) for index in range(2000)}
    publisher.publish(source)
    subscriber.fetch({name: torch.zeros_like(tensor) for name, tensor in source.items()})
    halves = sliced({name: torch.zeros_like(tensor) for name, tensor in source.items()}, 0, 1, 2)
    with WeightSubscriber(publisher.address, **LOOPBACK) as second:
        second.fetch(halves)
        assert second.received == (0, 2000 * 8)
    assert [half.tensor.item() for half in halves.values()] == list(range(2000))


def test_slices_land_in_the_parts_of_a_fused_tensor(publisher, subscriber):
    q, k, experts = torch.randn(8, 6), torch.randn(4, 6), torch.randn(4, 6, 10)
    publisher.publish({"q": q, "k": k, "experts": experts})
    fused, own = torch.zeros(6, 6), torch.zeros(2, 6, 3)
    state = {
        "q": WeightSlice.shard(fused[:4], dim=0, index=1, count=2),
        "k": WeightSlice.shard(fused[4:], dim=0, index=1, count=2),
        "experts": WeightSlice(own, offset=(1, 0, 7), shape=(4, 6, 10)),
    }
    subscriber.fetch(state)
    assert torch.equal(fused, torch.cat([q[4:], k[2:]]))
    assert torch.equal(own, experts[1:3, :, 7:])
    assert subscriber.received == (fused.nbytes + own.nbytes, 0)


@pytest.mark.parametrize(("dtype", "nbytes"), [(None, NBYTES), (torch.bfloat16, NBYTES // 2)])
def test_floats_are_rounded_as_load_state_dict_would(dtype, nbytes):
    def half(state):
        return {name: tensor.bfloat16() for name, tensor in state.items()}

    with WeightPublisher(dtype=dtype, **LOOPBACK) as publisher:
        publisher.publish(weights(1))
        readers = [WeightSubscriber(publisher.address, **LOOPBACK) for _ in range(3)]
        forms = [half, half, lambda state: sliced(half(state), -1, 1, 2)]
        for reader, form in zip(readers, forms, strict=True):
            reader.fetch(state := form(blank()))
            assert_equal(state, form(weights(1)))
        assert [r.received for r in readers] == [(nbytes, 0), (0, NBYTES // 2), (0, NBYTES // 4)]
        for reader in readers:
            reader.close()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_gpu_tensors(device):
    def on_gpu(state):
        return {name: tensor.cuda() for name, tensor in state.items()}

    with WeightPublisher(device=device, **LOOPBACK) as publisher:
        publisher.publish(on_gpu(weights(1)))
        readers = [WeightSubscriber(publisher.address, **LOOPBACK) for _ in range(4)]
        forms = [on_gpu, on_gpu, dict, lambda state: sliced(on_gpu(state), -1, 1, 2)]
        for reader, form in zip(readers, forms, strict=True):
            reader.fetch(state := form(blank()))
            assert_equal(state, form(weights(1)))
        assert [reader.received.from_trainer for reader in readers] == [NBYTES, 0, 0, 0]
        for reader in readers:
            reader.close()


def test_a_mismatch_changes_nothing(publisher, subscriber):
    publisher.publish(weights(1))
    subscriber.fetch(state := blank())
    publisher.publish(weights(2) | {"up": torch.zeros(256, 1024)})
    published = blank() | {"up": torch.zeros(256, 1024)}
    for wrong, words in [
        ({}, r"'up' has the shape \(256, 1024\) there, and \(1024, 256\) here"),
        ({"bias": torch.zeros(1)}, "it has no 'bias'"),
        (
            {"norm": torch.zeros(256, dtype=torch.int32)},
            "torch.float32 there, and torch.int32 here",
        ),
        ({"norm": torch.zeros(256, dtype=torch.float8_e5m2)}, "and torch.float8_e5m2 here"),
        ({"up": published["up"], "down": published["up"]}, "'down' is tied to 'up' here, but not"),
        ({str(name): torch.zeros(1) for name in range(9)}, "it has no '3'; and 5 more"),
    ]:
        with pytest.raises(pushmesh.Mismatch, match=f"version 2 does not fit.*{words}") as caught:
            subscriber.fetch(state | wrong)
        assert caught.value.__notes__ == ["The fetch has changed no tensor."]
    with pytest.raises(pushmesh.Mismatch, match="also has 'embedding', which strict=False"):
        subscriber.fetch({"norm": state["norm"]})
    assert subscriber.version == 1
    assert_equal(state, weights(1))
    assert subscriber.fetch({"norm": state["norm"]}, strict=False) == 2
    assert torch.equal(state["norm"], weights(2)["norm"])


def test_a_module_whose_state_dict_has_copies_is_refused(publisher, subscriber):
    def transposing(finish):
        module = nn.Linear(3, 3)
        module.register_state_dict_post_hook(
            lambda _, state, *__: state.update(weight=finish(state["weight"].t()))
        )
        return module

    publisher.publish(trained := transposing(torch.clone))
    with pytest.raises(pushmesh.InvalidArgument, match="gives a copy for 'weight'"):
        subscriber.fetch(transposing(torch.clone))
    subscriber.fetch(served := transposing(torch.detach))
    assert torch.equal(served.weight, trained.weight)


def test_targets_may_interleave_but_not_overlap(publisher, subscriber):
    publisher.publish(source := {"a": torch.randn(4, 4), "b": torch.randn(4, 4)})
    fused = torch.zeros(4, 8)
    left, flat = fused[:, :4], fused.view(-1)
    for other in (left.t(), fused[:, 3:7], flat[16:].view(4, 4), fused[:, 1::2]):
        with pytest.raises(pushmesh.InvalidArgument, match=r"'.' and '.' overlap in memory"):
            subscriber.fetch({"a": left, "b": other})
    assert not fused.any()
    for a, b in [(left, fused[:, 4:]), (fused[:, 1::2], fused[:, ::2].t())]:
        subscriber.fetch(state := {"a": a, "b": b})
        assert_equal(state, source)


def test_a_conjugated_or_negated_view_is_not_tied_to_its_base(publisher, subscriber):
    z = torch.randn(4, dtype=torch.complex64)
    publisher.publish(source := {"z": z, "conj": z.conj(), "imag": z.imag, "neg": z.conj().imag})
    subscriber.fetch(state := {name: torch.zeros(4, dtype=v.dtype) for name, v in source.items()})
    assert_equal(state, source)


def test_a_relay_leaves_nothing_on_a_storage(publisher, subscriber):
    publisher.publish({"x": torch.ones(2)})
    subscriber.fetch(state := {"x": torch.zeros(2)})
    dropped = WeightSubscriber(publisher.address, **LOOPBACK)
    dropped.fetch(state)
    subscriber.stop_relaying()
    del dropped
    gc.collect()
    assert vars(state["x"].untyped_storage()) == {}


def test_a_relay_notices_that_native_code_has_moved_a_storage(publisher, subscriber):
    publisher.publish(weights(1))
    subscriber.fetch(state := blank())
    watchers = [thread for thread in threading.enumerate() if thread.name == "pushmesh-relay"]
    state["up"].resize_(2048, 256)
    for thread in watchers:
        thread.join(DEADLINE)
    with WeightSubscriber(publisher.address, **LOOPBACK) as second:
        second.fetch(blank())
        assert second.received == (NBYTES, 0)


@pytest.mark.parametrize("held", [None, (1, 0, 2)])
def test_routing_looks_only_at_the_pieces_that_overlap(publisher, subscriber, held):
    whole = {"x": torch.randn(64, 1 << 16)}  # Each row is a piece.
    publisher.publish(whole)
    zeros = {"x": torch.zeros_like(whole["x"])}
    subscriber.fetch(sliced(zeros, *held) if held else zeros)
    with (
        WeightSubscriber(publisher.address, **LOOPBACK) as second,
        mock.patch.object(Box, "overlap", autospec=True, side_effect=Box.overlap) as overlap,
    ):
        second.fetch(state := sliced(zeros, 1, 1, 2))
    assert_equal(state, sliced(whole, 1, 1, 2))
    assert overlap.call_count < 10 * 64


def test_bad_arguments(publisher, subscriber):
    publisher.publish({"x": torch.ones(2)}, version=7)
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    for state, words in [
        ([torch.ones(2)], "a module or a state_dict"),
        ({1: torch.ones(2)}, "must be strings"),
        ({"x": 3}, "'x' must be a dense tensor .* is a int"),
        ({"x": torch.ones(2).to_sparse()}, "sparse"),
        ({"x": torch.ones(2, device="meta")}, "on the device meta"),
        ({"x": nn.UninitializedParameter()}, "UninitializedParameter"),
        ({"x": freed}, "has been freed"),
    ]:
        for call in (publisher.publish, subscriber.fetch):
            with pytest.raises(pushmesh.InvalidArgument, match=words):
                call(state)
    state = {"x": torch.zeros(2)}
    for call, words in [
        (lambda: publisher.publish(state, 7), "at least 8, not 7"),
        (lambda: subscriber.fetch({"x": torch.ones(1).expand(2)}), "expanded"),
        (lambda: subscriber.fetch(state, version=7, newer_than=6), "not both"),
        (lambda: subscriber.fetch(state, timeout=-1), "timeout"),
        (lambda: subscriber.wait("7"), "newer_than"),
        (lambda: WeightSlice(torch.ones(2), (3,), (4,)), "does not lie within"),
        (lambda: WeightSlice.shard(torch.ones(2), 0, 2, 2), "no shard 2 of 2"),
        (lambda: WeightPublisher(dtype=torch.int8), "dtype"),
        (lambda: WeightPublisher(max_snapshots=2), "max_snapshots"),
        (lambda: WeightSubscriber(publisher.address, patience=0), "patience"),
        (lambda: WeightSubscriber("host:1234", **LOOPBACK), "address"),
    ]:
        with pytest.raises(pushmesh.InvalidArgument, match=words):
            call()
    with pytest.raises(pushmesh.Mismatch, match=r"no rank of the publisher has x\[2:4\]"):
        publisher.publish({"x": WeightSlice.shard(torch.ones(2), 0, 0, 2)})
    assert (subscriber.fetch(state), state["x"].tolist()) == (7, [1, 1])
    assert publisher.publish(state) == 8


def test_the_address_of_another_endpoint():
    with (
        pushmesh.Endpoint("cache", **LOOPBACK) as other,
        WeightSubscriber(other.address, patience=0.02, **LOOPBACK) as subscriber,
        pytest.raises(pushmesh.PeerLost, match="cache does not answer: it is no WeightPublisher"),
    ):
        subscriber.fetch(blank())


def test_the_trainer_outlives_requests_that_make_no_sense(publisher, subscriber):
    with pushmesh.Endpoint(**LOOPBACK) as other, other.connect(publisher.address) as peer:
        for data in (b"", b"\xff", b"[]", b"{}", b'{"kind": "lease", "reader": "x"}'):
            peer.notify(data)
    assert publisher.publish(weights(1)) == subscriber.fetch(blank())


def test_waiting_for_versions(publisher):
    state = blank()
    # With this patience, only the trainer's news can end a wait in time.
    subscriber = WeightSubscriber(publisher.address, patience=9 * DEADLINE, **LOOPBACK)
    with ThreadPoolExecutor(1) as pool, subscriber:
        with pytest.raises(pushmesh.Timeout, match=r"trainer rank 0 .* no such version within 0 s"):
            subscriber.wait(timeout=0)
        for version, how in [(1, {}), (2, {"newer_than": 1}), (3, {"version": 3})]:
            with pytest.raises(pushmesh.Timeout):
                subscriber.fetch(state, timeout=0.01, **how)
            fetching = pool.submit(subscriber.fetch, state, **how)
            publisher.publish(weights(version))
            assert fetching.result(DEADLINE) == subscriber.wait(version - 1, timeout=0) == version
            assert_equal(state, weights(version))
        assert subscriber.fetch(state, version=2) == 2
        assert_equal(state, weights(2))
        with pytest.raises(pushmesh.RemoteError, match="does not have version 1"):
            subscriber.fetch(state, version=1)

        waiting = pool.submit(subscriber.wait, 3)
        assert subscriber.fetch(state) == 3
        subscriber.stop_relaying()
        subscriber.close()
        assert isinstance(waiting.exception(DEADLINE), pushmesh.Closed)
    publisher.close()
    with pytest.raises(pushmesh.Closed):
        publisher.publish(state)


def test_a_time_out_limits_only_the_wait_for_a_version(publisher, subscriber):
    state = blank()
    for version in (1, 2):
        with pytest.raises(pushmesh.Timeout, match="no such version"):
            subscriber.fetch(state, newer_than=subscriber.version, timeout=0)
        publisher.publish(weights(version))
        assert subscriber.fetch(state, newer_than=subscriber.version, timeout=0) == version
        assert_equal(state, weights(version))


def test_one_wait_holds_up_no_other(publisher, subscriber):
    publisher.publish(weights(1))
    with ThreadPoolExecutor(2) as pool, subscriber:
        first = pool.submit(subscriber.wait, 1)
        while not (publisher._service._tracker._waiting or first.done()):
            threading.Event().wait(0.01)
        assert pool.submit(subscriber.wait, timeout=0).result(DEADLINE) == 1
        publisher.publish(weights(2))
        assert first.result(DEADLINE) == 2


def test_a_checksum_tells_small_and_regular_changes():
    values = torch.randn(64, 1024).bfloat16()
    negated, swapped = values.clone(), values.clone()
    negated[:, 3] *= -1
    swapped[[2, 4]] = values[[4, 2]]
    changed = [values, negated, swapped, -values, values.roll(2, 1), torch.zeros_like(values)]
    assert len({0, *map(checksum, changed)}) == 1 + len(changed)
    odd = values.view(-1)[1:2049]
    assert checksum(odd) == checksum(odd.clone())
    assert checksum(values.t()) == checksum(values.t().contiguous())


@on_workers(1)
def test_memory_is_flat_over_versions_and_readers(rank):
    def usage():
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        counts = len(gc.get_objects()), len(os.listdir("/proc/self/fd")), threading.active_count()
        return pages * os.sysconf("SC_PAGE_SIZE"), *counts

    def relays():
        return sum(thread.name == "pushmesh-relay" for thread in threading.enumerate())

    def rounds(count):
        for _ in range(count):
            publisher.publish(source)
            lasting.fetch(state)
            with WeightSubscriber(publisher.address, **LOOPBACK) as passing:
                passing.fetch(other)
        await_withdrawals()
        # The test's own deadline ends this.
        while len(publisher._service._readers) > 1 or relays() > 1:
            threading.Event().wait(0.05)
        return usage()

    source, state, other = weights(1), blank(), blank()
    with WeightPublisher(**LOOPBACK) as publisher:
        lasting = WeightSubscriber(publisher.address, **LOOPBACK)
        before, after = rounds(10), rounds(40)
    grown = [late - early for early, late in zip(before, after, strict=True)]
    assert all(map(int.__lt__, grown, (8 * NBYTES, 100, 10, 1))), grown
