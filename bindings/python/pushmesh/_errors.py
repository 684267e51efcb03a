"""The exceptions, one for each status code of the C API."""

import re


class Error(RuntimeError):
    """A call failed. `role` and `rank` name the peer that the failure concerns, if there is one."""

    role: str | None = None
    rank: int | None = None


class InvalidArgument(Error, ValueError):
    """The call was refused, and changed nothing."""


class Timeout(Error, TimeoutError):
    """A deadline passed."""


class PeerLost(Error):
    """A node that the call needs died, froze, left or never came."""


class Mismatch(Error):
    """Two nodes disagree. The message has both values."""


class RemoteError(Error):
    """A server failed or dropped the request, or a peer gave the operation or its memory up."""


class Closed(Error):
    """The node is closed, or was inherited through fork."""


class Cancelled(Error):
    """The operation was cancelled."""


class Finished(Closed):
    """No more requests will come: every worker has left, or the server has drained."""


class OutOfMemory(Error):
    """Memory, or a stated limit on it, ran out."""


class Unavailable(Error):
    """The system lacks or refused a port, device or other resource."""


# By pushmesh_status_code. The native module imports this one, so its constants are out of reach.
_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgument,
    2: Timeout,
    3: PeerLost,
    4: Mismatch,
    5: RemoteError,
    6: Closed,
    7: Cancelled,
    8: Finished,
    9: OutOfMemory,
    10: Unavailable,
}

# Tracebacks and pickles use the public names.
for _class in (Error, *_BY_STATUS.values()):
    _class.__module__ = "pushmesh"


def from_status(status: int, message: bytes, role: str | None, rank: int) -> Error:
    """Makes the exception for a failed call of the C API."""
    error = _BY_STATUS.get(status, Error)(message.decode(errors="backslashreplace"))
    error.role = role
    error.rank = rank if rank >= 0 else None
    return error


def from_slice(message: bytes, whole: float) -> Timeout:
    """Makes the exception for a sliced wait, whose message ends with the last slice's length."""
    text = message.decode(errors="backslashreplace")
    return Timeout(re.sub(r"\S+ s$", f"{whole:g} s", text))
