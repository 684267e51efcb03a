"""What the launchers do with processes."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

PR_SET_PDEATHSIG = 1
STOPS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# As in `pushmesh run`: seconds for the others to report a failure, and then to stop.
_TIME_TO_NOTICE = 2
GRACE = 5


def free_address() -> str:
    """For a minute the kernel gives its port to nobody else, while the scheduler's process starts.

    That is because a connection at it is in TIME_WAIT, which does not keep the scheduler out.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return f"127.0.0.1:{probe.getsockname()[1]}"


def become(command: Sequence[str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))


def run_together(command: Sequence[str], environments: Sequence[Mapping[str, str]]) -> int:
    """Runs `command` once in each environment, and returns the status of the first to fail.

    A failure or a signal stops all the processes, and what they have started.
    """
    awaited = {signal.SIGCHLD, *(n for n in STOPS if signal.getsignal(n) != signal.SIG_IGN)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    children: list[subprocess.Popen[bytes]] = []
    try:
        for environment in environments:
            children.append(
                subprocess.Popen(
                    command, env=environment, preexec_fn=prepare, start_new_session=True
                )
            )
        return _supervise(children, awaited)
    finally:
        _send(children, signal.SIGKILL)


def _supervise(children: list[subprocess.Popen[bytes]], awaited: set[signal.Signals]) -> int:
    while True:
        statuses = [child.poll() for child in children]
        for index, status in enumerate(statuses):
            if status:
                how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
                print(f"pushmesh: local rank {index} {how}; stopping the others", file=sys.stderr)
                _await_all(children, _TIME_TO_NOTICE)
                _stop(children, signal.SIGTERM)
                return status if status > 0 else 128 - status
        if None not in statuses:
            return 0
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD:
            _stop(children, number)
            return 128 + number


def _stop(children: list[subprocess.Popen[bytes]], number: int) -> None:
    _send(children, number)
    _await_all(children, GRACE)


def _await_all(children: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(subprocess.TimeoutExpired):
        for child in children:
            child.wait(max(deadline - time.monotonic(), 0))


def _send(children: list[subprocess.Popen[bytes]], number: int) -> None:
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, number)
