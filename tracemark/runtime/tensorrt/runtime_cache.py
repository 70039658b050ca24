"""Keeps the kernels that TensorRT-RTX compiles for an engine, so that the next process need not compile them again.

A file is the SHA-256 digest of TensorRT's serialised cache, and then that cache. It holds code that the GPU will run,
so it is read only from a folder that nobody else can write to.
"""

import hashlib
import os
import platform
import stat
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from tracemark.debuginfo.node_names import build_id_in
from tracemark.errors import warn
from tracemark.runtime.gpu.cuda import Context
from tracemark.support.staging import staging_for

_SUFFIX = ".kernels"
_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = 2**30
"""The size of the folder beyond which the files that were used longest ago are deleted."""


class RuntimeCache:
    """The compiled kernels of one engine. It must outlive the execution context that is made with its `config`."""

    def __init__(self, engine: Any, name: str) -> None:
        self.config = engine.create_runtime_config()
        self._cache = self.config.create_runtime_cache()
        self._path: Path | None = None
        self._stored = b""
        """The digest of what the file holds."""
        try:
            self._path = _private_folder() / name
        except ImportError:
            self._give_up("the folder for them is not known; run pip install platformdirs")
        except (OSError, RuntimeError) as error:
            self._give_up(error)
        self._restore()
        self.config.set_runtime_cache(self._cache)

    def _restore(self) -> None:
        """Load the file. One that is missing, damaged or refused by TensorRT is left for `save` to replace."""
        if self._path is None:
            return
        with suppress(OSError), self._path.open("rb") as file:
            digest, kernels = file.read(_DIGEST_BYTES), file.read()
            if hashlib.sha256(kernels).digest() == digest and self._cache.deserialize(kernels):
                self._stored = digest
                os.utime(self._path)

    def save(self) -> None:
        """Replace the file in one step, if there are new kernels."""
        if self._path is None or (serialized := self._cache.serialize()) is None:
            return
        kernels = memoryview(serialized)
        if (digest := hashlib.sha256(kernels).digest()) == self._stored:
            return
        try:
            with staging_for(self._path) as staging:
                staging.new.write_bytes(digest + kernels)
                staging.commit()
        except OSError as error:
            self._give_up(error)
        else:
            self._stored = digest
            _make_room(self._path)

    def _give_up(self, cause: object) -> None:
        self._path = None
        warn(f"TensorRT-RTX's compiled kernels cannot be kept, so each load compiles them again: {cause}")


def cache_name(trt: Any, context: Context, plan: memoryview) -> str:
    """Name an engine's file after what TensorRT requires to match, so that machines can share a home folder."""
    engine = build_id_in(plan) or hashlib.sha256(plan).hexdigest()
    key = engine, trt.__version__, context.device_name, context.cuda_version, sys.platform, platform.machine()
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32] + _SUFFIX


def _private_folder() -> Path:
    folder: Path = import_module("platformdirs").user_cache_path("tracemark", appauthor=False) / "tensorrt-rtx"
    # On Windows a folder inherits the access list of the user's profile, and has no mode.
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _make_room(newest: Path) -> None:
    # Another process may be deleting the same files.
    with suppress(OSError):
        statuses = {path: path.stat() for path in newest.parent.glob(f"*{_SUFFIX}")}
        excess = sum(status.st_size for status in statuses.values()) - _MOST_BYTES
        for path in sorted(statuses.keys() - {newest}, key=lambda path: statuses[path].st_mtime_ns):
            if excess > 0:
                path.unlink()
                excess -= statuses[path].st_size
