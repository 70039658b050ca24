"""Builds the nodes that compute a layer from its 8-bit codes as they are stored, in ONNX Runtime's integer kernel.

The activations are written as a few small digits in base 128, and each digit is multiplied by the codes in a column of
its own. Scales and zero points are applied to the sums. So the work on floats grows with the number of rows, which for
a convolution are its pixels, and not with the size of the weight.

The kernel is quick only with uint8 on its left and int8 on its right, and the digits take the side that is free.
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from tracemark.formats.onnx.coded_layers import MIDDLE_CODE, CodedLayer, Step
from tracemark.formats.onnx.encoding import NodeList
from tracemark.formats.onnx.float_products import factor, finished, in_pieces, shaped
from tracemark.support.arrays import Array

_KERNEL = "com.microsoft.MatMulIntegerToFloat"
_LARGEST_DIGIT = 64
"""Without VNNI, x86 adds two products of a code and a digit in 16 bits. These cannot overflow."""
_BASE = 2 * _LARGEST_DIGIT
_LONGEST_SUM = 2**31 // (MIDDLE_CODE * _BASE)
_LEAST, _WIDEST_SPREAD = 1e-24, 2**27
"""Six digits hold 41 bits, so even the smallest activation keeps 14. A long sum in float32 may lose as much."""
_CODES_A_SUM = 8
"""Each digit has a sum for each block. With fewer codes than this to a sum, an expansion takes half the time."""
_MOST_TAPS = 256
"""A convolution's pixels are found with a kernel that has the square of this many floats."""
_END = 2**62
_MOST_ROWS = 16
_MOST_SIDE_BY_SIDE = 64
"""The most columns that one row may take, before it is quicker to sort the codes by block."""


def _digit_count(layer: CodedLayer) -> int:
    """Return how many digits are as accurate as the layer is otherwise."""
    return 2 if layer.rounds_activations else 6


