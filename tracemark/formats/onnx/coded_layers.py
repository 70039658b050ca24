"""Finds the layers of an ONNX graph whose weights are computed from stored 8-bit codes, and says how.

A weight is followed back from its layer through casts, reshapes and arithmetic, which covers the forms of each
precision, quantiser and target. The codes are seen as a matrix with a row for each index of their first axis.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracemark.formats.onnx import schema
from tracemark.formats.onnx.graph import Node, OnnxGraph

MIDDLE_CODE = 128
"""The uint8 code that lies where 0 does in int8."""

_SCALING, _SHIFTING = ("Mul", "Div"), ("Add", "Sub")
_EXPANDING = ("Cast", "Reshape", "Transpose", "DequantizeLinear", *_SCALING, *_SHIFTING)
_LONGEST_EXPANSION = 24
_FLOATS = ("float32", "float16", "bfloat16")
_ROUNDS_ACTIVATIONS = 4
"""The `accuracy_level` at which a `MatMulNBits` rounds its activations to 8 bits."""


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def middle(self) -> int:
        """The middle of the range, for codes."""
        return MIDDLE_CODE if self.dtype == "uint8" else 0


@dataclass(frozen=True, slots=True)
class Step:
    """Arithmetic on a weight, by a tensor that has one number for each cell of a grid over the matrix."""

    kind: str
    operand: Tensor
    outputs: int
    """The number of parts into which the grid cuts the layer's outputs."""
    blocks: int
    """The same for its inputs."""

    @property
    def scales(self) -> bool:
        return self.kind in _SCALING


