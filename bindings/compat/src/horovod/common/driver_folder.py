"""The temporary folder through which an elastic `horovodrun` and its workers inform each other.

A worker's id counts the processes that were started before it, so no two have the same.
"""

from pathlib import Path


class DriverFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._generation = 0
        self._members: set[int] = set()

    def report_members(self, generation: int, ids: list[int], own_id: int) -> None:
        """Every member does, since any may die first. A generation's reports add up."""
        draft = self.path / f"draft-{own_id}"
        draft.write_text(" ".join(map(str, ids)))
        draft.replace(self.path / f"members-{generation}-{own_id}")

    def read_members(self) -> set[int]:
        """The ids of the latest generation, or none before the first. It uses the reports up."""
        for report in self.path.glob("members-*"):
            generation = int(report.name.split("-")[1])
            if generation > self._generation:
                self._generation, self._members = generation, set()
            if generation == self._generation:
                self._members.update(map(int, report.read_text().split()))
            report.unlink()
        return self._members

    def ask_to_leave(self, worker_id: int) -> None:
        (self.path / f"leave-{worker_id}").touch()

    def is_asked_to_leave(self, worker_id: int) -> bool:
        return (self.path / f"leave-{worker_id}").exists()

    def mark_finished(self) -> None:
        (self.path / "finished").touch()

    def is_finished(self) -> bool:
        """Whether a worker has run its program to the end, so that no more will be started."""
        return (self.path / "finished").exists()
