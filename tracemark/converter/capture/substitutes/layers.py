"""Layers that take a length or a scale as a plain number, where a model computes it from a dynamic size."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tracemark.converter.capture.substitutes.dynamic_numbers import Size, is_dynamic, read
from tracemark.converter.capture.substitutes.table import substitutes
from tracemark.converter.fx.torch_private import assert_async, check

_LEAST_ENVELOPE = 1e-11
"""The least sum of squared windows that eager's `istft` will divide by."""


@substitutes(torch.istft, Tensor.istft)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Any:
    if length is None or not is_dynamic(length, input.shape[-1]):
        return NotImplemented
    hop, count, length = hop_length or n_fft // 4, input.shape[-1], read(length)
    check(length >= 1)
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(input.mT, n_fft, norm="ortho" if normalized else None)
    if window is None:
        window = torch.ones(win_length or n_fft, dtype=input.dtype.to_real(), device=input.device)
    margin = n_fft - window.shape[0]
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    start, total = n_fft // 2 if center else 0, n_fft + hop * (count - 1)
    positions = torch.arange(count, device=input.device)[:, None] * hop + torch.arange(n_fft, device=input.device)
    wanted = torch.arange(length, device=input.device) + start

    def overlap_add(frames: Tensor, beyond: float) -> Tensor:
        """Return the wanted samples. Those after the end of the last frame are `beyond`."""
        sums = frames.new_zeros((*frames.shape[:-2], total)).index_add(-1, positions.flatten(), frames.flatten(-2))
        return torch.where(wanted < total, sums[..., wanted.clamp(max=total - 1)], beyond)

    envelope = overlap_add((window * window).expand(count, n_fft), beyond=1)
    assert_async(
        (envelope.abs() >= _LEAST_ENVELOPE).all(), "the windows leave a gap, so the signal cannot be recovered"
    )
    return overlap_add(frames * window, beyond=0) / envelope


@substitutes(functional.scaled_dot_product_attention)
def scaled_attention(query: Tensor, *args: Any, scale: Any = None, **options: Any) -> Any:
    if not is_dynamic(scale):
        return NotImplemented
    return functional.scaled_dot_product_attention(query * scale, *args, **{**options, "scale": 1.0})


@substitutes(functional.pad)
def pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if mode != "constant" or not is_dynamic(value):
        return NotImplemented
    return torch.constant_pad_nd(input, pad, read(value))
