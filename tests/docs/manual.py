"""Reads the README and the manual. docs/internals/contributing.md explains the marks."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")), ROOT / "CHANGELOG.md"]


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    marks: dict[str, str]
    code: str

    def __str__(self):
        return self.place


@cache
def tree(page):
    return SyntaxTreeNode(MarkdownIt().enable("table").parse(page.read_text()))


def nodes(page, *types):
    return [node for node in tree(page).walk() if node.type in types]


def plain_text(node):
    return "".join(part.content for part in node.walk() if part.type in ("text", "code_inline"))


def blocks_of(page):
    """An indented block has no language and no marks."""
    for node in nodes(page, "fence", "code_block"):
        language, *words = shlex.split(node.info) or [""]
        marks = dict(word.partition("=")[::2] for word in words)
        if re.fullmatch(r"ctest .*\n", node.content):
            marks.setdefault("unrun", "it runs other tests")
        yield Block(f"{page.relative_to(ROOT)}:{node.map[0] + 1}", language, marks, node.content)


def links_of(page):
    """The targets of links and images, without those on other sites."""
    found = (node.attrs.get("href", node.attrs.get("src")) for node in nodes(page, "link", "image"))
    return [target for target in found if not re.match(r"\w+:", target)]


def anchors_of(page):
    """As GitHub makes them from headings."""
    titles = (plain_text(node).lower() for node in nodes(page, "heading"))
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