@dataclass(frozen=True, slots=True)
class CodedLayer:
    """A linear layer or a convolution. Its weight is its codes after each of the `steps`."""

    node: Node
    dtype: str
    codes: Tensor
    outputs: int
    """A transposed convolution has an output for each channel at each tap, which is a position in its kernel."""
    inputs: int
    """The number of products in each output."""
    is_by_input: bool
    """Whether the matrix has a row for each input, and not for each output."""
    steps: tuple[Step, ...]
    offset: int = 0
    """What is added, before the steps, to codes that are counted from the middle of their range."""
    input_steps: tuple[Step, ...] = ()
    """Scales along the inputs, which can be applied to the activations instead."""
    kernel: tuple[int, ...] = ()
    bias: tuple[str, ...] = ()
    expansion: tuple[Node, ...] = ()
    """The nodes that compute the weight in floats, in order."""

    def as_stored(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Put two sizes in the order of the matrix's axes."""
        return (inputs, outputs) if self.is_by_input else (outputs, inputs)

    @property
    def rounds_activations(self) -> bool:
        return self.node.kind == "MatMulNBits"

    @property
    def is_symmetric(self) -> bool:
        return not self.offset and all(one.scales for one in self.steps)

    @property
    def is_only_scaled(self) -> bool:
        """Whether the weight is symmetric, with one scale for each output or block."""
        steps = [(one.kind, one.outputs) for one in (*self.steps, *self.input_steps)]
        return self.is_symmetric and steps == [("Mul", self.outputs)]

    @property
    def groups(self) -> int:
        return self.node.integers.get("group", 1)

    @property
    def channels(self) -> int:
        """The number of activations in a row, or in a pixel."""
        return self.inputs // math.prod(self.kernel) * self.groups if self.node.kind == "Conv" else self.inputs

    @property
    def blocks(self) -> int:
        """The number of parts along the inputs that have their own scale or zero point."""
        return max((one.blocks for one in self.steps), default=1)


def coded_layers(graph: OnnxGraph, stored: Collection[str]) -> Iterator[CodedLayer]:
    """Yield the layers whose codes are one of the `stored` weights."""
    for node in graph.nodes:
        if node.kind in ("MatMulNBits", "MatMul", "FusedMatMul", "Gemm", "Conv", "ConvTranspose"):
            path = _path_to(graph, node.inputs[1])
            source = path[0].inputs[0] if path else node.inputs[1]
            if source in stored and (codes := _tensor(graph, source)) and codes.dtype in ("int8", "uint8"):
                match = _blockwise_layer if node.kind == "MatMulNBits" else _spelled_out_layer
                if layer := match(graph, node, codes, path):
                    yield layer


def _path_to(graph: OnnxGraph, tensor: str) -> list[Node]:
    """Return the nodes that may expand codes into the tensor, each of which is the first operand of the next."""
    path: list[Node] = []
    while (writer := graph.producers.get(tensor)) and writer.kind in _EXPANDING and len(path) < _LONGEST_EXPANSION:
        path.insert(0, writer)
        tensor = writer.inputs[0]
    return path


def _tensor(graph: OnnxGraph, name: str) -> Tensor | None:
    """Return a tensor whose shape is fixed and not empty. Not every cast and reshape has its type stored."""
    path, source = _path_to(graph, name), name
    later: list[Node] = []
    while source not in graph.types and path and path[-1].kind in ("Cast", "Reshape"):
        later.insert(0, path.pop())
        source = later[0].inputs[0]
    if not (info := graph.types.get(source)):
        return None
    shape = tuple(size for size in info.shape if isinstance(size, int) and size)
    tensor = Tensor(source, schema.DTYPES.get(info.element_type, ""), shape) if shape == info.shape else None
    for node in later:
        tensor = tensor and _after(graph, node, tensor)
    return tensor


def _after(graph: OnnxGraph, node: Node, x: Tensor) -> Tensor | None:
    """Return the result of a cast or a reshape."""
    if node.kind == "Cast":
        return Tensor(node.outputs[0], _cast_dtype(node), x.shape)
    sizes, count = graph.values(node.inputs[1]), math.prod(x.shape)
    shape = tuple(count // (abs(math.prod(sizes)) or 1) if size == -1 else size for size in sizes)
    return Tensor(node.outputs[0], x.dtype, shape) if math.prod(shape) == count else None


def _blockwise_layer(graph: OnnxGraph, node: Node, codes: Tensor, path: list[Node]) -> CodedLayer | None:
    """Match an 8-bit `MatMulNBits` with no zero points."""
    form, scales, bias = node.integers, _tensor(graph, node.inputs[2]), node.inputs[3:]
    if (form.get("bits"), form.get("accuracy_level")) != (8, _ROUNDS_ACTIVATIONS) or not scales:
        return None
    outputs, inputs, block = form["N"], form["K"], form["block_size"]
    # Operands that are left out are not listed, so only its type tells a bias from zero points.
    is_plain = all(_tensor(graph, one) == (one, scales.dtype, (outputs,)) for one in bias)
    if not is_plain or inputs % block or any(one.kind != "Reshape" for one in path):
        return None
    steps = (Step("Mul", scales, outputs, inputs // block),)
    return CodedLayer(node, scales.dtype, codes, outputs, inputs, False, steps, bias=bias)


class _Arithmetic(NamedTuple):
    kind: str
    operand: Tensor
    view: tuple[int, ...]
    """The shape that the weight has at that point."""
    spread: tuple[int, ...]
    """The shape in which the operand is broadcast to it."""


def _spelled_out_layer(graph: OnnxGraph, node: Node, codes: Tensor, path: list[Node]) -> CodedLayer | None:
    """Match a layer that reads its weight in floats."""
    is_conv, is_turned = node.kind.startswith("Conv"), bool(path) and path[-1].kind == "Transpose"
    followed = _follow(graph, codes, path[:-1] if is_turned else path)
    # A scale of the product, or an automatic padding, is neither an integer nor a list.
    if not followed or node.attribute_count != len(node.integers) + len(node.integer_lists):
        return None
    weight, arithmetic = followed
    flags = {name for name, value in node.integers.items() if value}
    if weight.dtype not in _FLOATS or (len(weight.shape) > 2) != is_conv or flags - {"transB", "group"}:
        return None
    roundings = {one.operand.dtype for one in arithmetic if one.kind in _SCALING}
    roundings.update(_cast_dtype(one) for one in path if one.kind == "Cast")
    if not all(_rounds_result_to(graph, node, dtype) for dtype in roundings - {"float32", weight.dtype}):
        return None
    if len(weight.shape) < 2 or (is_turned and (is_conv or path[-1].integer_lists.get("perm") == (0, 1))):
        return None
    is_by_input = node.kind == "ConvTranspose" if is_conv else is_turned == ("transB" in flags)
    order, matrix = -1 if is_by_input else 1, (weight.shape[0], math.prod(weight.shape[1:]))
    offset, steps = codes.middle, []
    if arithmetic and arithmetic[0].kind == "Sub" and set(graph.values(arithmetic[0].operand.name)) == {offset}:
        offset, arithmetic = 0, arithmetic[1:]
    for one in arithmetic:
        if not (grid := _grid(one, matrix[0])):
            return None
        steps.append(Step(one.kind, one.operand, *grid[::order]))
    outputs, inputs = matrix[::order]
    layer = CodedLayer(node, weight.dtype, codes, outputs, inputs, is_by_input, tuple(steps), offset)
    return _with_input_steps(replace(layer, kernel=weight.shape[2:], bias=node.inputs[2:], expansion=tuple(path)))


def _rounds_result_to(graph: OnnxGraph, node: Node, dtype: str) -> bool:
    """Return whether a layer's result is cast to the dtype, beside which the rounding of its weight may be dropped."""
    readers = graph.readers(*node.outputs)
    return bool(readers) and all(one.kind == "Cast" and _cast_dtype(one) == dtype for one in readers)


def _cast_dtype(cast: Node) -> str:
    return schema.DTYPES.get(cast.integers["to"], "")


def _follow(graph: OnnxGraph, codes: Tensor, path: list[Node]) -> tuple[Tensor, list[_Arithmetic]] | None:
    """Return what the nodes make of the codes, and their arithmetic, unless one does something else."""
    weight, arithmetic = codes, list[_Arithmetic]()
    for node in path:
        if node.kind in ("Cast", "Reshape"):
            result = _after(graph, node, weight)
            if not result or result.dtype not in (*_FLOATS, weight.dtype):
                return None
            weight = result
            continue
        operands = [tensor for name in node.inputs[1:] if (tensor := _tensor(graph, name))]
        if not operands or len(operands) < len(node.inputs) - 1:
            return None
        if node.kind == "DequantizeLinear" and (found := _dequantizing(node, weight.shape, operands)):
            weight, arithmetic = weight._replace(dtype=operands[0].dtype), [*arithmetic, *found]
        elif weight.dtype in _FLOATS and (missing := len(weight.shape) - len(operands[0].shape)) >= 0:
            arithmetic.append(_Arithmetic(node.kind, operands[0], weight.shape, (1,) * missing + operands[0].shape))
        else:
            return None
    return weight, arithmetic


def _dequantizing(node: Node, view: tuple[int, ...], operands: list[Tensor]) -> list[_Arithmetic]:
    """Return what a `DequantizeLinear` does, or nothing for one whose last block is short."""
    scales, axis, block = operands[0], node.integers.get("axis", 1), node.integers.get("block_size", 0)
    if axis >= len(view) or "output_dtype" in node.integers:
        return []
    if block:
        spread = (*scales.shape[: axis + 1], 1, *scales.shape[axis + 1 :])
        view, rest = (*view[:axis], view[axis] // block, block, *view[axis + 1 :]), view[axis] % block
        if rest:
            return []
    else:
        spread = tuple(math.prod(scales.shape) if other == axis else 1 for other in range(len(view)))
    return [_Arithmetic(kind, one, view, spread) for kind, one in zip(("Mul", "Sub"), operands, strict=False)][::-1]


def _grid(arithmetic: _Arithmetic, rows: int) -> tuple[int, int] | None:
    """Return into how many equal parts an operand cuts the rows and the columns, if it repeats in no other way."""
    view, spread = arithmetic.view, arithmetic.spread
    if view[0] > rows and not view[0] % rows:  # Each block is a row.
        parts = rows, view[0] // rows
        view, spread = (*parts, *view[1:]), (*(parts if spread[0] > 1 else (1, 1)), *spread[1:])
    cut = next((axis for axis in range(len(view)) if math.prod(view[:axis]) == rows), None)
    if cut is None:
        return None
    for side in (slice(cut), slice(cut, None)):
        varying = max((axis + 1 for axis, size in enumerate(spread[side]) if size > 1), default=0)
        if spread[side][:varying] != view[side][:varying]:
            return None
    return math.prod(spread[:cut]), math.prod(spread[cut:])


def _with_input_steps(layer: CodedLayer) -> CodedLayer | None:
    """Set apart the scales along the inputs that no shift follows. The other steps must share one coarse grid."""
    last_shift = max((place for place, one in enumerate(layer.steps) if not one.scales), default=-1)
    moved = tuple(one for one in layer.steps[last_shift + 1 :] if one.outputs == 1 < one.blocks)
    kept = tuple(one for one in layer.steps if not any(one is other for other in moved))
    splits_pixels = any(layer.channels // layer.groups % one.blocks for one in layer.steps)
    has_one_each = any(one.blocks == layer.inputs for one in kept) and any(one.outputs > 1 for one in kept)
    if splits_pixels or has_one_each or len({one.blocks for one in kept} - {1}) > 1:
        return None
    return replace(layer, steps=kept, input_steps=moved)
