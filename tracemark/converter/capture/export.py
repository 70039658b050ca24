"""`tracemark.export`, which traces a module and then checks for what its graph would silently lose."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram

from tracemark.converter.capture.attempts import capture
from tracemark.converter.capture.call_stacks import DIGESTS_KEY, CallStacks
from tracemark.converter.capture.dry_run import DryRunner
from tracemark.converter.capture.examples import Examples, prepare_examples
from tracemark.converter.capture.fake_quantizers import settling_fake_quantizers
from tracemark.converter.capture.frozen_state import (
    SET_UP_KEY,
    check_attributes,
    check_streams,
    copy_set_up_tensors,
    random_states,
)
from tracemark.converter.capture.meta_weights import export_with_stand_ins
from tracemark.converter.capture.saved_programs import describe_wrong_object
from tracemark.converter.capture.size_questions import conditions_from, sizes_asked_about
from tracemark.converter.capture.torch_export import capture_with_torch
from tracemark.converter.capture.torch_patches import recurrent_shape_rules
from tracemark.converter.capture.torchscript import as_plain_module
from tracemark.converter.capture.widening import trace_widened
from tracemark.converter.fx.torch_private import TRACING
from tracemark.converter.shapes.carried_sizes import ASKED_KEY
from tracemark.converter.shapes.conditions import CONDITIONS_KEY
from tracemark.converter.shapes.input_sizes import MINIMUMS_KEY, SIZE_NAMES_KEY, given_minimums, size_names
from tracemark.errors import UsageError
from tracemark.support.gc_tuning import collecting_young_only
from tracemark.support.stopwatch import step


@collecting_young_only()
@step("trace")
def export(
    module: torch.nn.Module,
    args: tuple[Any, ...] | list[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> ExportedProgram:
    """Trace a module into an `ExportedProgram`, with the exact source range of every op.

    `args` and `kwargs` are example arguments of `forward`, and `dynamic_shapes` says which of their sizes may vary. The
    program keeps the module's `if`, `while`, `for` and `assert` on tensors. It is an ordinary one, for
    `Converter.add_exported_program` or `torch.export.save`. A module that cannot be traced, or whose later calls depend
    on attributes that `forward` changes, raises a `ConversionError` with the line. The module is left as it was.

    With other `options`, such as `strict=True`, the tracing is left to `torch.export.export`. That keeps no Python
    control flow, and its errors pass through.
    """
    module = as_plain_module(module)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}{describe_wrong_object(module)}")
    examples = prepare_examples(module, args, kwargs, dynamic_shapes)
    with TRACING, recurrent_shape_rules(), settling_fake_quantizers(module):
        trace = partial(_trace, module, CallStacks(module, sys._getframe()), options)
        program = export_with_stand_ins(module, partial(trace_widened, module, examples, trace))
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(program)
    copy_set_up_tensors(program)
    return program


def _trace(module: torch.nn.Module, stacks: CallStacks, options: dict[str, Any], examples: Examples) -> ExportedProgram:
    before = random_states()
    needs_torch = any(value or name != "strict" for name, value in options.items())
    captured = (
        capture_with_torch(module, examples, stacks, options) if needs_torch else capture(module, examples, stacks)
    )
    program, meta = captured.program, captured.program.graph_module.meta
    custom = meta["custom"] = {**meta.get("custom", {}), **stacks.definition_of(module)}
    custom[SIZE_NAMES_KEY] = examples.size_names(program) | size_names(program)
    custom[DIGESTS_KEY] = stacks.texts.digests()
    custom[MINIMUMS_KEY] = given_minimums(program, examples.flat_shapes)
    runner = DryRunner(module, program, captured.retracer)
    check_streams(runner, drew_random_numbers=random_states() != before)
    if captured.changes or captured.was_simulated:
        custom[SET_UP_KEY] = check_attributes(runner, captured.changes)
    custom[ASKED_KEY] = sizes_asked_about(captured.questions)
    custom[CONDITIONS_KEY] = custom.get(CONDITIONS_KEY, {}) | conditions_from(captured.questions, runner)
    return program
