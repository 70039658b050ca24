"""Lets ONNX Runtime multiply by int8 weights where they are mapped, without expanding them to floats.

Its usual kernels are quick only on their own repacked copy of a weight. An integer product needs no copy of its left
operand, so the codes go there, and the activations go on the right. Each block of a row of activations gets a column of
its own, which keeps the sums of the blocks apart until their scales are applied. The activations are written as several
small digits, again with a column for each, so that the result is as good as that of floats.

That work grows with the rows, so a call with many of them still expands the weight, once for all. So does a
convolution, whose rows are its pixels.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import StoredGraph
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.encoding import branch, initializer_field, node_field
from tracemark.formats.onnx.graph import Node, OnnxGraph
from tracemark.formats.onnx.protobuf import Message, whole_field

_MOST_COLUMNS = {"MatMulNBits": 384, "Gemm": 128}
"""With more, it takes less time to expand the weight for such a node."""
_DIGITS = {"MatMulNBits": 2, "Gemm": 8}
"""A model that came quantised keeps the accuracy of float32, even beside an input that is 10⁹ times the others."""
_ROUNDS_ACTIVATIONS = 4
"""The `accuracy_level` of a `MatMulNBits` after which the graph puts back each NaN that rounding loses."""
_LARGEST_DIGIT = 64
"""Without VNNI, x86 adds two products of a code and a digit in 16 bits. These cannot overflow."""
_ZERO, _LEAST_SCALE = 128, 1e-20


@dataclass(frozen=True, slots=True)
class _Product:
    """A linear layer whose weight is `(codes - zeros) * scales`, with uint8 codes and a scale for each block."""

    node: Node
    codes: str
    scales: str
    bias: tuple[str, ...]
    shape: tuple[int, int, int]
    """The number of outputs, of blocks in a row, and of codes in a block."""
    zeros: str | None = None
    """Floats that are laid out like the scales. The default is the middle code."""
    expansion: tuple[Node, ...] = ()
    """The nodes that give a `Gemm` its weight, and that nothing else needs."""

    @property
    def digits(self) -> int:
        return _DIGITS[self.node.kind]

    @property
    def most_rows(self) -> int:
        return _MOST_COLUMNS[self.node.kind] // (self.shape[1] * self.digits)


def with_codes_read_in_place(stored: StoredGraph) -> StoredGraph:
    """Return the graph with a branch around each linear layer of 8-bit codes, for the calls that have few rows."""
    if not any(kind.encode() in stored.model for kind in _MOST_COLUMNS):
        return stored
    try:
        model = Message(memoryview(stored.model), None)
        weights = model.child(schema.MODEL_GRAPH).children(schema.GRAPH_INITIALIZER)
        # A model in floats has a Gemm too, and need not wait for its nodes to be read.
        if all(schema.DTYPES.get(one.integer(schema.TENSOR_TYPE)) != "uint8" for one in weights):
            return stored
        graph = OnnxGraph(stored.model)
        found = (_rounding_product(graph, node) or _exact_product(graph, node) for node in graph.nodes)
        if not (products := {one.node.outputs[0]: one for one in found if one and one.most_rows}):
            return stored
        rewriter = _Rewriter(products)
        main = rewriter.graph(model.child(schema.MODEL_GRAPH)) + b"".join(rewriter.initializers.values())
    except (ValueError, LookupError) as error:
        raise ArtifactError(f"{stored.source} is damaged: {error}") from error
    return replace(stored, model=model.all_but(schema.MODEL_GRAPH) + whole_field(schema.MODEL_GRAPH, main))


def _rounding_product(graph: OnnxGraph, node: Node) -> _Product | None:
    """Match an 8-bit `MatMulNBits` in float32, with no zero points."""
    form = node.integers
    if (node.kind, form.get("bits"), form.get("accuracy_level")) != ("MatMulNBits", 8, _ROUNDS_ACTIVATIONS):
        return None
    (_, codes, scales, *bias), block = node.inputs, form["block_size"]
    is_plain = all(_shape(graph, one, "float32") == (form["N"],) for one in bias)
    if not (is_plain and _shape(graph, scales, "float32") and block and form["K"]) or form["K"] % block:
        return None
    return _Product(node, codes, scales, tuple(bias), (form["N"], form["K"] // block, block))


def _exact_product(graph: OnnxGraph, node: Node) -> _Product | None:
    """Match a float32 `Gemm` whose weight is spelled out from codes, as that of a model which came quantised is."""
    if node.kind != "Gemm" or node.attribute_count != 1 or node.integers != {"transB": 1}:
        return None
    expansion, tensor = [], node.inputs[1]
    for kind in ("Reshape", "Mul", "Sub", "Cast"):
        if (writer := graph.producers.get(tensor)) and writer.kind == kind and graph.is_read_once(tensor):
            expansion.append(writer)
            tensor = writer.inputs[0]
    if [one.kind for one in expansion[-3:]] != ["Mul", "Sub", "Cast"] or not (shape := _shape(graph, tensor, "uint8")):
        return None
    scales, zeros = (one.inputs[1] for one in expansion[-3:-1])
    outputs, blocks, block = shape[0], math.prod(shape[1:-1]), shape[-1]
    layouts = [(*shape[:-1], 1), *([()] if blocks == 1 else [])]
    is_by_block = all(_shape(graph, one, "float32") in layouts for one in (scales, zeros))
    if not is_by_block or _shape(graph, node.inputs[1], "float32") != (outputs, blocks * block):
        return None
    return _Product(node, tensor, scales, node.inputs[2:], (outputs, blocks, block), zeros, tuple(expansion[::-1]))


def _shape(graph: OnnxGraph, tensor: str, dtype: str) -> tuple[int, ...] | None:
    """Return the shape of a tensor of this dtype, if that is fixed and not empty."""
    if not (info := graph.types.get(tensor)) or schema.DTYPES.get(info.element_type) != dtype:
        return None
    fixed = tuple(size for size in info.shape if isinstance(size, int) and size)
    return fixed if fixed == info.shape else None


class _Rewriter:
    def __init__(self, products: Mapping[str, _Product]) -> None:
        self._products = products
        self._expansions = {node.outputs[0]: b"" for one in products.values() for node in one.expansion}
        """By their results, the encoded nodes that move into a branch."""
        self.initializers: dict[bytes, bytes] = {}

    def graph(self, graph: Message) -> bytes:
        nodes = []
        for node in graph.children(schema.GRAPH_NODE):
            if (result := node.text(schema.NODE_OUTPUT)) in self._expansions:
                self._expansions[result] = whole_field(schema.GRAPH_NODE, node.all_but())
            elif result in self._products:
                nodes.append(self._choice(node, self._products[result]))
            else:
                nodes.append(self._around(node))
        return graph.all_but(schema.GRAPH_NODE) + b"".join(nodes)

    def _around(self, node: Message) -> bytes:
        """Return a node with the graphs inside it rewritten."""
        encoded = node.all_but(schema.NODE_ATTRIBUTE)
        for one in node.children(schema.NODE_ATTRIBUTE):
            graphs = map(self.graph, one.children(schema.ATTRIBUTE_GRAPH))
            inside = b"".join(whole_field(schema.ATTRIBUTE_GRAPH, graph) for graph in graphs)
            encoded += whole_field(schema.NODE_ATTRIBUTE, one.all_but(schema.ATTRIBUTE_GRAPH) + inside)
        return whole_field(schema.GRAPH_NODE, encoded)

    def _choice(self, node: Message, product: _Product) -> bytes:
        """Return the nodes that choose between the product in place and the node as it was."""
        result, x = node.contents(schema.NODE_OUTPUT), product.node.inputs[0].encode()
        names = (b"%s in place %d" % (result, number) for number in count())
        few, outer, expanded = _Nodes(names), _Nodes(names), next(names)
        in_place = self._in_place(few, x, product)
        kept = node.all_but(schema.NODE_OUTPUT) + whole_field(schema.NODE_OUTPUT, expanded)
        expansion = (self._expansions[one.outputs[0]] for one in product.expansion)
        many = branch([*expansion, whole_field(schema.GRAPH_NODE, kept)], expanded)
        size, most = outer.add("Size", x), product.most_rows * math.prod(product.shape[1:])
        is_few = outer.add("Equal", size, outer.add("Clip", size, self._constant(1), self._constant(most)))
        if product.expansion:
            # Digits hold no NaN and no infinity, and their sums overflow sooner than the result does.
            squares = outer.add("Mul", x, x)
            mark = outer.add("ReduceSum", outer.add("Sub", squares, squares), keepdims=0)
            is_few = outer.add("And", is_few, outer.add("Equal", mark, self._floats(0)))
        choice = node_field("If", [is_few], result, then_branch=branch(few.fields, in_place), else_branch=many)
        return b"".join((*outer.fields, choice))

    def _in_place(self, nodes: "_Nodes", x: bytes, product: _Product) -> bytes:
        (outputs, blocks, block), digits = product.shape, product.digits
        add, constant, floats = nodes.add, self._constant, self._floats
        one, zeros, base = floats(1), (constant(_ZERO, np.uint8), constant(0, np.int8)), 2 * _LARGEST_DIGIT
        places = floats([[[base**place]] for place in range(digits)])
        places_before = floats([[[base**place // base]] for place in range(digits)])

        def reshaped(tensor: bytes, *shape: int) -> bytes:
            return add("Reshape", tensor, constant(list(shape)))

        def by_output(tensor: str) -> bytes:
            return reshaped(tensor.encode(), -1, 1, blocks)

        by_block = reshaped(x, -1, 1, blocks, block)
        # Unlike ReduceMax, this has one form in all opsets.
        peaks = reshaped(add("GlobalMaxPool", reshaped(add("Abs", x), -1, blocks, block)), -1, 1, blocks, 1)
        largest = add("Max", add("Div", peaks, floats(_LARGEST_DIGIT)), floats(_LEAST_SCALE))
        ratios, steps = add("Div", by_block, largest), add("Div", largest, places)
        finer, coarser = (add("Round", add("Mul", ratios, factors)) for factors in (places, places_before))
        units = add("Sub", finer, add("Mul", coarser, floats(base)))
        turned = reshaped(add("Transpose", reshaped(units, -1, block)), 1, block, -1, blocks)
        own_block = floats(np.eye(blocks).reshape(blocks, 1, 1, blocks), f"own block of {blocks}")
        columns = add("QuantizeLinear", reshaped(add("Mul", turned, own_block), blocks * block, -1), one, zeros[1])
        steps = reshaped(steps, -1)
        operands = reshaped(product.codes.encode(), outputs, -1), columns, one, one if product.zeros else steps, *zeros
        sums = reshaped(add("MatMulIntegerToFloat", *operands, domain="com.microsoft"), outputs, -1, blocks)
        if product.zeros:
            # These are whole numbers, which cancel exactly.
            totals = reshaped(add("ReduceSum", units, constant([-1])), -1, blocks)
            shifts = add("Mul", add("Sub", by_output(product.zeros), floats(_ZERO)), totals)
            sums = add("Mul", add("Sub", sums, shifts), reshaped(steps, -1, blocks))
        scaled = reshaped(add("Mul", sums, by_output(product.scales)), -1, digits * blocks)
        results = add("MatMul", scaled, floats(np.ones((digits * blocks, 1)), f"ones of {digits * blocks}"))
        shape = add("Concat", add("Shape", x, end=-1), constant([outputs]), axis=0)
        result = add("Reshape", add("Transpose", reshaped(results, outputs, -1)), shape)
        return add("Add", result, product.bias[0].encode()) if product.bias else result

    def _floats(self, value: Any, label: str = "") -> bytes:
        return self._constant(value, np.float32, label)

    def _constant(self, value: Any, dtype: Any = np.int64, label: str = "") -> bytes:
        name = f"{label or value} as {np.dtype(dtype)}".encode()
        self.initializers[name] = self.initializers.get(name) or initializer_field(name, np.array(value, dtype))
        return name


class _Nodes:
    def __init__(self, names: Iterator[bytes]) -> None:
        self._names = names
        self.fields: list[bytes] = []

    def add(self, kind: str, *inputs: bytes, domain: str = "", **attributes: int) -> bytes:
        self.fields.append(node_field(kind, inputs, output := next(self._names), domain, **attributes))
        return output
