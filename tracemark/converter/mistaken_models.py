"""Says what to do with something that was given as a model and is not one."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import BinaryIO

import torch

from tracemark.formats.asset.container import MAGIC

_FACTORY = "write a function that returns (module, args), and give it as file.py:function"
_WEIGHTS = f"a checkpoint, which has weights but no model; {_FACTORY}, with this file as --weights"
_MODULE = f"a pickled module; {_FACTORY}. It can get the module from torch.load"
_TORCHSCRIPT = f"TorchScript, which torch.export cannot trace; for the nn.Module that it was made from, {_FACTORY}"
_COMPILED = "an AOTInductor package, which is compiled already; give the .pt2 that torch.export.save writes"
_CONVERTED = "converted already; `tracemark run`, `inspect` and `{}` take it, and a model is what it was made from"
_BY_SUFFIX = {
    ".py": "Python source; name the function in it that builds the model, as in file.py:function",
    ".npz": "a file of arrays, which is given as --inputs",
    ".npy": "an array, which is given as --inputs",
    ".onnx": f"an ONNX file, {_CONVERTED.format('engines')}",
    ".nemo": _WEIGHTS,
}
_PICKLE_SEARCHED = 1 << 20


def file_mistake(file: BinaryIO, name: str) -> str | None:
    """What the file is instead of a saved program, to follow "it is". Nothing in it is run."""
    head = file.read(_PICKLE_SEARCHED)
    if not head:
        return "empty"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the file with `git lfs pull`"
    if head.startswith(MAGIC):
        return f"a Tracemark asset, {_CONVERTED.format('verify')}"
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(file) as archive:
                return _archive_mistake(archive, name)
        except zipfile.BadZipFile:
            return "cut short or damaged"
    if head[8:10] == b'{"':
        return _WEIGHTS
    if head[0] == 0x80 and b"torch" in head:
        return _pickle_mistake(head)
    return _by_suffix(name)


def object_mistake(given: object) -> str:
    """Advice to end a refusal with, or nothing."""
    if isinstance(given, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return "; torch.export cannot trace TorchScript, so give the nn.Module that it was scripted or traced from"
    if isinstance(given, Mapping):
        return "; a state dict has weights but no model, so build the module and give the dict to load_state_dict"
    if isinstance(given, str | os.PathLike):
        return "; load a .pt2 file with tracemark.load, and give the result to add_exported_program"
    if isinstance(given, torch.export.ExportedProgram):
        return "; it is exported already, so use add_exported_program"
    return "; use add_pytorch_module for a module" if isinstance(given, torch.nn.Module) else ""


def _archive_mistake(archive: zipfile.ZipFile, name: str) -> str | None:
    # torch puts all under one folder, except in the exports of 2.7 and before.
    members = {member.partition("/")[2] or member: member for member in archive.namelist()}
    if "serialized_exported_program.json" in members or any(one.startswith("models/") for one in members):
        return None
    if any(one.startswith("data/aotinductor/") for one in members):
        return _COMPILED
    if "constants.pkl" in members:
        return _TORCHSCRIPT
    if "data.pkl" in members:
        with archive.open(members["data.pkl"]) as pickled:
            return _pickle_mistake(pickled.read(_PICKLE_SEARCHED))
    return _by_suffix(name)


def _pickle_mistake(pickled: bytes) -> str:
    return _MODULE if b"_forward_pre_hooks" in pickled else _WEIGHTS


def _by_suffix(name: str) -> str:
    return _BY_SUFFIX.get(PurePosixPath(name).suffix.lower(), "a file of some other kind")
