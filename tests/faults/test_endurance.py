"""What must not disturb a job: odd tensors, forks, strangers, size and age."""

import contextlib
import mmap
import os
import random
import socket
from pathlib import Path

import numpy as np
import pytest

import workload
from forked import descriptors, holdings, libc, outcome_of, wait_until
from pushmesh import Closed, Mismatch
from workload import LARGE, MEMORIES, SMALL, WIDTH, Workload, operations, serve

#: Calls by each worker in the test of age.
CALLS = int(os.getenv("PUSHMESH_CALLS", "4000"))


def run_to_end(nodes, body):
    """Every role must end well."""
    workers, servers = nodes.start_all("worker", body), nodes.start_all("server", serve)
    results = [worker.result() for worker in workers]
    assert [server.result() for server in servers] == [[]] * len(servers)
    assert nodes.scheduler.result() is None
    return results


def test_views_and_unaligned_and_empty_tensors_give_exact_results(job):
    def work(worker, _):
        load = Workload(worker)
        kinds = list(MEMORIES)
        for turn in range(len(kinds)):
            for rows in (0, 1, LARGE):
                memory = kinds[(turn + worker.rank) % len(kinds)]
                load.perform(operations(worker.num_servers), rows, memory)

    run_to_end(job(3), work)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_tensors_without_dimensions_are_sent_and_stored(plain_job, transport):
    def work(worker, _):
        own, got = np.array(worker.rank + 1.0), np.array(0.0)
        sent = worker.send_async(own, 1 - worker.rank)
        worker.recv(got)
        sent.wait()
        assert got == 2 - worker.rank
        for keys in (None, np.array(7)):
            declaration = {"dense": keys is None, "update": "add", "consistency": "sync"}
            table = worker.table(f"{keys}", 1, dtype="float64", **declaration)
            assert table.push_pull(keys, own, out=got) == 3

    run_to_end(plain_job(2, 2, transport=transport), work)


@pytest.mark.parametrize("memory", ["mapped", "alloc"])
def test_an_address_that_is_freed_and_reused_has_fresh_bytes(job, memory):
    def work(worker, _):
        def mapped(_, rows):
            return np.ndarray((rows, WIDTH), np.int64, mmap.mmap(-1, rows * WIDTH * 8))

        workload.MEMORIES["mapped"] = mapped
        load = Workload(worker)
        reused = 0
        for name in operations(worker.num_servers):
            addresses = []
            for _ in range(3):
                calls = load.calls(name, LARGE, memory)
                assert not any(workload.run(calls))
                addresses += [call.out.ctypes.data for call in calls if call.out is not None]
                del calls
            reused += len(addresses) - len(set(addresses))
        return reused

    assert all(run_to_end(job(2), work)), "no address was used twice"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_workers_that_declare_a_table_differently_are_told_both_values(plain_job, transport):
    def work(worker, _):
        for turn, (first, second, *values) in enumerate(
            [
                ({"width": 24}, {"width": 40}, "24", "40"),
                ({"width": 1}, {"width": 1, "dtype": "int32"}, "float32", "int32"),
                ({"width": 1, "update": "add"}, {"width": 1, "update": "adam"}, "add", "adam"),
            ]
        ):
            if worker.rank == 0:
                worker.table(f"{turn}", **first)
            worker.barrier()
            if worker.rank == 1:
                error = outcome_of(worker.table, f"{turn}", **second)
                assert type(error) is Mismatch
                assert all(value in str(error).lower() for value in values), error
        Workload(worker).perform(["store"], SMALL)

    run_to_end(plain_job(2, 2, transport=transport), work)


def test_children_come_and_go_while_every_operation_is_pending(job):
    def work(worker, _):
        load = Workload(worker)
        for memory in ("ordinary", "alloc"):
            wait = load.start_all(LARGE, memory)
            if (child := os.fork()) == 0:
                names = operations(worker.num_servers)
                errors = [outcome_of(load.perform, [name], SMALL) for name in names]
                libc.exit(0 if all(type(error) is Closed for error in errors) else 1)
            assert os.waitpid(child, 0)[1] == 0
            errors = wait()
            assert not any(errors.values()), errors

    run_to_end(job(3), work)


