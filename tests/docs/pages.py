"""The manual as data: its pages, and their blocks, commands, links and headings."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_PATHS = *sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))
PAGES = {path.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/"): path for path in _PATHS}


@dataclass(frozen=True)
class Block:
    language: str
    label: str
    """Its title: "IR" for IR text, or the name of the file that the block is."""
    text: str
    line: int
    shown: str
    """The block without a language that comes straight after it, which is what it prints."""

    def commands(self):
        """The words of each line of shell, with what the page shows it printing."""
        text = self.text.replace("\\\n", "")
        entries = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if self.language == "console" else text.splitlines()
        pairs = (entry.partition("\n")[::2] for entry in entries)
        return [(words, shown) for line, shown in pairs if (words := shlex.split(line, comments=True))]


@cache
def tokens(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))


def blocks(path):
    found = tokens(path)
    for token, after in zip(found, [*found[1:], None], strict=True):
        if token.type in ("fence", "code_block"):
            shown = after.content if after and after.type == "fence" and not after.info else ""
            language, title = re.fullmatch(r'(\w*)(?: title="(.+)")?', token.info).groups("")
            yield Block(language, title, token.content, token.map[0] + 1, shown)


def _inline(path):
    return [child for token in tokens(path) if token.type == "inline" for child in token.children]


def code_spans(path):
    return [child.content for child in _inline(path) if child.type == "code_inline"]


def links(path):
    return [target for child in _inline(path) if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(path):
    """As GitHub spells them."""
    found = tokens(path)
    titles = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
