"""StepMesh's streams and flags, with one worker and one server on a GPU."""

import os
import threading

import torch
from common import equal

import fserver_lib as f

REPLAYS = 3


def attend():
    tokens, answer = torch.zeros(4, 8, device="cuda"), torch.zeros(4, 8, device="cuda")
    notify.stream_wait_event(f.push_pull([tokens.add_(1)], [0], [answer], [0]))
    seen = answer.clone()
    notify.wait_event_done()
    equal(seen.cpu(), torch.full((4, 8), 2))

    ready, done = (torch.zeros(1, dtype=torch.int64, pin_memory=True) for _ in range(2))
    ready_there, done_there = f.map_pinned_tensor(ready, 0), f.map_pinned_tensor(done, 0)
    sequence = torch.zeros(1, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens.copy_(answer)
        f.seq_add_one(sequence)
        f.write_flag(ready_there, sequence)
        f.wait_flag(done_there, sequence)

    def relay():
        for turn in range(1, REPLAYS + 1):
            while ready.item() < turn:
                pass
            f.wait(f.push_pull([tokens], [0], [answer], [0], need_event=False))
            done.fill_(turn)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    for _ in range(REPLAYS):
        graph.replay()
    thread.join()
    equal(answer.cpu(), torch.full((4, 8), 2 ** (REPLAYS + 1)))


def serve():
    for _ in range(REPLAYS + 1):
        notify.block_now_stream_and_get_batch()
        ((handler, (tokens,), _),) = notify.get_future_batch_data()
        assert tokens.is_cuda
        f.respond([answer := tokens * 2], handler, need_event=True)
        answer.zero_()


notify = f.SimpleNotify()
notify.init()
f.init()
attend() if os.environ["PUSHMESH_ROLE"] == "worker" else serve()
f.stop()
