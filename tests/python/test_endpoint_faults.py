"""Endpoints whose peers die, freeze, restart or change their minds."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

from pushmesh import Cancelled, Closed, InvalidArgument, PeerLost, RemoteError, Timeout
from python_endpoints import MIB, endless, noise, zeros
from python_jobs import DEADLINE, FATES, footprint, freeze, wait_until

SIZE = 4 * MIB
KINDS = pytest.mark.parametrize("kind", ["plain", "alloc"])
VERBS = pytest.mark.parametrize("verb", ["read", "write"])


class Flood:
    """A transfer that has moved some of its bytes, and is far from its end."""

    def __init__(self, endpoint, owner, verb, kind):
        self.owner, self.reads, self.peer = owner, verb == "read", endpoint.connect(owner.address)
        self.endpoint, self.ours = endpoint, zeros(endpoint, SIZE, kind)
        self.local = endpoint.register(self.ours)
        self.key = owner.share(SIZE, kind=kind, seed=1 if self.reads else None)
        self.ours[:] = 0 if self.reads else 1
        start = self.peer.read_async if self.reads else self.peer.write_async
        self.op = start(endless(self.local.key, SIZE), endless(self.key, SIZE), notify=b"wrongly")
        arrived = f"bool(arrays[{self.key}].any())"
        wait_until(self.ours.any if self.reads else lambda: owner.ask(arrived))

    def settle(self):
        """Sends more through the link, both ways, than can be on its way."""
        key, scratch = self.owner.share(SIZE), self.endpoint.register(bytearray(SIZE))
        self.peer.write(scratch, [(key, 0, SIZE)])
        self.peer.read(scratch, [(key, 0, SIZE)])
        assert self.owner.ask("ep.notifications()") == []


@KINDS
@VERBS
@pytest.mark.parametrize("how", ["cancel", "unregister"])
def test_nobody_touches_memory_that_was_taken_back(endpoints, owner, verb, kind, how):
    flood = Flood(endpoints.here(), owner, verb, kind)
    flood.op.cancel() if how == "cancel" else flood.local.unregister()
    flood.ours[:] = 0xDD
    with pytest.raises(Cancelled):
        flood.op.wait()
    flood.settle()
    assert (flood.ours == 0xDD).all()
    assert flood.reads or owner.ask(f"int(arrays[{flood.key}].max())") == 1


@KINDS
@VERBS
def test_nobody_touches_memory_that_its_owner_has_unregistered(endpoints, owner, verb, kind):
    flood = Flood(endpoints.here(), owner, verb, kind)
    owner.ask(f"registrations[{flood.key}].unregister(), arrays[{flood.key}].fill(0xEE)")
    with pytest.raises(RemoteError, match=r'"owner".* unregistered') as caught:
        flood.op.wait()
    assert caught.value.role == "endpoint"
    flood.settle()
    assert owner.holds(flood.key, b"\xee" * SIZE)
    assert not flood.reads or ((flood.ours == noise(SIZE, 1)) | (flood.ours == 0)).all()


@KINDS
def test_a_frozen_peer_does_not_touch_memory_that_was_taken_back(endpoints, kind):
    endpoint, owner = endpoints.here(cancel_timeout=0.1), endpoints.elsewhere()
    flood = Flood(endpoint, owner, "read", kind)
    freeze(owner)
    flood.op.cancel()
    flood.ours[:] = 0xDD
    owner.signal(signal.SIGCONT)
    owner.ask("ep.close()")
    assert (flood.ours == 0xDD).all()


@FATES
def test_a_lost_peer_fails_only_its_own_transfers(endpoints, owner, fate):
    # A kill has to be noticed by other means than the peer time-out.
    patience = 1.5 if fate == signal.SIGSTOP else 10 * DEADLINE
    endpoint = endpoints.here(peer_timeout=patience, cancel_timeout=0.1)
    victim = endpoints.elsewhere("victim")
    reading, writing = (Flood(endpoint, victim, verb, "alloc") for verb in ("read", "write"))
    spared = Flood(endpoint, owner, "read", "plain")
    victim.signal(fate)
    name = rf'"victim" \(.*pid {victim.pid}\)'
    for call in [
        reading.op.wait,
        writing.op.wait,
        reading.peer.wait_ready,
        lambda: writing.peer.notify(b""),
    ]:
        with pytest.raises(PeerLost, match=name) as caught:
            call()
        assert caught.value.role == "endpoint"
    assert not spared.op.done()
    spared.op.cancel()
    spared.settle()


@FATES
@KINDS
def test_an_owner_outlives_a_peer_that_is_lost_while_it_writes(endpoints, fate, kind):
    endpoint, writer = endpoints.here(cancel_timeout=0.1), endpoints.elsewhere("writer")
    ours, theirs = zeros(endpoint, SIZE, kind), writer.share(SIZE, seed=1)
    registration = endpoint.register(ours, "write")
    sides = (
        f"Ranges.pages({key}, {SIZE}, 1 << 14, stride=0)" for key in (theirs, registration.key)
    )
    writer.proceed(f"ep.connect({endpoint.address!r}).write({', '.join(sides)}, notify=b'wrongly')")
    wait_until(ours.any)
    freeze(writer) if fate == signal.SIGSTOP else writer.signal(fate)
    registration.unregister()
    ours[:] = 0xDD
    writer.signal(signal.SIGCONT)
    writer.process.wait(DEADLINE)
    assert (ours == 0xDD).all()
    endpoint.connect(endpoint.address).notify(b"alive")
    assert endpoint.notifications() == [("tester", b"alive")]


def test_an_address_and_its_keys_are_stale_after_a_restart(endpoints):
    endpoint, first = endpoints.here(), endpoints.elsewhere()
    stale = [(first.share(8, seed=1), 0, 8)]
    first.close()
    second, local = endpoints.elsewhere(), endpoint.register(ours := bytearray(b"original"))
    key = second.share(8, seed=2)
    with pytest.raises(PeerLost, match=r'"owner".* stale'):
        endpoint.connect(first.address)
    with pytest.raises(PeerLost, match=r'"owner".* stale'):
        endpoint.connect(first.address, wait=False).write(local, stale)
    peer = endpoint.connect(second.address)
    for call in (peer.read, peer.write):
        with pytest.raises(InvalidArgument, match="stale after a restart"):
            call(local, stale)
    assert ours == b"original"
    assert second.holds(key, noise(8, 2))


def listeners(pid):
    """The families and addresses at which a process listens."""
    own = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # The link to an earlier test's peer.
            own.add(os.readlink(path))
    for row in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
        if row[3] == "0A" and f"socket:[{row[9]}]" in own:
            yield socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", int(row[1][-4:], 16))
    for row in map(str.split, Path("/proc/net/unix").read_text().splitlines()):
        if row[3] == "00010000" and f"socket:[{row[6]}]" in own:
            yield socket.AF_UNIX, int(row[4], 16), row[7].replace("@", "\0", 1)


def test_more_connections_than_descriptors_fail_and_leave_the_endpoint_usable(endpoints, owner):
    frozen = endpoints.elsewhere()
    freeze(frozen)
    program = endpoints.run(f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
endpoint = pushmesh.Endpoint(peer_timeout=2)
for peer in [endpoint.connect({frozen.address!r}, wait=False) for _ in range(300)]:
    try:
        peer.wait_ready()
    except pushmesh.PeerLost:
        continue
    sys.exit("it connected to a frozen peer")
endpoint.connect({owner.address!r}).notify(b"alive")
print("done")
""")
    program.expect("done")
    assert owner.ask("[each.data for each in ep.notifications()]") == [b"alive"]


