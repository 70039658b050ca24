"""Names source files without saying where they are on this machine, and tells the model's from the machinery's."""

import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

import torch

from tracemark.debuginfo.source_files import numbered_name
from tracemark.errors import ConversionError
from tracemark.formats.notebook_cells import cell_name

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_PACKAGE_ROOTS = [Path(torch.__file__).parents[1], Path(__file__).parents[3]]

# The parts of torch that a model's author calls. The rest of it only traces and dispatches.
_TORCH_LAYERS = re.compile(
    r"torch/(functional\.py|distributions/|signal/|nn/(?!modules/module\.py|utils/stateless\.py))"
)

Line = tuple[str, int]
"""The path of a file that is running, and a line's number."""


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
    """The path relative to its import root, or to the project, or else its last part.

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


def located_error(reason: str, line: Line | None) -> ConversionError:
    """An error that quotes a line of the running model."""
    place = f":\n  {portable_name(line[0])}:{line[1]}\n    {linecache.getline(*line).strip()}" if line else ""
    return ConversionError(reason + place)


def is_installed(path: str) -> bool:
    return bool(_INSTALLED.match(path.replace("\\", "/")))


def _in_torch(posix: str) -> str | None:
    """Another machine's torch may be built from source, in a folder of any name."""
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


def is_machinery(name: str) -> bool:
    """Whether a frame in this file, given by its portable name, says nothing about the model."""
    if name.startswith("torch/"):
        return not _TORCH_LAYERS.match(name)
    return name.startswith(("tracemark/", "<eval_with_key>", "<frozen ")) or name == "contextlib.py"
