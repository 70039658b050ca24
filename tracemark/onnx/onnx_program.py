"""`ONNXProgram`, the result of `tracemark.onnx.export`."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, cast

import onnx
import torch
from torch.export import ExportedProgram

from tracemark.converter.checking.verdicts import CheckResult
from tracemark.converter.fx.arrays import to_array, to_tensor
from tracemark.converter.fx.graphs import user_inputs
from tracemark.converter.fx.torch_private import seeming_to_export_onnx, tree_leaves
from tracemark.converter.program import Program
from tracemark.errors import UsageError
from tracemark.onnx.axes import AxisLabels, write_labels
from tracemark.runtime import Model
from tracemark.support.files import PathLike


@dataclass(frozen=True, slots=True)
class FileLayout:
    """What the arguments of `export` ask of the file."""

    opset: int | None
    labels: AxisLabels
    input_order: Sequence[str] | None

    def apply(self, model: onnx.ModelProto) -> None:
        write_labels(model, self.labels)
        places = {name: place for place, name in enumerate(self.input_order or ())}
        model.graph.input.sort(key=lambda value: places.get(value.name, len(places)))


class ONNXProgram:
    """A model that `tracemark.onnx.export` has converted. Save it, or call it as you would call the module.

    It refers to the module's weights without copying them, so save it before they change.
    """

    def __init__(self, program: Program, exported_program: ExportedProgram, layout: FileLayout, /) -> None:
        """Internal: these come from `tracemark.onnx.export`."""
        self._program, self._exported_program, self._layout = program, exported_program, layout

    def save(
        self,
        destination: PathLike | BinaryIO,
        *,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
        external_data: bool | None = None,
    ) -> None:
        """Check the model against eager PyTorch, and write it to a path or a binary file object.

        With `external_data`, or if the model nears 2 GiB, the weights go to the path with `.data` added. The other two
        options can only have their defaults.
        """
        refuse_weights_as_inputs(include_initializers, keep_initializers_as_inputs)
        if not hasattr(destination, "write"):
            self._write(destination, external_data or None)
        elif external_data:
            raise UsageError("external data is a second file, so it needs a path and not a file object")
        else:
            with self._as_one_file() as path, path.open("rb") as file:
                shutil.copyfileobj(file, cast(BinaryIO, destination))

    @cached_property
    def model_proto(self) -> onnx.ModelProto:
        """A copy of the model with its weights, as the `onnx` package represents it. Changes to it are not saved."""
        with self._as_one_file() as path:
            return onnx.load(path)

    @property
    def exported_program(self) -> ExportedProgram:
        """The program that was converted."""
        return self._exported_program

    @property
    def check_result(self) -> CheckResult | None:
        """How the latest save compared with eager PyTorch, or why it did not. It is `None` before the first."""
        return self._program.check_result

    def optimize(self) -> None:
        """Do nothing, since the model is always optimised. Scripts for `torch.onnx.export` often call this."""

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        """Run the file in ONNX Runtime on arguments like the example's, and return its outputs."""
        _, keywords = self._exported_program.call_spec.in_spec.children()
        order = {name: place for place, name in enumerate(keywords.context)}
        leaves = tree_leaves((args, [kwargs[name] for name in sorted(kwargs, key=lambda name: order.get(name, -1))]))
        if len(leaves) == len(inputs := user_inputs(self._exported_program)):
            leaves = [leaf for leaf, one in zip(leaves, inputs, strict=True) if not one.is_baked_in]
        return tuple(map(to_tensor, self._model.run(*map(to_array, leaves)).values()))

    @cached_property
    def _model(self) -> Model:
        # The folder lasts as long as this object, since the runtime maps the file.
        self._folder = TemporaryDirectory(ignore_cleanup_errors=True)
        self._write(path := Path(self._folder.name, "model.onnx"), None)
        return Model.open(path)

    @contextmanager
    def _as_one_file(self) -> Iterator[Path]:
        with TemporaryDirectory() as folder:
            self._write(path := Path(folder, "model.onnx"), external_data=False)
            yield path

    def _write(self, path: PathLike, external_data: bool | None) -> None:
        with seeming_to_export_onnx():
            build, name = self._program._compile_onnx(opset=self._layout.opset)
            self._layout.apply(build.parts[name].proto)
            self._program._write_onnx(build, name, path, external_data)


def refuse_weights_as_inputs(has_weights: bool, keep_initializers_as_inputs: bool | None) -> None:
    """Refuse the options that leave the weights out of a file, or let its caller replace them."""
    if keep_initializers_as_inputs or not has_weights:
        wanted = "keep_initializers_as_inputs" if has_weights else "a file without its weights"
        raise UsageError(
            f"{wanted} is not supported, because weights are folded and merged; leave the option out. To supply a "
            "tensor at run time, make it an argument of forward. To keep weights apart, pass external_data=True"
        )
