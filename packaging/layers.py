"""Checks the C and C++ sources against the layers of docs/internals/architecture.md.

It first runs the examples below, so that a rule that has stopped finding anything fails too.
"""

import doctest
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUFFIXES = (".c", ".cc", ".cu", ".cuh", ".h", ".hpp", ".i")

INCLUDE = re.compile(r'^\s*[#%]\s*include\s*["<](.*?)[">]', re.MULTILINE)
STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*|/\*[\s\S]*?\*/')


def folders(parent: str) -> list[str]:
    return sorted(path.name for path in (ROOT / parent).iterdir() if path.is_dir())


def layers() -> list[str]:
    """The folders of the core, lowest first, as the build has them."""
    listing = re.findall(r"foreach\(layer ([^)]*)\)", (ROOT / "core/CMakeLists.txt").read_text())
    return str(listing[0]).split()


LAYERS = layers()
TRANSPORTS = "|".join(folders("core/transport"))
OPERATIONS = "|".join(folders("core/ops"))

# The headers of transport/ that other folders may include, and which folders.
TRANSPORT_USERS = {
    "link.h": ("core/transfer/", "core/engine/", "core/ops/", "core/node/"),
    "connector.h": ("core/node/", "capi/src/"),
}
# The list of transports includes each, and RDMA sets its links up over TCP's sockets.
TRANSPORT_EXCEPTIONS = re.compile(
    r"transport\.cc \w+/\w+_transport\.h|rdma/\w+\.cc tcp/tcp_transport\.h"
)
# Where code may not have what, and why.
FORBIDDEN_WORDS = (
    (
        ("core/transfer/", "core/engine/", "core/ops/"),
        rf'"({TRANSPORTS})"|\b({TRANSPORTS})(::|_\w+)|namespace (\w+::)?({TRANSPORTS})\b',
        "operations and the engine see capabilities, never a transport's name",
    ),
    (("core/ops/",), r"(\.|->)transport\b", "no operation may ask which transport it has"),
    (
        ("core/transport/",),
        rf"\b({OPERATIONS}|Service)::|namespace (\w+::)?({OPERATIONS})\b"
        r"|pushmesh/(?!status\.h|tensor\.h)\w+\.h",
        "no transport may know an operation",
    ),
)


def resolve(source: str, name: str) -> str | None:
    """The file of ours that `source` means by `name`, if any."""
    for folder in (os.path.dirname(source), "capi/include", "core", "capi/src", "."):
        path = os.path.normpath(os.path.join(folder, name))
        if (ROOT / path).is_file() and not path.startswith(("/", "..")):
            return path
    return None


def transport_objection(source: str, header: str) -> str | None:
    name = header.removeprefix("core/transport/")
    if not source.startswith("core/transport/"):
        allowed = source.startswith(TRANSPORT_USERS.get(name, ()))
        return None if allowed else "that is private to transport"
    user = source.removeprefix("core/transport/")
    own = os.path.dirname(name) in ("", os.path.dirname(user))
    allowed = own or TRANSPORT_EXCEPTIONS.fullmatch(f"{user} {name}") is not None
    return None if allowed else "a transport's folder is private to it"


def objection(source: str, header: str) -> str | None:
    """Why `source` may not include `header`, if it may not."""
    user, used = source.split("/"), header.split("/")
    if header.startswith("capi/include/"):
        return None
    if used[0] != "core" or not source.startswith(("core/", "capi/src/")):
        own = user[:2] == used[:2] or user[0] == used[0] != "capi"
        return None if own else "other parts are reached only through the public headers"
    if user[0] == "core" and used[1] not in LAYERS[: LAYERS.index(user[1]) + 1]:
        return f"{used[1]} is above {user[1]}"
    if used[1] == "transport":
        return transport_objection(source, header)
    if user[1] == used[1] == "ops" and user[2] != used[2]:
        return "no operation may use another"
    return None


def violations(source: str, text: str) -> Iterator[str]:
    """What is wrong with the file at `source` if it holds `text`.

    >>> def check(source, text):
    ...     print(*(found.split(", but ")[-1] for found in violations(source, text)), sep="; ")
    >>> check("core/base/a.cc", '#include "engine/context.h"')
    engine is above base
    >>> check("core/wire/a.cc", "#  include <engine/context.h>")
    engine is above wire
    >>> check("core/new/a.cc", "")
    core/new/a.cc is in no layer of core/CMakeLists.txt
    >>> check("core/node/a.cc", '#include "../../capi/src/handles.h"')
    other parts are reached only through the public headers
    >>> check("capi/cli/a.cc", '#include "../../core/base/status.h"')
    other parts are reached only through the public headers
    >>> check("capi/cli/a.cc", '#include "../src/handles.h"')
    other parts are reached only through the public headers
    >>> check("core/ops/store/a.cc", '#include "ops/collective/collectives.h"')
    no operation may use another
    >>> check("core/ops/store/a.cc", '#include "transport/connector.h"')
    that is private to transport
    >>> check("core/transport/shm/a.cc", '#include "transport/rdma/hub.h"')
    a transport's folder is private to it
    >>> check("core/transport/rdma/a.cc", '#include "transport/tcp/stream.h"')
    a transport's folder is private to it
    >>> check("core/engine/a.cc", 'return name == "shm";  // Unlike "tcp".')
    operations and the engine see capabilities, never a transport's name
    >>> check("core/ops/store/a.cc", "return peer.capabilities().transport;")
    no operation may ask which transport it has
    >>> check("core/transport/tcp/a.cc", "namespace pushmesh::collective { class Job; }")
    no transport may know an operation
    >>> check("core/transport/tcp/a.cc", '#include "pushmesh/collective.h"')
    no transport may know an operation
    """
    if source.startswith("core/") and source.split("/")[1] not in LAYERS:
        yield f"{source} is in no layer of core/CMakeLists.txt"
        return
    code = STRING_OR_COMMENT.sub(lambda match: match[1] or "", text)
    for name in INCLUDE.findall(code):
        if (header := resolve(source, name)) and (reason := objection(source, header)):
            yield f"{source} includes {name}, but {reason}"
    for places, pattern, reason in FORBIDDEN_WORDS:
        if source.startswith(places):
            for match in re.finditer(pattern, code):
                yield f"{source} has {match[0]}, but {reason}"


def main() -> str | None:
    if doctest.testmod().failed:
        return "a rule no longer finds what it should"
    found: list[str] = []
    for folder in ("core", "capi", "bindings/python", "bindings/swig", "examples"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in SUFFIXES:
                found += violations(str(path.relative_to(ROOT)), path.read_text())
    return "\n".join(found) or None


if __name__ == "__main__":
    sys.exit(main())
