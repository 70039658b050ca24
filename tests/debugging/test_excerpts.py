import pytest

from tracemark.debugging import Origin, Position, SourceLocation
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import as_text, render_origin, render_stack, told_apart
from tracemark.debuginfo.source_files import SourceFile, text_digest
from tracemark.formats.debug_table import DebugTable

LINES = ["def f(x):", "    y = g(", "        x,", "    ) + 1", "\t名 = '\x1b' + h(x)", *["    z,"] * 9]


@pytest.fixture
def render(tmp_path):
    (tmp_path / "shown.py").write_text("\n".join(LINES), encoding="utf-8")
    table = DebugTable(sources={"shown.py": SourceFile(text_digest(LINES))})
    return lambda *where: render_stack([SourceLocation("shown.py", *where)], Sources(table, [tmp_path]))


def test_an_expression_is_underlined_across_lines(render):
    assert render(2, 9, 4, 6, "f") == [
        "shown.py:2:9 in f",
        "  2 | y = g(",
        "    |     ^^",
        "  3 |     x,",
        "    |     ^^",
        "  4 | ) + 1",
        "    | ^",
    ]
    assert render(6, 5, 14, 6)[-1].endswith("... to line 14")


def test_the_underline_allows_for_wide_and_escaped_characters(render):
    assert render(5, 12, 5, 16)[1:] == ["  5 | 名 = '\\x1b' + h(x)", "    |               ^^^^"]


def test_no_more_is_underlined_than_is_known(render):
    assert render(2)[1:] == ["  2 | y = g("]
    assert render(2, 9)[1:] == ["  2 | y = g(", "    |     ^"]


def test_a_changed_file_is_flagged_and_not_shown(render, tmp_path):
    (tmp_path / "shown.py").write_text("def f(x):\n    y = 2")
    assert render(2)[1:] == ["  (the file has changed since the conversion, so it is not shown)"]


def test_a_name_cannot_start_a_line():
    assert as_text(["a\nb\x1b", "c"]) == "a\\nb\\x1b\nc"


def test_callers_in_installed_packages_take_one_line_each(tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    for path in (installed / "library.py", tmp_path / "own.py"):
        path.write_text("\n".join(LINES), encoding="utf-8")
    table = DebugTable(sources=dict.fromkeys(("library.py", "own.py"), SourceFile(text_digest(LINES))))
    stack = tuple(SourceLocation(name, 2) for name in ("library.py", "library.py", "own.py"))
    shown = render_origin(Origin("", "", "", "", stack, Position.LINE), Sources(table, [tmp_path, installed]))
    assert shown == ["library.py:2", "  2 | y = g(", "library.py:2", "own.py:2", "  2 | y = g("]


def test_a_figure_over_its_limit_never_looks_equal_to_it():
    assert told_apart(0.001004, 0.001) == ("0.001004", "0.001")
    assert told_apart(0.000999999, 0.001) == ("0.001", "0.001")
    assert told_apart(7e-6, 0, "+.1%") == ("+0.001%", "+0.000%")
