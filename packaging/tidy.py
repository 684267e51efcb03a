"""Runs clang-tidy on C and C++ files, but not on those that have passed with the same inputs.

It takes files in the batches that the unity build makes of them, since most of its time goes into
headers. A file's inputs are clang-tidy's version and configuration, its compile command, and the
contents of everything that it includes.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def included_by(entry: dict[str, str]) -> list[Path] | None:
    """Asks the compiler which files a compile command reads. None if it cannot tell."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    command[output : output + 2] = ["-M", "-MT", "target"]
    rule = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True)
    if rule.returncode != 0:
        return None
    paths = [
        Path(entry["directory"], name) for name in shlex.split(rule.stdout.replace("\\\n", ""))
    ]
    return paths[1:] if all(path.exists() for path in paths[1:]) else None


class Linter:
    def __init__(self, clang_tidy: str, build: Path, cache: Path) -> None:
        # A file that CMake does not build borrows a neighbour's flags, which may lack this path.
        self._command = [clang_tidy, "--quiet", f"-p={build}", f"--extra-arg=-I{ROOT}/capi/include"]
        for warning in ("unknown-warning-option", "unused-command-line-argument"):
            self._command.append(f"--extra-arg=-Wno-{warning}")  # The flags are GCC's.
        self._version = subprocess.check_output([clang_tidy, "--version"], text=True)
        self._entries = json.loads((build / "compile_commands.json").read_text())
        self._cache = cache

    def batches(self, sources: list[Path]) -> list[Path]:
        """Replaces the sources that a unity file includes with that file."""
        batches: dict[Path, Path] = {}
        for file in (Path(entry["file"]).resolve() for entry in self._entries):
            if file.parent.name == "Unity":
                names = re.findall(r'#include "(.*)"', file.read_text())
                batches |= {Path(name).resolve(): file for name in names}
        return list(dict.fromkeys(batches.get(source, source) for source in sources))

    def check(self, source: Path) -> bool:
        key = self._key(source)
        if key is not None and (self._cache / key).exists():
            return True
        run = subprocess.run([*self._command, source], capture_output=True, text=True)
        if run.returncode != 0:
            print(run.stdout + run.stderr, end="", flush=True)
        elif key is not None:
            self._cache.mkdir(parents=True, exist_ok=True)
            (self._cache / key).touch()
        return run.returncode == 0

    def _key(self, source: Path) -> str | None:
        entries = [entry for entry in self._entries if Path(entry["file"]).resolve() == source]
        configurations = (folder / ".clang-tidy" for folder in source.parents)
        inputs = [self._version, *self._command]
        inputs += [digest_of(path) for path in configurations if path.exists()]
        for entry in entries:
            included = included_by(entry)
            if included is None:
                return None
            inputs += [entry["command"], *(f"{path} {digest_of(path)}" for path in included)]
        text = "\n".join(inputs).replace(str(ROOT), "")  # Clones can share a cache.
        return hashlib.sha256(text.encode()).hexdigest() if entries else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--clang-tidy", default="clang-tidy")
    parser.add_argument("--build", type=Path, required=True, help="has compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()

    linter = Linter(arguments.clang_tidy, arguments.build, arguments.cache)
    sources = linter.batches([source.resolve() for source in arguments.sources])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = sum(pool.map(linter.check, sources))
    print(f"clang-tidy: {passed} of {len(sources)} files and batches pass")
    sys.exit(0 if passed == len(sources) else 1)


if __name__ == "__main__":
    main()
