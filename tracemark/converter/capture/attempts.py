"""Traces a module with Tracemark's own tracer, as many times as it takes to learn how.

Most modules take one attempt. An attempt ends early if a function has to be rewritten to keep its control flow, if a
branch or a loop turns out not to be keepable, or if the module differentiates something.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch import nn

from tracemark.converter.capture.assignments import tracing_assignments
from tracemark.converter.capture.call_stacks import CallStacks
from tracemark.converter.capture.capture import Capture
from tracemark.converter.capture.control_flow.operators import HIGHER_ORDER
from tracemark.converter.capture.control_flow.rewriting import Rewrites
from tracemark.converter.capture.dry_run import Sizes
from tracemark.converter.capture.examples import Examples
from tracemark.converter.capture.module_state import Attribute, restoring, sparing_real_tensors
from tracemark.converter.capture.number_types import with_plain_types
from tracemark.converter.capture.reporting import note_limits, tracing_error
from tracemark.converter.capture.retracing import Retracing
from tracemark.converter.capture.size_questions import Question, recording_questions
from tracemark.converter.capture.sizes_as_text import refusing_sizes_as_keys
from tracemark.converter.capture.substitutes import Substituting
from tracemark.converter.capture.torch_patches import as_in_an_export, without_layout_guards
from tracemark.converter.capture.tracing.assembly import assemble, end_graph
from tracemark.converter.capture.tracing.extremes import with_symbolic_extremes
from tracemark.converter.capture.tracing.functions import Functions
from tracemark.converter.capture.tracing.plan import Plan, Retrace
from tracemark.converter.capture.tracing.tracer import Tracer
from tracemark.converter.fx.torch_private import (
    BelowAutograd,
    NonStrictTorchFunctionHandler,
    TreeSpec,
)
from tracemark.errors import TracemarkError

_Run = tuple[TreeSpec, list[Question], list[Attribute]]
"""The structure of what a traced call returned, its comparisons of sizes, and the attributes that it changed."""


def capture(module: nn.Module, examples: Examples, stacks: CallStacks) -> Capture:
    """Trace a module, or raise a `ConversionError` with the line at fault."""
    rewrites = Rewrites(module, stacks)
    plan, run = Plan(rewrites.request, rewrites.is_caught), partial(_run, module, examples, rewrites)
    while True:
        tracer = Tracer(module, stacks, plan)
        with suppress(Retrace):
            try:
                out_spec, questions, changes = run(tracer)
                program = assemble(tracer, module, examples, out_spec)
            except TracemarkError:
                raise
            except Exception as error:
                tracer.attempt.blame(error)
                raise tracing_error(module, error) from error
            note_limits(program, tracer, examples)
            return Capture(program, questions, changes, retracer=Retracing(module, tracer, run))


def _run(
    module: nn.Module, examples: Examples, rewrites: Rewrites, tracer: Tracer, answering_for: Sizes | None = None
) -> _Run:
    args, kwargs = tracer.inputs.fake_arguments(examples)
    for node in tracer.inputs.arguments if tracer.plan.uses_autograd else ():
        if getattr(tracer.inputs.examples[node], "requires_grad", False):
            tracer.builder.tensor_of[node].requires_grad_()
    tracer.stacks.forget_calls()
    with (
        rewrites.applied(),
        tracing_assignments(module),
        restoring(module) as state,
        recording_questions(tracer.stacks.locate_comparison, answering_for, tracer.plan.kept_tests) as questions,
        refusing_sizes_as_keys(),
        with_plain_types(module),
        _tracing(tracer),
    ):
        out_spec = end_graph(tracer, module(*args, **kwargs))
        changes = state.changes()
    if tracer.attempt.is_abandoned:
        raise Retrace
    return out_spec, questions, changes


@contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    with (
        as_in_an_export(),
        with_symbolic_extremes(),
        sparing_real_tensors(),
        without_layout_guards(),
        torch.set_grad_enabled(torch.is_grad_enabled() or tracer.plan.uses_autograd),
        nullcontext() if tracer.plan.uses_autograd else BelowAutograd(),
        tracer.running(),
        NonStrictTorchFunctionHandler(),
        Functions(tracer, HIGHER_ORDER),
        Substituting(),
    ):
        yield
