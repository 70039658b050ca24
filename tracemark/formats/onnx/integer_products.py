"""Builds the nodes that compute a layer from its 8-bit codes as they are stored, in ONNX Runtime's integer kernel.

The activations are written as a few small digits in base 128, and each digit is multiplied by the codes in a column of
its own. Scales and zero points are applied to the sums. So the work on floats grows with the number of rows, which for
a convolution are its pixels, and not with the size of the weight.

The kernel is quick only with uint8 on its left and int8 on its right, and the digits take the side that is free.
"""

import math
from collections.abc import Iterable

import numpy as np

from tracemark.formats.onnx.coded_layers import MIDDLE_CODE, CodedLayer, Step
from tracemark.formats.onnx.encoding import NodeList
from tracemark.formats.onnx.float_products import factor, finished, shaped
from tracemark.support.arrays import Array

_KERNEL = "com.microsoft.MatMulIntegerToFloat"
_LARGEST_DIGIT = 64
"""Without VNNI, x86 adds two products of a code and a digit in 16 bits. These cannot overflow."""
_BASE = 2 * _LARGEST_DIGIT
_LONGEST_SUM = 2**31 // (MIDDLE_CODE * _BASE)
_LEAST_PEAK = 1e-18
_WIDEST_SPREAD = 2**10
"""Four digits hold 27 bits, so an activation this many times below the largest keeps 17."""
_MOST_TAPS = 256
"""A convolution's pixels are found with a kernel that has the square of this many floats."""
_ALL = 2**62
_MOST_PIXELS, _MOST_ROWS, _MOST_ROWS_WITH_BLOCKS = 64, 16, 2
"""Each block has sums of its own, which makes a row cost far more."""
_MOST_SIDE_BY_SIDE = 64
"""The most columns that one row may take, before it is quicker to sort the codes by block."""


def _digit_count(layer: CodedLayer) -> int:
    """Return how many digits are as accurate as the layer is otherwise."""
    return 2 if layer.rounds_activations else 4


