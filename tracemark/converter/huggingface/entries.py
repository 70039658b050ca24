"""An entry point of a model, and its export."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from tracemark.converter.capture.export import export
from tracemark.converter.capture.source_files import portable_name
from tracemark.converter.fx.interface import user_inputs
from tracemark.converter.huggingface.library import Model
from tracemark.converter.shapes.input_sizes import SIZE_NAMES_KEY
from tracemark.errors import ConversionError
from tracemark.ir.refusals import summary

Tensors: TypeAlias = dict[str, Tensor]
Axes: TypeAlias = tuple[str | None, ...]
"""The names of a tensor's leading axes, with None for a fixed one. Axes of one name are one size."""

OPTIONAL_AXES = ("height", "width")
"""These are dynamic if the model allows. The others must be."""


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    run: Callable[[Tensors], Tensors]
    examples: Tensors
    axes: Mapping[str, Axes]
    state_pairs: Mapping[str, str | None] = field(default_factory=dict)


class _Exported(torch.nn.Module):
    """Has the model's own members in place of the model, so that modules and weights keep their usual names."""

    def __init__(self, model: Model, entry: Entry) -> None:
        super().__init__()
        for members in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training"):
            vars(self)[members] = vars(model)[members]
        # Not as a submodule: it is here only so that changes to its own attributes are noticed.
        vars(self)["model_itself"] = model
        self._entry = entry

    def forward(self, *tensors: Tensor) -> Tensors:
        inputs = dict(zip(self._entry.examples, tensors, strict=True))
        sizes: dict[str, int] = {}
        for name, tensor in inputs.items():
            for axis, size in zip(self._entry.axes[name], tensor.shape, strict=False):
                if axis:
                    torch._check(size == sizes.setdefault(axis, size))
        return self._entry.run(inputs)


def export_entry(model: Model, entry: Entry) -> tuple[ExportedProgram, torch.nn.Module]:
    """The program, and the module that it was exported from."""
    # A named Dim fails the export on any bound that the model puts on it, so the sizes are named afterwards.
    axes = [entry.axes[name] for name in entry.examples]
    dynamic = tuple(
        {index: Dim.AUTO if axis in OPTIONAL_AXES else Dim.DYNAMIC for index, axis in enumerate(one) if axis}
        for one in axes
    )
    # The records name each op's class, which for the outermost ops is the model's.
    namesake = type(type(model).__name__, (_Exported,), {"__module__": type(model).__module__})
    module = namesake(model, entry)
    try:
        program = export(module, tuple(entry.examples.values()), dynamic_shapes=(dynamic,))
    except Exception as error:
        raise ConversionError(f"torch.export cannot trace {type(model).__name__}{place_and_cause(error)}") from error
    program.graph_module.meta["custom"][SIZE_NAMES_KEY] = {
        str(size.node.expr): axis
        for one, names in zip(user_inputs(program), axes, strict=True)
        for axis, size in zip(names, one.node.meta["val"].shape, strict=False)
        if axis and isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    }
    return program, module


def place_and_cause(error: Exception) -> str:
    """The end of a sentence, with the last line of transformers that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{portable_name(frame.filename)}:{frame.lineno}" for frame in frames]
    inside = [place for place in places if place.startswith("transformers/")]
    return f"{f' at {inside[-1]}' if inside else ''}: {summary(error)}"
