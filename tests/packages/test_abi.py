"""The ABI check lets additions pass, and fails on every kind of break."""

import re
import shutil
import sys

import pytest

from packages import ROOT, run

TOOL = [sys.executable, ROOT / "packaging/abi.py"]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    path = tmp_path_factory.mktemp("abi") / "baseline.abi"
    run(*TOOL, "record", "--baseline", path)
    return path


def check(baseline, folder, edits, fails):
    """Checks a copy of the ABI in which each (file, pattern, replacement) was applied."""
    shutil.copytree(ROOT / "capi/include", folder / "include")
    shutil.copy(ROOT / "capi/exports.map", folder)
    for name, pattern, replacement in edits:
        (path,) = folder.rglob(name)
        text, count = re.subn(pattern, replacement, path.read_text(), count=1)
        assert count, f"{name} has no {pattern}"
        path.write_text(text)
    return run(*TOOL, "check", "--capi", folder, "--baseline", baseline, fails=fails)


APPENDED_OPTION = ("op.h", r"\} pushmesh_op_options;", r"uint64_t later; \g<0>")

ADDITIONS = [
    ("system.h", r"\nvoid pushmesh_string_release", r"\nvoid pushmesh_later(void);\g<0>"),
    ("exports.map", r"\Z", "PUSHMESH_99 { global: pushmesh_later; };"),
    ("status.h", r"enum pushmesh_role_code \{", r"\g<0> PUSHMESH_LATER = 99,"),
    ("worker.h", r"\} pushmesh_reply;", r"uint64_t later; \g<0>"),
    APPENDED_OPTION,
]

# What the report must name, and the edits.
BREAKS = {
    "hidden function": ("pushmesh_clock_ns", ("exports.map", "pushmesh_clock_ns;", "")),
    "symbol version": (
        "pushmesh_version",
        ("exports.map", r"PUSHMESH_0\.1 ", "PUSHMESH_99 "),
        ("exports.map", r"PUSHMESH_0\.1;", "PUSHMESH_99;"),
    ),
    "parameter": ("pushmesh_clock_ns", ("system.h", r"clock_ns\(void", "clock_ns(int clock")),
    "result": ("pushmesh_clock_ns", ("system.h", "uint64_t pushmesh_clock", "int pushmesh_clock")),
    "constant": ("PUSHMESH_ANY_RANK", ("collective.h", "ANY_RANK = -1", "ANY_RANK = -2")),
    "frozen struct": ("pushmesh_tensor", ("tensor.h", r"\} pushmesh_tensor;", r"int x; \g<0>")),
    "inserted field": ("pushmesh_op_options", ("op.h", "uint64_t size;", r"\g<0> uint64_t x;")),
    "changed field beside an appended one": (
        "pushmesh_op_options",
        ("op.h", "uint64_t size;", "double size;"),
        APPENDED_OPTION,
    ),
}


def test_additions_pass(baseline, tmp_path):
    assert "is compatible" in check(baseline, tmp_path, ADDITIONS, fails=False)


@pytest.mark.parametrize("kind", BREAKS)
def test_a_break_fails(baseline, tmp_path, kind):
    culprit, *edits = BREAKS[kind]
    report = check(baseline, tmp_path, edits, fails=True)
    assert culprit in report
    assert "This breaks programs" in report
