"""A model's entry points: their inputs, made-up values for them, and their export."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from tracemark.converter.capture.export import export
from tracemark.converter.capture.source_files import portable_name
from tracemark.converter.checking.trials import Call
from tracemark.converter.fx.graphs import user_inputs
from tracemark.converter.fx.torch_private import MODULE_REGISTRIES
from tracemark.converter.shapes.input_sizes import SIZE_NAMES_KEY
from tracemark.errors import ConversionError
from tracemark.huggingface.repository import PREPROCESSOR, Config, Model, Repository
from tracemark.ir.refusals import error_summary

Tensors: TypeAlias = dict[str, Tensor]
Axes: TypeAlias = tuple[str | None, ...]
"""The names of a tensor's leading axes, with None for a fixed one. Axes of one name are one size."""

OPTIONAL_AXES = ("height", "width")
"""The axes that are dynamic only if the model allows. The other named axes must be."""

Sizes: TypeAlias = Mapping[str, int]

_USUAL_IMAGE_SIDE = 224
_EXAMPLE_SIZES = {"batch": 2, "images": 2, "length": 7, "source": 7, "past": 5, "samples": 8000}


@dataclass(frozen=True, slots=True)
class Entry:
    """An entry point to export: a function of named tensors, with examples of them and their dynamic axes."""

    name: str
    run: Callable[[Tensors], Tensors]
    examples: Tensors
    axes: Mapping[str, Axes]
    state_pairs: Mapping[str, str | None] = field(default_factory=dict)
    layers: Mapping[str, torch.nn.Module] = field(default_factory=dict)
    """The modules that it runs besides the model's, by name."""


def export_entry(model: Model, entry: Entry) -> tuple[ExportedProgram, torch.nn.Module]:
    """Export an entry point, and return the program with the module that it was exported from."""
    axes = [entry.axes[name] for name in entry.examples]
    dynamic = tuple(
        {index: Dim.AUTO if axis in OPTIONAL_AXES else axis for index, axis in enumerate(one) if axis} for one in axes
    )
    # The records name each op's class, which for the outermost ops is the model's.
    namesake = type(type(model).__name__, (_Exported,), {"__module__": type(model).__module__})
    module = namesake(model, entry)
    program = export(module, tuple(entry.examples.values()), dynamic_shapes=(dynamic,))
    # Dim.AUTO takes no name.
    program.graph_module.meta["custom"][SIZE_NAMES_KEY] = {
        str(size.node.expr): axis
        for one, names in zip(user_inputs(program), axes, strict=True)
        for axis, size in zip(names, one.node.meta["val"].shape, strict=False)
        if axis and isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    }
    return program, module


def place_and_cause(error: Exception) -> str:
    """Describe an error as the end of a sentence, with the last line of transformers that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{portable_name(frame.filename)}:{frame.lineno}" for frame in frames]
    inside = [place for place in places if place.startswith("transformers/")]
    return f"{f' at {inside[-1]}' if inside else ''}: {error_summary(error)}"


class _Exported(torch.nn.Module):
    """The module that is exported. It takes the model's members as its own, so that they keep their usual names."""

    def __init__(self, model: Model, entry: Entry) -> None:
        super().__init__()
        for members in (*MODULE_REGISTRIES, "_non_persistent_buffers_set", "training"):
            vars(self)[members] = vars(model)[members]
        if entry.layers:
            self._modules = self._modules | dict(entry.layers)
        # Not as a submodule: it is here only so that changes to its own attributes are noticed.
        vars(self)["model_itself"] = model
        self._entry = entry

    def forward(self, *tensors: Tensor) -> Tensors:
        return self._entry.run(dict(zip(self._entry.examples, tensors, strict=True)))


@dataclass(frozen=True, slots=True)
class Inputs:
    """The shapes of a model's inputs, in which a dynamic axis is a name."""

    config: Config
    shapes: Mapping[str, tuple[int | str, ...]]
    example_sizes: Sizes

    @property
    def axes(self) -> dict[str, Axes]:
        shapes = self.shapes.items()
        return {name: tuple(one if isinstance(one, str) else None for one in shape) for name, shape in shapes}

    def values(self, sizes: Sizes) -> Tensors:
        """Make up inputs of these sizes. Text is padded on the right, by more in each row."""
        named = self.shapes.items()
        shapes = {name: [sizes[one] if isinstance(one, str) else one for one in shape] for name, shape in named}
        config = getattr(self.config, "text_config", self.config)
        text = _padded_text(config, *shapes["input_ids"]) if "input_ids" in shapes else {}
        return {name: text[name] if name in text else torch.randn(shape) for name, shape in shapes.items()}


