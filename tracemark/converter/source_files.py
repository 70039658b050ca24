"""Names source files without saying where they are on this machine, and tells the model's from the machinery's."""

import os
import re
import sys
from pathlib import Path, PurePosixPath

import torch

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_PACKAGE_ROOTS = [Path(torch.__file__).parents[1], Path(__file__).parents[2]]

# The parts of torch that a model's author calls. The rest of it only traces and dispatches.
_TORCH_LAYERS = re.compile(
    r"torch/(functional\.py|distributions/|signal/|nn/(?!modules/module\.py|utils/stateless\.py))"
)


def portable_name(path: str) -> str:
    """The path relative to its import root, or to the project, or else its last part."""
    if path.startswith("<"):
        return path if "/" not in path and "\\" not in path else "<unnamed>"
    posix = path.replace("\\", "/")
    if installed := _INSTALLED.match(posix):
        return posix[installed.end() :]
    if _ABSOLUTE.match(posix) and not os.path.isabs(path):
        return PurePosixPath(posix).name
    file = Path(os.path.abspath(path))
    if root := next((root for root in _PACKAGE_ROOTS if _is_in_own_package(file, root)), None) or _import_root(file):
        return file.relative_to(root).as_posix()
    return PurePosixPath(posix).name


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
