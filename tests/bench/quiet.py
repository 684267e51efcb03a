"""Repeats a run while a hypervisor gives our cores to others. What it measured has no say."""

from dataclasses import dataclass, field
from pathlib import Path

from programs import Command, Report, reports_of

TOLERATED_SHARE = 0.03


@dataclass
class QuietRuns:
    cores: list[int]
    attempts: int
    shares: list[float] = field(default_factory=list)  # What was taken from each run that counted.

    def run(self, command: Command) -> list[Report]:
        """The first attempt that was left alone, or else the least disturbed."""
        tried = [self._attempt(command)]
        while tried[-1][0] > TOLERATED_SHARE and len(tried) < self.attempts:
            tried.append(self._attempt(command))
        share, reports = min(tried, key=lambda attempt: attempt[0])
        self.shares.append(share)
        return reports

    def _attempt(self, command: Command) -> tuple[float, list[Report]]:
        before = self._ticks()
        reports = reports_of(command)
        stolen, worked = (now - then for now, then in zip(self._ticks(), before, strict=True))
        return stolen / max(1, stolen + worked), reports

    def _ticks(self) -> tuple[int, int]:
        """How long the cores have waited for the hypervisor, and how long they have worked."""
        lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
        names = {f"cpu{core}" for core in self.cores}
        columns = zip(*(map(int, line[1:9]) for line in lines if line[0] in names), strict=True)
        user, nice, system, _idle, _iowait, irq, softirq, steal = map(sum, columns)
        return steal, user + nice + system + irq + softirq
