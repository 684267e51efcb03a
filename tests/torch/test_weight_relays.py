"""Readers in processes of their own, which pass versions on, and die, freeze or fall behind."""

import contextlib
import os
import signal

import pytest

import pushmesh
from pushmesh.torch._weights.tracker import Place, Tracker
from torch_jobs import DEADLINE
from torch_weights import NBYTES, Reader, Remote, Trainer

#: For readers that are to give up on another.
IMPATIENT = {"patience": 0.5, "cancel_timeout": 0.1}
#: A piece is 256 rows of the embedding.
PIECE = 256 * 256 * 4


class Cluster(contextlib.ExitStack):
    def __init__(self, transport):
        super().__init__()
        self._transport = transport

    def trainer(self, **keywords):
        trainer = self._start(Trainer, **keywords)
        self._address = trainer("address")
        trainer("publish")
        return trainer

    def reader(self, **keywords):
        return self._start(Reader, self._address, **{"patience": DEADLINE} | keywords)

    def _start(self, *arguments, **keywords):
        remote = Remote(*arguments, transport=self._transport, **keywords)
        self.callback(remote.kill)
        return remote


@pytest.fixture(params=["shm", "tcp"])
def cluster(request):
    with Cluster(request.param) as cluster:
        yield cluster


def pause(reader, pieces=3, **keywords):
    reader("pause_after", pieces)
    assert reader("fetch", **keywords) == "paused"
    return reader


def use_up_the_spare_snapshot(cluster, trainer):
    """Leaves a reader in the middle of version 1, and publishes version 2."""
    pause(cluster.reader())
    trainer("publish")


def test_the_trainer_sends_one_copy_to_readers_that_start_together(cluster):
    trainer = cluster.trainer()
    readers = [cluster.reader() for _ in range(4)]
    for version in (2, 3):
        for reader in readers:
            reader.start("fetch", newer_than=version - 1)
        trainer("publish")
        outcomes = sorted(reader.result() for reader in readers)
        assert outcomes == [(version, 0, NBYTES)] * 3 + [(version, NBYTES, 0)]


def test_the_trainer_sends_one_copy_to_readers_with_any_slices(cluster):
    cluster.trainer()
    shards = [(-1, 0, 2), (0, 1, 4), None, (-1, 1, 2), (0, 1, 4), (-1, 3, 8)]
    outcomes = [cluster.reader(shard=shard)("fetch") for shard in shards]
    assert sum(from_trainer for _, from_trainer, _ in outcomes) == NBYTES


def test_pieces_are_passed_on_before_the_rest_has_arrived(cluster):
    cluster.trainer()
    chain = [pause(cluster.reader()) for _ in range(3)]
    outcomes = [reader.resume().result() for reader in chain]
    assert outcomes == [(1, NBYTES, 0), (1, 0, NBYTES), (1, 0, NBYTES)]


def test_a_reader_can_keep_its_weights_to_itself(cluster):
    cluster.trainer()
    assert cluster.reader(relay=False)("fetch") == cluster.reader()("fetch") == (1, NBYTES, 0)


@pytest.mark.parametrize("fate", ["kill", "freeze", "hang"])
def test_a_chain_closes_over_a_lost_reader(cluster, fate):
    cluster.trainer()
    cluster.reader()("fetch")
    lost = pause(cluster.reader())
    follower = pause(cluster.reader(**IMPATIENT), 1)
    last = pause(cluster.reader(), 1)
    if fate != "hang":
        getattr(lost, fate)()
    last.resume()
    version, from_trainer, _ = follower.resume().result()
    # On a busy machine, the impatient one may give up on the first reader too.
    assert (version, from_trainer < NBYTES) == (1, True)
    assert last.result() == (1, 0, NBYTES)


@pytest.mark.parametrize("shard", [None, (-1, 1, 2)])
def test_weights_that_a_reader_has_changed_are_not_passed_on(cluster, shard):
    cluster.trainer()
    first = cluster.reader()
    first("fetch")
    first("change_one_element")
    _, from_trainer, from_readers = cluster.reader(shard=shard)("fetch")
    assert from_trainer > 0
    assert from_readers > 0


