"""Builds the nodes that compute a layer from its 8-bit codes by expanding them to float32, a piece at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tracemark.formats.onnx.coded_layers import CodedLayer, Step, Tensor
from tracemark.formats.onnx.encoding import NodeList

_LARGEST_PIECE = 2**22
"""The most codes that are expanded or copied at once. A whole weight can outweigh the rest of its model."""


def float_product(nodes: NodeList, layer: CodedLayer) -> bytes:
    """Build what the layer's node computes."""
    node = layer.node
    x, *bias = (nodes.cast(name.encode(), layer.dtype, "float32") for name in (node.inputs[0], *layer.bias))

    def product(piece: CodedLayer, *bias: bytes) -> bytes:
        weight = _weight(nodes, piece)
        if not layer.kernel:
            # ONNX Runtime crashes as it fuses a transpose and a cast into a MatMul, but leaves a Gemm alone.
            return nodes.add("Gemm", nodes.reshape(x, -1, layer.inputs), weight, transB=int(not layer.is_by_input))
        weight = nodes.reshape(weight, 0, -1, *layer.kernel)
        return nodes.add(node.kind, x, weight, *bias, group=layer.groups, **node.integer_lists)

    if layer.kernel and not _is_cut(layer):
        return nodes.cast(product(layer, *bias), "float32", layer.dtype)
    return finished(nodes, layer, in_pieces(nodes, layer, product))


def _is_cut(layer: CodedLayer) -> bool:
    return layer.outputs * layer.inputs > _LARGEST_PIECE and layer.groups == 1 and layer.node.kind != "ConvTranspose"


def in_pieces(nodes: NodeList, layer: CodedLayer, product: Callable[[CodedLayer], bytes]) -> bytes:
    """Build a large layer's product from those of smaller layers, each of which has some of its outputs."""
    if not _is_cut(layer):
        return product(layer)
    width, products, zero = max(_LARGEST_PIECE // layer.inputs, 1), list[bytes](), nodes.constant(0)
    for start in range(0, layer.outputs, width):
        after = zero_after(nodes, products[-1], "float32") if products else zero
        products.append(product(_piece(nodes, layer, range(start, min(start + width, layer.outputs)), after)))
    return nodes.add("Concat", *products, axis=1)


def _piece(nodes: NodeList, layer: CodedLayer, outputs: range, zero: bytes) -> CodedLayer:
    """Return the layer that has only these outputs. Its codes are not copied until `zero` is known."""
    start, count = nodes.add("Add", nodes.constant([outputs.start]), zero), len(outputs)
    bounds = start, nodes.constant([outputs.stop]), nodes.constant([int(layer.is_by_input)])

    def cut(matrix: bytes, dtype: str, width: int) -> Tensor:
        return Tensor(nodes.add("Slice", matrix, *bounds).decode(), dtype, layer.as_stored(count, width))

    def cut_step(step: Step) -> Step:
        return replace(step, operand=cut(factor(nodes, layer, step), "float32", step.blocks), outputs=count)

    steps = (cut_step(one) if one.outputs > 1 else one for one in layer.steps)
    codes = shaped(nodes, layer.codes, *layer.as_stored(layer.outputs, layer.inputs))
    return replace(layer, codes=cut(codes, layer.codes.dtype, layer.inputs), outputs=count, steps=tuple(steps))


def zero_after(nodes: NodeList, x: bytes, dtype: str) -> bytes:
    """Build a 0 that waits for a tensor. ONNX Runtime might otherwise expand every weight before it uses the first."""
    nothing = nodes.add("Slice", x, nodes.constant([0]), nodes.constant([0]))
    return nodes.add("ReduceSum", nodes.cast(nothing, dtype, "int64"), keepdims=0)


def _weight(nodes: NodeList, layer: CodedLayer) -> bytes:
    """Build the weight as a matrix that lies as the codes do."""
    codes, outputs = layer.codes, layer.outputs
    if layer.is_only_scaled and not layer.is_by_input:
        # This takes one pass, and is quickest with a row for each scale.
        rows, scales = outputs * layer.blocks, nodes.reshape(factor(nodes, layer, *layer.steps), -1)
        zeros = nodes.add("Expand", nodes.constant(codes.middle, codes.dtype), nodes.constant([rows]))
        weight = nodes.add("DequantizeLinear", shaped(nodes, codes, rows, -1), scales, zeros, axis=0)
        return nodes.reshape(weight, outputs, -1)
    weight = nodes.cast(shaped(nodes, codes, *layer.as_stored(outputs, layer.inputs)), codes.dtype, "float32")
    if codes.middle and not layer.offset:
        weight = nodes.add("Sub", weight, nodes.floats(codes.middle))
    for step in (*layer.steps, *layer.input_steps):
        cells = factor(nodes, layer, step)
        if step.blocks > 1:
            shape, within = ((step.blocks, -1, outputs), 1) if layer.is_by_input else ((outputs, step.blocks, -1), 2)
            weight, cells = nodes.reshape(weight, *shape), nodes.add("Unsqueeze", cells, nodes.constant([within]))
        weight = nodes.reshape(nodes.add(step.kind, weight, cells), *layer.as_stored(outputs, -1))
    return weight


def factor(nodes: NodeList, layer: CodedLayer, step: Step) -> bytes:
    """Build a step's operand in float32, as a matrix that lies as the codes do and has one output or all."""
    cells = shaped(nodes, step.operand, *layer.as_stored(step.outputs, step.blocks))
    if step.outputs not in (1, layer.outputs):
        parts = np.arange(layer.outputs) * step.outputs // layer.outputs
        indices = nodes.constant(parts, label=f"{layer.outputs} in {step.outputs}")
        cells = nodes.add("Gather", cells, indices, axis=int(layer.is_by_input))
    return nodes.cast(cells, step.operand.dtype, "float32")


def finished(nodes: NodeList, layer: CodedLayer, product: bytes) -> bytes:
    """Give a product in float32 the layer's bias, dtype and shape. That of a linear layer comes as a matrix."""
    if not layer.kernel and layer.node.kind != "Gemm":
        outer = nodes.add("Shape", layer.node.inputs[0].encode(), end=-1)
        shape = nodes.add("Concat", outer, nodes.constant([layer.outputs]), axis=0)
        product = nodes.add("Reshape", product, shape, allowzero=1)
    for name in layer.bias:
        bias = nodes.cast(name.encode(), layer.dtype, "float32")
        by_channel = nodes.reshape(bias, -1, *(1,) * len(layer.kernel)) if layer.kernel else bias
        product = nodes.add("Add", product, by_channel)
    return nodes.cast(product, "float32", layer.dtype)


def shaped(nodes: NodeList, tensor: Tensor, *shape: int) -> bytes:
    return tensor.name.encode() if tensor.shape == shape else nodes.reshape(tensor.name.encode(), *shape)
