"""Round trips of any size with both ends in Python, as the Java and Rust programs make them.

pushmesh run -w 1 -s 1 --serve 'python round_trip.py 8 8 1' -- python round_trip.py 8 8 1
"""

import argparse
import contextlib
import json
import os
import sys
import time

import numpy as np
from numpy.typing import NDArray

import pushmesh

PAGE = 4096
LAST = 1  # The tag of the round in which both ends check what they got.


def pattern(size: int) -> NDArray[np.uint8]:
    room = np.empty(size + PAGE, np.uint8)
    aligned = room[-room.ctypes.data % PAGE :][:size]
    aligned[:] = np.arange(size) % 251
    return aligned


def serve(push: int, pull: int) -> None:
    reply = [pattern(pull)]
    with pushmesh.Server() as server:
        for request in server:
            if request.tag == LAST and bytes(request.tensors[0]) != pattern(push).tobytes():
                request.fail("the push is wrong")
            else:
                request.respond(reply)


def serve_in_one_call(push: int, pull: int) -> None:
    reply = [pattern(pull)]
    with pushmesh.Server() as server, contextlib.suppress(pushmesh.Finished):
        request = server.receive()
        while request.tag != LAST or bytes(request.tensors[0]) == pattern(push).tobytes():
            request = server.respond_and_receive(request, reply)
        request.fail("the push is wrong")


def work(push: int, pull: int, seconds: float, prepared: bool) -> None:
    pushes, pulls = [pattern(push)], [pattern(pull)]
    with pushmesh.Worker() as worker:
        exchange = worker.prepare_push_pull(pushes, pulls) if prepared else None
        for _ in ("warm-up", "timed"):
            clock = [time.perf_counter_ns()]
            end = clock[0] + int(seconds * 1e9)
            while clock[-1] <= end:
                if exchange:
                    exchange.run()
                else:
                    worker.push_pull(pushes, pulls)
                clock.append(time.perf_counter_ns())
        pulls[0][:] = 255
        worker.push_pull(pushes, pulls, tag=LAST)
    if not np.array_equal(pulls[0], pattern(pull)):
        sys.exit("the pull is wrong")
    p50, p99 = np.percentile(np.diff(clock), [50, 99], method="nearest") / 1000
    print(json.dumps({"p50_us": p50, "p99_us": p99, "iterations": len(clock) - 1}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("push", type=int, help="bytes")
    parser.add_argument("pull", type=int, help="bytes")
    parser.add_argument("seconds", type=float, help="of warm-up, and then of timing")
    parser.add_argument("--prepared", action="store_true", help="both ends take the fast way")
    arguments = parser.parse_args()
    if os.environ.get("PUSHMESH_ROLE") == "server":
        (serve_in_one_call if arguments.prepared else serve)(arguments.push, arguments.pull)
    else:
        work(arguments.push, arguments.pull, arguments.seconds, arguments.prepared)
