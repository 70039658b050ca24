"""Writes the report: the page's markup, style, script and data in one file."""

import base64
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracemark.debugging.comparing.comparison import Comparison, read_comparison
from tracemark.debugging.profiling.timings import Profile, read_profile
from tracemark.debugging.reading import read_artifact, refuse_overwriting
from tracemark.debugging.reporting.contents import Contents
from tracemark.debugging.reporting.heat import comparison_heat, profile_heats
from tracemark.debugging.reporting.names import name_tables
from tracemark.debugging.reporting.notebook import show_page
from tracemark.debugging.reporting.templates import page_file, render
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import as_text, counted, note_lines
from tracemark.support.files import PathLike, path_text, replacing

# The scripts share one scope, and each uses those before it.
_SCRIPTS = (
    *("elements", "list", "model", "syntax", "search", "state", "address"),
    *("sidebar", "timeline", "layers", "source", "operations", "graph", "details", "main"),
)


@dataclass(frozen=True, slots=True)
class Report:
    """The page that `report` wrote. In a notebook, it displays that page."""

    path: str
    """The path of the HTML file."""
    operation_count: int
    """The number of ops on the page."""
    notes: tuple[str, ...]
    """What the page cannot show, such as a source file that has changed since the conversion."""
    _page: bytes = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`."""
        return {"path": self.path, "operation_count": self.operation_count, "notes": self.notes}

    def __str__(self) -> str:
        written = f"wrote {self.path} ({counted(self.operation_count, 'op')})"
        return as_text([written, *note_lines(self.notes)])

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return show_page(str(self), self._page.decode())


def report(
    artifact: PathLike,
    output: PathLike,
    *,
    profile: Profile | PathLike | None = None,
    comparison: Comparison | PathLike | None = None,
    symbols: PathLike | None = None,
    source_roots: Sequence[PathLike] = (),
    whole_files: bool = False,
) -> Report:
    """Write to `output` one HTML page that shows an artifact's modules, source and ops, and needs no network.

    The page holds the text of the functions behind the ops, or with `whole_files` all of each source file that is
    found. A `profile` adds times and memory, and a `comparison` errors. Each must be of this artifact, and is either
    the result itself or a file of its JSON. `symbols` is the symbol file of a stripped artifact. `source_roots` are
    more folders to search for source files.
    """
    path, opened = path_text(output), read_artifact(artifact, symbols)
    refuse_overwriting(path, artifact, symbols, profile, comparison)
    contents, sources = Contents(opened), Sources(opened.table, source_roots)
    if not isinstance(comparison, Comparison | None):
        comparison = read_comparison(comparison)
    if not isinstance(profile, Profile | None):
        profile = read_profile(profile)
    heats = [] if comparison is None else [comparison_heat(comparison, contents)]
    heats += [] if profile is None else profile_heats(profile, contents)
    title = Path(os.path.abspath(opened.path)).name
    tables = contents.tables(sources, whole_files)
    page = _render_page(title, tables | {"heats": heats, "names": name_tables(contents, profile)})
    with replacing(path) as file:
        file.write(page)
    notes = tuple(f"{name}: {sources[name].caveat}" for name in contents.file_indexes if sources[name].caveat)
    return Report(path, len(contents.operations), (*contents.notes, *notes), page)


def _render_page(title: str, data: Mapping[str, Any]) -> bytes:
    style, script = page_file("page.css"), "\n".join(page_file(f"{name}.js") for name in _SCRIPTS)
    # Only this script and this style run, nothing is fetched, and no string can become markup.
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    page = render("page.html", title=title, policy=policy, style=style, script=script, data=data)
    return page.encode(errors="backslashreplace")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
