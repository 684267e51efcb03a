"""Tables and snapshots, as Python spells them."""

import asyncio

import numpy as np
import pytest

from pushmesh import Closed, InvalidArgument, Mismatch, Server, Timeout, Worker
from python_jobs import DEADLINE, in_thread


@pytest.fixture
def worker(plain_job, tmp_path):
    return plain_job(1, 2, snapshot_dir=str(tmp_path)).join(Worker, Server, Server)[0]


def test_keys_come_in_any_form(worker):
    table = worker.table("t", 3, update="ADD ", dtype=np.float64, init_mean=1)
    table.push([5, -1, 5], np.arange(9.0).reshape(3, 3))
    expected = [[7, 9, 11], [4, 5, 6], [1, 1, 1]]
    for keys in ([5, 2**64 - 1, 0], (5, -1, 0), np.int32([5, -1, 0]), np.int64([0, -1, 5])[::-1]):
        assert np.asarray(table.pull(keys)).tolist() == expected
    assert table.pull(np.zeros((2, 4), int)).shape == (2, 4, 3)
    assert table.pull(range(0)).shape == (0, 3)
    stats = table.stats()
    assert (stats.rows, stats.step, sum(stats.server_rows), len(stats.server_rows)) == (2, 1, 2, 2)
    assert stats.nbytes >= 3 * 3 * 8


def test_every_call_has_both_forms(worker):
    async def main():
        table = await worker.table_async("t", 2, update="add", dtype="int64")
        await table.assign_async([1, 2], np.int64([[1, 1], [2, 2]]))
        await worker.save_tables_async("early")
        await table.push_async([1], np.int64([[10, 20]]))
        values = np.int64([[100, 100]])
        assert await table.push_pull_async([1], values, out=values) is values
        assert values.tolist() == [[111, 121]]
        assert np.asarray(table.push_pull([1], values, [2])).tolist() == [[2, 2]]
        assert (await table.stats_async()).step == 3
        await worker.restore_tables_async("early")
        assert np.asarray(await table.pull_async([1])).tolist() == [[1, 1]]
        await table.leave_async()

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


def test_a_dense_table_and_its_learning_rate(worker):
    table = worker.table("w", 6, dense=True, update="sgd", lr=0.5)
    table.assign(None, np.ones((2, 3), np.float32))
    table.push(None, np.ones(6, np.float32))
    table.lr = 2
    out = np.empty((3, 2), np.float32)
    assert table.push_pull(None, np.ones(6, np.float32), out=out) is out
    assert (out == -1.5).all()
    assert (table.pull().shape, table.lr, table.declaration["lr"]) == ((6,), 2, 0.5)


def test_a_declaration_can_be_read_back_and_used_again(worker):
    given = {"update": "adam", "betas": (0.5, 0.75), "consistency": "bounded", "staleness": 3}
    worker.table("t", 4, init="uniform", seed=2**63, **given)
    table = worker.table("t")
    assert (table.name, table.width, table.dtype, table.dense) == ("t", 4, "float32", False)
    assert table.declaration.items() >= (given | {"lr": 1e-3, "eps": 1e-8, "seed": 2**63}).items()
    twin = worker.table("twin", **table.declaration)
    assert np.array_equal(twin.pull([7, 8]), table.pull([7, 8]))
    assert np.asarray(table.pull([7, 8])).all()


