"""TensorRT has no Fourier transform, so one becomes matrix products."""

import math

import torch

from tracemark.backends.onnx.fourier_rewrites import as_matmul
from tracemark.ir import Builder, Op, Rules, Value, dims

RULES = Rules()

_LONGEST_UNSPLIT = 512
_LONGEST_DENSE = 2048


@RULES.on("dft")
def multiply_by_waves(b: Builder, op: Op) -> Value | None:
    (x,), axis = op.operands, op["axis"]
    length = x.shape[axis]
    if isinstance(length, int) and length <= _LONGEST_UNSPLIT:
        return as_matmul(b, x, axis, length, op["onesided"])
    signals = b.move_axis(x, axis, -2)
    rows = b.reshape(signals, (dims.product(signals.shape[:-2]), length, x.shape[-1]))
    if isinstance(length, int) and (factor := _largest_factor(length)) > 1:
        spectra = b.slice(_in_two_steps(b, rows, factor, length // factor), 1, 0, op.result.shape[axis])
    elif dims.at_most(length, _LONGEST_DENSE):
        spectra = _with_computed_matrix(b, rows, op.result.shape[axis])
    else:
        return None
    return b.move_axis(b.reshape(spectra, (*signals.shape[:-2], *spectra.shape[1:])), -2, axis)


def _largest_factor(length: int) -> int:
    return next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)


def _in_two_steps(b: Builder, rows: Value, first: int, second: int) -> Value:
    """One level of Cooley and Tukey's algorithm. This rule takes the two shorter transforms in turn."""
    count, length, parts = rows.shape
    columns = b.dft(b.reshape(rows, (count, first, second, parts)), axis=1, onesided=False)
    steps = torch.outer(*(torch.arange(size, dtype=torch.float64, device="cpu") for size in (first, second)))
    angles = steps.unsqueeze(-1) * (2 * math.pi / (first * second))
    turned = _turned(b, columns, *(b.constant(wave.to(rows.dtype)) for wave in (angles.cos(), angles.sin())))
    return b.reshape(b.swap_axes(b.dft(turned, axis=2, onesided=False), 1, 2), (count, length, 2))


def _turned(b: Builder, pairs: Value, cosine: Value, sine: Value) -> Value:
    """Clockwise."""
    real, imaginary = (b.slice(pairs, -1, index, index + 1) for index in (0, 1))
    parts = b.add(b.mul(real, cosine), b.mul(imaginary, sine)), b.sub(b.mul(imaginary, cosine), b.mul(real, sine))
    return b.concat(parts, -1)


def _with_computed_matrix(b: Builder, rows: Value, frequencies: dims.Dim) -> Value:
    length = rows.shape[1]
    # Whole turns are dropped in integers, where that is exact.
    steps = b.remainder(b.mul(b.iota(frequencies, 0, 2), b.iota(length, 1, 2)), length)
    angles = b.mul(b.div(b.cast(steps, rows.dtype), length), 2 * math.pi)
    even, odd = b.matmul(b.cos(angles), rows), b.matmul(b.sin(angles), rows)
    if rows.shape[2] == 1:
        return b.concat([even, b.neg(odd)], -1)
    signs = b.constant(torch.tensor([1, -1], dtype=rows.dtype, device="cpu"))
    return b.build("add", even, b.mul(b.flip(odd, axes=(2,)), signs)).result
