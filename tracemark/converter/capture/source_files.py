"""Names the model's source files portably, and finds the text that it was exported from.

A *portable name* does not say where a file is on this machine. The *machinery* is the code of torch and Tracemark that
traces the model and is no part of it. A file may have changed, or gone, since it was imported, so its text is matched
with the running code before its digest and lines go into the debug records.
"""

import linecache
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import SourceFileLoader
from itertools import chain
from pathlib import Path, PurePosixPath
from types import CodeType

import torch

from tracemark.debuginfo.source_files import SourceFile, cell_name, files_named, numbered_name, text_digest
from tracemark.errors import ConversionError

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen ")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_PACKAGE_ROOTS = [Path(torch.__file__).parents[1], Path(__file__).parents[3]]

# The parts of torch that a model's author calls. The rest of it only traces and dispatches.
_TORCH_LAYERS = re.compile(
    r"torch/(functional\.py|distributions/|signal/|nn/(?!modules/module\.py|utils/stateless\.py))"
)
_OWN_LAYERS = "tracemark/huggingface/sentence_layers.py"

Line = tuple[str, int]
"""The path of a file that is running, and a line's number."""

_LOST = "0" * 64
"""The digest of a text that was replaced before it could be read. No file has it, so none is shown in its place."""


class FileNames:
    """Gives each file of one program a portable name of its own: a second `utils.py` becomes `utils~2.py`."""

    def __init__(self, class_names: Callable[[], Iterable[str]] = tuple) -> None:
        self._class_names = class_names
        self._names: dict[str, str] = {}
        self._namesakes: dict[str, dict[str, int]] = {}

    def __call__(self, path: str) -> str:
        if path not in self._names:
            name = portable_name(path, self._class_names)
            if name.endswith(".py") and not is_machinery(name):
                numbers = self._namesakes.setdefault(name, {})
                name = numbered_name(name, numbers.setdefault(os.path.realpath(path), len(numbers) + 1))
            self._names[path] = name
        return self._names[path]


def portable_name(path: str, class_names: Callable[[], Iterable[str]] = tuple) -> str:
    """Return the path relative to its import root, or to the project, or else its last part.

    For a file of another machine, the full names of the model's classes can tell which folders are its package.
    """
    if cell := cell_name(path):
        return cell
    if path.startswith("<"):
        return path if "/" not in path and "\\" not in path else "<unnamed>"
    posix = path.replace("\\", "/")
    if installed := _INSTALLED.match(posix):
        return posix[installed.end() :]
    is_elsewhere = (_ABSOLUTE.match(posix) or posix.startswith("../")) and not os.path.isabs(path)
    if not is_elsewhere or os.path.isfile(path):
        file = Path(os.path.abspath(posix))
        own = (root for root in _PACKAGE_ROOTS if _is_in_own_package(file, root))
        if root := next(own, None) or _import_root(file):
            return file.relative_to(root).as_posix()
    return _in_torch(posix) or _in_package(PurePosixPath(posix), class_names())


def is_machinery(name: str) -> bool:
    """Return whether a frame in this file, given by its portable name, says nothing about the model."""
    if name.startswith("torch/"):
        return not _TORCH_LAYERS.match(name)
    if name == _OWN_LAYERS:
        return False
    return name.startswith(("tracemark/", "sympy/", "<eval_with_key>", "<frozen ")) or name == "contextlib.py"


def located_error(reason: str, line: Line | None) -> ConversionError:
    """Build an error that quotes a line of the running model."""
    place = f":\n  {portable_name(line[0])}:{line[1]}\n    {linecache.getline(*line).strip()}" if line else ""
    return ConversionError(reason + place)


@cache
def is_users_file(path: str) -> bool:
    """Return whether a running file is the user's own: not Python's, Tracemark's or an installed library's."""
    return not (path.startswith(_PYTHONS_OWN) or _is_installed(path) or is_machinery(portable_name(path)))


def _is_installed(path: str) -> bool:
    return bool(_INSTALLED.match(path.replace("\\", "/")))


def _in_torch(posix: str) -> str | None:
    """Name a file that is part of torch, which another machine may have built from source in a folder of any name."""
    _, found, inside = posix.rpartition("/torch/")
    return f"torch/{inside}" if found and os.path.isfile(_PACKAGE_ROOTS[0] / "torch" / inside) else None


def _in_package(file: PurePosixPath, class_names: Iterable[str]) -> str:
    modules = (name.split(".")[: -1 if file.name == "__init__.py" else -2] for name in class_names)
    packages = {tuple(parts[:depth]) for parts in modules for depth in range(1, len(parts) + 1) if parts[0] != "torch"}
    fitting = (package for package in packages if file.parent.parts[-len(package) :] == package)
    return "/".join((*max(fitting, key=len, default=()), file.name))


def _is_in_own_package(file: Path, root: Path) -> bool:
    return file.is_relative_to(root / "torch") or file.is_relative_to(root / "tracemark")