def test_a_stranger_at_the_port_gets_nothing(endpoints, owner):
    key, secret = owner.share(64, seed=9), noise(64, 9)
    [(family, kind, address)] = listeners(owner.pid)
    heard = b""
    for junk in (b"GET / HTTP/1.0\r\n\r\n", bytes(4096), key.to_bytes(8, "little") * 99):
        with socket.socket(family, kind) as stranger, contextlib.suppress(ConnectionError):
            stranger.settimeout(DEADLINE)
            stranger.connect(address)
            stranger.sendall(junk)
            with contextlib.suppress(OSError):  # It has been hung up on already.
                stranger.shutdown(socket.SHUT_WR)
            while more := stranger.recv(4096):
                heard += more
    assert secret[:8].tobytes() not in heard
    assert b"owner" not in heard

    with socket.socket(family, kind) as silent:
        silent.connect(address)
        endpoint = endpoints.here()
        endpoint.connect(owner.address).read(
            endpoint.register(out := bytearray(64)), [(key, 0, 64)]
        )
    assert out == secret.tobytes()
    assert owner.ask("ep.notifications()") == []


def test_time_outs_and_cancelled_tasks_name_and_leave_a_frozen_peer(endpoints):
    endpoint, owner = endpoints.here(cancel_timeout=0.1), endpoints.elsewhere()
    peer = endpoint.connect(owner.address)
    freeze(owner)
    with pytest.raises(Timeout, match='"owner"'):
        endpoint.connect(owner.address, timeout=0.05)

    async def give_up(op):
        async with asyncio.timeout(0.01):
            await op

    op = endpoint.connect(owner.address, wait=False).notify_async(b"")
    with pytest.raises(TimeoutError):
        asyncio.run(give_up(op))
    with pytest.raises(Cancelled):
        op.wait(0)
    with pytest.raises(Timeout, match=r'"hello".*"owner"'):
        peer.notify(b"", timeout=0.05, name="hello")


