"""Builds the FX graphs of a trace: the program's own, and one for each branch or loop body, called a *region*.

While a region is open, its nodes read those of the regions around it directly. `close` turns these into arguments.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from tracemark.converter.capture.tracing.assumptions import Assumptions
from tracemark.converter.capture.tracing.fakes import Fakes
from tracemark.converter.capture.tracing.layouts import SYMBOLIC, Layout
from tracemark.converter.capture.tracing.numbers import Recipe, as_scalar, evaluated, recipe_of, settled, with_recipe
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import FakeTensor, operator_name, storage_id

Meta = dict[str, Any]


class OutOfReach(Exception):
    """A tensor or a number is used outside the region, or the trace, that computed it."""


@dataclass(eq=False)
class Region:
    graph: Graph = field(default_factory=Graph)
    tensors: dict[int, Node] = field(default_factory=dict)
    """The node of each tensor that was last given here, by the tensor's id."""
    numbers: dict[object, Node] = field(default_factory=dict)
    """The nodes of symbolic numbers, by the id of their recipe or by their expression."""
    axes: dict[sympy.Basic, tuple[Node, int]] = field(default_factory=dict)
    """For each size, the first tensor and axis that has it."""
    written: set[int] = field(default_factory=set)
    """The `storage_id` of each tensor that was written to."""
    bodies: dict[str, GraphModule] = field(default_factory=dict)

    def outer_nodes(self) -> list[Node]:
        """Return the nodes from outside that this region reads."""
        operands = (one for node in self.graph.nodes for one in node.all_input_nodes)
        return list(dict.fromkeys(one for one in operands if one.graph is not self.graph))

    def discard(self) -> None:
        for node in reversed(self.graph.nodes):
            node.args, node.kwargs = (), {}


