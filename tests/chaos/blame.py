"""Whom a PeerLost may name, given what has been done to the job since it last settled."""

import time


class WrongBlameError(AssertionError):
    pass


class Blame:
    def __init__(self, scenario):
        self._masked = scenario.masks_losses
        # Nodes that wait for each other also hear of losses on the links of others.
        self._passed_on = scenario.workers_wait_for_each_other
        self._gone, self._silenced, self._cut = {}, {}, {}
        self._interrupted = False

    def gone(self, node):
        """It was killed, or is a worker that leaves others waiting."""
        self._gone.setdefault(node, time.monotonic())

    def silenced(self, node):
        """It lives, but the job may give it up. Then all its links end, so it may name anyone."""
        self._silenced.setdefault(node, time.monotonic())

    def cut(self, one, other):
        for ends in (one, other), (other, one):
            self._cut.setdefault(ends, time.monotonic())

    def interrupted(self):
        """A worker aborts its group or lets the others time out, and all then leave that group."""
        self._interrupted = True

    def forget(self):
        """The job has recovered, so any further error needs a new cause."""
        for record in self._gone, self._silenced, self._cut:
            record.clear()
        self._interrupted = False

    def judge(self, witness, when, slot, pid, message):
        """Raises unless `witness` was right, at that time, to name that node."""
        gone, silenced, cuts = (
            [key for key, since in record.items() if since <= when]
            for record in (self._gone, self._silenced, self._cut)
        )
        if self._interrupted or (slot and witness in silenced):
            return
        if not slot:
            raise WrongBlameError(f"{witness} got an error that is no PeerLost: {message}")
        if slot[0] == "scheduler":
            # Of two workers that have lost their link, regroup() leaves one out.
            right = any(one is witness and other.role == "worker" for one, other in cuts)
            right = right and self._passed_on and witness.role == "worker"
        else:
            # A message that gives a pid must not confuse a replacement with its predecessor.
            ends = [one for one, other in cuts if other is witness or self._passed_on]
            right = not self._masked and any(
                node.slot == slot and pid in (None, node.pid) for node in [*gone, *silenced, *ends]
            )
        if not right:
            raise WrongBlameError(f"{witness} blames {slot} without cause: {message}")
