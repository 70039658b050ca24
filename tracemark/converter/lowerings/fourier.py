"""`torch.fft`. Every transform is a series of forward `dft` ops, since an inverse is one between two conjugations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Literal, TypeAlias

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import float_result_dtype
from tracemark.ir import Dim, Value, dims
from tracemark.ir.ops.complex_numbers import as_pairs, conjugate_pairs, from_pairs
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import with_axis_replaced

Halved: TypeAlias = Literal["input", "output"] | None
"""Which side of a transform has Hermitian symmetry, and so stores only half of the last transformed axis."""

_NORMS = ("backward", "ortho", "forward")
"""The scalings of a forward transform, as the `_fft` operators number them: by 1, by 1 / sqrt(n), and by 1 / n."""

_TRANSFORMS: dict[str, tuple[bool, Halved]] = {
    "fft": (False, None),
    "ifft": (True, None),
    "rfft": (False, "output"),
    "irfft": (True, "input"),
    "hfft": (False, "input"),
    "ihfft": (True, "output"),
}
"""For each transform, whether it is an inverse one, and which side is halved."""


def transform(
    b: LoweringBuilder, x: Value, lengths: Mapping[int, Dim], *, inverse: bool, halved: Halved, norm: str | None
) -> Value:
    """Build a Fourier transform. `lengths` maps each transformed axis to the length of the whole signal along it."""
    is_real = not x.dtype.is_complex
    if not lengths:
        return b.cast(x, float_result_dtype(x.dtype).to_complex())
    for length in lengths.values():
        b.ensure_at_most(1, length)
    signal = b.unsqueeze(b.cast(x, float_result_dtype(x.dtype)), -1) if is_real else as_pairs(b, x)
    if inverse and not is_real:
        signal = conjugate_pairs(b, signal)
    scaled = partial(_scaled, b, dims.product(lengths.values()), norm or "backward", inverse)
    if halved == "input":
        return scaled(_from_half_spectrum(b, signal, lengths))
    for order, (axis, length) in enumerate(reversed(list(lengths.items()))):
        signal = b.dft(resized(b, signal, axis, length), axis=axis, onesided=halved == "output" and order == 0)
    if is_real:
        # Rounding noise in a part that is exactly zero would turn a phase of pi into -pi.
        signal = b.where(_vanishing_parts(b, signal, lengths), 0, signal)
    return from_pairs(b, scaled(conjugate_pairs(b, signal) if inverse else signal))


def resized(b: LoweringBuilder, x: Value, axis: int, length: Dim) -> Value:
    """Cut one axis short, or add zeros at its end."""
    kept = dims.minimum(x.shape[axis], length)
    x, nothing = b.slice(x, axis, 0, kept), (0,) * x.rank
    if kept == length:
        return x
    return b.build("pad", x, 0, before=nothing, after=with_axis_replaced(nothing, axis, length - kept)).result


def _from_half_spectrum(b: LoweringBuilder, signal: Value, lengths: Mapping[int, Dim]) -> Value:
    """Compute a real signal from half its spectrum. A frequency and its missing mirror sum to twice its real part."""
    *others, (last, length) = lengths.items()
    signal = resized(b, signal, last, length // 2 + 1)
    for axis, other_length in others:
        signal = b.dft(resized(b, signal, axis, other_length), axis=axis, onesided=False)
    weights = b.where(_is_own_mirror(b, signal, last, length), 1, b.tensor(2, signal.dtype))
    if signal.shape[-1] == 2:
        signal = b.where(_vanishing_parts(b, signal, {last: length}), 0, signal)
    return b.select(b.dft(resized(b, b.mul(signal, weights), last, length), axis=last, onesided=False), -1, 0)


def _is_own_mirror(b: LoweringBuilder, pairs: Value, axis: int, length: Dim) -> Value:
    frequencies = b.iota(pairs.shape[axis], axis, pairs.rank)
    return b.build("logical_or", b.equal(frequencies, 0), b.equal(b.mul(frequencies, 2), length)).result


def _vanishing_parts(b: LoweringBuilder, pairs: Value, lengths: Mapping[int, Dim]) -> Value:
    """Return a mask of the imaginary parts that are zero in the spectrum of any real signal."""
    is_imaginary: Value = b.equal(b.iota(2), 1)
    return reduce(b.logical_and, (_is_own_mirror(b, pairs, *one) for one in lengths.items()), is_imaginary)


def _scaled(b: LoweringBuilder, points: Dim, norm: str, inverse: bool, x: Value) -> Value:
    if norm == ("forward" if inverse else "backward"):
        return x
    count = b.tensor(points, torch.promote_types(x.dtype, torch.float32))
    return b.cast(b.div(b.cast(x, count.dtype), b.sqrt(count) if norm == "ortho" else count), x.dtype)


def _along_axes(
    inverse: bool,
    halved: Halved,
    b: LoweringBuilder,
    x: Value,
    sizes: Sequence[Dim] | None,
    dim: Sequence[int] | None,
    norm: str | None,
) -> Value:
    if dim is None:
        dim = range(0 if sizes is None else x.rank - len(sizes), x.rank)
    axes = [axis_of(x, one) for one in dim]
    defaults = [2 * (x.shape[axis] - 1) if halved == "input" and axis == axes[-1] else x.shape[axis] for axis in axes]
    given = zip(axes, sizes or defaults, defaults, strict=True)
    lengths = {axis: default if size == -1 else size for axis, size, default in given}
    return transform(b, x, lengths, inverse=inverse, halved=halved, norm=norm)


def _along_axis(
    inverse: bool, halved: Halved, b: LoweringBuilder, x: Value, size: Dim | None, dim: int, norm: str | None
) -> Value:
    return _along_axes(inverse, halved, b, x, None if size is None else [size], [dim], norm)


for _name, _kind in _TRANSFORMS.items():
    lowers(f"aten.fft_{_name}")(partial(_along_axis, *_kind))
    lowers(f"aten.fft_{_name}2", f"aten.fft_{_name}n")(partial(_along_axes, *_kind))


@lowers("aten._fft_c2c")
def complex_to_complex(b: LoweringBuilder, x: Value, dim: Sequence[int], scaling: int, forward: bool) -> Value:
    return _along_axes(not forward, None, b, x, None, dim, _NORMS[scaling if forward else -1 - scaling])


@lowers("aten._fft_r2c")
def real_to_complex(b: LoweringBuilder, x: Value, dim: Sequence[int], scaling: int, onesided: bool) -> Value:
    return _along_axes(False, "output" if onesided else None, b, x, None, dim, _NORMS[scaling])


@lowers("aten._fft_c2r")
def complex_to_real(b: LoweringBuilder, x: Value, dim: Sequence[int], scaling: int, length: Dim) -> Value:
    return _along_axes(True, "input", b, x, [*(-1 for _ in dim[1:]), length], dim, _NORMS[-1 - scaling])


def _shift(inverse: bool, b: LoweringBuilder, x: Value, dim: Sequence[int] | None) -> Value:
    for axis in range(x.rank) if dim is None else dim:
        size = x.shape[axis]
        middle = size // 2 if inverse else size - size // 2
        x = b.concat([b.slice(x, axis, middle, size), b.slice(x, axis, 0, middle)], axis)
    return x


lowers("aten.fft_fftshift")(partial(_shift, False))
lowers("aten.fft_ifftshift")(partial(_shift, True))


def _frequencies(
    function: Callable[..., torch.Tensor], b: LoweringBuilder, length: Dim, spacing: float, *, dtype: torch.dtype | None
) -> Value:
    if not isinstance(length, int) or not isinstance(spacing, int | float):
        raise Unsupported("its length and spacing must be constants; divide torch.arange by them instead")
    return b.constant(function(length, spacing, dtype=dtype, device="cpu"))


lowers("aten.fft_fftfreq")(partial(_frequencies, torch.fft.fftfreq))
lowers("aten.fft_rfftfreq")(partial(_frequencies, torch.fft.rfftfreq))
