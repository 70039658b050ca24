"""Deformable convolution, in which each tap of the kernel reads at an offset that the data gives."""

from functools import reduce
from itertools import product

import torch

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.products import Conv, Ints
from tracemark.ir.types import TensorType, check, common_dtype, shapes_differ


@define("deform_conv")
class DeformConv:
    """A convolution of `[batch, channels, height, width]` that samples bilinearly, and reads zeros outside the image.

    The channels form `offset_groups`. For each group and tap, `offsets` has two channels, with the shifts in y and in
    x, and `mask` has one, with a factor for the sample.
    """

    @staticmethod
    def infer(
        x: TensorType,
        weight: TensorType,
        offsets: TensorType,
        bias: TensorType,
        mask: TensorType | None = None,
        *,
        strides: Ints,
        padding: Ints,
        dilations: Ints,
        groups: int,
        offset_groups: int,
    ) -> TensorType:
        check(x.rank == 4 and common_dtype(x, offsets, mask).is_floating_point, "it takes images of floats")
        result = Conv.infer(
            x, weight, bias, strides=strides, before=padding, after=padding, dilations=dilations, groups=groups
        )
        taps = offset_groups * dims.product(weight.shape[2:])
        check(not shapes_differ(offsets.shape, result.with_axis(1, 2 * taps).shape), "the offsets do not fit")
        check(mask is None or not shapes_differ(mask.shape, result.with_axis(1, taps).shape), "the mask does not fit")
        return result.with_shape((*result.shape[:2], *offsets.shape[2:]))

    @staticmethod
    def decompose(
        b: Builder,
        x: Value,
        weight: Value,
        offsets: Value,
        bias: Value,
        mask: Value | None = None,
        *,
        strides: Ints,
        padding: Ints,
        dilations: Ints,
        groups: int,
        offset_groups: int,
    ) -> Value:
        (batch, channels, height, width), (filters, depth, *kernel), size = x.shape, weight.shape, offsets.shape[2:]
        taps, points = dims.product(kernel), dims.product(size)
        shifts = b.reshape(widened(b, offsets), (batch, offset_groups, *kernel, 2, *size))

        def coordinates(axis: int) -> Value:
            windows = b.sub(b.mul(b.iota(size[axis], 2 + axis, 4), strides[axis]), padding[axis])
            whole = b.add(windows, b.mul(b.iota(kernel[axis], axis, 4), dilations[axis]))
            shifted = b.add(b.cast(whole, shifts.dtype), b.select(shifts, 4, axis))
            return b.reshape(shifted, (batch, offset_groups, 1, taps * points))

        planes = b.reshape(widened(b, x), (batch, offset_groups, channels // offset_groups, height * width))
        samples = _bilinear(b, planes, coordinates(0), coordinates(1), height, width)
        if mask is not None:
            samples = b.mul(samples, b.reshape(widened(b, mask), (batch, offset_groups, 1, taps * points)))
        matrices = b.reshape(widened(b, weight), (groups, filters // groups, depth * taps))
        sums = b.matmul(matrices, b.reshape(samples, (batch, groups, depth * taps, points)))
        biased = b.add(b.reshape(sums, (batch, filters, *size)), b.reshape(widened(b, bias), (filters, 1, 1)))
        return b.cast(biased, x.dtype)


def _bilinear(b: Builder, planes: Value, y: Value, x: Value, height: Dim, width: Dim) -> Value:
    """Sample images at the points `(y, x)`. The pixels and the points each lie along the last axis."""
    terms: list[Value] = []
    for (row, has_row, row_weight), (column, has_column, column_weight) in product(
        _neighbours(b, y, height), _neighbours(b, x, width)
    ):
        positions = b.expand(b.add(b.mul(row, width), column), (*planes.shape[:3], y.shape[3]))
        read = b.where(b.logical_and(has_row, has_column), b.gather_elements(planes, positions, axis=3), 0.0)
        terms.append(b.mul(read, b.mul(row_weight, column_weight)))
    return reduce(b.add, terms)


def _neighbours(b: Builder, point: Value, length: Dim) -> list[tuple[Value, Value, Value]]:
    """Return, for the pixel on either side of each point, a valid position, whether it is the pixel's, and a weight."""
    # A point that is outside or NaN moves to where it has no neighbours.
    point = b.where(b.logical_and(b.less(-1.0, point), b.less(point, length)), point, -2.0)
    low = b.floor(point)
    fraction, found = b.sub(point, low), []
    for position, weight in ((low, b.sub(1.0, fraction)), (b.add(low, 1.0), fraction)):
        exists = b.logical_and(b.less_equal(0.0, position), b.less(position, length))
        found.append((b.cast(b.where(exists, position, 0.0), torch.int64), exists, weight))
    return found
