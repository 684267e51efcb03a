"""The trial's record of one process, and of all that it has reported."""

import contextlib
import math
import time

from agent import Agent
from forked import Process

SCHEDULER = ("scheduler", 0)


class Node:
    """`slot` is a pair of role and rank. A replacement is another Node in the same slot."""

    def __init__(self, slot, number, options, program):
        self.slot, self.number = slot, number
        self.role, self.rank = slot
        self.process = Process(
            "{} {}".format(*slot), lambda parent: Agent(parent, *slot, number, options).run(program)
        )
        self.pid = self.process.pid
        self.alive = True
        self.member = False  #: It has joined, and has not been told that it was given up.
        self.incarnation = 0  #: How often it has joined.
        self.leaving = False
        self.paused = False
        self.step_began, self.view = -math.inf, None
        self.losses = []  #: The errors that have yet to be judged.
        self.stalls = []  #: The times, from and to, for which it found that it had not run.
        self.notes = {}  #: The latest value of each event, for its scenario to read or take.
        self._answers = []

    def __str__(self):
        return f"{self.role} {self.rank} (pid {self.pid})"

    def fileno(self):
        return self.process.fileno()

    @property
    def working(self):
        return self.alive and not (self.leaving or self.paused)

    def order(self, *words):
        with contextlib.suppress(ConnectionError):  # Its last report will say why.
            self.process.tell(words)

    def call(self, function, *arguments):
        """Calls one of its agent's `functions`, and returns the result."""
        self.order("call", function, *arguments)
        while self.alive and not self._answers:
            self.read()
        return self._answers.pop() if self._answers else None

    def read(self):
        """Takes one report. Raises if the process has failed a check of its own, or crashed."""
        event, value = self.process.hear()
        if event in ("joined", "lost", "stalled", "given_up", "done"):
            print(f"{time.monotonic():.3f} {self}: {event} {value or ''}", flush=True)
        self._record(event, value)
        if event == "done":
            assert self.leaving, f"{self} ended, though nobody told it to"
            self.order()
        elif event == "last_report":
            self.process.result()
            self.alive = False
            self.process.close()

    def kill(self):
        for event, value in self.process.kill():
            self._record(event, value)
        self.alive = False
        self.process.close()

    def _record(self, event, value):
        self.notes[event] = value
        match event:
            case "progress":
                self.step_began, self.view = value
            case "lost":
                self.losses.append(value)
            case "stalled":
                self.stalls.append(value)
            case "joined":
                self.member = True
                self.incarnation += 1
            case "given_up":
                self.member = False
            case "answer":
                self._answers.append(value)
