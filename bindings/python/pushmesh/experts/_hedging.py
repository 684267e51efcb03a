"""When a request is overdue, so that another copy of its experts is asked too.

The loss of a server can take long to show: the kernel frees a killed process's memory before it
closes its connections, and a frozen one is given `peer_timeout`.
"""

from collections import defaultdict

#: A request is overdue after this many times the recent peak.
_MARGIN = 2
#: What is left of a peak after each quicker answer.
_DECAY = 0.9


class Hedging:
    """Requests are compared with those of about their size, so a prefill is not taken for late."""

    def __init__(self, least: float) -> None:
        self._least = least
        self._peaks: defaultdict[int, float] = defaultdict(float)

    def delay(self, rows: int) -> float:
        return max(self._least, _MARGIN * self._peaks[rows.bit_length()])

    def record(self, rows: int, seconds: float) -> None:
        size = rows.bit_length()
        self._peaks[size] = max(seconds, _DECAY * self._peaks[size])
