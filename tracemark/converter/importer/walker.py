"""Walks an FX graph and lowers it node by node."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from tracemark.converter.fx import schemas
from tracemark.converter.fx.torch_private import OpOverload, enter_autocast, exit_autocast, tree_leaves
from tracemark.converter.importer.aliasing import Reference, reference_to
from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.converter.importer.promotion import autocast_arguments
from tracemark.ir import Value, dims
from tracemark.ir.refusals import Unsupported

REGION_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""Operators that only set a mode around a subgraph, each with the position of that subgraph among its arguments."""


@dataclass(frozen=True, slots=True)
class Subgraph:
    """The body of a control-flow operator."""

    walker: "Walker"
    module: GraphModule

    def __call__(self, b: LoweringBuilder, *arguments: Any) -> list[Any]:
        references = [Reference(one) if isinstance(one, Value) else one for one in arguments]
        self.walker.enclosing_bodies += 1
        try:
            results = read(b, self.walker.run(b, self.module, references))
        finally:
            self.walker.enclosing_bodies -= 1
        if any(isinstance(one, Reference) and one.was_written for one in references):
            raise Unsupported("its body writes in place to a tensor from outside; return the new value instead")
        return list(results) if isinstance(results, list | tuple) else [results]

    def varying_axes(self, count: int) -> list[set[int]]:
        """For the first arguments of a loop's body: the axes whose size is not the one that the step gives back."""
        graph = self.module.graph
        results: Any = tree_leaves(graph.output_node().args[0])
        pairs = zip(graph.find_nodes(op="placeholder", sort=False)[:count], results, strict=False)
        shapes = ([getattr(getattr(node, "meta", {}).get("val"), "shape", ()) for node in pair] for pair in pairs)
        return [
            {axis for axis, sizes in enumerate(zip(*pair, strict=False)) if len(set(map(str, sizes))) > 1}
            for pair in shapes
        ]


def read(b: LoweringBuilder, tree: Any) -> Any:
    """Return the tree with each reference replaced by its present value."""
    return map_aggregate(tree, lambda leaf: leaf.read(b) if isinstance(leaf, Reference) else leaf)


def _read_apart(b: LoweringBuilder, tree: Any) -> tuple[Any, dict[Reference, Value]]:
    """Read a tree with a distinct value for each reference, so that a write to one clone cannot reach another."""
    values: dict[Reference, Value] = {}
    taken: set[Value] = set()

    def value_of(leaf: Any) -> Any:
        if not isinstance(leaf, Reference):
            return leaf
        if leaf not in values:
            value = leaf.read(b)
            values[leaf] = b.build("reshape", value, shape=value.shape).result if value in taken else value
            taken.add(value)
        return values[leaf]

    return map_aggregate(tree, value_of), values


class Walker:
    """Lowers a graph under the builder's origins. A subclass sets them for each node, and checks what comes of it."""

    def __init__(self) -> None:
        self._autocast = False
        self.enclosing_bodies = 0

    def run(self, b: LoweringBuilder, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """Lower a graph and return its results. They and the inputs hold references where the graph has tensors."""
        placeholders = module.graph.find_nodes(op="placeholder", sort=False)
        environment: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))
        enclosing = b.origins, b.node
        for node in module.graph.nodes:
            if node.op == "get_attr":
                attribute = operator.attrgetter(str(node.target))(module)
                is_tensor = isinstance(attribute, torch.Tensor)
                environment[node] = Reference(b.constant(attribute)) if is_tensor else Subgraph(self, attribute)
            elif node.op not in ("placeholder", "output"):
                b.node = node
                environment[node] = self.visit(b, node, environment)
                b.origins, b.node = enclosing
        return map_arg(module.graph.output_node().args[0], environment.__getitem__)

    def visit(self, b: LoweringBuilder, node: Node, environment: Mapping[Node, Any]) -> Any:
        target: Any = node.target
        arguments: Any = map_arg((node.args, node.kwargs), environment.__getitem__)
        args, kwargs = arguments
        if target is operator.getitem:
            return args[0][args[1]]
        if getattr(target, "__name__", "") in REGION_WRAPPERS:
            return self._inline_region(b, target.__name__, args)
        if target is enter_autocast:
            outside, self._autocast = self._autocast, bool(args[2])
            return outside
        if target is exit_autocast:
            self._autocast = args[0]
            return None
        is_mutable = isinstance(target, OpOverload) and schemas.written_parameters(target)
        if is_mutable and not schemas.writes_on_the_side(target):
            return self._write_in_place(b, node, target, args, kwargs)

        (args, kwargs), values = _read_apart(b, arguments)
        references = ((one, environment[one]) for one in node.all_input_nodes)
        tensors = [(one, ref, values[ref]) for one, ref in references if isinstance(ref, Reference)]
        if self._autocast:
            args = autocast_arguments(b, node, args)
        results = self.checked(b, node, b.context.dispatch(b, target, args, kwargs))
        self.label(node, results)
        for _, reference, value in tensors if b.updates else ():
            if value in b.updates:
                reference.write(b, b.updates.pop(value))
        if isinstance(results, list | tuple):
            return [
                reference_to(one, node, index, tensors) if isinstance(one, Value) else one
                for index, one in enumerate(results)
            ]
        return reference_to(results, node, 0, tensors) if isinstance(results, Value) else results

    def checked(self, b: LoweringBuilder, node: Node, results: Any) -> Any:
        return results

    def label(self, node: Node, results: Any) -> None:
        """Let a subclass note which values a node gave."""

    def _inline_region(self, b: LoweringBuilder, wrapper: str, args: Sequence[Any]) -> Any:
        subgraph, *operands = args[REGION_WRAPPERS[wrapper] :]
        outside = self._autocast
        if wrapper == "wrap_with_autocast":
            self._autocast = bool(args[2])
        try:
            return self.run(b, subgraph.module, operands)
        finally:
            self._autocast = outside

    def _write_in_place(
        self, b: LoweringBuilder, node: Node, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        bound = schemas.bind(op, args, kwargs)
        written = [bound[name] for name in schemas.written_parameters(op)]
        references = tree_leaves(written)
        arguments, values = _read_apart(b, (args, kwargs))
        results = b.context.dispatch(b, op, *arguments)
        olds = [values[reference] for reference in references]
        # A lowering written with torch returns nothing, having done the writes itself.
        news = [b.updates.pop(old, old) for old in olds] if results is None else tree_leaves(results)
        written_values, has_out = [], schemas.has_out(op)
        for reference, old, new in zip(references, olds, news, strict=True):
            # Only `out=` can change a shape, and torch warns unless the old tensor was empty.
            keeps_shape = not has_out or [*map(dims.example, old.shape)] == [*map(dims.example, new.shape)]
            written_values.append(b.cast(b.reshape(new, old.shape) if keeps_shape else new, old.dtype))
            reference.write(b, written_values[-1])
        self.label(node, written_values if len(written_values) > 1 else written_values[0])
        return written if len(written) > 1 else written[0]