def listeners_of(process):
    """Its listening sockets, which are on loopback or have abstract names."""
    own = descriptors(process.pid)
    found = []
    # Other programs' sockets are listed too, and their names can be any bytes.
    for line in os.fsdecode(Path(f"/proc/{process.pid}/net/unix").read_bytes()).split("\n"):
        row = line.split()
        if len(row) == 8 and f"socket:[{row[6]}]" in own and int(row[3], 16) != 0:
            found.append((socket.AF_UNIX, socket.SOCK_SEQPACKET, "\0" + row[7][1:]))
    for line in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines()[1:]:
        row = line.split()
        if row[3] == "0A" and f"socket:[{row[9]}]" in own:
            port = int(row[1].rpartition(":")[2], 16)
            found.append((socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", port)))
    return found


def test_strangers_on_every_listener_disturb_no_operation(job):
    def work(worker, parent):
        load = Workload(worker)
        load.perform(operations(worker.num_servers), LARGE)
        parent.tell()
        while worker.allreduce(np.array(parent.has_spoken()), "min") == 0:
            load.perform(operations(worker.num_servers), SMALL)

    def pester(process):
        for family, kind, address in listeners_of(process):
            for junk in (b"", b"GET / HTTP/1.0\r\n\r\n", random.Random(1).randbytes(4096)):
                for size in (len(junk), 7):
                    stranger = nodes.enter_context(socket.socket(family, kind))
                    stranger.connect(address)
                    with contextlib.suppress(ConnectionError):
                        stranger.send(junk[:size])
                    if size == 7:
                        stranger.close()

    nodes = job(2)
    members = [nodes.start("worker", 0, work), *nodes.start_all("server", serve)]
    for process in (nodes.scheduler, *members):
        wait_until(lambda process=process: listeners_of(process))
        pester(process)
    members.insert(0, nodes.start("worker", 1, work))
    for worker in members[:2]:
        worker.hear()
    for process in (nodes.scheduler, *members):
        pester(process)
    for worker in members[:2]:
        worker.tell()
    assert not any(process.result() for process in (*members, nodes.scheduler))


def resident_kibibytes(process):
    """Apart from shared rings, which fill up slowly."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_memory_descriptors_and_threads_stay_flat(plain_job, transport):
    def work(worker, parent):
        load = Workload(worker)
        names = operations(servers=1)
        for calls in (1000, CALLS):
            for turn in range(calls // len(names)):
                load.perform(names, 300 if turn % 16 == 0 else SMALL)
                if turn % 1000 == 999:
                    parent.tell()
            held = holdings()
            parent.tell((len(held["descriptors"]), len(held["shared memory"]), held["threads"]))
            parent.hear()

    nodes = plain_job(2, 1, transport=transport)
    workers, servers = nodes.start_all("worker", work), nodes.start_all("server", serve)
    laps = []
    for _ in range(2):
        while not all(counts := [worker.hear() for worker in workers]):
            pass
        counts += [len(descriptors(server.pid)) for server in servers]
        laps.append((counts, [resident_kibibytes(node) for node in workers + servers]))
        for worker in workers:
            worker.tell()
    (counts, before), (later_counts, after) = laps
    print("KiB:", before, after)
    assert later_counts == counts
    assert max(np.subtract(after, before)) < 400


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_job_of_64_processes(plain_job, transport):
    def work(worker, _):
        load = Workload(worker)
        load.perform(operations(worker.num_servers), SMALL)
        load.perform(["allreduce", "exchange", "store"], LARGE)
        assert worker.transport("server", 7) == transport

    run_to_end(plain_job(56, 8, transport=transport), work)
