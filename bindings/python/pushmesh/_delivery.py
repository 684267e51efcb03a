"""Finishes sends, pushes and answers that nobody waits for; see native/delivery.h."""

import os
import sys
import weakref

from . import _native
from ._errors import Error

#: A node that is closing gives up on its deliveries when none has ended for this many seconds.
LINGER_SECONDS = 30.0

os.register_at_fork(after_in_child=_native.forget_deliveries)


def _finish(node: "_native.Handle", held: bool) -> None:
    try:
        _native.finish_deliveries(node, LINGER_SECONDS, held)
    except BaseException:  # After an interrupt, nothing waits for them again.
        _native.finish_deliveries(node, 0, held)
        raise


def finish_dropped(node: "_native.Handle") -> None:
    """For `close`, which ends the operations that the program still holds with Closed."""
    _finish(node, held=False)


def finish_all(node: "_native.Handle", cause: BaseException | None) -> None:
    """For the end of a node's use. A program that is failing or interrupted does not wait."""
    if cause is None or (isinstance(cause, SystemExit) and not cause.code):
        _finish(node, held=True)
    else:
        _native.finish_deliveries(node, 0, False)


class Finisher:
    """Finishes a node's deliveries when it is collected with the node, or else at exit."""

    def __init__(self, node: "_native.Handle") -> None:
        weakref.finalize(self, _finish_remaining, node)


def _finish_remaining(node: "_native.Handle") -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    _native.finish_deliveries(node, 0 if uncaught else LINGER_SECONDS, True)


def log_failure(failure: BaseException) -> None:
    """It raises again what came from a signal handler."""
    if not isinstance(failure, Error):
        raise failure
    import logging  # It is slow to import, and seldom needed.

    logging.getLogger("pushmesh").error(
        "an operation that nobody waited for did not succeed: %s: %s",
        type(failure).__name__,
        failure,
    )
