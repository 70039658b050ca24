"""Traces a module again under other circumstances, to show that they make no difference to its graph."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from tracemark.converter.capture.dry_run import Sizes
from tracemark.converter.capture.module_state import Attribute
from tracemark.converter.capture.size_questions import Answers
from tracemark.converter.capture.tracing.inputs import UNNAMED
from tracemark.converter.capture.tracing.layouts import SYMBOLIC, expression_of
from tracemark.converter.capture.tracing.numbers import is_from_data
from tracemark.converter.capture.tracing.plan import Retrace
from tracemark.converter.capture.tracing.tracer import Tracer
from tracemark.converter.fx.schemas import aten
from tracemark.ir.constants import checksum

_WHOLE_AXIS = (0, 2**63 - 1)

_Known = Mapping[sympy.Symbol, sympy.Integer]


class Retracing:
    """Traces a module again, which is quick because the shapes are known, and compares the graph with the first."""

    def __init__(self, module: nn.Module, first: Tracer, run: Callable[..., Any]) -> None:
        self._module, self._first, self._run = module, first, run
        self._tried: list[tuple[Answers, tuple[str, ...], Tracer | None]] = []

    def __call__(self, sizes: Sizes | None, may_change: Collection[Attribute] | None = None) -> bool:
        for answers, changed, tracer in self._tried:
            if sizes and answers.changed(sizes) == changed:
                return tracer is None or self._agrees_at(sizes, tracer)
        first, expected = self._first, self._expected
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
            self._tried.append(
                (answers := Answers(questions, sizes), answers.changed(sizes), None if is_same else tracer)
            )
            return is_same or self._agrees_at(sizes, tracer)
        return is_same and (may_change is None or all(one in may_change for one in changes))

    @cached_property
    def _expected(self) -> object:
        return _computation(self._first)

    def _agrees_at(self, sizes: Sizes, tracer: Tracer) -> bool:
        """Return whether a trace is the same as the first once the sizes that are 0 or 1 are filled in."""
        symbols = tracer.assumptions.backed_var_to_val
        small = {one: sympy.Integer(sizes[one.name]) for one in symbols if sizes.get(one.name) in (0, 1)}
        return bool(small) and _computation(tracer, small) == _computation(self._first, small)


def _computation(tracer: Tracer, known: _Known = MappingProxyType({})) -> object:
    """Return something that two traces share if they compute the same, given the `known` values of some sizes."""
    # A tensor that forward makes from Python numbers is another object in each trace.
    literals = [node for node, one in tracer.inputs.lifted.items() if one.name.startswith(UNNAMED)]
    unread = set().union(*map(_read_only_by_python, literals))
    tensors = [
        _literal(one.tensor) if one.name.startswith(UNNAMED) else id(one.tensor)
        for node, one in tracer.inputs.lifted.items()
        if node not in unread
    ]
    return _structure(tracer.builder.region.graph, tracer.builder.region.bodies, known, unread), tensors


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


def _structure(graph: Graph, bodies: Mapping[str, nn.Module], known: _Known, ignored: Collection[Node] = ()) -> object:
    """Return all that a graph computes, without its names. A size is its expression, wherever it is read from."""
    described: dict[Node, Any] = {}
    steps: list[object] = []
    for node in (one for one in graph.nodes if one not in ignored):
        value = node.meta.get("val")
        if node.op == "get_attr":
            body: Any = bodies[str(node.target)]
            described[node] = _structure(body.graph, dict(body.named_children()), known)
        elif isinstance(value, SYMBOLIC) and not is_from_data(value):
            described[node] = str(value.node.expr.xreplace(known))
        elif _does_nothing(node, known):
            described[node] = described[node.all_input_nodes[0]]
        else:
            args = node.args[:1] if node.target is aten._assert_scalar.default else node.args
            operands = map_aggregate(
                (args, node.kwargs), lambda one: described[one] if isinstance(one, Node) else str(one)
            )
            steps.append((node.op == "placeholder" or node.target, operands))
            described[node] = len(steps)
    return steps


def _does_nothing(node: Node, known: _Known) -> bool:
    """Return whether a node gives its operand as it is. Indexing leaves some out once it knows more of the sizes."""
    if node.target is aten.expand.default:
        shapes = (one.meta["val"].shape for one in (node, node.all_input_nodes[0]))
        after, before = ([sympy.sympify(expression_of(size)).xreplace(known) for size in one] for one in shapes)
        return after == before
    return node.target is aten.alias.default or (node.target is aten.slice.Tensor and node.args[2:] == _WHOLE_AXIS)
