"""Carries out a plan on real processes, and judges what they report."""

import contextlib
import multiprocessing.connection
import signal
import socket
import time

import pushmesh
from agent import WATCH
from blame import Blame, WrongBlameError
from forked import outcome_of
from node import SCHEDULER, Node
from plan import PEER_TIMEOUT
from sandbox import remove_openmp_file


class HangError(AssertionError):
    pass


class StarvedError(Exception):
    """The machine paused a node for longer than the plan allows, so the trial proves nothing."""


class Trial:
    """`patience` is the seconds after which something that should happen at once is a hang."""

    def __init__(self, scenario, seed, patience):
        self._scenario, self._patience = scenario, patience
        # Bound but not listening, it keeps the port for each scheduler in turn.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self._port = self._reservation.getsockname()[1]
        self._address = {"scheduler": f"127.0.0.1:{self._port}", "token": f"chaos {seed}"}
        self._options = {
            **self._address,
            "interface": "lo",
            "spin": "20us",
            "log_level": "info",
            "peer_timeout": PEER_TIMEOUT,
            "timeout": patience,
            **scenario.options,
        }
        if scenario.options.get("workers"):  # A service waits for ever anyway.
            self._options["rejoin_timeout"] = 10 * patience
        self.nodes = []  #: Those that have gone, too.
        self._holders = {}
        self._blame = Blame(scenario)
        self._lost_links = set()
        self._long_pauses = []
        self._longest_delay = 0  #: Of a step, which prolongs a brief fault.
        self._hurried = False

    def run(self, plan):
        try:
            for slot in [SCHEDULER, *self._scenario.founders]:
                self.start(slot)
            for name, *arguments in plan:
                print(f"{time.monotonic():.3f} == {name}", *arguments, flush=True)
                getattr(self, name)(*arguments)
            self._finish()
        except (HangError, WrongBlameError) as error:
            self._dump_stacks()
            self._listen(2 * WATCH)
            if seconds := self._longest_starvation():
                raise StarvedError(f"a process got no CPU for {seconds:.1f} s") from error
            raise
        finally:
            for node in self.nodes:
                node.process.close()
                remove_openmp_file(node.pid)
            self._reservation.close()

    def working(self, role):
        """The nodes that should be at work now, by rank."""
        nodes = [node for node in self.nodes if node.role == role and node.working]
        return sorted(nodes, key=lambda node: node.rank)

    def linked(self, one, other):
        """False if their link was cut, and neither has joined again since."""
        return self._link(one, other) not in self._lost_links

    # The steps of a plan.

    def start(self, slot):
        program = getattr(self._scenario, slot[0])
        self._holders[slot] = Node(slot, len(self.nodes), self._options, program)
        self.nodes.append(self._holders[slot])

    def kill(self, slot):
        node = self._holders[slot]
        self._blame.gone(node)
        if "done" not in node.notes:
            node.kill()

    def leave(self, slot):
        if self._scenario.workers_wait_for_each_other:
            self._blame.gone(self._holders[slot])
        self._stop(self._holders[slot])

    def drain(self, slot):
        self._stop(self._holders[slot], draining=True)

    def close(self, slot):
        self._stop(self._holders[slot])
        self._await_departures()

    def interrupt(self, slot, how):
        self._blame.interrupted()
        self._holders[slot].call(how)

    def pause(self, slot, length):
        node = self._holders[slot]
        if length == "long":
            self._blame.silenced(node)
        if length != "brief":
            self._long_pauses.append((node, time.monotonic()))
        node.process.freeze()
        node.paused = True

    def resume(self, slot):
        node = self._holders[slot]
        node.process.signal(signal.SIGCONT)
        node.paused = False

    def reset(self, one, other):
        ends = self._holders[one], self._holders[other]
        connections = self._connections(*ends)
        self._break(*ends)
        ends[0].call("reset", connections)

    def silence(self, one, other, length):
        ends = self._holders[one], self._holders[other]
        connections = self._connections(*ends)
        if length == "long":
            self._break(*ends)
            connections.add(("listener", self._port))  # Or the node would just dial again.
        for end in ends:
            end.call("silence", connections)

    def isolate(self, slot):
        victim = self._holders[slot]
        self._blame.silenced(victim)
        connections = victim.call("connections") | {("listener", self._port)}
        for node in self._living():
            node.call("silence", connections)

    def heal(self, *slots):
        for slot in slots:
            self._holders[slot].call("heal")

    def hurry(self, seconds):
        """Has the nodes work flat out, so that the next step finds transfers under way."""
        self._set_pace(hurried=True)
        self._listen(seconds)

    def wait(self, seconds):
        self._set_pace(hurried=False)
        self._listen(seconds)

    def settle(self):
        """Waits until every node that can has made a new step, and sees the job as it is."""
        self._set_pace(hurried=False)
        since = time.monotonic()
        self.wait_out(lambda: self._unsettled(since) or self._wrong_status())
        if self._holders[SCHEDULER].working and all(node.working for node in self._living()):
            self._blame.forget()

    def _link(self, *ends):
        return frozenset((end, end.incarnation) for end in ends)

    def _connections(self, one, other):
        shared = set()

        def unlinked():
            shared.update(one.call("connections") & other.call("connections"))
            return not shared and f"{one} and {other} have no link to cut"

        self.wait_out(unlinked)
        return shared

    def _break(self, *ends):
        members = [end for end in ends if end.slot != SCHEDULER]
        if len(members) == 1:
            self._blame.silenced(members[0])
        else:
            self._blame.cut(*ends)
            self._lost_links.add(self._link(*ends))

    def _stop(self, node, draining=False):
        node.leaving = True
        node.order("stop", draining)

    def _set_pace(self, hurried):
        if hurried != self._hurried:
            self._hurried = hurried
            for node in self._living():
                node.order("hurry" if hurried else "relax")

    def _living(self):
        return [node for node in self.nodes if node.alive]

    def _read(self, timeout):
        """Waits for a report, and takes all that there are."""
        for node in multiprocessing.connection.wait(self._living(), timeout):
            node.read()
            while node.alive and multiprocessing.connection.wait([node], 0):
                node.read()
        self._scenario.react(self)

    def _listen(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._read(left)
        self._longest_delay = max(self._longest_delay, -left)

    def wait_out(self, obstacle):
        """`obstacle()` says what is still wrong, if anything is."""
        deadline = time.monotonic() + self._patience
        while True:
            problem = obstacle()
            if not problem:
                self._read(0)
            for node in self.nodes:
                while node.losses:
                    self._blame.judge(node, *node.losses.pop(0))
            if not problem:
                return
            if time.monotonic() > deadline:
                raise HangError(f"after {self._patience:g} s, {problem}")
            self._read(0.1)

    def _unsettled(self, since):
        for node in self._living():
            if node.leaving:
                return f"{node} has not left"
            if node.working and not node.member:
                return f"{node} has not joined"
        for node in self.working("worker"):
            if node.step_began < since:
                return f"{node} makes no progress"
            if node.view != (expected := self._scenario.expected_view(self, node)):
                return f"{node} sees {node.view}, and not {expected}"
        return None

    def _wrong_status(self):
        if not (self._scenario.has_scheduler and self.working("scheduler")):
            return None
        report = outcome_of(pushmesh.job_report, 0, **self._address)
        if isinstance(report, pushmesh.Error):
            raise HangError(f"status failed: {report}")
        if waits := [team["missing"] for team in report["teams"] if team["missing"]]:
            self._listen(0.1)
            return f"the scheduler {waits[0]}"
        listed = {
            (node["role"], node["rank"], node["pid"], node["state"])
            for team in report["teams"]
            for node in team["nodes"]
            if node["state"] != "absent"
        }
        members = [*self.working("worker"), *self.working("server")]
        if listed == (expected := {(*node.slot, node.pid, "answering") for node in members}):
            return None
        self._listen(0.1)
        return f"status lists {sorted(listed)}, and not {sorted(expected)}"

    def _finish(self):
        self._scenario.audit(self)
        for node in self.working("worker"):
            self.leave(node.slot)
        self._await_departures()
        for role in "server", "scheduler":
            for node in self.working(role):
                self._stop(node)
            self._await_departures()

    def _await_departures(self):
        self.wait_out(
            lambda: next((f"{n} has not left" for n in self._living() if n.leaving), None)
        )

    def _longest_starvation(self):
        """0 unless it was long enough to get a node given up."""
        seconds = [
            end - begin
            for node in self.nodes
            for begin, end in node.stalls
            if not any(
                each is node and begin - 2 * WATCH < at < end for each, at in self._long_pauses
            )
        ]
        longest = max([self._longest_delay, *seconds])
        return longest if longest > PEER_TIMEOUT / 2 else 0

    def _dump_stacks(self):
        for node in self._living():
            print(f"{node}:", flush=True)
            with contextlib.suppress(ProcessLookupError):
                node.process.signal(signal.SIGUSR1)
            time.sleep(0.05)
