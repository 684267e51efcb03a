"""The trial's side of each node's process: it reports what the node sees, and takes orders."""

import os
import queue
import random
import re
import signal
import threading
import time

import links
import pushmesh

#: Seconds between steps. Nodes run flat out only around a fault, so that many trials fit on a core.
IDLE = 0.1

#: Seconds between looks at the clock.
WATCH = 0.25


class Agent:
    """`number` differs for each process of a trial, and `options` are those of its node."""

    def __init__(self, parent, role, rank, number, options):
        self.role, self.rank, self.number, self.options = role, rank, number, options
        self.random = random.Random(f"{options['token']} {number}")
        self.stopped = threading.Event()
        self.draining = False  #: Whether a server that is stopped drains, or just closes.
        self.mail = queue.SimpleQueue()  #: From its scenario's `react`, and None when stopped.
        #: What the trial can call, on the thread that takes orders. A scenario may add more.
        self.functions = {
            each.__name__: each
            for each in (links.connections, links.reset, links.silence, links.heal)
        }
        self._parent = parent
        self._hurried = threading.Event()
        self._step_began = time.monotonic()

    def run(self, program):
        """Runs `program(agent)` while a thread takes orders."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        orders = threading.Thread(target=self._take_orders)
        orders.start()
        program(self)
        self.tell("done")
        orders.join()
        self.tell("last_report")

    def tell(self, event, value=None):
        self._parent.tell((event, value))

    def next_step(self):
        """Waits until it is time for one. False if the node is to leave instead."""
        self._hurried.wait(IDLE)
        self._step_began = time.monotonic()
        return not self.stopped.is_set()

    def progress(self, view):
        """A step has ended with the right result. `view` is the job as this node saw it."""
        self.tell("progress", (self._step_began, view))

    def lost(self, error, slot=None):
        """Reports an error, which must be a PeerLost, for the trial to judge."""
        if not isinstance(error, pushmesh.PeerLost):
            raise error
        pid = re.search(rf"{error.role} {error.rank} \([^)]*pid (\d+)\)", str(error))
        blamed = slot or (error.role, error.rank), pid and int(pid[1])
        self.tell("lost", (time.monotonic(), *blamed, str(error)))

    def failed(self, error):
        """Reports an error that only an abort or a time-out excuses."""
        self.tell("lost", (time.monotonic(), None, None, repr(error)))

    def survive(self, error):
        """The same, but raises an error that says that this node was given up."""
        if error.role == "scheduler":
            raise error
        self.lost(error)

    def be_member(self, body):
        """Runs `body(node)`. A node that was given up closes, and comes back as a newcomer."""
        kind = {"worker": pushmesh.Worker, "server": pushmesh.Server}[self.role]
        while node := self.join(lambda: kind(rank=self.rank, **self.options)):
            try:
                with node:
                    self.tell("joined")
                    return body(node)
            except pushmesh.PeerLost as error:
                if error.role != "scheduler":
                    raise
                self.lost(error)
                self.tell("given_up")
        return None

    def join(self, attempt):
        """Returns what `attempt()` does when it has succeeded, or None if stopped first."""
        while not self.stopped.is_set():
            try:
                return attempt()
            except pushmesh.PeerLost as error:
                self.lost(error)
            except pushmesh.Mismatch as error:
                if "rank is taken" not in str(error):  # Until the scheduler sees its holder go.
                    raise
            self.stopped.wait(IDLE)
        return None

    def _next_order(self):
        """Meanwhile it reports the times for which this process did not run."""
        while True:
            due = time.monotonic() + WATCH
            has_order = self._parent.has_spoken(WATCH)
            if (now := time.monotonic()) > due + WATCH:
                self.tell("stalled", (due, now))
            if has_order:
                return self._parent.hear()

    def _take_orders(self):
        while order := self._next_order():
            match order:
                case ["hurry"]:
                    self._hurried.set()
                case ["relax"] if not self.stopped.is_set():
                    self._hurried.clear()
                case ["stop", draining]:
                    self.draining = draining
                    self.stopped.set()
                    self.mail.put(None)
                    self._hurried.set()
                    os.kill(os.getpid(), signal.SIGTERM)
                case ["mail", message]:
                    self.mail.put(message)
                case ["call", function, *arguments]:
                    self.tell("answer", self.functions[function](*arguments))
