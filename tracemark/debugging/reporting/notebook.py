"""Displays a report, a profile or a comparison in a notebook.

Outputs share one document with each other and with the notebook. So the report's page goes into a sandboxed frame, and
the other results are plain tables, with no script, no id and no style sheet.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tracemark.debugging.comparing.comparison import Comparison, Verdict
from tracemark.debugging.profiling.memory import Memory
from tracemark.debugging.profiling.timings import WORK_HEADING, Profile
from tracemark.debugging.reporting.templates import render
from tracemark.debugging.text import byte_size, note_lines
from tracemark.support.terminal import escaped

_MOST_ROWS = 10

_Row = tuple[float, Sequence[str]]
"""The length of a row's bar, from 0 to 1, and its cells."""


@dataclass(frozen=True, slots=True)
class _Table:
    title: str
    figures: Sequence[str]
    """The headings of the first columns, which hold figures."""
    labels: Sequence[str]
    rows: Sequence[_Row]


def show_page(text: str, page: str) -> dict[str, str]:
    """Return the forms of a report, by MIME type. `text` is what it prints."""
    return _forms(text, text.splitlines(), page=page)


def show_profile(profile: Profile) -> dict[str, str]:
    def timed(seconds: float, *cells: str) -> _Row:
        share = seconds / (profile.seconds or 1)
        return share, (f"{seconds * 1000:.3f}", f"{share:.1%}", *cells)

    figures, text = ("ms", "share"), str(profile)
    lines = [timed(one.seconds, *one._work_cells(), one.place, one.text) for one in profile.lines]
    modules = [timed(one.seconds, one.path or "(root)") for one in profile.modules]
    kinds = [timed(seconds, kind) for kind, seconds in profile.seconds_by_kind.items()]
    tables = [
        _Table("Time by line", (*figures, *WORK_HEADING), ("line", "source"), lines),
        _Table("Time by module", figures, ["module, with its submodules"], modules),
        _Table("Time by kind of kernel", figures, ["kind"], kinds),
        *(_memory_tables(profile.memory) if profile.memory else ()),
    ]
    return _forms(text, [text.partition("\n")[0], *note_lines(profile.notes)], tables)


def _memory_tables(memory: Memory) -> list[_Table]:
    peak, whole = memory.peak.nbytes, max((one.nbytes for one in memory.modules), default=0)
    lines = [(one.nbytes / (peak or 1), (byte_size(one.nbytes), one.place, one.text)) for one in memory.lines]
    modules = [
        (
            one.nbytes / (whole or 1),
            (*map(byte_size, (one.weight_bytes, one.state_bytes, one.activation_bytes)), one.path or "(root)"),
        )
        for one in memory.modules
    ]
    return [
        _Table(f"The {byte_size(peak)} of activations at the peak, by line", ["at peak"], ("line", "source"), lines),
        _Table("Memory by module", ("weights", "state", "at peak"), ["module, with its submodules"], modules),
    ]


def show_comparison(comparison: Comparison) -> dict[str, str]:
    """Display the finding as it prints, and the checks that come nearest to their tolerance or go beyond it."""
    judged = (one for one in comparison.checks if one.verdict is not Verdict.UNSPECIFIED)
    used = [(one.local_error / one.tolerance if one.tolerance else float(one.local_error > 0), one) for one in judged]
    rows = [
        (share, (f"{one.local_error:.2g}", f"{one.tolerance:.2g}", one.name, one.verdict, str(one.origin)))
        for share, one in sorted(used, key=lambda pair: -pair[0])
    ]
    table = _Table("Errors against their tolerance", ("local error", "tolerance"), ("op", "verdict", "from"), rows)
    text = str(comparison)
    return _forms(text, text.splitlines(), [table])


def _forms(text: str, lines: Sequence[str], tables: Sequence[_Table] = (), page: str = "") -> dict[str, str]:
    """Return a result as `text`, and as HTML: `lines`, of which the first is its heading, and then the rest."""
    html = render("notebook.html", lines=lines, tables=tables, page=page, most=_MOST_ROWS, escaped=escaped)
    return {"text/plain": text, "text/html": html}
