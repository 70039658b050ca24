"""Loads a .pt2 file, which may come from another machine."""

import importlib
import io
import logging
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import torch
from torch.export import ExportedProgram

from tracemark.converter.mistaken_models import file_mistake
from tracemark.errors import ArtifactError
from tracemark.formats.files import reading

_DEVICE = re.compile(rb'\{"type": "(?P<type>\w+)", "index": (?P<index>null|\d+)\}')
_CPU = b'{"type": "cpu", "index": null}'
_UNREGISTERED = re.compile(r"Deserializing (?P<name>(?P<module>[\w.]+)\.\w+) in pytree is not registered")
_UNRESOLVED = re.compile(r"failed to resolve (?P<name>\S+) to an operator")


def load_saved_program(path: str) -> ExportedProgram:
    """It can run code. A program for a device that this machine lacks is loaded for the CPU."""
    if not os.path.isfile(path):
        fault = f"{path} is a folder" if os.path.isdir(path) else f"there is no file {path}"
        raise ArtifactError(f"{fault}; a model is a .pt2 file, module:function or hf:NAME")
    with reading(path) as file:
        try:
            if not (mistake := file_mistake(file, path)):
                with _for_this_machine(file) as archive:
                    return _load(archive)
        except Exception as error:
            raise ArtifactError(f"torch {torch.__version__} cannot load {path}: {_explained(error)}") from error
    raise ArtifactError(f"{path} is not a program saved by torch.export.save: it is {mistake}")


def _load(file: IO[bytes]) -> ExportedProgram:
    """The class of an input or an output, such as a `transformers` one, registers itself when it is imported."""
    imported: set[str] = set()
    while True:
        file.seek(0)
        try:
            with _raising_what_torch_logs():
                return torch.export.load(file)
        except NotImplementedError as error:
            if not (found := _UNREGISTERED.search(str(error))) or found["module"] in imported:
                raise
            imported.add(found["module"])
            try:
                importlib.import_module(found["module"])
            except ImportError:
                raise error from None


def _explained(error: Exception) -> str:
    """torch wraps a failure in one that quotes the node and a whole traceback."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    if found := _UNREGISTERED.search(str(error)) or _UNRESOLVED.search(str(error)):
        return (
            f"{found['name']} is not registered; write a function that imports what defines it and returns "
            "torch.export.load(path), and give it as file.py:function"
        )
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _raising_what_torch_logs() -> Iterator[None]:
    """torch prints the traceback of a failure, and then raises an error that only refers to it."""
    causes: list[BaseException] = []

    def keep_quiet(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1] and record.name == "torch.export":
            causes.append(record.exc_info[1])
        return not record.exc_info

    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.export", "torch._export.serde.serialize")):
            logger.addFilter(keep_quiet)
            stack.callback(logger.removeFilter, keep_quiet)
        try:
            yield
        except RuntimeError as error:
            raise (causes[0] if causes and "warnings above" in str(error) else error) from None


@contextmanager
def _for_this_machine(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The archive, or a copy that names the CPU instead of absent devices. torch has no `map_location` for it."""
    with zipfile.ZipFile(file) as archive:
        indexes = {name: archive.read(name) for name in archive.namelist() if _is_index(name)}
        if all(_is_present(*device) for text in indexes.values() for device in set(_DEVICE.findall(text))):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            with zipfile.ZipFile(copy, "w") as moved:
                for name in archive.namelist():
                    with archive.open(name) as source, moved.open(name, "w", force_zip64=True) as target:
                        if name in indexes:
                            target.write(_DEVICE.sub(_on_cpu, indexes[name]))
                        elif "/sample_inputs/" in name and (pickled := source.read()):
                            torch.save(torch.load(io.BytesIO(pickled), "cpu", weights_only=False), target)
                        else:
                            shutil.copyfileobj(source, target)
            yield copy


def _is_index(name: str) -> bool:
    return name.endswith(".json") and "/extra/" not in name


def _is_present(kind: bytes, index: bytes) -> bool:
    if kind in (b"cpu", b"meta"):
        return True
    present = torch.accelerator.current_accelerator(check_available=True)
    is_of_kind = present is not None and present.type == kind.decode()
    return is_of_kind and (index == b"null" or int(index) < torch.accelerator.device_count())


def _on_cpu(device: re.Match[bytes]) -> bytes:
    return device[0] if device["type"] == b"meta" else _CPU