def _import_root(file: Path) -> Path | None:
    roots = {Path(os.path.abspath(entry)) for entry in (*sys.path, "") if isinstance(entry, str)}
    package = file.parent
    while package != package.parent and (package / "__init__.py").is_file():
        package = package.parent
        roots.add(package)
    # The file system's own root would leave the whole path in.
    return next((parent for parent in file.parents[:-1] if parent in roots and _may_be_root(parent)), None)


def _may_be_root(folder: Path) -> bool:
    return not (folder / "__init__.py").is_file() or str(folder) in sys.path


@dataclass(frozen=True)
class _Text:
    lines: list[str]
    digest: str

    @cached_property
    def codes(self) -> frozenset[CodeType]:
        """The code objects that the text compiles to. They equal others with the same instructions and positions."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return frozenset(_nested(compile("\n".join(self.lines), "", "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return frozenset()


_SEEN: dict[str, dict[str, _Text]] = {}
"""Every text seen, by path and digest. A notebook's cell, or a file that has changed since, is found nowhere else."""


class RunningTexts:
    """Finds the source text of the code that runs during one export."""

    def __init__(self) -> None:
        self._texts: dict[str, list[_Text]] = {}
        self._fitting: dict[str, dict[str, list[str]]] = {}
        self._lines: dict[int, tuple[CodeType, list[str]]] = {}

    def lines_of(self, code: CodeType, name: str) -> list[str]:
        """Return the lines of the file that the code was compiled from, if at hand. `name` is its portable name."""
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
        """Return, by file name, the digest of the text that fits all the code seen, or "" where there is no text."""
        found = {}
        for name, paths in self._fitting.items():
            digests = {fits[0] if fits else _LOST if self._texts[path] else "" for path, fits in paths.items()}
            # Two files can end up with one name, and then neither may pass for the other.
            found[name] = digests.pop() if len(digests) == 1 else ""
        return found


class SourceEvidence:
    """What a program says of its source files: a digest from `tracemark.export`, or the lines its traces quote."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests = digests
        self._paths: dict[str, str] = {}
        self._quotes: dict[str, dict[int, str]] = {}

    def mention(self, name: str) -> None:
        self._quotes.setdefault(name, {})

    def quote(self, name: str, path: str, line: int, text: str | None) -> None:
        # The path comes from a program, and must not lead to whatever file it likes.
        if path.endswith(".py") or not os.path.isfile(path):
            self._paths[name] = path
        self._quotes.setdefault(name, {}).update({line: text.strip()} if text else {})

    def files(self) -> dict[str, SourceFile]:
        return {name: self._file(name) for name in self._quotes}

    def _file(self, name: str) -> SourceFile:
        """Find the text that fits the evidence. Failing that, the lines that the traces quote stand for the file."""
        recorded, quotes = self._digests.get(name), self._quotes[name]
        for lines in self._candidates(name):
            digest, numbered = text_digest(lines), dict(enumerate(lines, 1))
            quotes_hold = bool(quotes) and all(numbered.get(line, "").strip() == text for line, text in quotes.items())
            if quotes_hold if recorded is None else recorded == digest:
                return SourceFile(digest, numbered)
        return SourceFile("", quotes) if recorded is None else SourceFile(recorded)

    def _candidates(self, name: str) -> Iterator[list[str]]:
        known = _exported_lines(self._digests.get(name, "")) or _present_lines(self._paths.get(name, ""))
        return chain([known] if known else [], files_named(name))


def _exported_lines(digest: str) -> list[str] | None:
    """Return the text with that digest, if an export in this process saw it."""
    return next((texts[digest].lines for texts in list(_SEEN.values()) if digest in texts), None)


def _present_lines(path: str) -> list[str]:
    linecache.checkcache(path)
    return [line.removesuffix("\n") for line in linecache.getlines(path)]


def _texts_of(path: str) -> list[_Text]:
    """Return the texts that a file has had: the present one first, then what a traceback or an earlier export read."""
    cached = [line.removesuffix("\n") for line in linecache.getlines(path)]
    seen = _SEEN.setdefault(path, {})
    for lines in filter(None, (cached, _present_lines(path))):
        digest = text_digest(lines)
        seen[digest] = seen.pop(digest, _Text(lines, digest))
    return list(reversed(seen.values()))


def _is_trusted(path: str, name: str) -> bool:
    """Return whether a text is taken unchecked. Compiling libraries is slow, and a cell is not compiled as a whole."""
    entry = linecache.cache.get(path, ())
    is_cell = path != "<string>" and (name.startswith("<") or (len(entry) > 1 and entry[1] is None))
    return is_cell or _is_installed(path) or name.startswith("torch/")


def _is_rewritten(path: str) -> bool:
    """Return whether an import hook, such as pytest's or a type checker's, compiled something other than the text."""
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    loaders = (names.get("__loader__") for names in namespaces if names.get("__file__") == path)
    return any(loader is not None and type(loader) is not SourceFileLoader for loader in loaders)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
