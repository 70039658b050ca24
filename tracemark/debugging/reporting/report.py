"""Writes the report: the page's markup, style, script and data in one file."""

import base64
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from tracemark.debugging.comparing.comparison import Comparison
from tracemark.debugging.profiling.timings import Profile
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.reporting.contents import Contents
from tracemark.debugging.reporting.heat import comparison_heat, profile_heat
from tracemark.debugging.sources import Sources, refuse_overwriting
from tracemark.debugging.text import as_text, counted, note_lines
from tracemark.support.files import PathLike, path_text, replacing

# MERGED Puts the page's markup, style, script and data into one file.

# They share one scope, and each uses those before it.
_SCRIPTS = ("elements", "list", "model", "syntax", "state", "sidebar", "source", "operations", "details", "main")


def render_page(title: str, data: Mapping[str, Any]) -> bytes:
    style, script = _read("page.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # Only this script and this style run, nothing is fetched, and no string can become markup.
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.from_string(_read("page.html"))
    page = template.render(title=title, policy=policy, style=style, script=script, data=data)
    return page.encode(errors="backslashreplace")


def _read(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


# MERGED Writes the report.


@dataclass(frozen=True, slots=True)
class Report:
    """The page that `report` wrote."""

    path: str
    operation_count: int
    notes: tuple[str, ...]
    """What the page cannot show, such as a source file that has changed since the conversion."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        written = f"wrote {self.path} ({counted(self.operation_count, 'op')})"
        return as_text([written, *note_lines(self.notes)])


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
    """Write one HTML page that needs no network. It holds the text of the functions behind the ops.

    With `whole_files`, it holds all of each source file that is found.
    Heat comes from a `profile` or a `comparison` of this artifact: the result itself, or a file of its JSON.
    """
    path, opened = path_text(output), read_artifact(artifact, symbols)
    refuse_overwriting(path, artifact, symbols, profile, comparison)
    contents, sources = Contents(opened), Sources(opened.table, source_roots)
    heats = [] if comparison is None else [comparison_heat(comparison, contents)]
    heats += [] if profile is None else [profile_heat(profile, contents)]
    page = render_page(
        Path(os.path.abspath(opened.path)).name, contents.tables(sources, whole_files) | {"heats": heats}
    )
    with replacing(path) as file:
        file.write(page)
    notes = tuple(f"{name}: {sources[name].caveat}" for name in contents.file_indexes if sources[name].caveat)
    return Report(path, len(contents.operations), (*contents.notes, *notes))
