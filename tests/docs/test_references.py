"""What the manual points at is there, and all that is there is in the manual."""

import re
import tomllib

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, code_spans, links
from tests.helpers.commands import COMMANDS, GROUP, options
from tests.promises.interface import MODULES

FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
FLAGS = {"--help", *(flag for command in (GROUP, *COMMANDS.values()) for flag in options(command))}
OF_TRTEXEC_AND_PIP = {"--exportLayerInfo", "--exportProfile", "--profilingVerbosity", "--no-deps"}


def script_flags():
    scripts = [path for folder in ("benchmarks", "examples", "tests") for path in (ROOT / folder).rglob("*.py")]
    return {flag for path in scripts for flag in re.findall(r'add_argument\(\s*"(--[\w-]+)"', path.read_text())}


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page = PAGES[name]
    for link in (link for link in links(page) if not link.startswith("https://")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_every_page():
    assert set(PAGES.values()) - {ROOT / link for link in links(PAGES["README"])} == {PAGES["README"]}


def test_the_tutorial_and_the_guides_are_short():
    pages = [page for name, page in PAGES.items() if name.startswith(("tutorial", "guides/"))]
    assert 0 < sum(len(page.read_text(encoding="utf-8").split()) for page in pages) < 10_000


def test_the_api_reference_has_every_public_module():
    assert sorted(re.findall(r"(?m)^::: (\S+)", PAGES["reference/api"].read_text())) == sorted(MODULES)


def test_flags_and_commands_in_the_text_exist():
    known = FLAGS | OF_TRTEXEC_AND_PIP | script_flags()
    for span in (span for page in PAGES.values() for span in code_spans(page)):
        flags, words = set(FLAG.findall(span)), span.removeprefix("tracemark ").split()
        assert flags <= (set(options(COMMANDS[words[0]])) if words and words[0] in COMMANDS else known), span
        assert not span.startswith("tracemark ") or words[0] in {*COMMANDS, *FLAGS}, span
        if module := re.match(r"python -m ([\w.]+)", span):
            path = ROOT / module[1].replace(".", "/")
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), span
        if target := re.fullmatch(r"make (\w+)", span):
            assert f"\n{target[1]}:" in (ROOT / "Makefile").read_text(), span


def test_every_command_and_flag_is_documented():
    assert set(COMMANDS) <= {span.split()[0] for span in code_spans(PAGES["reference/command-line"])}
    documented = {flag for page in PAGES.values() for flag in FLAG.findall(page.read_text(encoding="utf-8"))}
    assert FLAGS - documented == {"-o"}


def test_the_table_of_packages_has_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = (one["layers"] for one in contracts if one.get("containers") == ["tracemark"])
    section = PAGES["internals/architecture"].read_text(encoding="utf-8").split("## Packages")[1].split("\n## ")[0]
    rows = [set(re.findall(r"\w+", cell)) for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)]
    assert rows == [set(re.findall(r"\w+", layer)) for layer in layers]
