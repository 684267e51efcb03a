"""Finds the workers that have joined the running job, and wait for the members to admit them."""

import contextlib
import os
import threading

import pushmesh

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 5


class NewcomerWatch:
    """Asks the scheduler on a thread of its own, so that training never waits for the answer."""

    def __init__(self) -> None:
        self.any_waiting = False
        self._stopped = threading.Event()
        threading.Thread(target=self._poll, name="pushmesh newcomers", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _poll(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            # Training goes on while the scheduler is away, and nobody can join then.
            with contextlib.suppress(pushmesh.Error):
                teams = pushmesh.job_report(0, join_timeout=_ANSWER_SECONDS)["teams"]
                self.any_waiting = any(
                    pending["operation"] == "regroup"
                    for team in teams
                    if any(node.get("pid") == os.getpid() for node in team["nodes"])
                    for node in team["nodes"]
                    for pending in node.get("oldest", ())
                )
