"""Finds the text of the code that runs during an export. Its file may have changed, or gone, since it was imported."""

import linecache
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import SourceFileLoader
from types import CodeType

from tracemark.converter.capture.source_files import is_installed
from tracemark.debuginfo.source_files import text_digest

_LOST = "0" * 64
"""The digest of a text that was replaced before it could be read. No file has it, so none is shown in its place."""


@dataclass(frozen=True)
class _Text:
    lines: list[str]
    digest: str

    @cached_property
    def codes(self) -> frozenset[CodeType]:
        """Code objects are equal when their instructions and positions are."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return frozenset(_nested(compile("\n".join(self.lines), "", "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return frozenset()


_SEEN: dict[str, dict[str, _Text]] = {}
"""By path and digest. A notebook's cell, or a file that has changed since, can be found nowhere else."""


class RunningTexts:
    """For one export."""

    def __init__(self) -> None:
        self._texts: dict[str, list[_Text]] = {}
        self._fitting: dict[str, dict[str, list[str]]] = {}
        self._lines: dict[int, tuple[CodeType, list[str]]] = {}

    def lines_of(self, code: CodeType, name: str) -> list[str]:
        """Those of the file that it was compiled from, whose portable name is given. Empty if they are not at hand."""
        if id(code) not in self._lines:
            if (path := code.co_filename) not in self._texts:
                self._texts[path] = _texts_of(path)
            texts = self._texts[path]
            fitting = texts[:1] if _is_trusted(path, name) else [text for text in texts if code in text.codes]
            if not fitting and texts and _is_rewritten(path):
                fitting = texts[:1]
            so_far = self._fitting.setdefault(name, {}).get(path, [text.digest for text in texts])
            self._fitting[name][path] = [text.digest for text in fitting if text.digest in so_far]
            # Holding the code keeps its id from being reused.
            self._lines[id(code)] = code, fitting[0].lines if fitting else []
        return self._lines[id(code)][1]

    def digests(self) -> dict[str, str]:
        """By name, of the text that fits all the code seen. Empty where there is no text."""
        found = {}
        for name, paths in self._fitting.items():
            digests = {fits[0] if fits else _LOST if self._texts[path] else "" for path, fits in paths.items()}
            # Two files can end up with one name, and then neither may pass for the other.
            found[name] = digests.pop() if len(digests) == 1 else ""
        return found


def exported_lines(digest: str) -> list[str] | None:
    """The text with that digest, if an export in this process saw it."""
    return next((texts[digest].lines for texts in list(_SEEN.values()) if digest in texts), None)


def present_lines(path: str) -> list[str]:
    linecache.checkcache(path)
    return [line.removesuffix("\n") for line in linecache.getlines(path)]


def _texts_of(path: str) -> list[_Text]:
    """The present one first, then what a traceback or an earlier export read."""
    cached = [line.removesuffix("\n") for line in linecache.getlines(path)]
    seen = _SEEN.setdefault(path, {})
    for lines in filter(None, (cached, present_lines(path))):
        digest = text_digest(lines)
        seen[digest] = seen.pop(digest, _Text(lines, digest))
    return list(reversed(seen.values()))


def _is_trusted(path: str, name: str) -> bool:
    """Compiling a library's files would slow every export, and a cell is not compiled as a whole."""
    entry = linecache.cache.get(path, ())
    is_cell = path != "<string>" and (name.startswith("<") or (len(entry) > 1 and entry[1] is None))
    return is_cell or is_installed(path) or name.startswith("torch/")


def _is_rewritten(path: str) -> bool:
    """An import hook, such as pytest's or a type checker's, compiles something other than the text."""
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    loaders = (names.get("__loader__") for names in namespaces if names.get("__file__") == path)
    return any(loader is not None and type(loader) is not SourceFileLoader for loader in loaders)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