def inputs_of(model: Model, repository: Repository, length: str = "length") -> Inputs:
    """Work out the inputs of an encoder or a model without a cache. `length` names the axis of text."""
    config, main = model.config, model.main_input_name
    sizes = dict(_EXAMPLE_SIZES)
    shapes: dict[str, tuple[int | str, ...]] = {}
    is_two_towers = takes(model, "input_ids") and takes(model, "pixel_values") and hasattr(config, "vision_config")
    if main == "input_ids" or is_two_towers:
        has_segments = (getattr(config, "type_vocab_size", None) or 0) > 1
        names = ["input_ids", "attention_mask", *["token_type_ids"] * has_segments]
        shapes |= {name: ("batch", length) for name in names if takes(model, name)}
    if main == "pixel_values" or is_two_towers:
        vision = getattr(config, "vision_config", config)
        (sizes["height"], sizes["width"]), is_fixed = _image_size(vision, repository.settings(PREPROCESSOR))
        sides = (sizes["height"], sizes["width"]) if is_fixed else ("height", "width")
        shapes["pixel_values"] = ("images" if is_two_towers else "batch", getattr(vision, "num_channels", 3), *sides)
    if not shapes:
        shapes[main] = _audio_shape(model)
    return Inputs(config, shapes, sizes)


def takes(model: Model, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def tokens(config: Config, batch: int, length: int) -> torch.Tensor:
    """Draw random tokens, other than those that pad or end a text, which some heads look for."""
    weights = torch.ones(config.vocab_size)
    special = [_special_token(config, name) for name in ("pad_token_id", "eos_token_id")]
    weights[[one for one in special if one is not None]] = 0
    return torch.multinomial(weights, batch * length, replacement=True).view(batch, length)


def _image_size(config: Config, preprocessor: Mapping[str, Any]) -> tuple[tuple[int, int], bool]:
    """Return the height and width that the preprocessor gives, and whether the model is meant for that size alone."""
    own, resized = getattr(config, "image_size", None), preprocessor.get("size")
    cropped = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    keeps_shape = preprocessor.get("keep_aspect_ratio") or (isinstance(resized, dict) and "longest_edge" in resized)
    sides = _sides(cropped) or _sides(resized) or _sides(own) or (_USUAL_IMAGE_SIDE, _USUAL_IMAGE_SIDE)
    return sides, own is not None and not keeps_shape


def _sides(size: object) -> tuple[int, int] | None:
    match size:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case {"shortest_edge": int(side)} | int(side):
            return side, side
    return None


def _audio_shape(model: Model) -> tuple[int | str, ...]:
    match model.main_input_name, vars(model.config):
        case "input_features", {"num_mel_bins": int(bins), "max_source_positions": int(positions)}:
            # The front end halves the frames, and takes no other number of them.
            return "batch", bins, 2 * positions
        case "input_values", {"num_mel_bins": int(bins), "max_length": int(frames)}:
            return "batch", frames, bins
        case "input_values", _:
            return "batch", "samples"
    raise ConversionError(
        f"the shape of {model.main_input_name} for {type(model).__name__} cannot be told from its config; "
        "give examples in a module:function factory"
    )


def _special_token(config: Config, name: str) -> int | None:
    token = getattr(config, name, None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else None


def _padded_text(config: Config, batch: int, length: int) -> Tensors:
    ids, positions = tokens(config, batch, length), torch.arange(length)
    ends = length - 2 * torch.arange(batch)[:, None]
    for name, where in (("eos_token_id", positions == ends - 1), ("pad_token_id", positions >= ends)):
        if (token := _special_token(config, name)) is not None:
            ids[where] = token
    return {
        "input_ids": ids,
        "attention_mask": (positions < ends).long(),
        "token_type_ids": (positions >= ends // 2).long(),
    }


_STEPS = (1, 1, 3, 1)
"""How many tokens a trial gives a decoder in each call after the first."""


class Task(Protocol):
    """How one kind of model is exported and checked."""

    inputs: Inputs

    def entries(self) -> list[Entry]: ...

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        """Yield calls to make in turn on a new session, with what the model gives when it is run with no cache."""


class SinglePass:
    """A model that keeps nothing between calls: an encoder, a classifier, or a model of images or sound."""

    def __init__(self, model: Model, repository: Repository) -> None:
        self._model = model
        self._options = {"use_cache": False} if takes(model, "use_cache") else {}
        self.inputs = inputs_of(model, repository)

    def entries(self) -> list[Entry]:
        examples = self.inputs.values(self.inputs.example_sizes)
        # A head that needs other inputs fails here, and so is not taken for one that cannot be traced.
        self.run(examples)
        return [Entry("main", self.run, examples, self.inputs.axes)]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        given = self.inputs.values(sizes)
        yield Call("main", given, self.run(given))

    def run(self, given: Tensors) -> Tensors:
        result = self._model.forward(**given, **self._options, return_dict=True)
        return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}


def spans(first: int) -> list[tuple[int, int]]:
    """Return the start and end of the tokens of each call to a decoder."""
    return list(pairwise(accumulate((0, first, *_STEPS))))
