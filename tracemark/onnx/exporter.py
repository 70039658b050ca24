"""`tracemark.onnx.export`, which translates the arguments of `torch.onnx.export` into a conversion."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from tracemark.backends.targets.opsets import OPSETS
from tracemark.converter.checking.trials import SourceModule
from tracemark.converter.converter import Converter
from tracemark.converter.fx.graphs import FirstNames
from tracemark.converter.fx.torch_private import seeming_to_export_onnx
from tracemark.errors import UsageError, warn
from tracemark.ir import EntryPoint
from tracemark.onnx.axes import DynamicAxes, check_labels, read_labels
from tracemark.onnx.calls import as_module, read_call
from tracemark.onnx.onnx_program import FileLayout, ONNXProgram, refuse_weights_as_inputs
from tracemark.support.files import PathLike

_ALTERNATIVES = {
    "custom_translation_table": "translate the operator with Converter.register_lowering",
    "report": "a ConversionError lists every op at fault, and `tracemark report` describes a saved file",
    "profile": "`tracemark convert --timings` times a conversion",
    "dump_exported_program": "give the result's exported_program to torch.export.save",
    "export_modules_as_functions": "each node's debug record names its module, as `tracemark inspect` shows",
    "operator_export_type=ONNX_ATEN": "Tracemark writes standard ONNX operators, as the default does",
}
"""What to do in place of each option that asks for something that Tracemark does not make."""


def export(
    model: "torch.nn.Module | ExportedProgram | torch.jit.ScriptFunction[Any, Any]",
    args: Any = (),
    f: PathLike | BinaryIO | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool = True,
    dynamic_shapes: Any = None,
    custom_translation_table: Mapping[Any, Any] | None = None,
    report: bool = False,
    optimize: bool = True,
    verify: bool = False,
    profile: bool = False,
    dump_exported_program: bool = False,
    artifacts_dir: PathLike = ".",
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    dynamic_axes: DynamicAxes | None = None,
    training: Any = None,
    operator_export_type: Any = None,
    do_constant_folding: bool = True,
    custom_opsets: Mapping[str, int] | None = None,
    export_modules_as_functions: bool | Collection[type[torch.nn.Module]] = False,
    autograd_inlining: bool = True,
) -> ONNXProgram:
    """Convert a module, an exported program or TorchScript to ONNX, given the arguments of `torch.onnx.export`.

    `args` and `kwargs` are example arguments of `forward`. `f` is a path or a binary file object to write to. Without
    it, call `save` on the result. Each save is checked against eager PyTorch on the example.

    `input_names` and `output_names` name the first inputs and outputs. `dynamic_axes` says by those names which axes
    may vary, and `dynamic_shapes` does so by the arguments of `forward`. `opset_version` is 17 or later. With
    `external_data`, the weights go to a second file. A module is converted in eval mode unless `training` says
    otherwise, and is left in the mode that it had.

    The converter is the same whatever `dynamo` is, but `dynamo=False` follows the conventions of PyTorch's older
    exporter. An option that makes no difference here is ignored, and one that cannot be honoured raises `UsageError`.
    """
    asked = {
        "custom_translation_table": custom_translation_table,
        "report": report,
        "profile": profile,
        "dump_exported_program": dump_exported_program,
        "export_modules_as_functions": export_modules_as_functions,
        "operator_export_type=ONNX_ATEN": getattr(operator_export_type, "name", None) == "ONNX_ATEN",
    }
    if refused := next((option for option, value in asked.items() if value), None):
        raise UsageError(f"{refused} is not supported, so leave it out; {_ALTERNATIVES[refused]}")
    refuse_weights_as_inputs(export_params, keep_initializers_as_inputs)
    if opset_version is not None and opset_version not in OPSETS:
        raise UsageError(f"opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset_version!r}")
    if hasattr(model, "example_arguments") and isinstance(args, tuple) and not args and not kwargs:
        # A torch.onnx.ExportableModule brings its own.
        exportable: Any = model
        args, kwargs = exportable.example_arguments()
        input_names, output_names = input_names or exportable.input_names(), output_names or exportable.output_names()
        dynamic_shapes = dynamic_shapes or exportable.dynamic_shapes()
    inputs, outputs = _as_names("input_names", input_names), _as_names("output_names", output_names)
    labels = read_labels(None if dynamic_shapes else dynamic_axes)

    with _in_mode(model, training, dynamo), seeming_to_export_onnx():
        converter, order = Converter(), None
        if isinstance(model, ExportedProgram):
            converter.add_exported_program(model, input_names=inputs, output_names=outputs)
            if model.example_inputs:
                converter._sources["main"] = SourceModule.of(model.module())
        else:
            module = as_module(model)
            call = read_call(module, args, kwargs, inputs, labels, dynamic_shapes, is_legacy=not dynamo)
            converter.add_pytorch_module(
                module,
                call.args,
                call.kwargs,
                dynamic_shapes=call.dynamic_shapes,
                input_names=call.input_names,
                output_names=outputs,
            )
            labels, order = {**labels, **call.labels}, call.order
        program = converter.convert()
        entry = program._module.entry_points["main"]
        _drop_written_inputs(entry, program._module.states)
        _warn_of_differences(entry, program._module.states, outputs, is_legacy=not dynamo)
        check_labels(entry.signature(), labels, isinstance(model, ExportedProgram))
        result = ONNXProgram(program, converter._requests["main"].program, FileLayout(opset_version, labels, order))
        if f is not None:
            result.save(f, external_data=bool(dynamo and external_data and not hasattr(f, "write")) or None)
    return result


def _as_names(option: str, names: Sequence[str] | None) -> FirstNames:
    if isinstance(names, str) or not isinstance(names, Sequence | None):
        raise UsageError(f"{option} takes a list of names, not {names!r}")
    return FirstNames(names or ())


@contextmanager
def _in_mode(model: object, training: Any, dynamo: bool) -> Iterator[None]:
    """Put a module in the mode that `training` asks for, and afterwards give each submodule its own mode back."""
    mode = "EVAL" if training is None else getattr(training, "name", None)
    if mode not in ("EVAL", "PRESERVE", "TRAINING"):
        raise UsageError(f"training must be a torch.onnx.TrainingMode, not {training!r}")
    modes = {one: one.training for one in model.modules()} if isinstance(model, torch.nn.Module) else {}
    wanted = mode == "TRAINING"
    # The newer exporter keeps a layer that was switched on by itself, as Monte Carlo dropout is.
    is_kept = mode == "PRESERVE" or (dynamo and not wanted and not getattr(model, "training", False))
    if is_kept or not isinstance(model, torch.nn.Module) or set(modes.values()) == {wanted}:
        yield
        return
    if dynamo and training is None:
        warn("the module is in training mode, and is converted in eval mode; call eval() on it first")
    model.train(wanted)
    try:
        yield
    finally:
        model.train(modes[model])
        for one, was_training in modes.items():
            one.training = was_training


def _drop_written_inputs(entry: EntryPoint, states: Collection[str]) -> None:
    """Remove the outputs that give the new value of an input which the model writes to. PyTorch's files have none."""
    pairs = list(zip(entry.outputs, entry.graph.results, strict=True))
    if kept := [(output, value) for output, value in pairs if output.updates is None or output.updates in states]:
        entry.outputs = [output for output, _ in kept]
        entry.graph.set_results(value for _, value in kept)


def _warn_of_differences(entry: EntryPoint, states: Collection[str], outputs: Sequence[str], is_legacy: bool) -> None:
    if states:
        warn(
            f"the model writes to its buffers {', '.join(states)}, so the file has an input for each, "
            "and an output for its next value; `Program.save_asset` writes a file that keeps them itself"
        )
    if spare := [name for name in outputs if name not in entry.output_names]:
        warn(f"the model has no outputs left for the names {', '.join(spare)}")
    unread = [one.name for one in entry.graph.arguments if not one.users and one.name not in states]
    if is_legacy and unread:
        warn(f"the model does not read the data of {', '.join(unread)}, which the file takes all the same")
