"""Internal: finds the model that a command line or `compare` names."""

import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from tracemark.converter.capture.saved_programs import load
from tracemark.converter.converter import Converter
from tracemark.converter.weights import Weights
from tracemark.errors import UsageError

if TYPE_CHECKING:
    from tracemark.huggingface.hub.model import HubModel
    from tracemark.huggingface.pretrained import Pretrained


def load_converter(model: str, trust_code: bool = False, weights: Weights | None = None) -> Converter:
    """Make a converter from `hf:NAME`, a .pt2 file, or a factory named as `module:function` or `file.py:function`.

    A factory is code, which is run. A .pt2 file may name code only with `trust_code`. If the caller is going to
    convert with `weights`, a Hugging Face model is built for those, and its own are not loaded.
    """
    return load_model(model, trust_code, weights)[0]


def load_model(
    model: str, trust_code: bool = False, weights: Weights | None = None
) -> tuple[Converter, torch.nn.Module | None]:
    """Return what `load_converter` does, and also the module if a factory gives one."""
    if pretrained := load_pretrained(model, weights):
        return pretrained.converter, None
    source, _, function = model.rpartition(":")
    is_factory = not os.path.exists(model) and source and function.isidentifier()
    match _call_factory(source, function) if is_factory else load(model, trust_code=trust_code):
        case Converter() as converter:
            return converter, None
        case ExportedProgram() as program:
            return Converter().add_exported_program(program), None
        case (torch.nn.Module() as module, tuple() | list() | torch.Tensor() as args):
            return Converter().add_pytorch_module(module, args), module
        case (torch.nn.Module() as module, tuple() | list() | torch.Tensor() as args, dynamic_shapes):
            return Converter().add_pytorch_module(module, args, dynamic_shapes=dynamic_shapes), module
    raise UsageError(
        f"{model} must return an ExportedProgram, a Converter, (module, args) or (module, args, dynamic_shapes)"
    )


def load_pretrained(model: str, weights: Weights | None = None) -> "Pretrained | None":
    """Load the Hugging Face model that is named as `hf:NAME`, or return None for any other name."""
    if (name := model.removeprefix("hf:")) == model:
        return None
    from tracemark.huggingface.pretrained import Pretrained

    return Pretrained(name, weights)


def load_hub_model(model: str, weights: Weights | None = None) -> "HubModel":
    """Load the Hugging Face model that is named as `hf:NAME`, with the entry points of a hub folder."""
    if (name := model.removeprefix("hf:")) == model:
        raise UsageError(f"a hub folder is made of a transformers model, named as hf:NAME or hf:FOLDER, unlike {model}")
    from tracemark.huggingface.hub.model import HubModel

    return HubModel(name, weights)


def _call_factory(source: str, function: str) -> Any:
    is_file = source.endswith(".py")
    # As `python file.py` and `python -m module` do. It stays, because file names are recorded relative to it.
    sys.path.insert(0, str(Path(source).resolve().parent) if is_file else os.getcwd())
    try:
        if is_file and not os.path.isfile(source):
            raise FileNotFoundError("there is no such file")
        names = vars(importlib.import_module(Path(source).stem if is_file else source))
    except Exception as error:
        raise UsageError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    if not callable(names.get(function)):
        raise UsageError(f"{source} has no function named {function!r}")
    try:
        return names[function]()
    except Exception as error:
        raise UsageError(f"{source}:{function} raised {type(error).__name__}: {error}") from error
