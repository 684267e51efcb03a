"""Finds what `make dist` built, and runs commands as a user with nothing of ours installed."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VERSION = (ROOT / "VERSION").read_text().strip()
DEADLINE = 1800  # Long enough to compile the library with no cache.


def package(pattern):
    found = list((ROOT / "dist").glob(pattern.format(VERSION)))
    assert len(found) == 1, f"`make dist` should leave one dist/{pattern.format(VERSION)}"
    return found[0]


def run(*command, cwd=None, fails=False, **variables):
    """Returns what the command wrote to both of its outputs."""
    ours = ("LD_LIBRARY_PATH", "PYTHONPATH", "PKG_CONFIG_PATH", "MAKE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE,
    )
    assert (result.returncode != 0) == fails, result.stdout
    return result.stdout


def job(pushmesh, *program):
    """The command that runs `program` as two workers and a server."""
    serve = shlex.join(map(str, program))
    return [pushmesh, "run", "-w", "2", "-s", "1", "--serve", serve, "--", *program]


def assert_squares(output):
    """Both workers of an exchange example have printed what the server answered."""
    pairs = re.findall(r"(\d+) squared is (\d+)", output)
    assert len(pairs) == 8, output
    assert all(int(number) ** 2 == int(square) for number, square in pairs), output


def assert_has_every_feature(pushmesh, **variables):
    report = run(pushmesh, "info", "--json", **variables)
    assert json.loads(report)["cuda"]["built"]
    assert "has no RDMA" not in report


def loaded_by(binary):
    """The path of each library that `binary` loads."""
    listing = run("ldd", binary)
    assert "not found" not in listing, listing
    return [Path(path).resolve() for path in re.findall(r"=> (.*) \(0x", listing)]


def assert_self_contained(binary, folder):
    system = r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so"
    outside = [path.name for path in loaded_by(binary) if not path.is_relative_to(folder)]
    assert [name for name in outside if not re.match(system, name)] == []
    assert [*folder.rglob("libibverbs*"), *folder.rglob("libcuda*")] == []


def assert_licensed(libraries, licenses):
    """Each bundled library has its terms, a source, and the licences that the terms cite."""
    stems = {re.match(r"lib[a-z]+", path.name)[0] for path in libraries} - {"libpushmesh"}
    assert {"libzmq", "libsodium"} <= stems
    notice = (licenses / "THIRD-PARTY").read_text()
    for stem in [*stems, "nlohmann", "libcli11"]:
        terms = list(licenses.glob(f"{stem}*.copyright"))
        assert terms, f"{stem} has no licence"
        assert re.search(rf"^{re.escape(terms[0].stem)} \S+=\S+$", notice, re.MULTILINE)
    assert "Apache License" in (licenses / "LICENSE").read_text()
    assert list(licenses.glob("common-licenses/LGPL*"))
