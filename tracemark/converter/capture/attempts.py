"""Traces a module with Tracemark's own tracer, as many times as it takes to learn how.

Most modules take one attempt. An attempt ends early if a function has to be rewritten to keep its control flow, if a
branch or a loop turns out not to be keepable, or if the module differentiates something.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from tracemark.converter.capture.assignments import tracing_assignments
from tracemark.converter.capture.call_stacks import CallStacks
from tracemark.converter.capture.capture import Capture
from tracemark.converter.capture.control_flow.operators import HIGHER_ORDER
from tracemark.converter.capture.control_flow.rewriting import Rewrites
from tracemark.converter.capture.dry_run import Sizes
from tracemark.converter.capture.examples import Examples
from tracemark.converter.capture.module_state import restoring, sparing_real_tensors
from tracemark.converter.capture.reporting import note_limits, tracing_error
from tracemark.converter.capture.size_questions import recording_questions
from tracemark.converter.capture.sizes_as_text import refusing_sizes_as_keys
from tracemark.converter.capture.substitutes import Substituting
from tracemark.converter.capture.torch_patches import as_in_an_export, without_layout_guards
from tracemark.converter.capture.tracing.assembly import assemble, end_graph
from tracemark.converter.capture.tracing.functions import Functions
from tracemark.converter.capture.tracing.tracer import Plan, Retrace, Tracer
from tracemark.converter.fx.graphs import graphs_of
from tracemark.converter.fx.torch_private import BelowAutograd, NonStrictTorchFunctionHandler, override_builtins
from tracemark.errors import TracemarkError


def capture(module: nn.Module, examples: Examples, stacks: CallStacks) -> Capture:
    """Trace a module, or raise a `ConversionError` with the line at fault."""
    attempts = _Attempts(module, examples, stacks)
    while True:
        tracer = Tracer(module, stacks, attempts.plan)
        with suppress(Retrace):
            try:
                captured = attempts.run(tracer)
            except TracemarkError:
                raise
            except Exception as error:
                tracer.blame(error)
                raise tracing_error(module, error) from error
            note_limits(captured.program, tracer, examples)
            is_straight = len(graphs_of(captured.program)) == 1 and not tracer.has_read_data
            return captured if is_straight else replace(captured, retracer=attempts.retracer(captured))


class _Attempts:
    def __init__(self, module: nn.Module, examples: Examples, stacks: CallStacks) -> None:
        self._module, self._examples, self._stacks = module, examples, stacks
        self._rewrites = Rewrites(module, stacks)
        self.plan = Plan(self._rewrites.request)

    def run(self, tracer: Tracer, answering_for: Sizes | None = None) -> Capture:
        module = self._module
        args, kwargs = tracer.inputs.fake_arguments(self._examples)
        self._stacks.forget_calls()
        with (
            self._rewrites.applied(),
            tracing_assignments(module),
            restoring(module) as state,
            recording_questions(self._stacks.locate_comparison, answering_for) as questions,
            refusing_sizes_as_keys(),
            _tracing(tracer),
        ):
            out_spec = end_graph(tracer, module(*args, **kwargs))
            changes = state.changes()
        if tracer.is_abandoned:
            raise Retrace
        return Capture(assemble(tracer, module, self._examples, out_spec), questions, changes)

    def retracer(self, captured: Capture) -> Callable[[Sizes | None], bool]:
        expected = _structure(captured.program.graph_module)

        def gives_the_same_graph(sizes: Sizes | None) -> bool:
            # What this attempt learns is about a case that the program may not even accept.
            plan = Plan(lambda frame, is_about_sizes: False, dict(self.plan.one_sided), self.plan.uses_autograd)
            try:
                program = self.run(Tracer(self._module, self._stacks, plan), sizes).program
            except (Exception, Retrace):
                return False
            return _structure(program.graph_module) == expected

        return gives_the_same_graph


@contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    with (
        as_in_an_export(),
        override_builtins(),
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


def _structure(module: GraphModule) -> Hashable:
    """Return all that a graph computes, without its names and its shapes."""
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def described(node: Node) -> Hashable:
        if node.op == "get_attr":
            return _structure(module.get_submodule(str(node.target)))  # type: ignore[arg-type]
        operands = map_aggregate(
            (node.args, node.kwargs), lambda one: (numbers[one],) if isinstance(one, Node) else one
        )
        return node.target if node.op != "placeholder" else None, repr(operands)

    return tuple(map(described, numbers))
