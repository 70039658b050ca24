"""Notices when several packages of ONNX Runtime are installed, since each overwrites or hides the others' files."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracemark.errors import warn

_FOR_THE_CPU = "onnxruntime"


class _Package(NamedTuple):
    name: str
    version: str
    folder: str


def warn_of_clashing_onnxruntimes() -> None:
    """Give the command that leaves only one package of ONNX Runtime, if there are several."""
    packages = _installed()
    if len(names := sorted({one.name for one in packages})) < 2:
        return
    # The package for the CPU is the one that arrives unasked, as a dependency of something else.
    kept = min(packages, key=lambda one: (one.name == _FOR_THE_CPU, one.name != "onnxruntime-gpu"))
    commands = [["uninstall", "--yes", *(name for name in names if name != kept.name)]]
    if any(one.folder == kept.folder and one.name != kept.name for one in packages):
        # Uninstalling deletes the files that they share.
        commands.append(["install", "--force-reinstall", "--no-deps", f"{kept.name}=={kept.version}"])
    warn(
        f"{' and '.join(names)} are installed together, and take the place of each other's files, so a GPU may go "
        f"unused; to keep only {kept.name}, run: {' && '.join(map(_pip_command, commands))}"
    )


def _installed() -> list[_Package]:
    """Find the packages by the names of their folders, since `importlib.metadata` is slow to import and to search."""
    found = []
    for folder in dict.fromkeys(map(os.path.realpath, sys.path)):
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.startswith("onnxruntime") and entry.endswith(".dist-info") and _holds_module(folder, entry):
                    name, _, version = entry.removesuffix(".dist-info").rpartition("-")
                    found.append(_Package(name.replace("_", "-"), version, folder))
    return found


def _holds_module(folder: str, metadata: str) -> bool:
    """Return whether a package is ONNX Runtime itself, and no add-on such as `onnxruntime-genai`."""
    record = Path(folder, metadata, "RECORD")
    return record.is_file() and any(
        line.startswith(b"onnxruntime/__init__.py,") for line in record.read_bytes().split()
    )


def _pip_command(arguments: list[str]) -> str:
    python = f'"{sys.executable}"' if sys.platform == "win32" else shlex.quote(sys.executable)
    return f"{python} -m pip {shlex.join(arguments)}"
