"""A table that has lost rows with a server is refused, until it is restored or dropped."""

from functools import partial

import numpy as np
import pytest

from pushmesh import InvalidArgument, PeerLost
from python_services import Service

KEYS = np.arange(1000)
ONES = np.ones((len(KEYS), 2), np.float32)
DECLARED = {"width": 2, "update": "add"}


@pytest.fixture
def service(job, tmp_path):
    return partial(Service, job, tmp_path)


def values(table):
    return set(np.from_dlpack(table.pull(KEYS)).ravel().tolist())


def assert_lost(worker, table, server, match):
    calls = [
        *(partial(table.pull, [key]) for key in range(8)),
        partial(table.push, KEYS, ONES),
        partial(table.assign, KEYS, ONES),
        table.stats,
        partial(worker.table, table.name),
        partial(worker.table, table.name, **DECLARED),
        partial(worker.save_tables, "latest"),
    ]
    for call in calls:
        with pytest.raises(PeerLost, match=match) as caught:
            call()
        assert (caught.value.role, caught.value.rank) == ("server", server)


@pytest.mark.parametrize(("servers", "victim"), [(1, 0), (2, 0), (2, 1)])
def test_it_is_refused_until_it_is_restored(service, servers, victim):
    job = service(2, servers)
    owner, other = job.workers
    table = owner.table("t", **DECLARED)
    table.push(KEYS, ONES)
    owner.save_tables("latest")
    job.kill(victim)
    assert_lost(owner, table, victim, f"server {victim}")
    job.start_server(victim)
    with pytest.raises(PeerLost, match='has been replaced, and its rows of "t" are lost'):
        other.table("t", **DECLARED)
    assert_lost(owner, table, victim, "restore a snapshot, or drop the table")
    assert values(other.table("new", **DECLARED)) == {0}

    other.restore_tables("latest")
    table.push(KEYS, ONES)
    assert values(table) == values(other.table("t")) == {2}
    owner.save_tables("latest")


@pytest.mark.parametrize("servers", [1, 2])
def test_it_can_be_dropped_and_declared_anew(service, servers):
    job = service(2, servers)
    owner, other = job.workers
    table = owner.table("t", **DECLARED)
    table.push(KEYS, ONES)
    job.replace(0)
    other.drop_table("t")
    with pytest.raises(InvalidArgument, match="has been dropped"):
        table.pull(KEYS)
    assert values(owner.table("t", 3)) == {0}
    owner.save_tables("latest")
    other.drop_table("t")
    job.replace(0)
    assert values(other.table("t", 4)) == {0}, "a table that was dropped cannot be lost"


@pytest.mark.parametrize("victims", [[0], [1], [0, 1], [1, 0, 1]])
def test_a_worker_that_restarts_is_refused_too(service, victims):
    job = service(1, 2)
    job.workers[0].table("t", **DECLARED).push(KEYS, ONES)
    job.workers[0].save_tables("latest")
    for victim in victims:
        worker = job.restart_worker(0)
        job.replace(victim)
    for call in (partial(worker.table, "t", **DECLARED), partial(worker.save_tables, "latest")):
        with pytest.raises(PeerLost, match=r"has been replaced.*restore a snapshot"):
            call()
    worker.restore_tables("latest")
    assert values(worker.table("t", **DECLARED)) == {1}
    assert values(worker.table("new", **DECLARED)) == {0}


def test_when_no_node_remembers_the_tables_each_name_must_be_dropped(service):
    job = service(1, 1)
    for name in ("t", "u"):
        job.workers[0].table(name, **DECLARED).push(KEYS, ONES)
    job.workers[0].save_tables("latest")
    worker = job.restart_worker(0)
    job.replace(0)
    worker.drop_table("t")
    assert values(worker.table("t", **DECLARED)) == {0}
    for call in (partial(worker.table, "u", **DECLARED), partial(worker.save_tables, "latest")):
        with pytest.raises(PeerLost, match="no node is left that knows"):
            call()
    worker.drop_table("u")
    worker.save_tables("latest")


@pytest.mark.parametrize("servers", [1, 2])
def test_synchronous_training_goes_on_from_the_snapshot(service, servers):
    job = service(3, servers)
    declared = {"update": "sgd", "lr": 1, "consistency": "sync"}
    *trainers, reader = [worker.table("t", 2, **declared) for worker in job.workers]
    reader.leave()

    def step():
        for op in [table.push_async(KEYS, ONES) for table in trainers]:
            op.wait()

    step()
    for table in trainers:
        table.lr = 0.25
    job.workers[0].save_tables("latest")
    for table in trainers:
        table.lr = 8
    step()
    job.replace(0)
    job.workers[0].restore_tables("latest")
    assert [table.lr for table in (*trainers, reader)] == [0.25] * 3
    step()
    assert values(reader) == {-2.5}


@pytest.mark.parametrize("victim", [0, 1])
def test_steps_go_on_without_a_worker_that_left_and_closed_before(service, victim):
    job = service(2, 2)
    table, other = [worker.table("t", **DECLARED, consistency="sync") for worker in job.workers]
    other.leave()
    job.workers.pop().close()
    table.push(KEYS, ONES)
    job.workers[0].save_tables("latest")
    job.replace(victim)
    job.workers[0].restore_tables("latest")
    table.push(KEYS, ONES)
    assert values(table) == {2}
