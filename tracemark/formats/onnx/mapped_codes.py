"""Lets ONNX Runtime multiply by int8 weights where they are mapped, without expanding them to floats.

`MatMulNBits` is quick only on its own repacked copy of a weight. An integer product needs no copy of its left operand,
so the codes go there, and the activations go on the right. Each block of a row of activations gets a column of its own,
which keeps the sums of the blocks apart until their scales are applied. That work grows with the rows, so a call with
many of them still expands the weight, once for all.
"""

from collections.abc import Iterator, Set
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import StoredGraph
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.encoding import branch, initializer_field, node_field
from tracemark.formats.onnx.protobuf import Message, whole_field
from tracemark.support.limits import DEEPEST_NESTING

_MOST_COLUMNS = 256
"""With more, expanding the weight takes less time."""
_ROUNDS_ACTIVATIONS = 4
"""The `accuracy_level` at which the kernel itself rounds each block of activations to 8 bits."""
_ZERO, _LARGEST_CODE, _LEAST_SCALE = 128, 127, 1e-30


def with_codes_read_in_place(stored: StoredGraph) -> StoredGraph:
    """Return the graph with a branch around each 8-bit `MatMulNBits`, for the calls that have few rows."""
    if b"MatMulNBits" not in stored.model:
        return stored
    try:
        model = Message(memoryview(stored.model), None)
        main = model.child(schema.MODEL_GRAPH)
        tensors = main.children(schema.GRAPH_INITIALIZER)
        floats = (one for one in tensors if schema.DTYPES.get(one.integer(schema.TENSOR_TYPE)) == "float32")
        rewriter = _Rewriter({one.contents(schema.TENSOR_NAME) for one in floats})
        graph = rewriter.graph(main, 0) + b"".join(rewriter.initializers.values())
    except ValueError as error:
        raise ArtifactError(f"{stored.source} is damaged: {error}") from error
    return replace(stored, model=model.all_but(schema.MODEL_GRAPH) + whole_field(schema.MODEL_GRAPH, graph))


class _Rewriter:
    def __init__(self, float_weights: Set[bytes]) -> None:
        self._float_weights = float_weights
        self.initializers: dict[bytes, bytes] = {}

    def graph(self, graph: Message, depth: int) -> bytes:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
        nodes = (self._product(node) or self._around(node, depth) for node in graph.children(schema.GRAPH_NODE))
        return graph.all_but(schema.GRAPH_NODE) + b"".join(nodes)

    def _around(self, node: Message, depth: int) -> bytes:
        """Return a node with the graphs inside it rewritten."""
        encoded = node.all_but(schema.NODE_ATTRIBUTE)
        for one in node.children(schema.NODE_ATTRIBUTE):
            graphs = (self.graph(inner, depth + 1) for inner in one.children(schema.ATTRIBUTE_GRAPH))
            inside = b"".join(whole_field(schema.ATTRIBUTE_GRAPH, graph) for graph in graphs)
            encoded += whole_field(schema.NODE_ATTRIBUTE, one.all_but(schema.ATTRIBUTE_GRAPH) + inside)
        return whole_field(schema.GRAPH_NODE, encoded)

    def _product(self, node: Message) -> bytes | None:
        """Return the branch for a node, if that is such a product in float32, with no zero points."""
        inputs, attributes = node.strings(schema.NODE_INPUT), node.children(schema.NODE_ATTRIBUTE)
        if node.text(schema.NODE_KIND) != "MatMulNBits" or any(inputs[3:5]) or not self._float_weights & {*inputs[2:3]}:
            return None
        form = {one.text(schema.ATTRIBUTE_NAME): one.integer(schema.ATTRIBUTE_INTEGER) for one in attributes}
        width, outputs, block = (form.get(name, 0) for name in ("K", "N", "block_size"))
        has_blocks = block and not width % block and width // block <= _MOST_COLUMNS
        if (form.get("bits"), form.get("accuracy_level")) != (8, _ROUNDS_ACTIVATIONS) or not has_blocks:
            return None
        result = node.contents(schema.NODE_OUTPUT)
        names = (b"%s in place %d" % (result, number) for number in count())
        few, outer, expanded = _Nodes(names), _Nodes(names), next(names)
        product = self._in_place(few, inputs, outputs, width // block, block)
        kept = node.all_but(schema.NODE_OUTPUT) + whole_field(schema.NODE_OUTPUT, expanded)
        size = outer.add("Size", inputs[0])
        is_few = outer.add("Equal", size, outer.add("Clip", size, *map(self._constant, (1, _MOST_COLUMNS * block))))
        many = branch([whole_field(schema.GRAPH_NODE, kept)], expanded)
        choice = node_field("If", [is_few], result, then_branch=branch(few.fields, product), else_branch=many)
        return b"".join((*outer.fields, choice))

    def _in_place(self, nodes: "_Nodes", inputs: list[bytes], outputs: int, blocks: int, block: int) -> bytes:
        (x, codes, scales), add, constant = inputs[:3], nodes.add, self._constant
        one, zero, last = constant(1, np.float32), constant(_ZERO, np.uint8), constant([-1])

        def reshaped(tensor: bytes, *shape: int) -> bytes:
            return add("Reshape", tensor, constant(list(shape)))

        by_block = reshaped(x, -1, block)
        peaks = add("ReduceMax", add("Abs", by_block), last)
        steps = add("Max", add("Div", peaks, constant(_LARGEST_CODE, np.float32)), constant(_LEAST_SCALE, np.float32))
        units = reshaped(add("Transpose", add("Div", by_block, steps)), 1, block, -1, blocks)
        own_block = constant(np.eye(blocks).reshape(blocks, 1, 1, blocks), np.float32, f"own block of {blocks}")
        columns = add("QuantizeLinear", reshaped(add("Mul", units, own_block), blocks * block, -1), one, zero)
        operands = reshaped(codes, outputs, -1), columns, one, reshaped(steps, -1), zero, zero
        sums = reshaped(add("MatMulIntegerToFloat", *operands, domain="com.microsoft"), outputs, -1, blocks)
        scaled = reshaped(add("Mul", sums, reshaped(scales, outputs, 1, blocks)), -1, blocks)
        totals = add("MatMul", scaled, constant(np.ones((blocks, 1)), np.float32, f"ones of {blocks}"))
        shape = add("Concat", add("Shape", x, end=-1), constant([outputs]), axis=0)
        product = add("Reshape", add("Transpose", reshaped(totals, outputs, -1)), shape)
        return add("Add", product, inputs[5]) if any(inputs[5:]) else product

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
