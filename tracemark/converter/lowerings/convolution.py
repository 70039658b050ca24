"""Convolutions, and the operators that cut an image into overlapping patches or add patches back up.

A convolution that no runtime has a kernel for becomes a matrix product over patches.
"""

from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.windows import Sizes, all_static, has_layer_kernels, per_axis
from tracemark.ir import Builder, Dim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.normalization import per_channel
from tracemark.ir.ops.products import transposed_size, window_count
from tracemark.ir.types import with_axis_replaced
from tracemark.ir.windows import aligned, without_axis


def _split_groups(b: LoweringBuilder, weight: Value, groups: Dim) -> Value:
    return b.reshape(weight, (groups, weight.shape[0] // groups, dims.product(weight.shape[1:])))


def _with_bias(b: LoweringBuilder, x: Value, bias: Value | None) -> Value:
    return b.add(x, per_channel(b, bias, x.rank)) if bias else x


def _multiply_patches(b: LoweringBuilder, patches: Value, weight: Value, groups: Dim) -> Value:
    filters, batch, counts = _split_groups(b, weight, groups), patches.shape[0], patches.shape[weight.rank :]
    columns = b.reshape(patches, (batch, groups, filters.shape[2], dims.product(counts)))
    return b.reshape(b.matmul(filters, columns), (batch, weight.shape[0], *counts))


def _weigh_into_patches(b: LoweringBuilder, x: Value, weight: Value, groups: Dim) -> Value:
    filters = _split_groups(b, weight, groups)
    columns = b.reshape(x, (x.shape[0], *filters.shape[:2], dims.product(x.shape[2:])))
    product = b.matmul(b.swap_axes(filters, 1, 2), columns)
    return b.reshape(product, (x.shape[0], weight.shape[1] * groups, *weight.shape[2:], *x.shape[2:]))


def _sides(padding: Sizes | str, kernel: Sizes, dilations: Sizes) -> tuple[Sizes, Sizes]:
    if padding == "same":
        totals = [dilation * (width - 1) for width, dilation in zip(kernel, dilations, strict=True)]
        return [total // 2 for total in totals], [total - total // 2 for total in totals]
    amounts = per_axis([0] if isinstance(padding, str) else padding, len(kernel))
    return amounts, amounts


@lowers("aten.conv1d", "aten.conv2d", "aten.conv3d", "aten._convolution_mode")
def conv(
    b: LoweringBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: Dim,
) -> Value:
    batched, kernel = b.with_rank(x, weight.rank), weight.shape[2:]
    strides, dilations = per_axis(stride, len(kernel)), per_axis(dilation, len(kernel))
    before, after = _sides(padding, kernel, dilations)
    if not isinstance(channels := batched.shape[1], int):
        b.ensure_at_most(1, channels)  # Without channels, eager's result has none either.
    for size, width, spacing, *pads in zip(batched.shape[2:], kernel, dilations, before, after, strict=True):
        # Eager rejects an empty image, which the engine would accept where the padding alone fills a window.
        if not dims.at_most(sum(pads), spacing * (width - 1)):
            b.ensure_at_most(1, size)
    if has_layer_kernels(x.dtype) and all_static(strides, dilations, [groups]):
        if not all_static(before, after):
            batched, before, after = _pad_spatial(b, batched, before, after), [0] * len(kernel), [0] * len(kernel)
        result = b.conv(
            batched, weight, bias, strides=strides, before=before, after=after, dilations=dilations, groups=groups
        )
    else:
        patches = _cut_patches(b, _pad_spatial(b, batched, before, after), kernel, strides, dilations)
        result = _with_bias(b, _multiply_patches(b, patches, weight, groups), bias)
    return b.reshape(result, result.shape[-x.rank :])


@lowers("aten.conv_transpose1d", "aten.conv_transpose2d", "aten.conv_transpose3d")
def conv_transpose(
    b: LoweringBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: Dim,
    dilation: Sizes,
) -> Value:
    batched, kernel = b.with_rank(x, weight.rank), weight.shape[2:]
    strides, pads, dilations, extra = (
        per_axis(one, len(kernel)) for one in (stride, padding, dilation, output_padding)
    )
    for size in batched.shape[2:]:
        b.ensure_at_most(1, size)
    sizes = list(map(transposed_size, batched.shape[2:], kernel, strides, pads, dilations, extra))
    # torch also allows an empty result, and an output padding of a stride or more if it is below the dilation.
    is_usual = 0 not in sizes and all(
        dims.at_most(amount + 1, step) for amount, step in zip(extra, strides, strict=True)
    )
    if has_layer_kernels(x.dtype) and all_static(strides, pads, dilations, extra, [groups]) and is_usual:
        result = b.conv_transpose(
            batched, weight, bias, strides=strides, padding=pads, dilations=dilations, extra=extra, groups=groups
        )
    else:
        patches = _weigh_into_patches(b, batched, weight, groups)
        result = _with_bias(b, _add_patches(b, patches, sizes, strides, pads, dilations), bias)
    return b.reshape(result, result.shape[-x.rank :])


@lowers("aten.convolution", "aten._convolution")
def convolution(
    b: LoweringBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Dim,
    *backend_options: Any,
) -> Value:
    if transposed:
        return conv_transpose(b, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(b, x, weight, bias, stride, padding, dilation, groups)


@lowers("aten.conv_tbc")
def conv_time_first(b: LoweringBuilder, x: Value, weight: Value, bias: Value, padding: int) -> Value:
    result = conv(b, b.move_axis(x, 0, 2), b.swap_axes(weight, 0, 2), bias, [1], [padding], [1], 1)
    return b.move_axis(result, 2, 0)


def _pad_spatial(b: Builder, x: Value, before: Sizes, after: Sizes) -> Value:
    if all(amount == 0 for amount in (*before, *after)):
        return x
    return b.build("pad", x, 0, before=(0, 0, *before), after=(0, 0, *after)).result


def _cut_patches(b: Builder, x: Value, kernel: Sizes, strides: Sizes, dilations: Sizes) -> Value:
    """Turn `[batch, channels, *spatial]` into `[batch, channels, *kernel, *patches]`."""
    for axis, (width, stride, dilation) in reversed(list(enumerate(zip(kernel, strides, dilations, strict=True), 2))):
        starts = b.mul(b.iota(window_count(x.shape[axis], width, stride, dilation)), stride)
        x = b.gather(x, b.add(b.mul(b.iota(width, 0, 2), dilation), starts), axis=axis)
    return b.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])


def _add_patches(b: Builder, patches: Value, sizes: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes) -> Value:
    """Sum patches into an image, as the adjoint of padding and cutting. Each pixel gathers, to avoid a scatter."""
    count = len(sizes)
    x = b.transpose(patches, [0, 1, *(axis + shift for axis in range(2, 2 + count) for shift in (0, count))])
    for axis, (size, stride, pad, dilation) in enumerate(zip(sizes, strides, padding, dilations, strict=True), 2):
        width, length = x.shape[axis : axis + 2]
        x = b.reshape(x, with_axis_replaced(with_axis_replaced(x.shape, axis + 1), axis, width * length))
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
    for size in x.shape[-3:]:
        b.ensure_at_most(1, size)
    patches = _cut_patches(b, _pad_spatial(b, b.with_rank(x, 4), padding, padding), kernel, strides, dilations)
    return b.reshape(patches, (*x.shape[:-3], dims.product(patches.shape[1:4]), dims.product(patches.shape[4:])))


@lowers("aten.col2im")
def col2im(b: LoweringBuilder, columns: Value, *geometry: Sizes) -> Value:
    sizes, kernel, dilations, padding, strides = (per_axis(one, 2) for one in geometry)
    padded = [size + 2 * pad for size, pad in zip(sizes, padding, strict=True)]
    batch, channels = columns.shape[:-2], columns.shape[-2] // dims.product(kernel)
    numbers = b.cast(columns, torch.int32) if columns.dtype == torch.bool else widened(b, columns)
    counts = map(window_count, padded, kernel, strides, dilations)
    patches = b.reshape(numbers, (dims.product(batch), channels, *kernel, *counts))
    image = _add_patches(b, patches, sizes, strides, padding, dilations)
    return b.cast(b.reshape(image, (*batch, channels, *sizes)), columns.dtype)
