"""Experts whose outputs can be checked bit for bit, and pools of servers that have them."""

import contextlib
import inspect

import numpy as np

from pushmesh import Server, Worker
from pushmesh.experts import Dispatcher, serve
from python_jobs import DEADLINE, in_thread, wait_until


def expert(layer, number):
    """Each output depends on the whole batch, so it shows if an expert's rows are divided."""
    return lambda rows: rows * (number + 1) + (rows[:1] + layer)


def experts_of(numbers):
    return {(layer, number): expert(layer, number) for layer in range(2) for number in numbers}


def routed(count=16, k=3, experts=6, width=8, seed=0):
    """Rows, and a router's choices and weights."""
    random = np.random.default_rng(seed)
    choices = random.random((count, experts)).argsort()[:, :k]
    return random.random((count, width), np.float32), choices, random.random((count, k), np.float32)


def expected(rows, choices, weights, layer=0):
    outputs = np.empty((*choices.shape, rows.shape[1]), rows.dtype)
    for number in np.unique(choices).tolist():
        row, place = np.nonzero(choices == number)
        outputs[row, place] = expert(layer, number)(rows[row])
    return (outputs * weights[..., None]).sum(1).astype(rows.dtype)


def check(call, *work):
    """Returns the servers that answered."""
    np.testing.assert_array_equal(call.wait(DEADLINE), expected(*work), strict=True)
    return call.servers


#: With `stall`, it says "busy" on its first rows, and then waits for a line of input.
SERVER = f"""
from pushmesh.experts import serve
{inspect.getsource(expert)}
{inspect.getsource(experts_of)}
def stalling(function):
    def run(rows):
        global stall
        if stall:
            stall = False
            print("busy")
            input()
        return function(rows)
    return run
with pushmesh.Server() as server:
    signal.signal(signal.SIGTERM, lambda *_: server.drain())
    serve(server, {{key: stalling(f) for key, f in experts_of(numbers).items()}})
"""


def start_server(job, rank, numbers, stall=False, **options):
    return job.run(f"numbers, stall = {list(numbers)}, {stall}\n{SERVER}", rank=rank, **options)


def knowing(worker, servers, **options):
    """A dispatcher that has heard from that many servers. By default its choices ignore time."""
    dispatcher = Dispatcher(worker, **{"hedge_after": None} | options)
    wait_until(lambda: len(dispatcher.placement) == servers)
    return dispatcher


@contextlib.contextmanager
def served_here(job, *placement, **options):
    """Gives a dispatcher whose servers are threads, each with one dict of experts."""
    worker, *servers = job(1, len(placement)).join(Worker, *[Server] * len(placement))
    loops = [in_thread(serve, *pair, **options) for pair in zip(servers, placement, strict=True)]
    with worker:
        yield knowing(worker, len(servers))
    for loop in loops:
        loop.result(DEADLINE)
