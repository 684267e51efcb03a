"""Lists of hosts: horovodrun's `-H`, and the hostfiles of Horovod and Open MPI."""

import ipaddress
import json
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pushmesh_compat.variables import say_once

_COMMENT = re.compile(r"#.*|//.*|/\*[\s\S]*?(?:\*/|\Z)")
_NAME = r"\^?(?:[\w.-]+@)?\w[\w.-]*"
# Open MPI's names for the hosts that a scheduler such as Slurm has allocated.
_RELATIVE = re.compile(r"\+n\d+|\+[eE](?::\d+)?")
_KEYS = {
    **dict.fromkeys(("slots", "count", "cpu"), "slots"),
    **{
        key: "max_slots"
        for word in ("slots", "count", "cpu")
        for key in (f"max_{word}", f"{word}_max")
    },
    **dict.fromkeys(("username", "user_name"), "username"),
    "port": "port",
}


@dataclass
class Host:
    #: With `USER@` before it, if there is a user.
    name: str
    #: None if they are not stated.
    slots: int | None = None
    ssh_port: int | None = None

    @property
    def machine(self) -> str:
        return self.name.rpartition("@")[2]

    @property
    def is_here(self) -> bool:
        return self.name in ("localhost", "127.0.0.1", "::1", socket.gethostname())

    @property
    def fits_host_list(self) -> bool:
        """Whether mpirun's `-H` can say all of it."""
        return not (self.slots is None or self.ssh_port or re.search("[:+]", self.name))

    def as_line(self) -> str:
        slots = "" if self.slots is None else f" slots={self.slots}"
        return self.name + slots + (f" port={self.ssh_port}" if self.ssh_port else "") + "\n"


def read_host_list(text: str, place: str = "-H") -> list[Host]:
    hosts = [_read_entry(entry, place) for entry in text.split(",") if entry.strip()]
    for host in hosts:
        host.slots = 1 if host.slots is None else host.slots
    return _merged(hosts)


def read_hostfile(path: str) -> list[Host]:
    data = Path(path).read_bytes()
    # JSON's rule finds the UTF-8, UTF-16 or UTF-32 of any text that begins in ASCII. Other
    # encodings differ only in comments.
    text = "\n".join(data.decode(json.detect_encoding(data), "replace").splitlines())
    lines = _COMMENT.sub(lambda found: " " + "\n" * found[0].count("\n"), text).split("\n")
    return _merged(
        _read_entry(line, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    )


def _read_entry(entry: str, place: str) -> Host:
    first, *words = re.sub(r"\s*=\s*", "=", entry).split()
    if ranked := re.fullmatch(r"rank\s+\d+\s*=\s*(\S+).*", entry.strip()):
        first, words = ranked[1], ["slots=1"]  # A rankfile's line is one slot.
    try:
        host = _read_name(first)
        settings = _read_settings(words)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    if stray := [word for word in words if "=" not in word]:
        say_once(f"{place}: {' '.join(stray)!r} is ignored, as in Open MPI; write HOST slots=SLOTS")
    if user := settings.pop("username", None):
        host.name = f"{user}@{host.machine}"
    numbers = {key: int(value) for key, value in settings.items()}
    most = numbers.get("max_slots")
    host.slots = numbers.get("slots", most if host.slots is None else host.slots)
    host.ssh_port = numbers.get("port")
    if most is not None and most < (host.slots or 0):
        raise ValueError(f"{place}: max_slots={most} is less than slots={host.slots}")
    return host


def _read_name(word: str) -> Host:
    if found := re.fullmatch(rf"({_NAME})(?::([0-9]+))?", word):
        return Host(found[1], int(found[2]) if found[2] else None)
    if not _RELATIVE.fullmatch(word):
        try:
            ipaddress.IPv6Address(word.rpartition("@")[2])
        except ValueError:
            raise ValueError(f"{word!r} is neither HOST:SLOTS nor HOST slots=SLOTS") from None
    return Host(word)


def _read_settings(words: list[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for word in words:
        given, equals, value = word.partition("=")
        # Horovod takes a line's only number for its slots, whatever it is called.
        alone = "slots" if equals and len(words) == 1 else None
        key = _KEYS.get(given.lower().replace("-", "_"), alone)
        if key is None and not equals:
            continue
        if key is None:
            raise ValueError(f"{given!r} is none of slots, max_slots, username and port")
        if key in settings:
            raise ValueError(f"{key} is given twice")
        pattern, what = (r"[\w.-]+", "NAME") if key == "username" else ("[0-9]+", "NUMBER")
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{word!r} is not {given}={what}")
        settings[key] = value
    return settings


def _merged(entries: Iterable[Host]) -> list[Host]:
    """Adds up the entries of each host, and leaves out hosts with no slots or with a `^`."""
    hosts: dict[object, Host] = {}
    excluded = set()
    for index, entry in enumerate(entries):
        if entry.name.startswith("^"):
            excluded.add(entry.machine.removeprefix("^"))
            continue
        known = hosts.setdefault(index if entry.name.startswith("+") else entry.machine, entry)
        if known is not entry:
            known.slots = sum(1 if each.slots is None else each.slots for each in (known, entry))
            known.ssh_port = entry.ssh_port or known.ssh_port
            known.name = entry.name if "@" in entry.name else known.name
    return [host for host in hosts.values() if host.slots != 0 and host.machine not in excluded]