def most_activations(layer: CodedLayer) -> int:
    """Return the size of the largest input for which the integer product is about as quick as an expansion."""
    block, is_conv = layer.inputs // layer.blocks, layer.node.kind == "Conv"
    lacks_form = layer.blocks > 1 if is_conv else layer.groups > 1
    shifts_late = any(one.scales and not later.scales for one, later in pairwise(layer.steps))
    fits_block = _CODES_A_SUM * _digit_count(layer) <= block <= _LONGEST_SUM
    if lacks_form or shifts_late or not fits_block or math.prod(layer.kernel) > _MOST_TAPS:
        return 0
    # Each block has sums of its own, which makes a row cost far more.
    most = _MOST_ROWS if layer.blocks == 1 else 2 if layer.rounds_activations else 1
    # Neither the digits nor the sums should come near the size of the weight.
    rows = min(most, min(layer.outputs // layer.groups, layer.inputs) // 2 // _digit_count(layer))
    return rows * layer.channels * (math.prod(layer.node.integer_lists.get("strides", ())) if is_conv else 1)


class Activations:
    """A layer's input in float32, cut into *sets* that each get a scale of their own, and whether digits suit it.

    A set is a block of a row, or a whole image of a convolution, because its patches overlap.
    """

    def __init__(self, nodes: NodeList, layer: CodedLayer) -> None:
        self._nodes, self._layer, add = nodes, layer, nodes.add
        size = add("Size", layer.node.inputs[0].encode())
        self._is_few = add("Equal", size, add("Clip", size, nodes.constant(1), nodes.constant(most_activations(layer))))
        self.sets = self._in_sets()
        self._magnitudes = add("Abs", self.sets)
        # Unlike ReduceMax, this has one form in all opsets.
        self.peaks = add("Max", add("GlobalMaxPool", self._magnitudes), nodes.floats(_LEAST))

    def _in_sets(self) -> bytes:
        """Build the sets, one to a row and with the channels last. A call with many rows gets no sets."""
        layer, nodes = self._layer, self._nodes
        x, block = layer.node.inputs[0].encode(), layer.channels // layer.blocks
        end = nodes.add("Where", self._is_few, nodes.constant([_END]), nodes.constant([0]))
        x = x if layer.kernel else nodes.reshape(x, -1, 1, block)
        x = nodes.cast(nodes.add("Slice", x, nodes.constant([0]), end), layer.dtype, "float32")
        if layer.kernel:
            x = nodes.add("Transpose", x, perm=(0, *range(2, len(layer.kernel) + 2), 1))
            flat = nodes.add("Flatten", x) if layer.node.kind == "Conv" else nodes.reshape(x, -1, block)
            x = nodes.add("Unsqueeze", flat, nodes.constant([1]))
        for step in layer.input_steps:
            parts = nodes.reshape(x, -1, step.blocks, layer.channels // layer.groups // step.blocks)
            scaled = nodes.add(step.kind, parts, nodes.reshape(factor(nodes, layer, step), -1, 1))
            x = nodes.add("Reshape", scaled, nodes.add("Shape", x), allowzero=1)
        return x

    def suit_digits(self) -> bytes:
        """Build whether the call has few rows, and the digits hold each of its activations.

        They do not hold a NaN, one near either end of the range, or one that is tiny beside the largest of its set.
        Such a one can decide a result, since the weights of the larger ones may be zero.
        """
        add, floats = self._nodes.add, self._nodes.floats
        # With this factor, both sides overflow well before a sum could, and their ratio is a NaN.
        huge = 2.0**87
        least = add("Max", add("Mul", self.peaks, floats(huge / _WIDEST_SPREAD)), floats(huge * _LEAST))
        ratios = add("Div", add("Mul", self._magnitudes, floats(huge)), least)
        shortfalls = add("Sub", add("Min", ratios, floats(1)), add("Sign", self._magnitudes))
        return add("And", self._is_few, add("Equal", add("ReduceSum", shortfalls, keepdims=0), floats(0)))


def integer_product(nodes: NodeList, layer: CodedLayer, x: Activations) -> bytes:
    """Build what the layer's node computes. Codes that the kernel cannot read as they lie are copied in pieces."""

    def product(piece: CodedLayer) -> bytes:
        return _Product(nodes, piece, x).result()

    is_read_as_stored = layer.is_by_input or (layer.codes.dtype == "uint8" and not _is_sorted(layer))
    return finished(nodes, layer, product(layer) if is_read_as_stored else in_pieces(nodes, layer, product))


def _is_sorted(layer: CodedLayer) -> bool:
    return layer.blocks > 1 and (not layer.is_symmetric or layer.blocks * _digit_count(layer) > _MOST_SIDE_BY_SIDE)


class _Product:
    """Builds one layer's product, without its bias. Each way to multiply gives a matrix with a row for each output."""

    def __init__(self, nodes: NodeList, layer: CodedLayer, x: Activations) -> None:
        self._nodes, self._layer, self._x = nodes, layer, x
        self._add, self._reshape, self._floats = nodes.add, nodes.reshape, nodes.floats
        self._input, self._is_conv = layer.node.inputs[0].encode(), layer.node.kind == "Conv"
        self._digit_count, self._block = _digit_count(layer), layer.inputs // layer.blocks

    def result(self) -> bytes:
        if self._is_conv:
            multiply = self._over_patches
        elif self._layer.is_by_input:
            multiply = self._codes_on_the_right
        else:
            multiply = self._sorted_by_block if _is_sorted(self._layer) else self._side_by_side
        by_output = multiply(*self._digits())
        return self._as_images(by_output) if self._layer.kernel else self._add("Transpose", by_output)

    def _digits(self) -> tuple[bytes, bytes]:
        """Build the digits, still as floats, and what one unit of each is worth. Both are by set and then by digit."""
        count = self._digit_count
        worths = self._floats([[1 / _LARGEST_DIGIT / _BASE**place] for place in range(count)])
        steps = self._add("Mul", self._x.peaks, worths)
        # A digit is the number rounded at its place, less that rounded at the place before.
        differences = self._floats(np.eye(count) - _BASE * np.eye(count, k=-1), f"differences of {count}")
        return self._add("MatMul", differences, self._add("Round", self._add("Div", self._x.sets, steps))), steps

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
        steps = self._reshape(self._by_block(steps, 1), 0, 1, -1)
        sums = self._codes_times(codes, columns, steps, lambda cells: self._reshape(add("Transpose", cells), 0, -1, 1))
        totals = add("MatMul", self._reshape(sums, -1, count), self._ones(count))
        return self._scaled(add("Transpose", self._reshape(totals, layer.blocks, -1)))

    def _codes_on_the_right(self, units: bytes, steps: bytes) -> bytes:
        """Multiply in a product for each block, by codes that have a row for each input."""
        layer, add, constant, one = self._layer, self._add, self._nodes.constant, self._floats(1)
        zero, codes = constant(_LARGEST_DIGIT, np.uint8), layer.codes
        units = self._by_block(units, self._block)
        stacked = shaped(self._nodes, codes, layer.blocks, self._block, layer.outputs)
        factors, zeros = (add("QuantizeLinear", units, one, zero), stacked), (zero, constant(codes.middle, codes.dtype))
        if layer.is_symmetric:
            sums = add(_KERNEL, *factors, one, one, *zeros)
        else:
            offsets, totals = self._reshape(self._offsets(), 0, 1, -1), add("ReduceSum", units, constant([-1]))
            sums = self._shifted(add("MatMulInteger", *factors, *zeros), offsets, totals)
        steps = self._reshape(self._by_block(steps, 1), 0, -1, 1, self._digit_count)
        results = add("MatMul", steps, self._reshape(sums, 0, -1, self._digit_count, layer.outputs))
        totals = add("ReduceSum", add("Mul", results, self._reshape(self._scales(), 0, 1, 1, -1)), constant([0]))
        return add("Transpose", self._reshape(totals, -1, layer.outputs))

    def _over_patches(self, units: bytes, steps: bytes) -> bytes:
        """Multiply by a column for each digit of each patch of a convolution."""
        layer, add = self._layer, self._add
        by_pixel = add("Transpose", self._reshape(self._signed(units), 0, 0, -1, layer.channels), perm=(0, 2, 1, 3))
        pixels = self._reshape(by_pixel, -1, self._digit_count * layer.channels)
        places = self._reshape(self._places(), 0, 0, -1)
        padded = add("Pad", pixels, self._nodes.constant([1, 0, 0, 0]))
        patches = add("Gather", padded, self._nodes.cast(add("Transpose", places, perm=(1, 0, 2)), "float32", "int64"))
        columns = add("Transpose", self._reshape(patches, -1, layer.channels))
        positions = add("Concat", add("Shape", places, start=2), self._nodes.constant([1]), axis=0)
        steps = add("Expand", self._reshape(steps, 0, 1, -1), positions)
        return self._scaled(self._by_columns(self._reshape(columns, *self._groups(), layer.inputs, -1), steps))

    def _by_columns(self, columns: bytes, steps: bytes) -> bytes:
        """Multiply the codes by columns that are in the order of rows, blocks and digits, and add up the digits."""
        layer, count = self._layer, self._digit_count
        codes = self._unsigned_codes(*self._groups(), layer.outputs // layer.groups, layer.inputs)
        groups = layer.groups if any(one.outputs > 1 and not one.scales for one in layer.steps) else 1
        sums = self._codes_times(
            codes, columns, self._reshape(steps, -1), lambda cells: self._reshape(cells, groups, -1, 1)
        )
        membership = self._floats(self._membership(), f"sums of {layer.blocks} by {count}")
        return self._add("MatMul", self._reshape(sums, -1, layer.blocks * count), membership)

    def _scaled(self, sums: bytes) -> bytes:
        """Scale sums that are in the order of outputs, rows and blocks, and add up the blocks."""
        outputs, blocks, add = self._layer.outputs, self._layer.blocks, self._add
        if blocks == 1:
            return add("Mul", self._reshape(sums, outputs, -1), self._scales())
        scaled = add("Mul", self._reshape(sums, outputs, -1, blocks), self._reshape(self._scales(), 0, 1, -1))
        return self._reshape(add("MatMul", self._reshape(scaled, -1, blocks), self._ones(blocks)), outputs, -1)

    def _codes_times(self, codes: bytes, columns: bytes, steps: bytes, as_codes: Callable[[bytes], bytes]) -> bytes:
        """Multiply by columns of digits, and by their steps. `as_codes` lays a grid of offsets out beside the codes."""
        add, constant = self._add, self._nodes.constant
        zeros = constant(MIDDLE_CODE, np.uint8), constant(0, np.int8)
        if self._layer.is_symmetric:
            return add(_KERNEL, codes, columns, self._floats(1), steps, *zeros)
        totals = add("ReduceSum", self._nodes.cast(columns, "int8", "float32"), constant([-2]))
        sums = self._shifted(add("MatMulInteger", codes, columns, *zeros), as_codes(self._offsets()), totals)
        return add("Mul", sums, steps)

    def _shifted(self, sums: bytes, offsets: bytes, totals: bytes) -> bytes:
        """Add what the zero points contribute to integer sums. The two may cancel, so this must not round."""
        cast = self._nodes.cast
        shifts = self._add("Mul", *(cast(one, "float32", "float64") for one in (offsets, totals)))
        return cast(self._add("Add", cast(sums, "int32", "float64"), shifts), "float64", "float32")

    def _as_images(self, by_output: bytes) -> bytes:
        add, constant, images = self._add, self._nodes.constant, self._add("Shape", self._input, end=1)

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
        add, constant = self._add, self._nodes.constant
        count = add("Div", add("Size", self._input), constant(self._layer.channels))
        numbers = add("Range", constant(1), add("Add", count, constant(1)), constant(1))
        shape = add("Concat", constant([-1, 1]), add("Shape", self._input, start=2), axis=0)
        return self._with_one_tap_each(add("Reshape", self._nodes.cast(numbers, "int64", "float32"), shape))

    def _with_one_tap_each(self, x: bytes) -> bytes:
        """Build a convolution like the layer's that only moves data, between one channel and one for each tap."""
        node, kernel = self._layer.node, self._layer.kernel
        weight = self._floats(np.eye(math.prod(kernel)).reshape(-1, 1, *kernel), f"taps of {kernel}")
        return self._add(node.kind, x, weight, **node.integer_lists)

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
        return self._add("QuantizeLinear", units, self._floats(1), self._nodes.constant(0, np.int8))

    def _unsigned_codes(self, *shape: int) -> bytes:
        codes = shaped(self._nodes, self._layer.codes, *shape)
        if self._layer.codes.dtype == "uint8":
            return codes
        return self._add("Add", self._nodes.cast(codes, "int8", "uint8"), self._nodes.constant(MIDDLE_CODE, np.uint8))

    def _offsets(self) -> bytes:
        return self._after(self._layer.offset, (one for one in self._layer.steps if not one.scales))

    def _scales(self) -> bytes:
        steps = [one for one in self._layer.steps if one.scales]
        is_plain = [one.kind for one in steps] == ["Mul"]
        return factor(self._nodes, self._layer, steps[0]) if is_plain else self._after(1, steps)

    def _after(self, start: int, steps: Iterable[Step]) -> bytes:
        """Build what some steps make of a number, as a matrix that broadcasts to a cell for each output and block."""
        value = self._floats([[start]])
        for step in steps:
            value = self._add(step.kind, value, factor(self._nodes, self._layer, step))
        return value
