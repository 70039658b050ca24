"""Quantises weights into codes and scales. Both are recipes, computed only while the artifact is written."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tracemark.errors import ConversionError
from tracemark.ir import Dim, TensorType
from tracemark.ir.constants import Constant, Recipe, Stored
from tracemark.ir.ops.quantization import FP8, LARGEST_CODE
from tracemark.passes.precision.formats import QUANTIZATIONS, Quantization, Rounding
from tracemark.passes.precision.survey import Site

_INT4_BLOCK = 32
_INT8_BLOCK = 64

_CHUNK_ELEMENTS = 1 << 18
_WIDEST_SCALE_RATIO = 1 << 12
_LARGEST_BIAS_CODE = 1 << 29
_LARGEST_PAIR = 128
"""The largest sum of two neighbouring codes whose products with 255 still fit in 16 bits."""
_INT4_CLIPPINGS = (7.0, 7.4, 7.8, 8.2, 8.7)
"""What `Rounding.CLIPPED` may divide a block's peak by."""
_INT4_REACHES = (7.0, 7.4, 7.8, 8.2, 8.6, 9.0)
"""How many steps from zero a fit may start by putting a block's peak. With so few codes it often pays to clip it."""

INT4_CODES = -8, 7


def quantized(
    weight: Constant,
    form: Quantization,
    block: int | None,
    floats: torch.dtype,
    bias: Constant | None,
    rounding: Rounding,
) -> tuple[Constant, Constant]:
    """Return symmetric codes, and a scale for each position on the first axis or each block of a matrix's rows.

    `bias` is a static layer's bias in units of its input's scale.
    """
    rows = weight.type.shape[0]
    shape = (rows, weight.type.shape[1] // block) if block else (rows,)
    is_fitted = form.bits == 4 and rounding is not Rounding.CLIPPED
    # A runtime may put a convolution's weights in any order, so that any two of them are neighbours.
    knows_pairs = form.can_saturate and weight.type.rank == 2 and rounding is not Rounding.CLIPPED
    form = replace(form, largest_code=_LARGEST_PAIR // 2) if form.can_saturate and not knows_pairs else form
    how = form.codes, form.largest_code, block, is_fitted, knows_pairs
    choose = partial(fitted_scales, weight.name, block, floats) if block and is_fitted else None
    choose = partial(_unsaturating_scales, weight.name, floats) if knows_pairs else choose
    choose = choose or partial(_peak_scales, weight.name, form, block, floats)
    scales = Recipe(TensorType(floats, shape), ("scales", how), choose, (weight,), partial(_largest_scale, form))
    if form.activations == "static":
        scales = Recipe(scales.type, "floored", _floored, (scales, *([bias] if bias else [])))
    codes = Recipe(weight.type.with_dtype(form.codes), ("codes", how), partial(_codes, form), (weight, scales))
    scales.name = weight.name and f"{weight.name}.scales"
    return codes, scales


def _largest_scale(form: Quantization, peak: float) -> float:
    """Return a bound on the scales of a weight with this peak. No way of choosing one gives twice the plain one."""
    return max(2 * peak / min(form.largest_code, _LARGEST_PAIR // 2 - 1), torch.finfo(torch.float16).tiny)


def fitted_scales(name: str, block: int, floats: torch.dtype, weight: Tensor, power: Tensor | None = None) -> Tensor:
    """Return the int4 scales with the least squared error, in which each input channel counts by its `power`."""
    low, high = INT4_CODES

    def choose(rows: Tensor) -> Tensor:
        blocks = rows.reshape(len(rows), -1, block)
        # Scales stay positive, as TensorRT requires, so the spare code serves only negative peaks.
        peaks = torch.maximum(-blocks.amin(-1), blocks.amax(-1) * (-low / high))
        _require_finite(name, peaks)
        units = blocks / _representable(peaks, torch.float32)[..., None]
        best_gains, best = torch.zeros_like(peaks), torch.zeros_like(peaks)
        for reach in _INT4_REACHES:
            codes = (units * reach).round_().clamp_(low, high)
            counted = codes if power is None else codes * power.reshape(-1, block)
            # For given codes the best scale has a closed form, and so has the error that it removes.
            overlaps = (counted * units).sum(-1)
            scales = overlaps / (counted * codes).sum(-1)
            is_better = (gains := overlaps * scales) > best_gains
            best_gains, best = gains.where(is_better, best_gains), scales.where(is_better, best)
        return _representable(best * peaks, floats).to(floats)

    return _in_chunks(choose, weight)


def int4_block(asked: int | None) -> int:
    return asked or _INT4_BLOCK


def block_for(form: Quantization, asked: int | None, width: Dim) -> int | None:
    """Return how many weights share a scale, or None for a row. Only weights that are expanded first have blocks."""
    if form.activations != "float" or form.codes == FP8:
        return None
    if form.bits == 4:
        return int4_block(asked)
    if asked is not None:
        return asked or None
    return None if width % _INT8_BLOCK else _INT8_BLOCK


def misfit(site: Site, name: str, block_size: int | None) -> str | None:
    """Return why a weight cannot take the named quantised format, or None if it can."""
    form, width = QUANTIZATIONS[name], site.weight.type.shape[1]
    if site.kind == "conv":
        return (
            f"{name} has no form for a convolution" if form.bits == 4 or form.activations in ("row", "tensor") else None
        )
    block = block_for(form, block_size, width)
    return f"its rows of {width} do not divide into blocks of {block}" if block and width % block else None


def in_units(bias: Constant, unit: float) -> Constant:
    return Recipe(bias.type, ("in units", unit), lambda tensor: tensor / unit, (bias,))


def balanced(weight: Constant, balance: Tensor) -> Constant:
    """Return the weight with each input channel multiplied by its entry in `Calibration.balance`."""
    return Recipe(weight.type.with_dtype(torch.float32), "balanced", torch.mul, (weight, Stored(balance)))


def corrected_bias(
    weight: Constant, codes: Constant, scales: Constant, means: Tensor, bias: Constant | None
) -> Constant:
    """Return a bias that takes out the mean error which rounding the weight causes on inputs with these means."""
    sources = weight, codes, scales, Stored(means), *([bias] if bias else [])
    corrected = Recipe(scales.type, "corrected bias", _corrected_bias, sources)
    corrected.name = bias.name if bias else weight.name and f"{weight.name}.correction"
    return corrected


def _floored(scales: Tensor, *bias: Tensor) -> Tensor:
    """Raise tiny scales. Runtimes keep a static bias as int32 in units of both scales, which those would overflow."""
    floored = scales.clamp(min=scales.max() / _WIDEST_SCALE_RATIO)
    return floored.maximum(bias[0].abs() / _LARGEST_BIAS_CODE) if bias else floored


def _corrected_bias(weight: Tensor, codes: Tensor, scales: Tensor, means: Tensor, *bias: Tensor) -> Tensor:
    drift = (codes.float() @ means) * scales - weight.float() @ means
    return (bias[0] - drift if bias else -drift).to(scales.dtype)


def _in_chunks(convert: Callable[..., Tensor], weight: Tensor, *others: Tensor) -> Tensor:
    """Convert a few rows at a time, which stay in the cache and need no float32 copy of a large weight."""
    rows = max(1, _CHUNK_ELEMENTS // weight[0].numel())
    chunks = zip(*(one.split(rows) for one in (weight, *others)), strict=True)
    return torch.cat([convert(*(one.float() for one in chunk)) for chunk in chunks])


def _peak_scales(name: str, form: Quantization, block: int | None, floats: torch.dtype, weight: Tensor) -> Tensor:
    def choose(rows: Tensor) -> Tensor:
        groups = rows.reshape(-1, block or rows[0].numel())
        peaks = groups.abs().amax(1, keepdim=True)
        _require_finite(name, peaks)
        divisors = _INT4_CLIPPINGS if form.bits == 4 else (form.largest_code,)
        tried = torch.stack([_representable(peaks / divisor, floats) for divisor in divisors])
        if len(tried) > 1:
            errors = [_round(form, groups / one).mul_(one).sub_(groups).square_().sum(1, keepdim=True) for one in tried]
            tried = tried.gather(0, torch.stack(errors, -1).argmin(-1)[None])
        return tried.reshape((len(rows), -1) if block else -1).to(floats)

    return _in_chunks(choose, weight)


def _unsaturating_scales(name: str, floats: torch.dtype, weight: Tensor) -> Tensor:
    """Return the least scale for each row at which its codes fit in int8, and no pair of them can saturate.

    The pairs are those that x86 adds first: the weights of inputs 0 and 1, of 2 and 3, and so on.
    """

    def choose(rows: Tensor) -> Tensor:
        sums = torch.nn.functional.pad(rows, (0, rows.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
        # Rounding can add half a step to each code of a pair.
        least = torch.maximum(rows.abs().amax(1) / LARGEST_CODE[torch.int8], sums.abs().amax(1) / (_LARGEST_PAIR - 2))
        _require_finite(name, least)
        scales = _representable(least, floats).to(floats)
        return scales.where(scales >= least, scales.nextafter(scales.new_tensor(math.inf)))

    return _in_chunks(choose, weight)


def _require_finite(name: str, peaks: Tensor) -> None:
    if not peaks.isfinite().all():
        raise ConversionError(f"{name or 'a weight'} holds an infinity or a NaN, so it cannot be quantised")


def _representable(scales: Tensor, floats: torch.dtype) -> Tensor:
    limits = torch.finfo(floats)
    least = max(limits.smallest_normal * limits.eps, torch.finfo(torch.float32).smallest_normal)
    return scales.clamp(min=least).to(floats).float()


def _round(form: Quantization, scaled: Tensor) -> Tensor:
    if form.codes == FP8:
        return scaled.clamp_(-form.largest_code, form.largest_code)
    return scaled.round_().clamp_(-form.largest_code - (form.bits == 4), form.largest_code)


def _codes(form: Quantization, weight: Tensor, scales: Tensor) -> Tensor:
    def encode(rows: Tensor, factors: Tensor) -> Tensor:
        scaled = rows.reshape(factors.numel(), -1) / factors.reshape(-1, 1)
        return _round(form, scaled).to(form.codes).reshape(rows.shape)

    return _in_chunks(encode, weight, scales)
