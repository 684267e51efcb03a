"""An elastic `horovodrun`: it runs the scheduler, and keeps a worker in each slot of this host.

A slot's number is its worker's Pushmesh rank. The workers choose Horovod's ranks themselves.
"""

import contextlib
import math
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pushmesh
from horovod.common import options
from horovod.common.driver_folder import DriverFolder
from pushmesh_compat.processes import GRACE, STOPS
from pushmesh_compat.variables import unless_set

from .worker_process import WorkerProcess

_TICK_SECONDS = 0.05


@dataclass(frozen=True)
class Settings:
    command: Sequence[str]
    #: Returns how many slots there are now.
    slots: Callable[[], int]
    start_size: int
    min_size: int
    max_size: int
    timeout: int
    #: The least and the most seconds for which a slot stays empty after a failure, or for ever.
    cooldown: Sequence[int] | None


class _Shortage(Exception):
    pass


def run_elastic(settings: Settings) -> int:
    """Returns the job's exit status."""
    with tempfile.TemporaryDirectory(prefix="horovodrun-") as folder:
        driver = _Driver(settings, DriverFolder(folder))
        for number in STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, driver.interrupt)
        try:
            return driver.run()
        except _Shortage as shortage:
            _say(str(shortage))
            return 1


def _say(message: str) -> None:
    sys.stderr.write(f"horovodrun: {message}\n")


class _Driver:
    def __init__(self, settings: Settings, folder: DriverFolder) -> None:
        self._settings = settings
        self._folder = folder
        self._signal = 0
        self._enough_slots_at = time.monotonic()
        self._job: dict[str, str] = {"token": secrets.token_hex(16)}
        self._started = 0
        # These have workers' ids as keys. Statuses are in order of exit.
        self._running: dict[int, WorkerProcess] = {}
        self._statuses: dict[int, int] = {}
        self._leaving: set[int] = set()
        # These have slots.
        self._failures: Counter[int] = Counter()
        self._empty_until: dict[int, float] = {}
        self._placeholders: list[threading.Thread] = []

    def interrupt(self, number: int, _: object) -> None:
        self._signal = number

    def run(self) -> int:
        while (founders := self._slots(self._settings.start_size)) < self._settings.start_size:
            if self._signal:
                return 128 + self._signal
            time.sleep(_TICK_SECONDS)
        given = unless_set(options.options())
        with pushmesh.Scheduler(
            scheduler="127.0.0.1:0",
            workers=founders,
            max_workers=self._settings.max_size,
            **{name: given[name] for name in ("join_timeout", "peer_timeout") if name in given},
            **self._job,
        ) as scheduler:
            self._job["scheduler"] = scheduler.address
            try:
                for slot in range(founders):
                    self._start(slot, founders)
                return self._supervise(set(range(founders)))
            finally:
                self._stop_all()

    def _slots(self, needed: int) -> int:
        """The slots that may be used. It raises once there have been too few for too long."""
        slots, now = min(self._settings.slots(), self._settings.max_size), time.monotonic()
        if slots >= needed:
            self._enough_slots_at = now
        elif now - self._enough_slots_at > self._settings.timeout:
            raise _Shortage(
                f"the job needs {needed} slots, but this host has {slots}, and has waited "
                f"{self._settings.timeout} s for more (--elastic-timeout)"
            )
        return slots

    def _supervise(self, founders: set[int]) -> int:
        """The job ends with its last members: only they have the state."""
        while not self._signal:
            # First, so that the report is at least as new as the exits.
            exited = {id_: s for id_, w in self._running.items() if (s := w.status()) is not None}
            reported = self._folder.read_members()
            members = reported or founders
            for worker_id, status in exited.items():
                self._note_exit(worker_id, status, worker_id in members, bool(reported))
            if not any(each in self._running for each in members):
                last = (s for id_, s in self._statuses.items() if s and id_ in members)
                return next(last, 0 if self._folder.is_finished() else 1)
            # A newcomer can join only when the job has assembled.
            assembled = bool(reported or self._placeholders)
            if assembled and not any(each.is_alive() for each in self._placeholders):
                self._fit_to_slots(members)
            time.sleep(_TICK_SECONDS)
        return 128 + self._signal

    def _start(self, slot: int, size: int) -> None:
        own = {f"PUSHMESH_{name.upper()}": value for name, value in self._job.items()}
        own |= {"PUSHMESH_RANK": str(slot), "HOROVOD_SIZE": str(size)}
        own |= {"HOROVOD_ELASTIC": "1", "HOROVOD_ELASTIC_FOLDER": str(self._folder.path)}
        own |= {"HOROVOD_ELASTIC_WORKER_ID": str(self._started)}
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **own}
        self._running[self._started] = WorkerProcess(self._settings.command, environment, slot)
        self._started += 1

    def _note_exit(self, worker_id: int, status: int, is_member: bool, has_begun: bool) -> None:
        worker = self._running.pop(worker_id)
        worker.close()
        if worker_id in self._leaving:
            return
        self._statuses[worker_id] = status
        if is_member and not has_begun:
            thread = threading.Thread(target=self._stand_in_for, args=[worker.slot], daemon=True)
            self._placeholders.append(thread)
            thread.start()
        if status == 0:
            self._folder.mark_finished()
            return
        pause = self._pause_after_failure(worker.slot)
        self._empty_until[worker.slot] = time.monotonic() + pause
        outlook = "" if math.isinf(pause) else f"; its slot stays empty for {pause:g} s"
        _say(f"worker {worker.slot} failed with status {status}{outlook}")

    def _stand_in_for(self, slot: int) -> None:
        """Joins and leaves for a worker that may never have joined, so that the job assembles."""
        with contextlib.suppress(pushmesh.Error):
            pushmesh.Worker(rank=slot, elastic=True, **self._job).close()

    def _pause_after_failure(self, slot: int) -> float:
        if not self._settings.cooldown:
            return math.inf
        least, most = self._settings.cooldown
        self._failures[slot] += 1
        return min(least << (self._failures[slot] - 1), most)

    def _fit_to_slots(self, members: set[int]) -> None:
        if self._folder.is_finished():
            return
        slots, now = self._slots(self._settings.min_size), time.monotonic()
        self._empty_until = {s: t for s, t in self._empty_until.items() if s < slots and t > now}
        taken = {worker.slot for worker in self._running.values()}
        for slot in sorted(set(range(slots)) - taken - set(self._empty_until)):
            _say(f"starting worker {slot}")
            self._start(slot, slots)
        staying = {id_: w for id_, w in self._running.items() if id_ not in self._leaving}
        # The state must not leave with them.
        if any(id_ in members and worker.slot < slots for id_, worker in staying.items()):
            for worker_id, worker in staying.items():
                if worker.slot >= slots:
                    _say(f"worker {worker.slot} has lost its slot, and leaves at its next commit")
                    self._leaving.add(worker_id)
                    self._folder.ask_to_leave(worker_id)

    def _stop_all(self) -> None:
        workers, deadline = self._running.values(), time.monotonic() + GRACE
        for worker in workers:
            worker.send(self._signal or signal.SIGTERM)
            worker.send(signal.SIGCONT)
        while any(each.status() is None for each in workers) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
        for worker in workers:
            worker.close()
