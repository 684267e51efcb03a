"""Draws a trial's plan: a list of steps, each a method of Trial and its arguments.

A plan has a few rounds. In each, a fault begins, perhaps a second one comes and goes, the first
ends, perhaps another comes while the job recovers, and then the job must settle.
"""

import dataclasses

from node import SCHEDULER

PEER_TIMEOUT = 2.0

#: Seconds of silence that nobody may notice, and that everybody must.
BRIEF, LONG = PEER_TIMEOUT / 4, PEER_TIMEOUT * 1.4


@dataclasses.dataclass
class Fault:
    begin: list
    end: list = dataclasses.field(default_factory=list)
    lasting: bool = False  #: It ends only when the others have gone on without its victim.


class Planner:
    def __init__(self, scenario, rng):
        self._scenario, self._rng = scenario, rng
        self._present = list(scenario.founders)
        self._ever_cut = set()
        self._busy = set()  #: The slots that this round's faults concern.

    def plan(self):
        steps = [("settle",)]
        for _ in range(self._rng.randint(*self._scenario.rounds)):
            steps += [*self._round(), ("settle",)]
        return steps

    def _round(self):
        self._busy = set()
        first = self._draw()
        steps = [*self._lead_in(), *first.begin]
        overlap = first.lasting or not first.end
        if overlap and self._rng.random() < (0.7 if SCHEDULER in self._busy else 0.3):
            steps += self._another()
        steps += [*self._hold(first), *first.end]
        if first.end and self._rng.random() < 0.4:
            steps += [("wait", self._seconds(0, 0.3)), *self._another()]
        return steps

    def _another(self):
        fault = self._draw()
        return [*self._lead_in(), *fault.begin, *self._hold(fault), *fault.end]

    def _lead_in(self):
        return [("hurry", round(self._rng.uniform(0, 0.02), 4))]

    def _hold(self, fault):
        if not fault.lasting:
            return []
        if fault.end == [("start", SCHEDULER)]:
            alone = self._busy == {SCHEDULER} and self._scenario.works_without_scheduler
            return [("settle",) if alone else ("wait", self._seconds(0, BRIEF))]
        return [("wait", LONG), *([] if SCHEDULER in self._busy else [("settle",)])]

    def _draw(self):
        """A fault's method returns None if the job has no victim for it."""
        names, weights = zip(*self._scenario.faults.items(), strict=True)
        for name in self._rng.choices(names, weights, k=100):
            if fault := getattr(self, f"_{name}")():
                return fault
        return Fault([])

    def _seconds(self, least, most):
        return round(self._rng.uniform(least, most), 3)

    def _take(self, candidates):
        if not candidates:
            return None
        slot = self._rng.choice(candidates)
        self._busy.add(slot)
        return slot

    def _untouched(self, *roles):
        return [slot for slot in self._present if slot[0] in roles and slot not in self._busy]

    def _scheduler(self):
        return [SCHEDULER] if self._scenario.has_scheduler and SCHEDULER not in self._busy else []

    def _victim(self, roles=("worker", "server")):
        """Leaves the scenario the nodes that it needs, and one that can tell a new scheduler."""
        if len(self._untouched("worker", "server")) < 2:
            return None
        spare = [slot for slot in self._untouched(*roles) if self._can_spare(slot)]
        return self._take(spare)

    def _can_spare(self, slot):
        in_doubt = {end for pair in self._ever_cut for end in pair if end[0] == "server"}
        left = set(self._untouched("worker", "server")) - in_doubt - {slot}
        return self._scenario.can_work_with(left)

    def _remove(self, step, roles):
        if slot := self._victim(roles):
            self._present.remove(slot)
            self._ever_cut = {pair for pair in self._ever_cut if slot not in pair}
            return Fault([(step, slot)])
        return None

    def _vacancy(self):
        taken = {*self._present, *self._busy}
        return self._take([slot for slot in self._scenario.slots if slot not in taken])

    def _link(self):
        """Links that were cut may have stayed lost, and so are not cut again."""
        slots = self._untouched("worker", "server")
        pairs = [
            (one, other)
            for one in slots
            for other in slots
            if one < other
            and (one[0], other[0]) in self._scenario.links
            and (one, other) not in self._ever_cut
            and (self._can_spare(one) and self._can_spare(other))
        ]
        if not pairs:
            return None
        pair = self._rng.choice(pairs)
        self._busy.update(pair)
        self._ever_cut.add(pair)
        return self._rng.sample(pair, 2)

    def _link_to_scheduler(self):
        slot = self._scheduler() and self._victim()
        return slot and [slot, SCHEDULER]

    def _tcp_link(self):
        return self._scenario.options["transport"] == "tcp" and self._link()

    # The faults, by the names that scenarios give weights to.

    def _kill(self):
        return self._remove("kill", ("worker", "server"))

    def _leave(self):
        return self._remove("leave", ("worker",))

    def _drain(self):
        return self._remove("drain", ("server",))

    def _kill_draining(self):
        if fault := self._drain():
            fault.begin += [("hurry", self._seconds(0, 0.005)), ("kill", fault.begin[0][1])]
        return fault

    def _add(self):
        if slot := self._vacancy():
            self._present.append(slot)
            return Fault([("start", slot)])
        return None

    def _replace(self):
        slot = self._victim()
        return slot and Fault([("kill", slot), ("wait", self._seconds(0, 0.05)), ("start", slot)])

    def _kill_newcomer(self):
        slot = self._vacancy()
        return slot and Fault([("start", slot), ("hurry", self._seconds(0, 0.05)), ("kill", slot)])

    def _brief_pause(self):
        slot = self._take([*self._untouched("worker", "server"), *self._scheduler()])
        seconds = self._seconds(0, BRIEF)
        return slot and Fault([("pause", slot, "brief"), ("wait", seconds)], [("resume", slot)])

    def _marginal_pause(self):
        """So near to peer_timeout that some may give the node up while others do not."""
        slot, seconds = self._victim(), self._seconds(0.7 * PEER_TIMEOUT, 1.15 * PEER_TIMEOUT)
        return slot and Fault([("pause", slot, "long"), ("wait", seconds)], [("resume", slot)])

    def _long_pause(self):
        slot = self._victim()
        return slot and Fault([("pause", slot, "long")], [("resume", slot)], lasting=True)

    def _pause_all(self):
        """As when a virtual machine is suspended. Nobody runs, so nobody gives anybody up."""
        if self._busy:
            return None
        slots = [*self._present, *self._scheduler()]
        begin = [("pause", slot, "shared") for slot in self._rng.sample(slots, len(slots))]
        end = [("resume", slot) for slot in self._rng.sample(slots, len(slots))]
        return Fault([*begin, ("wait", LONG)], end)

    def _isolate(self):
        """Every link of one node falls silent, as when its cable is pulled."""
        tcp = self._scenario.options["transport"] == "tcp"
        if self._busy or not tcp or not (slot := self._victim()):
            return None
        others = [*self._untouched("worker", "server"), SCHEDULER]
        return Fault([("isolate", slot), ("wait", LONG)], [("heal", slot, *others)])

    def _abort(self):
        slot = not self._busy and self._take(self._untouched("worker"))
        return slot and Fault([("interrupt", slot, "abort")])

    def _time_out(self):
        slot = not self._busy and self._take(self._untouched("worker"))
        return slot and Fault([("interrupt", slot, "be_late")])

    def _reset(self):
        ends = self._link()
        return ends and Fault([("reset", *ends)])

    def _brief_silence(self):
        ends = self._tcp_link() or self._link_to_scheduler()
        # TCP doubles its wait before each retransmission, and so may double the silence.
        seconds = self._seconds(0, BRIEF / 2)
        return ends and Fault([("silence", *ends, "brief"), ("wait", seconds)], [("heal", *ends)])

    def _long_silence(self):
        ends = self._tcp_link()
        return ends and Fault([("silence", *ends, "long"), ("wait", LONG)], [("heal", *ends)])

    def _reset_scheduler_link(self):
        ends = self._link_to_scheduler()
        return ends and Fault([("reset", *self._rng.sample(ends, 2))])

    def _silence_scheduler_link(self):
        ends = self._link_to_scheduler()
        if ends:
            self._busy.add(SCHEDULER)
        return ends and Fault([("silence", *ends, "long"), ("wait", LONG)], [("heal", *ends)])

    def _restart_scheduler(self):
        slot = self._take(self._scheduler())
        return slot and Fault([("kill", slot)], [("start", slot)], lasting=True)

    def _restart_scheduler_twice(self):
        """The second dies while it is learning the job."""
        if fault := self._restart_scheduler():
            fault.begin += [*fault.end, ("wait", self._seconds(0, 0.4)), *fault.begin]
        return fault

    def _close_scheduler(self):
        """The members look for a successor only if there are workers."""
        slot = not self._busy and self._untouched("worker") and self._take(self._scheduler())
        return slot and Fault([("close", slot)], [("start", slot)], lasting=True)

    def _pause_scheduler(self):
        slot = self._take(self._scheduler())
        return slot and Fault([("pause", slot, "long")], [("resume", slot)], lasting=True)
