"""The temporary folder through which an elastic `horovodrun` and its workers inform each other.

A worker's id counts the processes that were started before it, so no two have the same.
"""

from pathlib import Path


class DriverFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def report_members(self, generation: int, ids: list[int], own_id: int) -> None:
        """Every member does, since any may die first."""
        draft = self.path / f"draft-{own_id}"
        draft.write_text(" ".join(map(str, ids)))
        draft.replace(self.path / f"members-{generation}")

    def members(self) -> list[int] | None:
        """The ids in the latest report, if there is one. Only the driver may call it."""
        reports = sorted(self.path.glob("members-*"), key=lambda p: int(p.name.split("-")[1]))
        for outdated in reports[:-1]:
            outdated.unlink()
        return list(map(int, reports[-1].read_text().split())) if reports else None

    def ask_to_leave(self, worker_id: int) -> None:
        (self.path / f"leave-{worker_id}").touch()

    def is_asked_to_leave(self, worker_id: int) -> bool:
        return (self.path / f"leave-{worker_id}").exists()

    def mark_finished(self) -> None:
        (self.path / "finished").touch()

    def is_finished(self) -> bool:
        """Whether a worker has run its program to the end, so that no more will be started."""
        return (self.path / "finished").exists()
