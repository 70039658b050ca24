"""Runs each page's examples in order, in a scratch folder that its prelude has filled."""

import ast
import asyncio
import inspect
import linecache
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.docs.pages import PAGES, ROOT, blocks
from tests.docs.preludes import PRELUDES
from tests.helpers.commands import COMMANDS
from tests.installs.declarations import DEPENDENCIES, EXTRAS
from tracemark.ir.text import parse_module
from tracemark.ir.verifier import verify

WITH_EXAMPLES = [name for name, page in PAGES.items() if any(block.language for block in blocks(page))]
ONLY_PARSED = {
    "pip": "it downloads packages, and changes the environment",
    "TRACEMARK_ONNXRUNTIME=onnxruntime-gpu pip": "it does the same",
    "make": "it runs the tests, or installs an environment",
    "tracemark convert model.pt2": "it shows the error of an install without torch",
}
OTHER_OUTPUT = {
    "tracemark run smol.tmk --text": "the page shows the words of the real model",
    "tracemark profile": "the order of the lines depends on the machine",
}
# Measured numbers, digests, the numbers of nodes and the index of an element.
FIGURE = re.compile(r"-?\d+(\.\d+(e[-+]\d+)?|e[-+]\d+|(,\d{3})+)|\b[0-9a-f]{32,}|(?<=[A-Za-z]_)\d+\b|(?<=at )\[.*?\]")


def is_listed(words, reasons):
    return any(" ".join([*words, ""]).startswith(f"{start} ") for start in reasons)


def assert_shows(printed, shown):
    """All that was printed is shown, except where the page has three dots."""
    pieces = [re.escape(piece.strip("\n")) for piece in re.split(r"(?m)(?:^ *)?\.\.\.", FIGURE.sub("#", shown))]
    assert re.fullmatch(".*".join(pieces), FIGURE.sub("#", printed).strip("\n"), re.DOTALL), f"it printed:\n{printed}"


def parse(words):
    match words:
        case ["tracemark", name, *arguments]:
            COMMANDS[name].make_context(name, arguments)
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["pip", "install" | "uninstall" | "wheel", *arguments]:
            assert set(re.findall(r"\w+(?:-\w+)*(?=[\w,-]*\])", " ".join(arguments))) <= set(EXTRAS)
            packages = {word for word in arguments if word.isidentifier() and words[1] == "install"}
            assert packages <= set(DEPENDENCIES)
        case [setting, "pip", *_] if setting.startswith("TRACEMARK_ONNXRUNTIME="):
            parse(words[1:])
        case _:
            pytest.fail(f"nothing checks {words}")


@pytest.fixture
def shell(tracemark, capsys):
    """Runs a line in this process. What one line adds to the import path, the next does not see."""

    def run(words):
        with mock.patch.object(sys, "path", list(sys.path)):
            match words:
                case ["tracemark", *arguments]:
                    return tracemark(*arguments)
                case ["python", "-c", code]:
                    exec(code, {})
                case ["python", script, *arguments]:
                    with mock.patch.object(sys, "argv", [script, *arguments]):
                        runpy.run_path(script, run_name="__main__")
                case _:
                    pytest.fail(f"nothing runs {words}")
        return 0, capsys.readouterr().out

    return run


def run_lines(block, shell):
    for words, shown in block.commands():
        if is_listed(words, ONLY_PARSED):
            parse(words)
            continue
        status, printed = shell(words)
        if shown and not is_listed(words, OTHER_OUTPUT):
            assert_shows(printed, shown)
        else:
            assert status == 0, printed


def run_python(block, page, names):
    """A traceback has the page's own line numbers, and `await` works as in a notebook."""
    source = "\n" * block.line + block.text
    code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, names)):
        asyncio.run(result)


def as_source_file(page):
    """A `linecache` entry with only the page's Python, as a notebook has one. Tracing needs it to keep branches."""
    lines = []
    for block in (one for one in blocks(page) if (one.language, one.label) == ("python", "")):
        lines += ["\n"] * (block.line - len(lines)) + block.text.splitlines(keepends=True)
    return sum(map(len, lines)), None, lines, str(page)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(name, shell, capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(linecache.cache, str(PAGES[name]), as_source_file(PAGES[name]))
    Path("examples").symlink_to(ROOT / "examples")
    names = {}
    with PRELUDES[name](names):
        for block in blocks(PAGES[name]):
            capsys.readouterr()
            match block.language, block.label:
                case "python", "":
                    run_python(block, PAGES[name], names)
                    if block.shown:
                        assert_shows(capsys.readouterr().out, block.shown)
                case "python", "IR":
                    verify(parse_module(block.text, {"head.weight": torch.ones(8, 64)}))
                case "python" | "json" | "js" | "yaml", file if file:
                    Path(file).write_text(block.text)
                case "sh" | "console", "":
                    run_lines(block, shell)
                case "", "":
                    assert not re.search(r"(?m)^(\$|tracemark|import|from) ", block.text), "give it a language"
                case _:
                    pytest.fail(f"nothing runs the block at line {block.line}")


def test_every_exception_and_prelude_is_needed():
    shell_blocks = [block for page in PAGES.values() for block in blocks(page) if block.language in ("sh", "console")]
    lines = [words for block in shell_blocks for words, _ in block.commands()]
    assert [start for start in ONLY_PARSED | OTHER_OUTPUT if not any(is_listed(one, [start]) for one in lines)] == []
    assert set(PRELUDES) == set(WITH_EXAMPLES)


@pytest.mark.parametrize("printed", ["a.py:2 took 0.5\nb\nend", "a.py:1 took 0.5\nb", "more\na.py:1 took 0.5\nend"])
def test_other_output_is_noticed(printed):
    shown = "a.py:1 took 1.25\n  ...\nend\n"
    assert_shows("a.py:1 took 3e-05\nb\nend\n", shown)
    with pytest.raises(AssertionError):
        assert_shows(printed, shown)
