"""One process of an elastic `horovodrun`, with whatever it starts."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import IO

from pushmesh_compat.processes import PR_SET_PDEATHSIG

_LONGEST_LINE = 4 << 20
_FLUSH_SECONDS = 2
_writing = threading.Lock()


class WorkerProcess:
    """Its output passes by whole lines, with a prefix. It is killed if this process is."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], slot: int) -> None:
        self.slot = slot
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL),
            start_new_session=True,
        )
        pairs = (self._process.stdout, sys.stdout.buffer), (self._process.stderr, sys.stderr.buffer)
        self._relays = [threading.Thread(target=self._relay, args=p, daemon=True) for p in pairs]
        for relay in self._relays:
            relay.start()

    def status(self) -> int | None:
        """As a shell gives it, or None while the process runs."""
        status = self._process.poll()
        return 128 - status if status and status < 0 else status

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def close(self) -> None:
        """Kills what is left, and passes on its last output."""
        self.send(signal.SIGKILL)
        self._process.wait()
        for relay in self._relays:
            relay.join(_FLUSH_SECONDS)  # A daemon that the program has started may hold the pipe.

    def _relay(self, source: IO[bytes], sink: IO[bytes]) -> None:
        with source, contextlib.suppress(BrokenPipeError):
            while line := source.readline(_LONGEST_LINE):
                with _writing:
                    sink.write(b"[worker %d] %s\n" % (self.slot, line.removesuffix(b"\n")))
                    sink.flush()
