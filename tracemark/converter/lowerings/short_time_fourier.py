"""`stft` and `istft`."""

from typing import Any

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import promoted
from tracemark.converter.lowerings.fourier import resized, transform
from tracemark.ir import Dim, Value, dims
from tracemark.ir.ops.complex_numbers import as_pairs
from tracemark.ir.ops.indexing import scatter_slices

_LEAST_ENVELOPE = 1e-11
"""The least sum of squared windows that eager's `istft` will divide by."""


def _centred_window(b: LoweringBuilder, window: Value | None, width: int | None, n_fft: int, x: Value) -> Value:
    window = window or b.full((width or n_fft,), 1, x.dtype.to_real())
    return _padded(b, window, n_fft - window.shape[0])


def _padded(b: LoweringBuilder, x: Value, amount: Dim) -> Value:
    """Share zeros between both ends of the last axis."""
    batch = (0,) * (x.rank - 1)
    return b.build("pad", x, 0, before=(*batch, amount // 2), after=(*batch, amount - amount // 2)).result


def _frame_positions(b: LoweringBuilder, frames: Dim, n_fft: Dim, hop: int) -> Value:
    return b.build("add", b.unsqueeze(b.range(start=0, step=hop, length=frames), 1), b.iota(n_fft)).result


@lowers("aten.stft.default")
def stft(
    b: LoweringBuilder,
    x: Value,
    n_fft: int,
    hop: int | None,
    width: int | None,
    window: Value | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Value:
    hop = hop or n_fft // 4
    if align_to_window:
        x = _padded(b, x, n_fft - (width or n_fft))
    b.ensure_at_most(n_fft, x.shape[-1])
    frames = b.gather(x, _frame_positions(b, (x.shape[-1] - n_fft) // hop + 1, n_fft, hop), axis=x.rank - 1)
    frames = b.mul(*promoted(b, frames, _centred_window(b, window, width, n_fft, x)))
    is_complex = frames.dtype.is_complex
    spectra = transform(
        b,
        frames,
        {x.rank: n_fft},
        inverse=False,
        halved="output" if onesided or (onesided is None and not is_complex) else None,
        norm="ortho" if normalized else None,
    )
    spectra = b.swap_axes(spectra, -2, -1)
    return spectra if return_complex or (return_complex is None and is_complex) else as_pairs(b, spectra)


@lowers("aten.stft.center")
def centred_stft(
    b: LoweringBuilder,
    x: Value,
    n_fft: int,
    hop: int | None,
    width: int | None,
    window: Value | None,
    center: bool,
    pad_mode: str,
    *options: Any,
) -> Any:
    if center:
        padded = b.call(aten.pad.default, b.with_rank(x, 3), [n_fft // 2] * 2, pad_mode)
        x = b.reshape(padded, padded.shape[-x.rank :])
    elif options[-1] and pad_mode != "constant":
        return NotImplemented
    return stft(b, x, n_fft, hop, width, window, *options)


@lowers("aten.istft")
def istft(
    b: LoweringBuilder,
    spectra: Value,
    n_fft: int,
    hop: int | None,
    width: int | None,
    window: Value | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Value:
    hop, count = hop or n_fft // 4, spectra.shape[-1]
    frames = transform(
        b,
        b.swap_axes(spectra, -2, -1),
        {spectra.rank - 1: n_fft},
        inverse=True,
        halved=None if return_complex else "input",
        norm="ortho" if normalized else None,
    )
    window = _centred_window(b, window, width, n_fft, spectra)
    total = n_fft + hop * (count - 1)
    start = n_fft // 2 if center else 0
    stop = total - start if length is None else dims.minimum(start + length, total)
    signal, envelope = (
        b.slice(_overlap_add(b, one, hop, total), -1, start, stop)
        for one in (b.mul(*promoted(b, frames, window)), b.expand(b.mul(window, window), (count, n_fft)))
    )
    has_gap = b.call(aten.any.default, b.less(b.call(aten.abs.default, envelope), _LEAST_ENVELOPE))
    b.require(b.logical_not(has_gap), message="the windows leave a gap, so the signal cannot be recovered")
    signal = b.div(*promoted(b, signal, envelope))
    return resized(b, signal, signal.rank - 1, stop - start if length is None else length)


def _overlap_add(b: LoweringBuilder, frames: Value, hop: int, total: Dim) -> Value:
    *batch, count, n_fft = frames.shape
    silence = b.full((*batch, total), 0, frames.dtype)
    return scatter_slices(b, silence, len(batch), _frame_positions(b, count, n_fft, hop), frames, "add")