def most_activations(layer: CodedLayer) -> int:
    """Return the size of the largest input for which the integer product is about as quick as an expansion."""
    block, is_conv = layer.inputs // layer.blocks, layer.node.kind == "Conv"
    lacks_form = layer.blocks > 1 if is_conv else layer.groups > 1
    if lacks_form or block > _LONGEST_SUM or math.prod(layer.kernel) > _MOST_TAPS:
        return 0
    # Neither the digits nor the sums should come near the size of the weight.
    columns = min(layer.outputs // layer.groups, layer.inputs) // 2
    most = _MOST_PIXELS if layer.kernel else _MOST_ROWS if layer.blocks == 1 else _MOST_ROWS_WITH_BLOCKS
    rows = min(columns // _digit_count(layer), most)
    return rows * layer.channels * (math.prod(layer.node.integer_lists.get("strides", ())) if is_conv else 1)


class IntegerProduct:
    """Builds a layer's result in a branch, and outside it the condition for taking that branch.

    The activations are cut into *sets*, each with a step of its own. A set is a block of a row, or a whole image of a
    convolution, because its patches overlap.
    """

    def __init__(self, layer: CodedLayer, outside: NodeList, branch: NodeList) -> None:
        self._layer, self._outside, self._branch = layer, outside, branch
        self._add, self._reshape, self._floats = branch.add, branch.reshape, branch.floats
        self._input, self._is_conv = layer.node.inputs[0].encode(), layer.node.kind == "Conv"
        self._digit_count, self._block = _digit_count(layer), layer.channels // layer.groups // layer.blocks
        add, constant = outside.add, outside.constant
        size = add("Size", self._input)
        self._is_few = add("Equal", size, add("Clip", size, constant(1), constant(most_activations(layer))))
        self._sets = self._in_sets()
        self._magnitudes = add("Abs", self._sets)
        # Unlike ReduceMax, this has one form in all opsets.
        self._peaks = add("Max", add("GlobalMaxPool", self._magnitudes), outside.floats(_LEAST_PEAK))

    def _in_sets(self) -> bytes:
        """Build the input in float32 with its channels last, a set to a row. A call with many rows gets no sets."""
        layer, nodes = self._layer, self._outside
        end = nodes.add("Where", self._is_few, nodes.constant([_ALL]), nodes.constant([0]))
        x = self._input if layer.kernel else nodes.reshape(self._input, -1, 1, self._block)
        x = nodes.cast(nodes.add("Slice", x, nodes.constant([0]), end), layer.dtype, "float32")
        if layer.kernel:
            x = nodes.add("Transpose", x, perm=(0, *range(2, len(layer.kernel) + 2), 1))
            flat = nodes.add("Flatten", x) if self._is_conv else nodes.reshape(x, -1, self._block)
            x = nodes.add("Unsqueeze", flat, nodes.constant([1]))
        for step in layer.input_steps:
            parts = nodes.reshape(x, -1, step.blocks, layer.channels // layer.groups // step.blocks)
            scaled = nodes.add(step.kind, parts, nodes.reshape(factor(nodes, layer, step), -1, 1))
            x = nodes.add("Reshape", scaled, nodes.add("Shape", x), allowzero=1)
        return x

    def condition(self) -> bytes:
        """Build whether the call has few rows, and the digits would keep the accuracy of float32.

        They would not with a NaN, near either end of the range, or where an outlier leaves too few bits for most of a
        block or a pixel. The weights of an outlier may well be zero.
        """
        if self._layer.rounds_activations:
            return self._is_few
        add, floats, magnitudes = self._outside.add, self._outside.floats, self._magnitudes
        # Near the top of the range, both overflow and give a NaN.
        ratios = add(
            "Div", add("Mul", magnitudes, floats(2.0**60 * _WIDEST_SPREAD)), add("Mul", self._peaks, floats(2.0**60))
        )
        # One activation in eight makes up for the others, if it is eight times as large as it has to be.
        margins = add("Sub", add("Min", ratios, floats(8)), add("Sign", magnitudes))
        margins = self._outside.reshape(margins, -1, self._block) if self._is_conv else margins
        shortfalls = add("Min", add("ReduceSum", margins, self._outside.constant([-1])), floats(0))
        return add("And", self._is_few, add("Equal", add("ReduceSum", shortfalls, keepdims=0), floats(0)))

    def result(self) -> bytes:
        """Build what the layer's node computes."""
        layer, add = self._layer, self._add
        if self._is_conv:
            multiply = self._over_patches
        elif layer.is_by_input:
            multiply = self._codes_on_the_right
        else:
            is_narrow = layer.blocks * self._digit_count <= _MOST_SIDE_BY_SIDE
            multiply = self._side_by_side if is_narrow else self._sorted_by_block
        by_output = multiply(*self._digits())
        if layer.middle or not all(one.scales for one in layer.steps):
            by_group = self._reshape(by_output, layer.groups, layer.outputs // layer.groups, -1)
            by_output = self._reshape(add("Add", by_group, self._shifts()), layer.outputs, -1)
        return finished(self._branch, layer, self._as_images(by_output) if layer.kernel else self._as_rows(by_output))

    def _digits(self) -> tuple[bytes, bytes]:
        """Build the digits, still as floats, and what one unit of each is worth. Both are by set and then by digit."""
        count = self._digit_count
        worths = self._floats([[1 / _LARGEST_DIGIT / _BASE**place] for place in range(count)])
        steps = self._add("Mul", self._peaks, worths)
        # A digit is the number rounded at its place, less that rounded at the place before.
        differences = self._floats(np.eye(count) - _BASE * np.eye(count, k=-1), f"differences of {count}")
        return self._add("MatMul", differences, self._add("Round", self._add("Div", self._sets, steps))), steps

    def _side_by_side(self, units: bytes, steps: bytes) -> bytes:
        """Multiply in one product, in which each block of a row has columns that are zero outside it."""
        blocks, block = self._layer.blocks, self._block
        columns = self._add("Transpose", self._reshape(units, -1, block))
        if blocks > 1:
            own_block = self._floats(self._membership().T[:, None, None], f"own of {blocks} by {self._digit_count}")
            masked = self._add("Mul", self._reshape(columns, block, -1, blocks * self._digit_count), own_block)
            columns = self._reshape(masked, blocks * block, -1)
        return self._scaled(self._by_columns(self._signed(columns), steps))

    def _sorted_by_block(self, units: bytes, steps: bytes) -> bytes:
        """Multiply in a product for each block, by a copy of the codes in that order."""
        layer, add, count = self._layer, self._add, self._digit_count
        codes = add("Transpose", self._unsigned_codes(layer.outputs, layer.blocks, self._block), perm=(1, 0, 2))
        columns = self._signed(add("Transpose", self._by_block(units, self._block), perm=(0, 2, 1)))
        sums = self._codes_times(codes, columns, self._reshape(self._by_block(steps, 1), 0, 1, -1))
        totals = add("MatMul", self._reshape(sums, -1, count), self._ones(count))
        return self._scaled(add("Transpose", self._reshape(totals, layer.blocks, -1)))

    def _codes_on_the_right(self, units: bytes, steps: bytes) -> bytes:
        """Multiply in a product for each block, by codes that have a row for each input."""
        layer, add, constant, one = self._layer, self._add, self._branch.constant, self._floats(1)
        zero, codes = constant(_LARGEST_DIGIT, np.uint8), layer.codes
        rows = add("QuantizeLinear", self._by_block(units, self._block), one, zero)
        stacked = shaped(self._branch, codes, layer.blocks, self._block, layer.outputs)
        sums = add(_KERNEL, rows, stacked, one, one, zero, constant(codes.middle, codes.dtype))
        steps = self._reshape(self._by_block(steps, 1), 0, -1, 1, self._digit_count)
        results = add("MatMul", steps, self._reshape(sums, 0, -1, self._digit_count, layer.outputs))
        totals = add("ReduceSum", add("Mul", results, self._reshape(self._scales(), 0, 1, 1, -1)), constant([0]))
        return add("Transpose", self._reshape(totals, -1, layer.outputs))

    def _over_patches(self, units: bytes, steps: bytes) -> bytes:
        """Multiply by a column for each digit of each patch of a convolution."""
        layer, add = self._layer, self._add
        by_pixel = add("Transpose", self._reshape(self._signed(units), 0, 0, -1, layer.channels), perm=(0, 2, 1, 3))
        patches = self._patches(self._reshape(by_pixel, -1, self._digit_count * layer.channels))
        columns = add("Transpose", self._reshape(patches, -1, layer.channels))
        positions = add("Concat", add("Shape", self._places_in_a_row(), start=2), self._branch.constant([1]), axis=0)
        steps = add("Expand", self._reshape(steps, 0, 1, -1), positions)
        return self._scaled(self._by_columns(self._reshape(columns, *self._groups(), layer.inputs, -1), steps))

    def _by_columns(self, columns: bytes, steps: bytes) -> bytes:
        """Multiply the codes by columns that are in the order of rows, blocks and digits, and add up the digits."""
        layer, count = self._layer, self._digit_count
        codes = self._unsigned_codes(*self._groups(), layer.outputs // layer.groups, layer.inputs)
        sums = self._codes_times(codes, columns, self._reshape(steps, -1))
        membership = self._floats(self._membership(), f"sums of {layer.blocks} by {count}")
        return self._add("MatMul", self._reshape(sums, -1, layer.blocks * count), membership)

    def _scaled(self, sums: bytes) -> bytes:
        """Scale sums that are in the order of outputs, rows and blocks, and add up the blocks."""
        outputs, blocks, add = self._layer.outputs, self._layer.blocks, self._add
        if blocks == 1:
            return add("Mul", self._reshape(sums, outputs, -1), self._scales())
        scaled = add("Mul", self._reshape(sums, outputs, -1, blocks), self._reshape(self._scales(), 0, 1, -1))
        return self._reshape(add("MatMul", self._reshape(scaled, -1, blocks), self._ones(blocks)), outputs, -1)

    def _shifts(self) -> bytes:
        """Build the layer's result if every code were the middle one, by group, output and row."""
        layer, add = self._layer, self._add
        blocks = max((one.blocks for one in layer.steps), default=1)
        parts = self._reshape(self._sets, -1, layer.groups * blocks, layer.channels // layer.groups // blocks)
        totals = add("ReduceSum", parts, self._branch.constant([-1]), keepdims=0)
        if self._is_conv:
            over_taps = add("ReduceSum", self._patches(totals), self._branch.constant([0]))
            totals = self._reshape(over_taps, -1, layer.groups * blocks)
        weights = self._after(layer.middle, layer.steps)
        weights = add("Transpose", weights) if layer.is_by_input else weights
        groups = layer.groups if any(one.outputs > 1 for one in layer.steps) else 1
        by_group = self._reshape(add("Transpose", totals), layer.groups, blocks, -1)
        return add("MatMul", self._reshape(weights, groups, -1, blocks), by_group)

    def _as_rows(self, by_output: bytes) -> bytes:
        rows = self._add("Transpose", by_output)
        if self._layer.node.kind == "Gemm":
            return rows
        outer, outputs = self._add("Shape", self._input, end=-1), self._branch.constant([self._layer.outputs])
        return self._add("Reshape", rows, self._add("Concat", outer, outputs, axis=0))

    def _as_images(self, by_output: bytes) -> bytes:
        add, constant, images = self._add, self._branch.constant, self._add("Shape", self._input, end=1)

        def with_pixels_of(x: bytes, other: bytes, *first: bytes) -> bytes:
            return add("Reshape", x, add("Concat", *first, add("Shape", other, start=2), axis=0))

        apart = add("Reshape", by_output, add("Concat", constant([0]), images, constant([-1]), axis=0))
        by_image = add("Transpose", apart, perm=(1, 0, 2))
        if self._is_conv:
            return with_pixels_of(by_image, self._places(), constant([0, 0]))
        by_tap = with_pixels_of(by_image, self._input, constant([-1, math.prod(self._layer.kernel)]))
        spread = self._with_one_tap_each(by_tap)
        return with_pixels_of(spread, spread, images, constant([-1]))

    def _places(self) -> bytes:
        """Build the number of the pixel under each tap of a convolution, by image, tap and position. Padding is 0."""
        add, constant = self._add, self._branch.constant
        count = add("Div", add("Size", self._input), constant(self._layer.channels))
        numbers = add("Range", constant(1), add("Add", count, constant(1)), constant(1))
        shape = add("Concat", constant([-1, 1]), add("Shape", self._input, start=2), axis=0)
        return self._with_one_tap_each(add("Reshape", self._branch.cast(numbers, "int64", "float32"), shape))

    def _places_in_a_row(self) -> bytes:
        return self._reshape(self._places(), 0, 0, -1)

    def _with_one_tap_each(self, x: bytes) -> bytes:
        """Build a convolution like the layer's that only moves data, between one channel and one for each tap."""
        node, kernel = self._layer.node, self._layer.kernel
        weight = self._floats(np.eye(math.prod(kernel)).reshape(-1, 1, *kernel), f"taps of {kernel}")
        return self._add(node.kind, x, weight, **node.integer_lists)

    def _patches(self, pixels: bytes) -> bytes:
        """Look up a matrix that has a row for each pixel, by tap, image and position."""
        padded = self._add("Pad", pixels, self._branch.constant([1, 0, 0, 0]))
        by_tap = self._add("Transpose", self._places_in_a_row(), perm=(1, 0, 2))
        return self._add("Gather", padded, self._branch.cast(by_tap, "float32", "int64"))

    def _by_block(self, x: bytes, width: int) -> bytes:
        """Sort digits or their steps into a matrix for each block, with a row for each digit of each row."""
        blocks = self._layer.blocks
        turned = self._add("Transpose", self._reshape(x, -1, blocks, self._digit_count * width), perm=(1, 0, 2))
        return self._reshape(turned, blocks, -1, width)

    def _ones(self, count: int) -> bytes:
        """Return a column that adds up short rows, for which ReduceSum is slow."""
        return self._floats(np.ones((count, 1)), f"{count} ones")

    def _membership(self) -> Array:
        """Return the matrix that has a 1 where a digit of a row belongs to a block."""
        return np.eye(self._layer.blocks).repeat(self._digit_count, axis=0)

    def _groups(self) -> tuple[int, ...]:
        return (self._layer.groups,) if self._layer.groups > 1 else ()

    def _signed(self, units: bytes) -> bytes:
        return self._add("QuantizeLinear", units, self._floats(1), self._branch.constant(0, np.int8))

    def _unsigned_codes(self, *shape: int) -> bytes:
        codes = shaped(self._branch, self._layer.codes, *shape)
        if self._layer.codes.dtype == "uint8":
            return codes
        return self._add("Add", self._branch.cast(codes, "int8", "uint8"), self._branch.constant(MIDDLE_CODE, np.uint8))

    def _codes_times(self, codes: bytes, columns: bytes, steps: bytes) -> bytes:
        zeros = self._branch.constant(MIDDLE_CODE, np.uint8), self._branch.constant(0, np.int8)
        return self._add(_KERNEL, codes, columns, self._floats(1), steps, *zeros)

    def _scales(self) -> bytes:
        steps = [one for one in self._layer.steps if one.scales]
        is_plain = [one.kind for one in steps] == ["Mul"]
        return factor(self._branch, self._layer, steps[0]) if is_plain else self._after(1, steps)

    def _after(self, start: int, steps: Iterable[Step]) -> bytes:
        """Build what some steps make of a number, as a matrix that broadcasts to a cell for each output and block."""
        value = self._floats([[start]])
        for step in steps:
            value = self._add(step.kind, value, factor(self._branch, self._layer, step))
        return value
