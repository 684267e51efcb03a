"""send and recv, groups, barriers and join."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pushmesh import Cancelled, Mismatch, Timeout
from python_teams import WORKERS, forms, on_every_worker

SIZES = pytest.mark.parametrize("size", [3, 200_001])


@SIZES
@on_every_worker
def test_send_and_recv_round_a_ring(w, size):
    after, before = (w.rank + 1) % WORKERS, (w.rank - 1) % WORKERS
    for recv in forms(w.recv):
        y = np.zeros((size, 2), int)
        op = w.send_async(np.arange(size) + w.rank, after)
        assert recv(y[:, 0], before) == before
        assert op.wait() is None
        assert_array_equal(y.T, [np.arange(size) + before, np.zeros(size)])


@on_every_worker
def test_tags_select_and_each_keeps_its_order(w):
    if w.rank == 0:
        ops = [w.send_async(bytes([i]), dst=1, tag=2**63 + i % 2) for i in range(6)]
        assert [op.wait() for op in ops] == [None] * 6
    elif w.rank == 1:
        y = memoryview(bytearray(6))
        for i in range(6):
            w.recv(y[i : i + 1], src=0, tag=2**63 + (i < 3))
        assert y.tolist() == [1, 3, 5, 0, 2, 4]


@SIZES
@on_every_worker
def test_recv_from_anyone_tells_the_sender_and_the_rows(w, size):
    if w.rank > 0:
        w.send(np.full((w.rank, size), w.rank), 0, 7)
        return
    senders = set()
    for recv in forms(w.recv):
        y = np.zeros((4, size), int)
        src, rows = recv(y, tag=7, allow_short=True)
        assert rows == src
        assert ([src] * rows + [0] * (4 - rows) == y.T).all()
        senders.add(src)
    assert senders == {1, 2}


@SIZES
@on_every_worker
def test_a_wrong_receive_buffer_fails_both_sides(w, size):
    for shape, dtype in [(size - 1, "float32"), (size + 1, "float32"), (size, "int32")]:
        if w.rank < 2:
            x = np.ones(size, np.float32) if w.rank == 0 else np.zeros(shape, dtype)
            with pytest.raises(Mismatch, match=f"float32.*{size}.*{dtype}.*{shape}"):
                w.send(x, 1) if w.rank == 0 else w.recv(x, 0)
            assert x.any() == (w.rank == 0)


@on_every_worker
def test_a_recv_that_was_given_up_takes_nothing(w):
    y = bytearray(1)
    if w.rank == 1:
        with pytest.raises(Timeout, match=r"worker 0.*tag 5"):
            w.recv(y, 0, tag=5, timeout=0.01)
        op = w.recv_async(y, tag=5)
        op.cancel()
        with pytest.raises(Cancelled):
            op.wait()
    w.barrier()
    if w.rank == 0:
        w.send(b"x", 1, tag=5)
    elif w.rank == 1:
        assert (w.recv(y, tag=5), y) == (0, b"x")


@SIZES
@on_every_worker
def test_a_group_orders_pieces_by_its_list_and_keeps_the_ranks_of_the_job(w, size):
    if w.rank == 1:
        return
    group = w.group(np.array([2, 0]), "ends")
    assert (group.ranks, group.size, group.name) == ((2, 0), 2, "ends")
    assert group.ranks[group.index] == w.rank
    x = np.full(size, w.rank + 1)
    for form in range(2):

        def call(method, *arguments, form=form, **keywords):
            return forms(method)[form](*arguments, **keywords, group=group)

        assert (call(w.allreduce, x.copy(), "mean") == 2).all()
        assert (call(w.broadcast, x.copy(), root=2) == 3).all()
        assert_array_equal(call(w.allgather, x), np.repeat([3, 1], size))
        assert_array_equal(call(w.alltoall, x[:2]), [3, 1])
        assert_array_equal(call(w.reduce_scatter, np.arange(3)), [0, 2] if w.rank == 2 else [4])
        assert call(w.scatter, np.arange(2), out=np.empty((), int)) == group.index
        assert_array_equal(call(w.reduce, x[:1].copy(), 2), [4] if w.rank == 2 else None)
        assert_array_equal(call(w.gather, x[:1], 2), [3, 1] if w.rank == 2 else None)
        assert call(w.barrier) is None
        assert call(w.join) == 0


@on_every_worker
def test_groups_do_not_mix(w):
    groups = [None, w.group(range(WORKERS), "a"), w.group(range(WORKERS), "b")]
    order = np.roll(range(3), w.rank)
    ops = {i: w.allreduce_async(np.full(2, i), group=groups[i]) for i in order}
    sends = [w.send_async(bytes([i]), (w.rank + 1) % WORKERS, group=groups[i]) for i in order]
    for i, group in enumerate(groups):
        y = bytearray(1)
        w.recv(y, group=group)
        assert (y[0], ops[i].wait()[0]) == (i, 3 * i)
    for op in sends:
        op.wait()


@on_every_worker
def test_a_late_worker_is_waited_for(w):
    x = np.ones(200_001)
    if w.rank == 2:
        for _ in range(2):
            w.recv(bytearray(0))
    ops = [w.allreduce_async(x), w.barrier_async(group=w.group(range(WORKERS)))]
    if w.rank < 2:
        for op in ops:
            # The other of these two may not have called yet either.
            with pytest.raises(Timeout, match=r"workers? (\d(, |-))?2\b"):
                op.wait(0.01)
        w.send(b"", 2)
    assert (ops[0].wait() == 3).all()
    ops[1].wait()


@SIZES
@on_every_worker
def test_join_lets_workers_run_different_numbers_of_steps(w, size):
    for steps, join in zip([[1, 4, 2], [3, 0, 1]], forms(w.join), strict=True):
        for step in range(steps[w.rank]):
            active = sum(step < count for count in steps)
            assert (w.allreduce(np.full(size, 6.0), "mean", name="g") == 2 * active).all()
        assert join() == np.argmax(steps)
    assert w.allreduce(np.ones(1)) == WORKERS


@on_every_worker
def test_a_root_that_has_joined_fails_the_others(w):
    if w.rank > 0:
        with pytest.raises(Mismatch, match=r"worker 0 has called join\(\)"):
            w.broadcast(np.ones(1), root=0)
    assert w.join() == 2