@pytest.mark.parametrize("how", ["share", "send", "resize"])
def test_a_relay_withdraws_memory_before_torch_frees_it(cluster, how):
    cluster.trainer()
    first = cluster.reader()
    first("fetch")
    follower = pause(cluster.reader(), 1)
    first("move_last_storage", how)
    version, from_trainer, _ = follower.resume().result()
    # A failed checksum of the freed memory would send only the last third to the trainer.
    assert (version, from_trainer > NBYTES // 2) == (1, True)
    assert first("held") == first("fetch")[0] == 1


def test_a_relay_that_goes_on_to_the_next_version_serves_none_of_it_as_the_last(cluster):
    trainer, first = cluster.trainer(), cluster.reader()
    first("fetch")
    follower = pause(cluster.reader(), 1)
    trainer("publish")
    assert first("fetch") == (2, NBYTES, 0)
    version, from_trainer, from_readers = follower.resume().result()
    assert (version, from_trainer > 0, from_readers >= PIECE) == (1, True, True)


def test_a_slow_reader_ends_however_often_the_trainer_publishes(cluster):
    trainer = cluster.trainer()
    slow = pause(cluster.reader())
    trainer("publish")
    later = pause(cluster.reader())
    assert trainer("publish", 5) == 7
    trainer("await_withdrawals")
    assert slow.resume().result() == (1, NBYTES, 0)
    assert later.resume().result() == (7, NBYTES, 0)


def test_a_frozen_reader_holds_up_nobody_and_recovers(cluster):
    # A trainer that waited for the reader to let go of a snapshot would miss the test's deadline.
    trainer = cluster.trainer(cancel_timeout=9 * DEADLINE)
    use_up_the_spare_snapshot(cluster, trainer)
    frozen = pause(cluster.reader())
    frozen.freeze()
    assert trainer("publish", 4) == 6
    assert cluster.reader()("fetch") == (6, NBYTES, 0)
    frozen.thaw()
    trainer("await_withdrawals")
    assert frozen.resume().result() == (6, 0, NBYTES)


def test_a_version_that_was_asked_for_by_number_is_not_replaced(cluster):
    trainer = cluster.trainer()
    use_up_the_spare_snapshot(cluster, trainer)
    reader = pause(cluster.reader(), version=2)
    trainer("publish", 2)
    trainer("await_withdrawals")
    with pytest.raises(pushmesh.RemoteError, match="does not have version 2"):
        reader.resume().result()
    assert reader("held") is None
    assert reader("fetch") == (4, NBYTES, 0)


@pytest.mark.parametrize(("atomic", "held"), [(False, None), (True, 1)])
def test_a_dead_trainer_is_named(cluster, atomic, held):
    trainer = cluster.trainer()
    reader, waiter = cluster.reader(atomic=atomic), cluster.reader()
    reader("fetch")
    assert waiter("wait") == 1
    trainer("publish")
    pause(reader, 1)
    waiter.start("wait", 2)
    trainer.kill()
    for each in (reader.resume(), waiter):
        with pytest.raises(pushmesh.PeerLost, match=rf"trainer rank 0 \(.*pid {trainer.pid}\)"):
            each.result()
    assert reader("held") == held


def test_a_frozen_trainer_is_named_and_can_come_back(cluster):
    trainer = cluster.trainer()
    reader = cluster.reader(peer_timeout=1, **IMPATIENT)
    reader("fetch")
    trainer.freeze()
    with pytest.raises(pushmesh.PeerLost, match=rf"trainer rank 0 \(.*pid {trainer.pid}\)"):
        reader("fetch", newer_than=1)
    assert reader("held") == 1
    trainer.thaw()
    assert trainer("publish") == reader("fetch", newer_than=1)[0] == 2


def test_a_signal_handler_can_close_a_subscriber_that_is_fetching(cluster):
    cluster.trainer()
    reader = cluster.reader()
    reader("close_on", signal.SIGUSR1)
    os.kill(pause(reader).pid, signal.SIGUSR1)
    with pytest.raises(pushmesh.Closed):
        reader.resume().result()


def test_a_lease_that_is_not_renewed_keeps_no_version():
    tracker = Tracker()
    for version, reader in enumerate(["frozen", "slow", "quick"], 1):
        tracker.add({"version": version})
        tracker.lease(reader, version, now=version, seconds=5)
    tracker.lease("slow", 2, now=6, seconds=5)
    assert tracker.trim(2, now=9) == [3, 2]


def test_a_repeated_request_cannot_put_a_reader_behind_its_follower():
    tracker = Tracker()
    for reader in ("first", "second", "first"):
        tracker.join(reader, Place(7, 1, "whole", {"address": reader}))
    assert tracker.relays_for("first", ()) == []
    assert tracker.relays_for("second", ()) == [{"address": "first"}]