def test_bad_input_is_refused_and_changes_nothing(worker):
    table = worker.table("t", 2, update="add")
    row = np.ones((1, 2), np.float32)
    for text, call in {
        "takes no 'momentum'": lambda: worker.table("u", 2, update="adam", momentum=0.9),
        "takes no 'staleness'": lambda: worker.table("u", 2, staleness=1),
        "takes no 'widht'": lambda: worker.table("u", 2, widht=1),
        "update must be one of": lambda: worker.table("u", 2, update="lion"),
        "betas": lambda: worker.table("u", 2, update="adam", betas=0.9),
        "lr must be a number": lambda: worker.table("u", 2, update="sgd", lr="fast"),
        "dense must be": lambda: worker.table("u", 2, dense="no"),
        "width": lambda: worker.table("u", -1),
        "needs a width": lambda: worker.table("u", update="sgd"),
        "unheard": lambda: worker.table("unheard"),
        "keys must be integers": lambda: table.push([1.5], row),
        "fit 64 bits": lambda: table.push([2**64], row),
        "float64": lambda: table.push([1], np.ones((1, 2))),
        "3": lambda: table.push([1], np.ones((1, 3), np.float32)),
        "keys": lambda: table.push(None, row),
        "read-only": lambda: table.pull([1], out=bytes(8)),
        "optimizer": lambda: setattr(table, "lr", 0.1),
        "name": lambda: worker.save_tables("../outside"),
        "never": lambda: worker.restore_tables("never"),
    }.items():
        with pytest.raises(InvalidArgument, match=text):
            call()
    with pytest.raises(Mismatch, match="width"):
        worker.table("t", 3, update="add")
    assert (table.stats().rows, table.stats().step, table.lr) == (0, 0, None)
    worker.close()
    with pytest.raises(Closed):
        table.pull([1])


def test_a_synchronous_step_waits_for_every_worker_that_has_not_left(plain_job):
    *workers, _ = plain_job(2, 1).join(Worker, Worker, Server)
    first, second = (w.table("t", 1, update="add", consistency="sync", mean=True) for w in workers)
    op = first.push_async([1], np.float32([[4]]))
    with pytest.raises(Timeout):
        op.wait(0.01)
    second.push([], np.empty((0, 1), np.float32))
    op.wait()
    assert np.asarray(first.pull([1])) == 2
    second.leave()
    first.push([1], np.float32([[4]]))
    assert first.stats().step == 2


def test_concurrent_adds_from_8_workers_lose_nothing(plain_job):
    workers = plain_job(8, 2).join(*[Worker] * 8, Server, Server)[:8]
    keys = np.random.default_rng(0).integers(50, size=(8, 25, 64))

    def add(worker):
        table = worker.table("counts", 2, update="add", dtype="int64")
        ops = [table.push_async(batch, np.ones((64, 2), int)) for batch in keys[worker.rank]]
        for op in ops:
            op.wait()

    for thread in [in_thread(add, worker) for worker in workers]:
        thread.result(DEADLINE)
    counts = np.asarray(workers[0].table("counts").pull(range(50)))
    assert counts.T.tolist() == [np.bincount(keys.ravel()).tolist()] * 2


def test_the_default_seed_follows_from_the_name(pair):
    worker, _ = pair

    def first_row(name, **seed):
        return np.from_dlpack(worker.table(name, 8, init="normal", **seed).pull([1])).tolist()

    assert first_row("users") != first_row("items")
    assert first_row("a", seed=0) == first_row("b", seed=0)
    assert first_row("copy", seed=worker.table("users").declaration["seed"]) == first_row("users")


@pytest.mark.parametrize("open_first", [False, True])
def test_a_restored_table_takes_what_is_left_out_from_its_snapshot(job, tmp_path, open_first):
    worker, _ = job(snapshot_dir=str(tmp_path)).join(Worker, Server)
    keywords = {"update": "adam", "amsgrad": True, "weight_decay": 0.5, "init": "normal"}
    table = worker.table("t", 4, lr=0.5, **keywords)
    table.lr = 0.001
    table.push([1], np.ones((1, 4), np.float32))
    worker.table("wide", 4, dtype="float64")
    worker.save_tables("s")
    saved = table.declaration | {"lr": 0.001}

    cases = [({}, {}), ({"update": "adam", "lr": 0.5, "weight_decay": 0}, {"weight_decay": 0})]
    for stated, changed in cases:
        fresh, _ = job(snapshot_dir=str(tmp_path)).join(Worker, Server)
        early = fresh.table("t", 4, **stated) if open_first else None
        fresh.restore_tables("s")
        resumed = early or fresh.table("t", 4, **stated)
        assert (resumed.declaration, resumed.lr) == (saved | changed, 0.001)
        assert np.array_equal(resumed.pull([1, 99]), table.pull([1, 99]))
        assert fresh.table("wide", 4).dtype == "float64"
        with pytest.raises(Mismatch, match="restored with amsgrad true, not false"):
            fresh.table("t", 4, update="adam", amsgrad=False)
