"""Cutting an image into overlapping patches, and adding patches back up into an image."""

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.windows import Sizes, aligned, per_axis, without_axis
from tracemark.ir import Builder, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.convolution import window_count
from tracemark.ir.types import replaced


def pad_spatial(b: Builder, x: Value, before: Sizes, after: Sizes) -> Value:
    if all(amount == 0 for amount in (*before, *after)):
        return x
    return b.build("pad", x, 0, before=(0, 0, *before), after=(0, 0, *after)).result


def cut_patches(b: Builder, x: Value, kernel: Sizes, strides: Sizes, dilations: Sizes) -> Value:
    """From `[batch, channels, *spatial]` to `[batch, channels, *kernel, *patches]`."""
    for axis, (width, stride, dilation) in reversed(list(enumerate(zip(kernel, strides, dilations, strict=True), 2))):
        starts = b.mul(b.iota(window_count(x.shape[axis], width, stride, dilation)), stride)
        x = b.gather(x, b.add(b.mul(b.iota(width, 0, 2), dilation), starts), axis=axis)
    return b.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])


def add_patches(b: Builder, patches: Value, sizes: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes) -> Value:
    """The adjoint of padding and then `cut_patches`. Each pixel gathers its terms, which needs no scatter."""
    count = len(sizes)
    x = b.transpose(patches, [0, 1, *(axis + shift for axis in range(2, 2 + count) for shift in (0, count))])
    for axis, (size, stride, pad, dilation) in enumerate(zip(sizes, strides, padding, dilations, strict=True), 2):
        width, length = x.shape[axis : axis + 2]
        x = b.reshape(x, replaced(replaced(x.shape, axis + 1), axis, width * length))
        tap = b.iota(width, 0, 2)
        start = b.sub(b.add(b.iota(size), pad), b.mul(tap, dilation))
        patch = b.div(start, stride)
        in_range = b.logical_and(b.less_equal(0, patch), b.less(patch, length))
        exists = b.logical_and(in_range, b.equal(b.mul(patch, stride), start))
        terms = b.gather(x, b.where(exists, b.add(b.mul(tap, length), patch), 0), axis=axis)
        x = without_axis(b, b.reduce_sum(b.where(aligned(b, exists, x, axis), terms, 0), axes=(axis,)), axis)
    return x


@lowers("aten.im2col")
def im2col(b: LoweringBuilder, x: Value, *geometry: Sizes) -> Value:
    kernel, dilations, padding, strides = (per_axis(one, 2) for one in geometry)
    for size in x.shape[-2:]:
        b.ensure_at_most(1, size)
    patches = cut_patches(b, pad_spatial(b, b.with_rank(x, 4), padding, padding), kernel, strides, dilations)
    return b.reshape(patches, (*x.shape[:-3], dims.product(patches.shape[1:4]), dims.product(patches.shape[4:])))


@lowers("aten.col2im")
def col2im(b: LoweringBuilder, columns: Value, *geometry: Sizes) -> Value:
    sizes, kernel, dilations, padding, strides = (per_axis(one, 2) for one in geometry)
    padded = [size + 2 * pad for size, pad in zip(sizes, padding, strict=True)]
    batch, channels = columns.shape[:-2], columns.shape[-2] // dims.product(kernel)
    numbers = b.cast(columns, torch.int32) if columns.dtype == torch.bool else widened(b, columns)
    counts = map(window_count, padded, kernel, strides, dilations)
    patches = b.reshape(numbers, (dims.product(batch), channels, *kernel, *counts))
    image = add_patches(b, patches, sizes, strides, padding, dilations)
    return b.cast(b.reshape(image, (*batch, channels, *sizes)), columns.dtype)
