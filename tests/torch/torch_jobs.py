"""Jobs whose workers are forks of the test process, which has paid for importing torch once."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Or each worker would import it for its first optimizer.
import torch.distributed as dist

import pushmesh
from free_ports import free_port
from pushmesh.torch import _job

#: Seconds after which a test gives up on something that should happen at once.
DEADLINE = 120

ROOT = Path(__file__).parents[2]

fork = multiprocessing.get_context("fork")


def job_environment():
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def _start(body, variables, log):
    child = os.fork()
    if child:
        return child
    status = 1
    try:
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = log
        faulthandler.register(signal.SIGUSR1, log)
        os.environ.update(job_environment() | {name: str(each) for name, each in variables.items()})
        torch.set_num_threads(1)
        atexit._clear()
        body()
        # What the end of a program does, without the time that it takes to unload torch.
        atexit._run_exitfuncs()
        if _job._default:
            _job._default.close()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        log.flush()
        os._exit(status)


def _reap(children):
    """Returns the exit statuses. Children that hang show their stacks, and are killed."""
    deadline, statuses = time.monotonic() + DEADLINE, {}
    while len(statuses) < len(children) and time.monotonic() < deadline:
        for child in set(children) - set(statuses):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                statuses[child] = os.waitstatus_to_exitcode(status)
        time.sleep(0.01)
    for child in set(children) - set(statuses):
        os.kill(child, signal.SIGUSR1)
        time.sleep(1)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return [statuses.get(child, "hung") for child in children]


def run_processes(bodies, killed=()):
    """Runs each (function, variables) in a process, checks how all end, and returns the output."""
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", buffering=1)) for _ in bodies]
        statuses = _reap([_start(*each, log) for each, log in zip(bodies, logs, strict=True)])
        outputs = [(log.seek(0), log.read())[1] for log in logs]
    expected = [-signal.SIGKILL if index in killed else 0 for index in range(len(bodies))]
    if statuses != expected or any("Exception ignored" in output for output in outputs):
        report = zip(statuses, outputs, strict=True)
        lines = (f"process {i}: {status}\n{text}" for i, (status, text) in enumerate(report))
        pytest.fail("\n".join(lines), pytrace=False)
    return outputs


def _serve():
    """Adds until the workers have gone. Any request kills it."""
    with pushmesh.Server() as server:
        for _ in server:
            die()


def run_job(body, workers=2, servers=0, killed=(), **variables):
    """Runs `body(rank)` on each worker, with the variables that a launcher would set.

    Without servers those are torchrun's. With them, PUSHMESH_SCHEDULER names the job too.
    """
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": workers}
    common |= {"PUSHMESH_JOIN_TIMEOUT": DEADLINE, "PUSHMESH_PEER_TIMEOUT": DEADLINE} | variables
    if servers:
        common |= {"PUSHMESH_SCHEDULER": f"127.0.0.1:{free_port()}", "PUSHMESH_SERVERS": servers}
        common |= {"PUSHMESH_HOST_SCHEDULER": 1, "PUSHMESH_TRANSPORT": "tcp"}
    bodies = [(functools.partial(body, rank), common | {"RANK": rank}) for rank in range(workers)]
    for_servers = {name: value for name, value in common.items() if name.startswith("PUSHMESH_")}
    return run_processes(bodies + [(_serve, for_servers)] * servers, killed)


def _without_rank(body, test):
    functools.update_wrapper(test, body)
    test.__signature__ = inspect.Signature(list(inspect.signature(body).parameters.values())[1:])
    return test


def on_workers(count, backend=None, **job):
    """Makes a test of `body(rank, ...)`. With `backend` it runs in that process group."""

    def decorate(body):
        def member(rank, parameters):
            if backend:
                dist.init_process_group(backend)
            body(rank, **parameters)
            if backend:
                dist.destroy_process_group()

        def test(**parameters):
            run_job(functools.partial(member, parameters=parameters), count, **job)

        return _without_rank(body, test)

    return decorate


def run_command(*command, **variables):
    """Runs a real program, and returns its output."""
    environment = job_environment() | variables
    with subprocess.Popen(
        [str(word) for word in command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=2 * DEADLINE)[0]
        finally:
            process.terminate()
    assert process.returncode == 0, output
    return output


def die():
    os.kill(os.getpid(), signal.SIGKILL)
