"""How many processes an elastic job may have on this host, according to its discovery script."""

import subprocess
import time

from pushmesh_compat.variables import say_once

from .hosts import read_host_list

_INTERVAL_SECONDS = 1
_SCRIPT_SECONDS = 60


class Discovery:
    """The script prints HOST or HOST:SLOTS for each host. Only its first run must work."""

    def __init__(self, script: str, slots_per_host: int | None) -> None:
        self._script = script
        self._slots_per_host = slots_per_host
        self._slots = self._run()
        self._due = time.monotonic() + _INTERVAL_SECONDS

    def slots(self) -> int:
        if time.monotonic() >= self._due:
            try:
                self._slots = self._run()
            except ValueError as error:
                say_once(f"{error}; its last answer stands")
            self._due = time.monotonic() + _INTERVAL_SECONDS
        return self._slots

    def _run(self) -> int:
        try:
            output = subprocess.check_output(
                self._script,
                shell=True,
                stdin=subprocess.DEVNULL,
                text=True,
                timeout=_SCRIPT_SECONDS,
            )
        except subprocess.SubprocessError as error:
            raise ValueError(f"the discovery script failed: {error}") from None
        lines = (self._with_slots(line) for line in dict.fromkeys(output.split()))
        hosts = read_host_list(",".join(lines), "the discovery script's output")
        for host in hosts:
            if not host.is_here:
                say_once(f"{host.name} is ignored: an elastic horovodrun starts only local workers")
        return sum(host.slots or 0 for host in hosts if host.is_here)

    def _with_slots(self, line: str) -> str:
        if ":" in line:
            return line
        if self._slots_per_host is None:
            raise ValueError(
                f"the discovery script names {line!r} without slots: print HOST:SLOTS, or give "
                "--slots-per-host"
            )
        return f"{line}:{self._slots_per_host}"
