"""Traces a module with Tracemark's own tracer, as many times as it takes to learn how.

Most modules take one attempt. An attempt ends early if a function has to be rewritten to keep its control flow, if a
branch or a loop turns out not to be keepable, or if the module differentiates something.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from tracemark.converter.capture.assignments import tracing_assignments
from tracemark.converter.capture.call_stacks import CallStacks
from tracemark.converter.capture.capture import Capture
from tracemark.converter.capture.control_flow.operators import HIGHER_ORDER
from tracemark.converter.capture.control_flow.rewriting import Rewrites
from tracemark.converter.capture.dry_run import Sizes
from tracemark.converter.capture.examples import Examples
from tracemark.converter.capture.module_state import Attribute, restoring, sparing_real_tensors
from tracemark.converter.capture.reporting import note_limits, tracing_error
from tracemark.converter.capture.size_questions import Answers, Question, recording_questions
from tracemark.converter.capture.sizes_as_text import refusing_sizes_as_keys
from tracemark.converter.capture.substitutes import Substituting
from tracemark.converter.capture.torch_patches import as_in_an_export, without_layout_guards
from tracemark.converter.capture.tracing.assembly import assemble, end_graph
from tracemark.converter.capture.tracing.extremes import with_symbolic_extremes
from tracemark.converter.capture.tracing.functions import Functions
from tracemark.converter.capture.tracing.inputs import UNNAMED
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import is_from_data, settled
from tracemark.converter.capture.tracing.tracer import Plan, Retrace, Tracer
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import (
    BelowAutograd,
    NonStrictTorchFunctionHandler,
    TreeSpec,
)
from tracemark.errors import TracemarkError
from tracemark.ir.constants import checksum

_WHOLE_AXIS = (0, 2**63 - 1)

_Run = tuple[TreeSpec, list[Question], list[Attribute]]
"""The structure of what a traced call returned, its comparisons of sizes, and the attributes that it changed."""


def capture(module: nn.Module, examples: Examples, stacks: CallStacks) -> Capture:
    """Trace a module, or raise a `ConversionError` with the line at fault."""
    rewrites = Rewrites(module, stacks)
    plan, run = Plan(rewrites.request), partial(_run, module, examples, rewrites)
    while True:
        tracer = Tracer(module, stacks, plan)
        with suppress(Retrace):
            try:
                out_spec, questions, changes = run(tracer)
                program = assemble(tracer, module, examples, out_spec)
            except TracemarkError:
                raise
            except Exception as error:
                tracer.blame(error)
                raise tracing_error(module, error) from error
            note_limits(program, tracer, examples)
            return Capture(program, questions, changes, retracer=_Retracer(module, tracer, run))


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
        _tracing(tracer),
    ):
        out_spec = end_graph(tracer, module(*args, **kwargs))
        changes = state.changes()
    if tracer.is_abandoned:
        raise Retrace
    return out_spec, questions, changes


class _Retracer:
    """Traces a module again, which is quick because the shapes are known, and compares the graph with the first."""

    def __init__(self, module: nn.Module, first: Tracer, run: Callable[..., _Run]) -> None:
        self._module, self._first, self._run = module, first, run
        self._expected = cache(partial(_computation, first))
        self._tried: list[tuple[Answers, tuple[str, ...], bool]] = []

    def __call__(self, sizes: Sizes | None, may_change: Collection[Attribute] | None = None) -> bool:
        for answers, changed, is_same in self._tried:
            if sizes and answers.changed(sizes) == changed:
                return is_same
        first, expected = self._first, self._expected()
        # What this attempt learns is about a case that the program may not even accept.
        plan = replace(first.plan, rewrite=lambda frame, is_about_sizes: False)
        plan.one_sided, plan.kept_tests = dict(plan.one_sided), set(plan.kept_tests)
        tracer, remembered = Tracer(self._module, first.stacks, plan, first), dict(first.fakes.remembered)
        first.fakes.forget_measurements()
        try:
            with first.assumptions.scope(keeps_guards=False):
                _, questions, changes = self._run(tracer, sizes)
                is_same = _computation(tracer) == expected
        except (Exception, Retrace):
            return False
        finally:
            first.fakes.remembered = remembered
        if sizes:
            self._tried.append((answers := Answers(questions, sizes), answers.changed(sizes), is_same))
        return is_same and (may_change is None or all(one in may_change for one in changes))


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


def _computation(tracer: Tracer) -> object:
    """Return something that two traces share if they compute the same."""
    # A tensor that forward makes from Python numbers is another object in each trace.
    literals = [node for node, one in tracer.inputs.lifted.items() if one.name.startswith(UNNAMED)]
    unread = set().union(*map(_read_only_by_python, literals))
    tensors = [
        _literal(one.tensor) if one.name.startswith(UNNAMED) else id(one.tensor)
        for node, one in tracer.inputs.lifted.items()
        if node not in unread
    ]
    return _structure(tracer.builder.region.graph, tracer.builder.region.bodies, unread), tensors


def _read_only_by_python(literal: Node) -> set[Node]:
    """Return a literal with all that is computed from it alone, unless any of that meets the rest of the graph."""
    found = [literal]
    for node in found:
        found += [user for user in node.users if user not in found]
        is_apart = set(node.all_input_nodes) <= set(found) and isinstance(node.meta.get("val"), torch.Tensor)
        if not is_apart or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return set()
    return set(found)


def _literal(tensor: torch.Tensor) -> object:
    return (tensor.dtype, tensor.shape, checksum(tensor)) if tensor.layout == torch.strided else id(tensor)


def _structure(graph: Graph, bodies: Mapping[str, nn.Module], ignored: Collection[Node] = ()) -> object:
    """Return all that a graph computes, without its names. A size is its expression, wherever it is read from."""
    described: dict[Node, Any] = {}
    steps: list[object] = []
    for node in (one for one in graph.nodes if one not in ignored):
        value = node.meta.get("val")
        if node.op == "get_attr":
            body: Any = bodies[str(node.target)]
            described[node] = _structure(body.graph, dict(body.named_children()))
        elif isinstance(value, SYMBOLIC) and not is_from_data(value):
            described[node] = str(settled(value))
        elif node.target is aten.alias.default or (node.target is aten.slice.Tensor and node.args[2:] == _WHOLE_AXIS):
            # Indexing leaves these out once it knows more of the sizes, as a later trace does from its start.
            described[node] = described[node.all_input_nodes[0]]
        else:
            args = node.args[:1] if node.target is aten._assert_scalar.default else node.args
            operands = map_aggregate(
                (args, node.kwargs), lambda one: described[one] if isinstance(one, Node) else str(one)
            )
            steps.append((node.op == "placeholder" or node.target, operands))
            described[node] = len(steps)
    return steps