def test_ctrl_c_ends_each_wait(endpoints, owner):
    key = owner.share(SIZE)
    program = endpoints.run(f"""
        ep = pushmesh.Endpoint()
        peer, local = ep.connect({owner.address!r}), ep.register(bytearray({SIZE}))
        sides = [pushmesh.Ranges.pages(k, {SIZE}, 1 << 18, stride=0) for k in (local.key, {key})]
        for wait in (lambda: ep.notifications(None), lambda: peer.read(*sides)):
            try:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
            except KeyboardInterrupt:
                peer.read(local, sides[1][0])
                print("interrupted")
    """)
    assert program.finish().count("interrupted") == 2


ENDINGS = {
    "peer's with": "with ep.connect(address) as peer: op = {}\nos._exit(0)",
    "peer's close": "peer = ep.connect(address); {}; peer.close(); os._exit(0)",
    "queue": "peer = ep.connect(address); {}; peer.close(); os._exit(0)",
    "peer dropped": "peer = ep.connect(address, wait=False); {}; del peer; ep.close(); os._exit(0)",
    "collected": "peer = ep.connect(address); {}; del peer, ep; os._exit(0)",
    "exit": "peer = ep.connect(address, wait=False); op = {}",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_last_write_arrives(endpoints, ending):
    endpoint, ours = endpoints.here(), np.zeros(4 * SIZE, np.uint8)
    remote = [(endpoint.register(ours, "write").key, 0, ours.size)]
    queue = "ep.completion_queue()" if ending == "queue" else None
    write = f"peer.write_async(ep.register(b'7' * {ours.size}), {remote}, notify=b'', queue=queue)"
    start = f"ep, address = pushmesh.Endpoint('last'), {endpoint.address!r}; queue = {queue}\n"
    assert endpoints.run(start + ENDINGS[ending].format(write)).finish() == ""
    assert endpoint.notifications() == [("last", b"")]
    assert (ours == ord("7")).all()


def test_a_dropped_write_that_fails_is_logged(endpoint, caplog):
    registration = endpoint.register(bytearray(8), "read")
    with endpoint.connect(endpoint.address) as peer:
        peer.write_async(registration, [(registration.key, 0, 8)])
        peer.notify(b"")
    assert "nobody waited for" in caplog.text
    assert "read-only" in caplog.text


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_endpoint_alone(endpoints, owner):
    endpoint, remote = endpoints.here(), [(owner.share(SIZE, seed=1), 0, SIZE)]
    peer, local = endpoint.connect(owner.address), endpoint.register(ours := bytearray(SIZE))

    def in_child():
        for call in (lambda: peer.read(local, remote), endpoint.notifications):
            with pytest.raises(Closed):
                call()
        local.unregister()
        peer.close()
        endpoint.close()
        own = endpoints.here()
        own.connect(owner.address).read(own.register(ours), remote)
        assert ours == noise(SIZE, 1).tobytes()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(DEADLINE)
    assert child.exitcode == 0
    peer.read(local, remote)
    assert ours == noise(SIZE, 1).tobytes()


CALLS = int(os.environ.get("PUSHMESH_CALLS", "10000"))


def test_memory_and_descriptors_stay_flat(endpoints):
    """After a first round, two more make CALLS operations, and up to 2,000 connections."""
    owner = endpoints.elsewhere()
    user = endpoints.run(f"""
        address, key = input().split()
        ep, remote = pushmesh.Endpoint(), pushmesh.Ranges.pages(int(key), 8, 1 << 13)
        peer, back = ep.connect(address), ep.connect(ep.address)
        local = pushmesh.Ranges.pages(ep.register(bytearray(64)).key, 8, 8)
        for _ in sys.stdin:
            for n in range({CALLS} // 8):
                peer.read(local[n % 8], remote[n % 99])
                peer.write_async(local[[1, 2]], remote[n % 9 : n % 9 + 2])
                with ep.register(bytearray(8)) as registration:
                    peer.read_async(registration, [(int(key), 0, 8)]).wait()
                back.notify(b"a note")
                ep.notifications()
                if n % 1000 == 0:
                    print("at work")
            for n in range({min(CALLS // 400, 500)}):
                with pushmesh.Endpoint() as guest, guest.connect(address) as visit:
                    visit.read(guest.register(guest.alloc(1 << 16, "uint8")), remote)
                ep.connect(address).read(local[0], remote[0])
            print("done")
    """)
    user.proceed(f"{owner.address} {owner.share(1 << 16)}")

    def footprints():
        return np.array([footprint(program.pid) for program in (owner, user)])

    def after_a_round():
        user.proceed()
        user.expect("done")
        return footprints()

    def memory_stays_flat():
        before = footprints()
        after_a_round()
        return ((after_a_round() - before)[:, 0] <= 1024).all()

    first = after_a_round()
    # A busy machine can raise malloc's high-water mark once, but a leak shows every time.
    assert any(memory_stays_flat() for _ in range(3))
    wait_until(lambda: (footprints() <= first)[:, 1:].all())
