"""StepMesh's interface. Every role runs this one script."""

import os

import fserver_lib as f

ROLE = os.environ["DMLC_ROLE"]
if ROLE == "scheduler":
    f.init()
    f.stop()
    print("the scheduler passed")
    raise SystemExit

import torch  # noqa: E402
from common import equal, raises  # noqa: E402

WORKERS, SERVERS = int(os.environ["DMLC_NUM_WORKER"]), int(os.environ["DMLC_NUM_SERVER"])
RANK, GROUP = int(os.environ["DMLC_NODE_RANK"]), int(os.environ["STEPMESH_GPU"])
ROWS = (4, 1, 3)


def tokens(worker, rows):
    return torch.full((rows, 8), 10 * GROUP + worker, dtype=torch.bfloat16)


def exchange(pushes, keys, pulls):
    handler = f.push_pull(pushes, keys, pulls, list(range(len(pulls))))
    f.wait(handler, timeout_ms=200_000)
    return handler


def attend():
    # Three micro-batches in flight under one key, with two pulls from each server.
    began = f.get_nanosecond()
    pulls = [[torch.zeros(n, 8) for _ in range(SERVERS) for n in (rows, 1)] for rows in ROWS]
    handlers = [
        f.push_pull([tokens(RANK, rows), torch.tensor([rows])], [7, 2**40], into, [0] * len(into))
        for rows, into in zip(ROWS, pulls, strict=True)
    ]
    with raises(RuntimeError, ""):
        f.wait(handlers[0], timeout_ms=20)
    f.barrier(True, True)  # The servers answer nothing before it.
    for handler, rows, into in zip(handlers, ROWS, pulls, strict=True):
        every = f.get_all_handlers(handler)
        f.wait(handler, 200_000)
        for server in range(SERVERS):
            equal(into[2 * server], tokens(RANK, rows) + 100 * server)
            equal(into[2 * server + 1], torch.full((1, 8), GROUP))
        assert (every[0], len(set(every))) == (handler, 4)
        for t in map(f.fetch_trace, every):
            assert began <= t[0] <= t[1] <= t[6] <= t[7] <= f.get_nanosecond()
            assert 0 < t[2] <= t[3] <= t[4] <= t[5]

    f.barrier(False, True)
    into = [torch.zeros(4, 8) for _ in range(SERVERS)]
    exchange([tokens(RANK, RANK + 1)], [8], into)
    before = sum(range(RANK + 1))  # The rows of the workers before this one.
    equal(into[-1][:, 0], [before + row + 1 if row <= RANK else 0 for row in range(4)])

    f.barrier(True, True)
    exchange([tokens(RANK, 2)], [9], [])
    exchange([tokens(RANK, 1), tokens(RANK, 2)], [10, 11], [])

    into = [torch.zeros(1, 8, dtype=torch.bfloat16) for _ in range(SERVERS)]
    notify.stream_wait_event(f.push_pull([tokens(RANK, 1)], [12], into, [0], need_event=False))
    notify.wait_event_done()
    equal(into[0], tokens(RANK, 1))

    with raises(ValueError, "key of its own"):
        f.push_pull(into[:1] * 2, [1, 1], [], [])
    with raises(ValueError, "is for a server"):
        f.get_batch()
    f.push_pull([tokens(RANK, 1000)], [13], [], [])  # Never waited for.


def serve():
    f.barrier(True, True)
    for rows in ROWS:
        batch = f.get_batch()
        assert len(batch) == WORKERS
        for worker, (handler, tensors, keys) in enumerate(batch):
            assert (keys, tensors[1].item()) == ([7, 2**40], rows)
            equal(tensors[0], tokens(worker, rows))
            f.respond([tensors[0].float() + 100 * RANK, torch.full((1, 8), 1.0 * GROUP)], handler)

    f.barrier(True, False)
    counting = torch.arange(1.0, 10.0).repeat(8, 1).t().contiguous()
    for_each = [(tensors[0], handler) for handler, tensors, _ in f.get_batch()]
    pushed, handlers = map(list, zip(*for_each, strict=True))
    with raises(ValueError, "but ret_buffer has 2"):
        f.respond_vec(counting[:2], pushed, handlers)
    f.respond_vec(counting, pushed, handlers)

    slots = torch.zeros(2 * WORKERS, 8, dtype=torch.bfloat16)
    f.register_recv_buffer(slots, list(range(WORKERS)), [9] * WORKERS)
    f.barrier(True, True)
    batch = f.get_batch()
    equal(slots, torch.cat([tokens(worker, 2) for worker in range(WORKERS)]))
    for handler, _, _ in batch:
        f.respond([], handler)
    assert f.get_batch()[0][2] == [10, 11]

    notify.block_now_stream_and_get_batch()
    for handler, tensors, _ in notify.get_future_batch_data():
        f.respond(tensors, handler, need_event=True)

    for worker, (handler, tensors, _) in enumerate(f.get_batch()):
        equal(tensors[0], tokens(worker, 1000))
        f.respond([], handler)


notify = f.SimpleNotify()
notify.init()
cores = os.sched_getaffinity(0)
f.init()
assert os.sched_getaffinity(0) == cores
if os.environ.get("STEPMESH_CPU_CORES_PER_GPU") == "1" and GROUP == 0:
    bound = {int(os.environ["STEPMESH_CPU_START_OFFSET"])}
    assert bound in [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
attend() if ROLE == "worker" else serve()
f.stop()
print(f"{ROLE} {RANK} of group {GROUP} passed")