class GraphBuilder:
    """Adds nodes to the innermost open region, and finds the node of any tensor or symbolic number."""

    def __init__(self, fakes: Fakes, assumptions: Assumptions, lift: Callable[[FakeTensor], Node | None]) -> None:
        self.regions = [Region()]
        self.tensor_of: dict[Node, FakeTensor] = {}
        self._fakes, self._assumptions, self._lift = fakes, assumptions, lift
        self._recipes: list[Recipe] = []

    @property
    def region(self) -> Region:
        return self.regions[-1]

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        self.regions.append(region)
        try:
            yield region
        finally:
            self.regions.pop()

    def placeholder(self, name: str, value: Any, region: Region | None = None) -> Node:
        region = region or self.region
        node = region.graph.create_node("placeholder", name)
        node.target = node.name
        self._hold(region, node, value)
        return node

    def call(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any, meta: Meta) -> Node:
        """Add a call whose arguments are tensors, numbers or nodes, and make it the source of its results."""
        operands: Any = map_aggregate((tuple(args), dict(kwargs)), lambda one: self.operand(one, meta))
        node = self._add(self.region, target, operands[0], operands[1], meta)
        self._hold(self.region, node, results)
        for index, result in enumerate(results) if isinstance(results, list | tuple) else ():
            if result is not None:
                self.call(operator.getitem, (node, index), {}, result, meta)
        return node

    def operand(self, value: Any, meta: Meta) -> Any:
        """Return what stands for a value among a node's arguments. Any node that this takes gets that `meta`."""
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, GraphModule):
            name = f"{type(value).__name__}_{len(self.region.bodies)}"
            self.region.bodies[name] = value
            return self.region.graph.create_node("get_attr", name)
        return self._number(value, meta) if isinstance(value, SYMBOLIC) else value

    def node_of(self, tensor: Tensor) -> Node:
        fake = self._fakes.twin(tensor)
        for region in reversed(self.regions):
            if node := region.tensors.get(id(fake)):
                return node
        if node := self._lift(fake):
            return node
        raise OutOfReach("it uses a tensor that was kept from another branch, loop step or trace")

    def check(self, condition: Any, message: str, meta: Meta) -> None:
        """Add a check that a symbolic or a plain bool is true."""
        is_symbolic = isinstance(condition, torch.SymBool)
        operand = self._number(condition, meta, as_computed=True) if is_symbolic else condition
        self.call(aten._assert_scalar.default, (operand, message), {}, None, meta)

    def can_compute(self, expression: sympy.Basic) -> bool:
        """Return whether the graph so far gives each symbol of an expression."""
        return all(self._source(symbol) is not None for symbol in expression.free_symbols)

    def reaches(self, value: Any) -> bool:
        """Return whether a value can be used here, which one from a region that has ended cannot."""
        if isinstance(value, SYMBOLIC):
            return self.can_compute(value.node._expr)
        return not isinstance(value, FakeTensor) or any(id(value) in region.tensors for region in self.regions)

    def is_a_bool_from_data(self, truth: torch.SymBool) -> bool:
        """Return whether a test is only of bools that were read from tensors, and so says nothing about any size."""
        return all(self._given(sympy.Eq(symbol, 1)) for symbol in truth.node.expr.free_symbols)

    def computed(self, expression: sympy.Basic) -> Any:
        """Return the number that an expression stands for, with a recipe that starts from its symbols."""
        number = self._assumptions.number
        return evaluated(expression, lambda part: number(part) if part.is_Symbol or self._given(part) else None)

    def close(self, region: Region, name: str, arguments: Sequence[Node], results: Any, meta: Meta) -> GraphModule:
        """End a region. Its `arguments` are its own placeholders and the nodes that it reads from outside."""
        graph = region.graph
        with self.inside(region):
            graph.output(map_aggregate(results, lambda one: self.operand(one, meta)))
        start = next(node for node in graph.nodes if node.op != "placeholder")
        inner = [self._argument(graph, start, one) for one in arguments]
        with graph.inserting_before(start):
            for given, argument in zip(arguments, inner, strict=True):
                value, read = given.meta["val"], argument
                if isinstance(value, torch.SymFloat):
                    read = self._add(region, aten.item.default, (argument,), {}, meta)
                elif (
                    isinstance(value, Tensor) and value.layout == torch.strided and storage_id(value) in region.written
                ):
                    # A region may not write to its arguments. Its results say what they become.
                    read = self._add(region, aten.clone.default, (argument,), {}, meta)
                read.meta["val"] = value if read is not argument else read.meta["val"]
                given.replace_all_uses_with(read, lambda user: user.graph is graph and user is not read)  # noqa: B023
        return GraphModule(region.bodies, graph, name)

    def passed_in(self, operands: Sequence[Node]) -> tuple[Any, ...]:
        """Return what a region is given for the nodes that it reads from outside. A float has to be a tensor."""
        floats = {node: node.meta["val"] for node in operands if isinstance(node.meta["val"], torch.SymFloat)}
        tensors = {node: as_scalar(one, torch.float64) for node, one in floats.items()}
        return tuple(tensors.get(node, node) for node in operands)

    def _argument(self, graph: Graph, start: Node, given: Node) -> Node:
        if given.graph is graph:
            start.prepend(given)
            return given
        with graph.inserting_before(start):
            argument = graph.create_node("placeholder", given.name)
        is_float = isinstance(value := given.meta["val"], torch.SymFloat)
        argument.target = argument.name
        argument.meta["val"] = (
            self._fakes.make(Layout(torch.float64, torch.device("cpu"), (), ())) if is_float else value
        )
        return argument

    def _add(self, region: Region, target: Any, args: Any, kwargs: Any, meta: Meta) -> Node:
        name = operator_name(target) or target.__name__
        node = region.graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update(meta)
        return node

    def _hold(self, region: Region, node: Node, value: Any) -> None:
        node.meta["val"] = self._fakes.snapshot(value)
        if isinstance(value, FakeTensor):
            region.tensors[id(value)], self.tensor_of[node] = node, value
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    region.axes.setdefault(size.node._expr, (node, axis))
        elif isinstance(value, SYMBOLIC):
            region.numbers.setdefault(value.node._expr, node)

    def _number(self, number: Any, meta: Meta, as_computed: bool = False) -> Any:
        """Return a number's node. A size that has become fixed needs none, unless it is wanted `as_computed`."""
        if not isinstance(number, SYMBOLIC):
            return number
        if (recipe := recipe_of(number)) is None:
            return self._from_expression(number.node._expr if as_computed else number.node.expr, meta)
        for region in self.regions:
            if node := region.numbers.get(id(recipe)):
                return node
        operands = tuple(self._number(one, recipe.meta, as_computed) for one in recipe.operands)
        if not any(isinstance(one, Node) for one in operands):
            return recipe.function(*operands)
        node = self.region.numbers[id(recipe)] = self._add(self.region, recipe.function, operands, {}, recipe.meta)
        node.meta["val"] = type(number)(with_recipe(number.node, None))
        # Holding the recipe keeps its id from being reused.
        self._recipes.append(recipe)
        return node

    def _from_expression(self, expression: sympy.Basic, meta: Meta) -> Any:
        if not expression.free_symbols:
            return settled(self._assumptions.number(expression))
        if region := self._given(expression):
            if expression not in region.numbers:
                # The size is read beside its tensor, so that no region takes the tensor only for that.
                tensor, axis = region.axes[expression]
                node = region.numbers[expression] = self._add(region, aten.sym_size.int, (tensor, axis), {}, meta)
                node.meta["val"] = tensor.meta["val"].shape[axis]
            return region.numbers[expression]
        if not expression.is_Symbol:
            return self._number(self.computed(expression), meta, as_computed=True)
        if (source := self._source(expression)) is None:
            raise OutOfReach("it uses a size that was kept from another branch or loop step")
        return self._number(source(), meta, as_computed=True)

    def _given(self, expression: sympy.Basic) -> Region | None:
        return next((one for one in self.regions if expression in one.numbers or expression in one.axes), None)

    def _source(self, symbol: sympy.Symbol) -> Callable[[], Any] | None:
        """Return a function that computes a symbol from what the graph has: itself, a truth value or a multiple."""
        number = self._assumptions.number
        if self._given(symbol):
            return lambda: number(symbol)
        if self._given(truth := sympy.Eq(symbol, 1)):
            return lambda: torch.sym_ite(number(truth), 1, 0)
        for size in (one for region in self.regions for one in region.axes if one.free_symbols == {symbol}):
            if (step := size.coeff(symbol)) and (start := size - step * symbol).is_Integer and step.is_Integer:
                return lambda: (number(size) - int(start)) // int(step)
        equal = self._assumptions.replace(symbol)
        return (lambda: self.computed(equal)) if equal != symbol and self.can_compute(equal) else None
