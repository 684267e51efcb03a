"""Horovod's interface, on any number of ranks. Its argument is the number of ranks on each host."""

import gc
import json
import sys
import weakref

import torch
from common import batch, equal, loss, raises, run_checks, same_parameters, sgd, train_digits, twins

import horovod.torch as hvd

assert not hvd.is_initialized()
with raises(ValueError, "hvd.init()"):
    hvd.rank()
hvd.init()
hvd.init()
RANK, SIZE, LOCAL_SIZE = hvd.rank(), hvd.size(), int(sys.argv[1])
RANKS = range(SIZE)
TOTAL = sum(rank + 1 for rank in RANKS)
MEAN = TOTAL / SIZE


def own(*shape, dtype=torch.float32):
    return torch.full(shape, RANK + 1, dtype=dtype)


def check_places():
    assert (hvd.cross_rank(), hvd.local_rank()) == divmod(RANK, LOCAL_SIZE)
    assert (hvd.cross_size(), hvd.local_size()) == (SIZE // LOCAL_SIZE, LOCAL_SIZE)
    assert hvd.is_homogeneous()
    assert hvd.mpi_threads_supported()
    assert not any([hvd.nccl_built(), hvd.mpi_enabled(), hvd.gloo_enabled(), hvd.cuda_built()])


def check_allreduce():
    given = own(2)
    product = torch.arange(1, SIZE + 1).prod()
    for op, expected in [(None, MEAN), (hvd.Sum, TOTAL), (hvd.Min, 1), (hvd.Max, SIZE)]:
        equal(hvd.allreduce(given, op=op), [expected] * 2)
    equal(hvd.allreduce(given, op=hvd.Product), [product] * 2)
    equal(given, own(2))
    equal(hvd.allreduce(own(), False, "old style"), TOTAL)
    equal(hvd.allreduce(own(), prescale_factor=2, postscale_factor=3), 6 * MEAN)
    equal(hvd.allreduce(own(dtype=torch.int32), prescale_factor=2, postscale_factor=3), 6 * MEAN)
    halved = hvd.allreduce(torch.tensor(0.1), compression=hvd.Compression.fp16)
    assert (halved.dtype, halved.item()) == (torch.float32, torch.tensor(0.1).half().item())
    assert hvd.allreduce_(given, op=hvd.Sum) is given
    equal(given, [TOTAL] * 2)
    pair = [own(1), own(2, dtype=torch.int64)]
    for sums in (
        hvd.grouped_allreduce(pair, op=hvd.Sum),
        hvd.grouped_allreduce_(pair, False),
        pair,
    ):
        equal(torch.cat(list(sums)), [TOTAL] * 3)
    with raises(NotImplementedError, "Adasum"):
        hvd.allreduce(given, op=hvd.Adasum)


def check_a_polled_average_is_there():
    handle = hvd.allreduce_async_(x := torch.tensor([2 * SIZE * (hvd.rank() == 0)]))
    while not hvd.poll(handle):
        pass
    equal(x, [2])


def check_integer_averages_round_towards_zero():
    alone = torch.tensor([-3, -5, 3, -4 * SIZE]) * (RANK == 0)
    expected = [int(-3 / SIZE), int(-5 / SIZE), int(3 / SIZE), -4]
    assert hvd.allreduce(alone).tolist() == expected
    assert hvd.allreduce_(alone.to(torch.int8)).tolist() == expected
    assert hvd.reducescatter(alone.expand(SIZE, 4)).tolist() == [expected]
    assert hvd.allreduce(alone, postscale_factor=SIZE).tolist() == [-3, -5, 3, -4 * SIZE]
    for dtype in (torch.uint8, torch.int32, torch.int64):
        limits = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
        assert hvd.allreduce(limits).tolist() == limits.tolist()


def check_a_name_in_flight_is_refused():
    if SIZE == 1:
        return
    sparse = own(1).to_sparse()
    for start in (
        hvd.allreduce_async,
        hvd.allgather_async,
        hvd.alltoall_async,
        hvd.reducescatter_async,
        lambda tensor, name: hvd.grouped_allreduce_async([tensor, tensor], name=name),
        lambda tensor, name: hvd.broadcast_async(tensor, 1, name),
        lambda _, name: hvd.sparse_allreduce_async(sparse, name, hvd.Sum),
    ):
        if RANK == 0:
            handle = start(own(SIZE), name="twice")
            with raises(ValueError, '"twice" is in use'):
                start(own(SIZE), name="twice")
        hvd.barrier()
        if RANK > 0:
            handle = start(own(SIZE), name="twice")
        _ = handle() if callable(handle) else hvd.synchronize(handle)


def check_names_match_in_any_order():
    order = [(RANK + turn) % 5 for turn in range(5)]
    handles = {n: hvd.allreduce_async(own(n + 1), name=f"tensor {n}") for n in order}
    for n, handle in sorted(handles.items()):
        while not hvd.poll(handle):
            pass
        equal(hvd.synchronize(handle), [MEAN] * (n + 1))


def check_a_mismatch_leaves_the_job_usable():
    if SIZE > 1:
        with raises(hvd.HorovodInternalError, "uneven"):
            hvd.allreduce(own(RANK + 1), name="uneven")
        # A failure that nobody has seen keeps the name, and one that was raised frees it.
        failed = hvd.allreduce_async(own(RANK + 1), name="uneven")
        while not hvd.poll(failed):
            pass
        with raises(ValueError, "is in use"):
            hvd.allreduce(own(), name="uneven")
        with raises(hvd.HorovodInternalError, "uneven"):
            hvd.synchronize(failed)
        equal(hvd.allreduce(own(), name="uneven"), MEAN)
        with raises(hvd.HorovodInternalError, "differ in operation"):
            _ = hvd.allreduce(own()) if RANK else hvd.broadcast(own(), 0)
        with raises(hvd.HorovodInternalError, "differ in"):
            hvd.allreduce(own(dtype=torch.int32 if RANK else torch.float32))


def check_rows():
    expected = torch.cat([torch.full((rank, 2), rank + 1.0) for rank in RANKS])
    equal(hvd.allgather(own(RANK, 2)), expected)
    handle = hvd.grouped_allgather_async([own(RANK, 2), own(1)], "both")
    equal(hvd.synchronize(handle)[1], [rank + 1 for rank in RANKS])
    given = own(2)
    equal(hvd.broadcast(given, root_rank=SIZE - 1), [SIZE] * 2)
    equal(given, own(2))
    hvd.broadcast_(given, 0)
    equal(given, [1, 1])
    equal(hvd.alltoall(own(SIZE)), [rank + 1 for rank in RANKS])
    received, rows = hvd.alltoall(own(sum(RANKS)), splits=torch.tensor(RANKS))
    equal(received, [rank + 1 for rank in RANKS for _ in range(RANK)])
    assert rows.tolist() == [RANK] * SIZE
    whole = torch.arange(SIZE + 1.0)
    equal(hvd.reducescatter(whole * (RANK + 1)), whole.tensor_split(SIZE)[RANK] * MEAN)
    handle = hvd.grouped_reducescatter_async([own(SIZE, 2)], op=hvd.Sum, postscale_factor=2)
    equal(hvd.synchronize(handle)[0], [[2 * TOTAL] * 2])
    sparse = torch.eye(SIZE)[RANK].to_sparse()
    equal(hvd.sparse_allreduce_async(sparse, "sparse", hvd.Average)().to_dense(), [1 / SIZE] * SIZE)


def check_gradients():
    def gradient(collective):
        given = own(SIZE).requires_grad_()
        (collective(given) * (RANK + 1)).sum().backward()
        return given.grad

    equal(gradient(hvd.allreduce), [MEAN] * SIZE)
    equal(gradient(lambda x: hvd.grouped_allreduce([x, x], op=hvd.Sum)[1]), [TOTAL] * SIZE)
    equal(gradient(lambda x: hvd.allreduce(x, op=hvd.Min)), [TOTAL * (RANK == 0)] * SIZE)
    equal(gradient(lambda x: hvd.allgather(x[: RANK + 1])), [MEAN * (r <= RANK) for r in RANKS])
    equal(gradient(lambda x: hvd.broadcast(x, 0)), [MEAN * (RANK == 0)] * SIZE)
    equal(gradient(lambda x: hvd.allreduce(x).sgn()), [0] * SIZE)  # A zero that has no memory.
    equal(gradient(hvd.alltoall), [rank + 1 for rank in RANKS])
    equal(gradient(hvd.reducescatter), [rank + 1 for rank in RANKS])


def check_objects():
    assert hvd.broadcast_object(lambda: RANK, SIZE - 1)() == SIZE - 1
    assert hvd.allgather_object({"rank": RANK}) == [{"rank": rank} for rank in RANKS]


def check_process_sets():
    assert hvd.global_process_set.ranks == list(RANKS)
    if SIZE == 1:
        return
    evens = hvd.add_process_set(range(0, SIZE, 2))
    assert (evens.size(), evens.included()) == (SIZE // 2, RANK % 2 == 0)
    if evens.included():
        equal(hvd.allgather(own(1), process_set=evens), [rank + 1 for rank in evens.ranks])
        hvd.barrier(evens)
    else:
        with raises(ValueError, "not a member"):
            hvd.allreduce(own(), process_set=evens)
    model, twin = twins()
    optimizer = hvd.DistributedOptimizer(sgd(model), process_set=evens)
    loss(model, 0, [RANK]).backward()
    optimizer.step()
    loss(twin, 0, evens.ranks if evens.included() else [RANK]).backward()
    sgd(twin).step()
    same_parameters(model, twin)
    again, last = hvd.ProcessSet(evens.ranks), hvd.ProcessSet([SIZE - 1])
    with raises(ValueError, "already"):
        hvd.init(process_sets=[last, hvd.ProcessSet(last.ranks)])
    hvd.init(process_sets=[again, last])
    assert (again.process_set_id, last.process_set_id) == (evens.process_set_id, 2)
    assert hvd.remove_process_set(evens)
    assert again.process_set_id is None
    assert not hvd.remove_process_set(hvd.global_process_set)


def check_optimizer_with_accumulation_and_clipping():
    model, twin = twins()
    optimizer = hvd.DistributedOptimizer(
        sgd(model),
        model.named_parameters(),
        backward_passes_per_step=2,
        gradient_predivide_factor=4,
    )
    plain = sgd(twin)
    for step in (0, 2):
        optimizer.zero_grad()
        plain.zero_grad()
        for part in (step, step + 1):
            loss(model, part, [RANK]).backward()
            loss(twin, part, RANKS).backward()
        optimizer.synchronize()
        for each in (model, twin):
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        with optimizer.skip_synchronize():
            optimizer.step()
        plain.step()
    same_parameters(model, twin)
    fresh = optimizer if RANK == 0 else torch.optim.SGD(model.parameters(), lr=9)
    hvd.broadcast_optimizer_state(fresh, root_rank=0)
    assert fresh.param_groups[0]["lr"] == 0.1
    torch.testing.assert_close(fresh.state_dict()["state"], plain.state_dict()["state"])


def check_a_dropped_optimizer_lasts_as_long_as_its_model():
    model = torch.nn.Linear(1, 1, bias=False)
    hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    gc.collect()
    model(own(1)).backward()
    equal(model.weight.grad, [[MEAN]])
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def check_sparse_gradients_come_back_sparse():
    for make in (torch.optim.SGD, torch.optim.SparseAdam):
        table = torch.nn.Embedding(SIZE + 1, 2, sparse=True)
        optimizer = hvd.DistributedOptimizer(make(table.parameters()), sparse_as_dense=True)
        hvd.broadcast_optimizer_state(optimizer, 0, model=table)
        # Rank 1 uses no rows.
        if RANK != 1:
            table(torch.tensor([RANK])).sum().backward()
        optimizer.step()
        assert table.weight.grad.is_sparse
        used = [row < SIZE and row != 1 for row in range(SIZE + 1)]
        equal(table.weight.grad.to_dense(), [[each / SIZE] * 2 for each in used])


def check_a_lazy_model_in_the_usual_script():
    torch.manual_seed(RANK)
    model = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Linear(4, 2))
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    equal(model[1].bias.grad, [0, 0])
    loss(model, 0, [RANK]).backward()
    optimizer.step()
    for parameter in model.parameters():
        equal(parameter, hvd.broadcast(parameter.detach(), 0))


def check_sync_batch_norm():
    # Rank 1 has an empty batch, and the mean is far from 0.
    parts = [batch(0, rank)[: 0 if rank == 1 else 5 - rank].double() + 1e3 for rank in RANKS]
    weights = [batch(1, rank)[: len(part)] for rank, part in enumerate(parts)]
    ours, plain = hvd.SyncBatchNorm(3).double(), torch.nn.BatchNorm1d(3).double()
    given, whole = parts[RANK].clone().requires_grad_(), torch.cat(parts).requires_grad_()
    output, expected = ours(given), plain(whole)
    (output * weights[RANK]).sum().backward()
    (expected * torch.cat(weights)).sum().backward()
    rows = [len(part) for part in parts]
    equal(output, expected.split(rows)[RANK])
    equal(given.grad, whole.grad.split(rows)[RANK])
    equal(hvd.allreduce(ours.weight.grad, op=hvd.Sum), plain.weight.grad)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def check_join():
    model, _ = twins()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    for step in range(RANK + 1):
        equal(hvd.allreduce(torch.ones(()), name="still here"), (SIZE - step) / SIZE)
        loss(model, step, [RANK]).backward()
        optimizer.step()
    assert hvd.join() == SIZE - 1
    if RANK > 0:
        for broadcast in (
            lambda: hvd.broadcast(own(), 1),
            lambda: hvd.synchronize(hvd.broadcast_async_(own(), 1, "named")),
            lambda: hvd.broadcast_object(RANK, 1),
            lambda: hvd.broadcast_parameters(model.state_dict(), 1),
            lambda: hvd.broadcast_optimizer_state(optimizer, 1),
        ):
            with raises(hvd.HorovodInternalError, "a broadcast needs every rank"):
                broadcast()
        assert hvd.allreduce(torch.tensor(-1)) == 0
    hvd.join()
    equal(hvd.broadcast(own(), 0), 1)


def check_timeline():
    hvd.start_timeline("timeline.json")
    hvd.allreduce(own(), name='a "quoted" name')
    hvd.stop_timeline()
    if RANK == 0:
        with open("timeline.json") as file:
            (event,) = (event for event in json.load(file) if event["ph"] == "X")
        assert (event["name"], event["args"]["name"]) == ("allreduce", 'a "quoted" name')
        assert event["dur"] > 0


def check_an_elastic_program_in_a_static_job():
    @hvd.elastic.run
    def train(state):
        state.commit()
        return state.origin

    assert train(hvd.elastic.TorchState(origin=RANK)) == 0


def check_refusals():
    with raises(NotImplementedError, "Adasum"):
        hvd.DistributedOptimizer(sgd(twins()[0]), op=hvd.Adasum)
    model, _ = twins()
    with raises(ValueError, "lacks parameter 2"):
        hvd.DistributedOptimizer(sgd(model), model[0].named_parameters())
    with raises(ValueError, "repeats weight, bias"):
        hvd.DistributedOptimizer(sgd(model), (p for part in model for p in part.named_parameters()))


def check_modules_that_libraries_reach_into():
    assert hvd.mpi_ops.allreduce is hvd.allreduce
    assert hvd.compression.Compression is hvd.Compression
    assert hvd.functions.broadcast_object is hvd.broadcast_object
    assert hvd.optimizer.DistributedOptimizer is hvd.DistributedOptimizer


run_checks(globals())
train_digits("horovod")
hvd.shutdown()
assert not hvd.is_initialized()
hvd.init()
equal(hvd.allreduce(own()), MEAN)
print(f"rank {RANK} of {SIZE} passed")
