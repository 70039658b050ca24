"""Builds the nodes that compute a layer from its 8-bit codes by expanding them to float32, a piece at a time."""

import numpy as np

from tracemark.formats.onnx.coded_layers import CodedLayer, Step, Tensor
from tracemark.formats.onnx.encoding import NodeList

_LARGEST_PIECE = 2**22
"""The most codes of a linear layer that are expanded at once. A whole one can outweigh the rest of its model."""


def float_product(nodes: NodeList, layer: CodedLayer) -> bytes:
    """Build what the layer's node computes."""
    node = layer.node
    x, *bias = (nodes.cast(name.encode(), layer.dtype, "float32") for name in (node.inputs[0], *layer.bias))
    if layer.kernel:
        weight = nodes.reshape(_weight(nodes, layer, range(layer.outputs)), 0, -1, *layer.kernel)
        result = nodes.add(node.kind, x, weight, *bias, group=layer.groups, **node.integer_lists)
        return nodes.cast(result, "float32", layer.dtype)
    width, products = max(_LARGEST_PIECE // layer.inputs, 1), []
    for start in range(0, layer.outputs, width):
        weight = _weight(nodes, layer, range(start, min(start + width, layer.outputs)))
        products.append(nodes.add("com.microsoft.FusedMatMul", x, weight, transB=int(not layer.is_by_input)))
    return finished(nodes, layer, nodes.add("Concat", *products, axis=-1) if products[1:] else products[0])


def _weight(nodes: NodeList, layer: CodedLayer, outputs: range) -> bytes:
    """Build the weights of some outputs, as a matrix that lies as the codes do."""
    axis, count = int(layer.is_by_input), len(outputs)

    def piece(matrix: bytes) -> bytes:
        bounds = (nodes.constant([one]) for one in (outputs.start, outputs.stop, axis))
        return nodes.add("Slice", matrix, *bounds) if count < layer.outputs else matrix

    codes = piece(shaped(nodes, layer.codes, *layer.as_stored(layer.outputs, layer.inputs)))
    if layer.is_only_scaled and not layer.is_by_input:
        # This takes one pass, and is quickest with a row for each scale.
        rows, scales = count * layer.blocks, nodes.reshape(piece(factor(nodes, layer, *layer.steps)), -1)
        zeros = nodes.add("Expand", nodes.constant(layer.codes.middle, layer.codes.dtype), nodes.constant([rows]))
        return nodes.reshape(
            nodes.add("DequantizeLinear", nodes.reshape(codes, rows, -1), scales, zeros, axis=0), count, -1
        )
    weight = nodes.cast(codes, layer.codes.dtype, "float32")
    if layer.middle != layer.codes.middle:
        weight = nodes.add("Sub", weight, nodes.floats(layer.codes.middle))
    for step in (*layer.steps, *layer.input_steps):
        cells = piece(factor(nodes, layer, step)) if step.outputs > 1 else factor(nodes, layer, step)
        if step.blocks > 1:
            weight = nodes.reshape(weight, *((step.blocks, -1, count) if axis else (count, step.blocks, -1)))
            cells = nodes.add("Unsqueeze", cells, nodes.constant([2 - axis]))
        weight = nodes.reshape(nodes.add(step.kind, weight, cells), *layer.as_stored(count, -1))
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
    """Add the layer's bias to a product in float32, and give that the layer's dtype."""
    for name in layer.bias:
        bias = nodes.cast(name.encode(), layer.dtype, "float32")
        product = nodes.add(
            "Add", product, nodes.reshape(bias, -1, *(1,) * len(layer.kernel)) if layer.kernel else bias
        )
    return nodes.cast(product, "float32", layer.dtype)


def shaped(nodes: NodeList, tensor: Tensor, *shape: int) -> bytes:
    return tensor.name.encode() if tensor.shape == shape else nodes.reshape(tensor.name.encode(), *shape)
