"""The parts of a Reply: which ways its bytes took, and how long each stage took."""

from dataclasses import dataclass

from . import _native

_PATHS = {
    "ipc": _native.PATH_IPC,
    "gpudirect": _native.PATH_GPUDIRECT,
    "staged": _native.PATH_STAGED,
}


def path_names(bits: int) -> frozenset[str]:
    return frozenset(name for name, bit in _PATHS.items() if bits & bit)


@dataclass(frozen=True)
class Trace:
    """The timing of one request, in nanoseconds.

    `timestamps` are the request's start, sent, received and dispatched, then the response's. The
    middle four are on the server's clock; the others, like `called` and `returned`, which bracket
    the Python calls, are on this host's `clock_ns`. `paths` is as for a Reply.
    """

    timestamps: tuple[int, ...]
    called: int
    returned: int
    paths: frozenset[str] = frozenset()

    @property
    def stages(self) -> dict[str, int]:
        """The duration of each stage. None of them needs the two clocks to agree.

        In order, they are `python_req`, `req_send`, `req_recv`, `process`, `rsp_send`, `rsp_recv`
        and `python_rsp`. `net_cost` is the time on the way, in both directions.
        """
        t = self.timestamps
        return {
            "python_req": t[0] - self.called,
            "req_send": t[1] - t[0],
            "req_recv": t[3] - t[2],
            "process": t[4] - t[3],
            "rsp_send": t[5] - t[4],
            "rsp_recv": t[7] - t[6],
            "python_rsp": self.returned - t[7],
            "net_cost": (t[6] - t[1]) - (t[5] - t[2]),
        }
