"""Gives the files that were saved with a model, such as its tokenizer, from a bundle or from inside an asset."""

import atexit
import hashlib
import os
import shutil
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.support.files import reading, replacing
from tracemark.support.json_files import parse_json

_UNPACKING = threading.Lock()


class Files:
    """A model's files, by role. Those of an asset are held in memory, and written to disk only if a path is needed."""

    def __init__(self, artifact: Artifact) -> None:
        self.owner = artifact.path
        self._paths = artifact.user_files
        self._packed: dict[str, dict[str, bytes]] = {}
        for file in artifact.packed_files:
            self._packed.setdefault(file.role, {})[file.path] = bytes(file.read())

    def __contains__(self, role: str) -> bool:
        return role in self._paths or role in self._packed

    def paths(self) -> dict[str, Path]:
        return {**self._paths, **{role: _unpacked(contents) for role, contents in self._packed.items()}}

    def read(self, role: str) -> bytes:
        if role in self._paths:
            with reading(self._paths[role]) as file:
                return file.read()
        (path, content), *_ = self._packed[role].items()
        if "/" in path:
            raise ArtifactError(f"the {role} of {self.owner} is a folder, where a file is expected")
        return content

    def settings(self, role: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if the model has no such file."""
        try:
            parsed = parse_json(self.read(role)) if role in self else {}
        except ValueError as error:
            raise ArtifactError(f"cannot read the {role} of {self.owner}: {error}") from error
        if not isinstance(parsed, dict):
            raise ArtifactError(f"the {role} of {self.owner} is not a JSON object")
        return parsed


def _unpacked(contents: dict[str, bytes]) -> Path:
    """Return the path of a file or a folder with these contents, which lasts until the process ends."""
    digests = [(path, hashlib.sha256(content).digest()) for path, content in contents.items()]
    with _UNPACKING:
        folder = _temporary_folder(os.getpid()) / hashlib.sha256(repr(digests).encode()).hexdigest()[:32]
        for path, content in contents.items():
            if not (folder / path).is_file():
                with replacing(folder / path) as file:
                    file.write(content)
    return folder / next(iter(contents)).partition("/")[0]


@cache
def _temporary_folder(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix="tracemark-")

    @atexit.register
    def remove() -> None:
        # A forked child runs its parent's handlers too.
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
