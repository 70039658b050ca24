"""Models that are defined anywhere but in a UTF-8 file that stays as it was."""

import code
import gc
import importlib
import linecache
import sys
from types import SimpleNamespace

import pytest
import torch

import tracemark
from tracemark.debugging import explain
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.sources import Sources
from tracemark.debuginfo.source_files import files_named

SOURCE = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        naïve = "é"; return x.sin()
"""
EXAMPLE = (torch.ones(2),)
EXPORTS = {"ours": tracemark.export, "plain": torch.export.export}
EXACT = 4, 29


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(linecache, "cache", {})
    monkeypatch.setattr("tracemark.converter.capture.source_files._SEEN", {})
    yield
    sys.modules.pop("wandering", None)


def imported(folder, content=None):
    (folder / "wandering.py").write_bytes(content or SOURCE.encode())
    return importlib.import_module("wandering").Net()


def executed(name):
    exec(compile(SOURCE, name, "exec"), names := {"__name__": "__main__"})
    return names["Net"]()


def in_cell(name):
    """As IPython's compiler keeps a cell."""
    linecache.cache[name] = len(SOURCE), None, SOURCE.splitlines(keepends=True), name
    return executed(name)


def located(program, debug="locations"):
    """The location of the first op, and what the debugger would show of its file."""
    tracemark.Converter().add_exported_program(program).convert().save_asset("m.tmk", debug=debug)
    table = read_artifact("m.tmk").table
    location = table.records[0].operations[0].source_locations[0]
    return location, Sources(table)[location.file_name]


@pytest.mark.parametrize(
    "content",
    [
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("\n", "\r").encode(),
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        SOURCE.replace("import torch", "# coding: cp1252").replace("(torch", "(__import__('torch')").encode("cp1252"),
        SOURCE.rstrip().encode(),
    ],
    ids=["windows", "old mac", "byte-order mark", "cp1252", "no last line end"],
)
def test_any_encoding_and_line_ends(tmp_path, content):
    location, text = located(tracemark.export(imported(tmp_path, content), EXAMPLE))
    assert ((location.line, location.column), text.availability) == (EXACT, "matching")
    assert text.lines[4][location.column - 1 : location.end_column - 1] == "x.sin()"


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("<ipython-input-3-0a1b2c3d4e5f>", "<ipython-input-3-0a1b2c3d4e5f>"),
        ("{here}/ipykernel_4242/1234567.py", "1234567.py"),
        ("C:\\Users\\someone\\Temp\\ipykernel_4242\\1234567.py", "1234567.py"),
    ],
)
def test_a_cell_is_located_and_shown(tmp_path, export, path, name):
    location, text = located(EXPORTS[export](in_cell(path.format(here=tmp_path)), EXAMPLE))
    assert (location.file_name, location.line, location.column) == (name, 4, 29 * (export == "ours"))
    assert text.availability == "matching" and "x.sin()" in text.lines[4]


def test_a_cell_goes_by_its_number_and_can_be_embedded(monkeypatch):
    labels = {"/tmp/ipykernel_4242/1234567.py": ("Cell", "In[7]")}
    shell = SimpleNamespace(compile=SimpleNamespace(format_code_name=labels.get))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
        location, text = located(tracemark.export(in_cell(*labels), EXAMPLE), debug="source")
    assert (str(location), text.availability) == ("<cell 7>:4:29", "matching")
    linecache.cache.clear()
    assert "x.sin()" in str(explain("m.tmk", "Sin_0"))


def test_a_cell_is_found_while_finalizers_add_to_linecache(monkeypatch):
    cache = {f"<cell {number}>": (0, None, [f"x = {number}\n"], "") for number in range(10_000)}
    monkeypatch.setattr(linecache, "cache", cache)
    gc.callbacks.append(lambda phase, info: cache.setdefault(f"<new {len(cache)}>", (list,)))
    try:
        assert list(files_named("<cell 7>")) == [["x = 7"]]
    finally:
        gc.callbacks.pop()


@pytest.mark.parametrize(("export", "name"), [("ours", "<string>"), ("ours", "<stdin>"), ("plain", "<stdin>")])
def test_code_without_text_has_its_lines(export, name):
    location, text = located(EXPORTS[export](executed(name), EXAMPLE))
    assert (str(location), text.availability) == (f"{name}:4", "missing")


def test_a_prompt_counts_lines_from_each_statement():
    console = code.InteractiveConsole(names := {"__name__": "__main__"})
    for line in (*SOURCE.splitlines(), ""):
        console.push(line)
    assert str(located(tracemark.export(names["Net"](), EXAMPLE))[0]) == "<console>:3"


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("strict", [False, True])
def test_a_deleted_file_has_its_lines(tmp_path, export, strict):
    module = imported(tmp_path)
    (tmp_path / "wandering.py").unlink()
    location, text = located(EXPORTS[export](module, EXAMPLE, strict=strict))
    assert (str(location), text.availability) == ("wandering.py:4", "missing")


@pytest.mark.parametrize("edited", [f"\n{SOURCE}", SOURCE.replace("sin", "cos") + "\n", "def broken("])
def test_a_file_that_changed_before_the_export_does_not_pass_for_the_model(tmp_path, edited):
    module = imported(tmp_path)
    (tmp_path / "wandering.py").write_text(edited)
    location, text = located(tracemark.export(module, EXAMPLE))
    assert (str(location), text.availability, text.lines) == ("wandering.py:4", "changed", {})


def test_a_change_elsewhere_in_the_file_costs_nothing(tmp_path):
    module = imported(tmp_path)
    (tmp_path / "wandering.py").write_text(f"{SOURCE}print('done')\n")
    location, text = located(tracemark.export(module, EXAMPLE))
    assert ((location.line, location.column), text.availability) == (EXACT, "matching")


@pytest.mark.parametrize("change", [lambda file: file.unlink(), lambda file: file.write_text("\n" * 9)])
def test_a_text_that_was_read_in_time_is_used(tmp_path, change):
    tracemark.export(module := imported(tmp_path), EXAMPLE)
    change(tmp_path / "wandering.py")
    location, text = located(tracemark.export(module, EXAMPLE), debug="source")
    assert ((location.line, location.column), text.availability) == (EXACT, "embedded")
    assert "x.sin()" in text.lines[4]


def test_code_that_an_import_hook_rewrote_keeps_its_columns():
    class Asserting(torch.nn.Module):
        def forward(self, x):
            assert x.ndim == 1
            return x.sin()

    assert located(tracemark.export(Asserting(), EXAMPLE))[0].column == 20
