"""What holds for every page: its links lead somewhere, and each block is accounted for."""

import ast
import re
import sys
import textwrap
from pathlib import Path

import pytest

import pushmesh
from manual import BLOCKS, PAGES, ROOT, anchors_of, links_of, nodes

SOURCE_PATH = re.compile(r"(?<![\w/])(?:bindings|capi|core|examples|packaging|tests)/[\w./-]+")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def each_block(condition):
    return pytest.mark.parametrize("block", [b for b in BLOCKS if condition(b)], ids=str)


@pytest.fixture(scope="module")
def block_tests():
    """The names of the tests that take blocks."""
    files = Path(__file__).parent.glob("test_*.py")
    return {
        node.name
        for file in files
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.FunctionDef) and "blocks" in (a.arg for a in node.args.args)
    }


@each_page
def test_links_resolve(page):
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchors_of(target).count(anchor) == 1, link


@each_page
def test_named_files_exist(page):
    code = " ".join(node.content for node in nodes(page, "code_inline"))
    assert [path for path in SOURCE_PATH.findall(code) if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    listed = {ROOT / link.partition("#")[0] for link in links_of(readme)}
    assert set(pages) - listed == set()


@each_block(lambda block: True)
def test_a_block_has_one_mark(block, block_tests):
    advice = "mark it test=NAME, from=FILE or unrun='REASON'; see docs/internals/contributing.md"
    assert list(block.marks) in (["test"], ["from"], ["unrun"]), advice
    assert all(block.marks.values()), advice
    if "test" in block.marks:
        assert f"test_{block.marks['test']}" in block_tests


@each_block(lambda block: "from" in block.marks)
def test_an_excerpt_is_exact(block):
    assert block.marks["from"].startswith("examples/")
    lines = (ROOT / block.marks["from"]).read_text().splitlines(keepends=True)
    size = block.code.count("\n")
    stretches = ["".join(lines[start : start + size]) for start in range(len(lines))]
    assert block.code in map(textwrap.dedent, stretches)


@each_block(lambda block: "unrun" in block.marks and block.language == "sh")
def test_an_unrun_script_parses_and_names_what_exists(block, shell):
    shell('bash -n -c "$SCRIPT"', SCRIPT=block.code)
    code = re.sub(r"(^|\s)#.*", "", block.code)
    for path in SOURCE_PATH.findall(code):
        assert (ROOT / path).exists(), path
    for target in re.findall(r"^make ([\w-]+)", code, re.MULTILINE):
        shell(f'make --dry-run -C "$ROOT" {target}', ROOT=ROOT)


def test_the_options_page_is_current(shell):
    fresh = shell('"$PYTHON" "$ROOT/packaging/options_page.py"', PYTHON=sys.executable, ROOT=ROOT)
    assert (ROOT / "docs/reference/options.md").read_text() == fresh, "run `make options-page`"


def test_the_wire_format_is_that_of_this_protocol():
    version = pushmesh.system_report()["protocol"]
    assert (
        f"This is protocol version {version}."
        in (ROOT / "docs/internals/wire-format.md").read_text()
    )
