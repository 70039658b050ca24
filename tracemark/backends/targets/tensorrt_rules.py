"""Rewrites the ops that TensorRT lacks in terms of those that it has.

TensorRT computes integers in int32 and int64 alone, and has no bitwise ops, integer matrix product, Fourier transform
or scatter that reduces. It takes quantised codes only as the operand of a DequantizeLinear, and scales only as
constants.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from tracemark.backends.targets.onnx_rules import as_matmul
from tracemark.ir import Builder, Op, Rules, Value, dims
from tracemark.ir.constants import Recipe
from tracemark.ir.formulas.terms import Term, iterate, where
from tracemark.ir.matching import producer, uniform_number
from tracemark.ir.ops.attention import additive_mask, replaces_scores
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import is_half, is_integer, with_axis_replaced

REWRITES = Rules()
"""Rules that are tried before decomposition. `SUBSTITUTES` are tried after it."""
SUBSTITUTES = Rules()
ATTENTION_RULES = Rules()

CARRIERS = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.uint16), torch.int32),
    torch.uint32: torch.int64,
}
"""The dtype that holds each narrow one between the graph's inputs and its outputs."""

QUANTIZING = ("quantize", "dequantize")
"""The ops to which a byte stands for a float, and in which TensorRT takes bytes as they are."""

_SWAMPS_ANY_SCORE = -1e8
"""In float32, adding a score to a bias this low changes nothing."""

_LONGEST_UNSPLIT = 512
_LONGEST_DENSE = 2048
_MOST_COMPARISONS = 1 << 24
_MOST_COMPARISONS_AN_ELEMENT = 128

_REDUCTIONS = {
    "add": ("reduce_sum", "add"),
    "mul": ("reduce_prod", "mul"),
    "max": ("reduce_max", "maximum"),
    "min": ("reduce_min", "minimum"),
}


@REWRITES.on("require", "require_sizes")
def drop_check(b: Builder, op: Op) -> tuple[()]:
    """Remove a check, since an engine cannot fail on its data."""
    return ()


@REWRITES.on("dft")
def dft_as_products(b: Builder, op: Op) -> Value | None:
    """Replace `dft` with matrix products, splitting a long transform into two shorter ones where it can."""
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
    """Build one level of Cooley and Tukey's algorithm. The rule then rewrites the two shorter transforms in turn."""
    count, length, parts = rows.shape
    columns = b.dft(b.reshape(rows, (count, first, second, parts)), axis=1, onesided=False)
    steps = torch.outer(*(torch.arange(size, dtype=torch.float64, device="cpu") for size in (first, second)))
    angles = steps.unsqueeze(-1) * (2 * math.pi / (first * second))
    turned = _turned(b, columns, *(b.constant(wave.to(rows.dtype)) for wave in (angles.cos(), angles.sin())))
    return b.reshape(b.swap_axes(b.dft(turned, axis=2, onesided=False), 1, 2), (count, length, 2))


def _turned(b: Builder, pairs: Value, cosine: Value, sine: Value) -> Value:
    """Rotate pairs of real and imaginary parts clockwise."""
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


@REWRITES.on("scatter_elements")
def reduce_matches(b: Builder, op: Op) -> Value | None:
    """Replace a reducing `scatter_elements` with a reduction over the matches of every index with every position."""
    (x, indices, updates), axis, reduction = op.operands, op["axis"], op["reduction"]
    size = x.shape[axis]
    is_linear = dims.at_most(dims.minimum(size, indices.shape[axis]), _MOST_COMPARISONS_AN_ELEMENT)
    if reduction == "none" or not (is_linear or dims.at_most(indices.type.numel * size, _MOST_COMPARISONS)):
        return None
    dtype = torch.float32 if is_half(x.dtype) else torch.int32 if x.dtype == torch.bool else x.dtype
    neutral, (reduce, combine) = _neutral(reduction, dtype), _REDUCTIONS[reduction]

    given = b.unsqueeze(indices, axis + 1)
    positions = b.where(b.less(given, 0), b.add(given, size), given)
    hits = b.equal(positions, b.iota(size, axis + 1, x.rank + 1))
    terms = where(Term(b, hits), Term(b, b.unsqueeze(updates, axis + 1)).to(dtype), neutral)
    totals = _reduced(terms, reduce, axis).value
    totals = b.reshape(totals, totals.shape[:axis] + totals.shape[axis + 1 :])
    # The indices may cover only the start of the other axes.
    lacking = tuple(whole - covered for whole, covered in zip(x.shape, totals.shape, strict=True))
    if any(one != 0 for one in lacking):
        totals = b.pad(totals, neutral, before=(0,) * x.rank, after=lacking)
    return b.cast(b.build(combine, b.cast(x, dtype), totals).result, x.dtype)


def _reduced(terms: Term, kind: str, axis: int) -> Term:
    if kind != "reduce_prod" or not is_integer(terms.dtype):
        return terms.build(kind, terms, axes=(axis,))
    b, length = terms.b, terms.value.shape[axis]
    return Term(b, b.slice(b.cumprod(terms.value, axis=axis), axis, length - 1, length))


def _neutral(reduction: str, dtype: torch.dtype) -> float:
    low, high = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if is_integer(dtype) else (-math.inf, math.inf)
    return {"add": 0, "mul": 1, "max": low, "min": high}[reduction]


@REWRITES.on("scatter_elements")
def scatter_by_coordinates(b: Builder, op: Op) -> Value | None:
    """Replace `scatter_elements` with `scatter_nd` if the axis may have more indices than positions."""
    # TensorRT refuses that, though indices may repeat.
    (x, indices, updates), axis = op.operands, op["axis"]
    if op["reduction"] != "none" or dims.at_most(indices.shape[axis], x.shape[axis]):
        return None
    positions = (indices if one == axis else b.iota(size, one, x.rank) for one, size in enumerate(indices.shape))
    coordinates = b.concat([b.unsqueeze(b.expand(one, indices.shape), -1) for one in positions], -1)
    return b.build("scatter_nd", x, coordinates, updates).result


@REWRITES.on("softmax", "log_softmax", "argmax", "argmin")
def add_batch_axis(b: Builder, op: Op) -> Value | None:
    """Replace a softmax, `argmax` or `argmin` of a vector with that of a one-row matrix, as TensorRT requires."""
    (x,) = op.operands
    return None if x.rank > 1 else b.reshape(b.build(op.kind, b.unsqueeze(x, 0), axis=1).result, op.result.shape)


@REWRITES.on("conv_transpose")
def dilate_kernel(b: Builder, op: Op) -> Value | None:
    """Replace a dilated `conv_transpose` with one whose kernel has zeros between its elements, if it is strided."""
    # TensorRT takes a stride or a dilation, but not both.
    x, weight, *bias = op.operands
    if max(op["strides"]) == 1 or max(op["dilations"]) == 1:
        return None
    for axis, dilation in enumerate(op["dilations"], 2):
        size, unpadded = weight.shape[axis], (0,) * (weight.rank + 1)
        spaced = b.pad(
            b.unsqueeze(weight, axis + 1),
            0,
            before=unpadded,
            after=with_axis_replaced(unpadded, axis + 1, dilation - 1),
        )
        joined = b.reshape(spaced, with_axis_replaced(weight.shape, axis, size * dilation))
        weight = b.slice(joined, axis, 0, (size - 1) * dilation + 1)
    return b.build(op.kind, x, weight, *bias, **{**op.attributes, "dilations": (1,) * len(op["dilations"])}).result


def is_dynamic_int8(op: Op) -> bool:
    return op.kind == "quantized_linear" and op["activations"] in ("row", "tensor")


@REWRITES.on("quantized_linear")
def refuse_dynamic_scales(b: Builder, op: Op) -> None:
    """Refuse a `quantized_linear` that finds the scales of its activations at run time."""
    if is_dynamic_int8(op):
        name = "int8-dynamic" if op["activations"] == "row" else "int8-dynamic-tensor"
        raise Unsupported(f"{name} cannot be honoured: TensorRT has no MatMulInteger; use int8, int8-static or fp8")


@REWRITES.on("quantized_gather")
def dequantize_first(b: Builder, op: Op) -> Value:
    """Replace `quantized_gather` with `gather` of the dequantised table, since TensorRT cannot gather codes."""
    indices, codes, scales = op.operands
    return b.build("gather", b.dequantize(codes, scales, axis=scales.rank - 1, bits=op["bits"]), indices, axis=0).result


def has_fused_kernel(op: Op) -> bool:
    """Return whether TensorRT can run an `attention` as one kernel, which takes 16-bit operands."""
    q, k, v, *masks = op.operands
    if masks and replaces_scores(masks[0], op["zero_blind_rows"]):
        return False
    # The builder crashes on one tensor in all three places.
    is_one_tensor = q is k is v
    are_static = all(isinstance(size, int) for size in (q.shape[1], k.shape[1], q.shape[3]))
    return is_half(q.dtype) and are_static and k.shape[3] == v.shape[3] and op["scale"] > 0 and not is_one_tensor


@ATTENTION_RULES.on("attention")
def narrow_mask(b: Builder, op: Op) -> Value | None:
    """Replace the mask of a 16-bit `attention` with a bias in the same dtype, as the fused kernel requires."""
    # Softmax ignores a shift, so each row's peak is moved to 0, and what is still out of range counts for nothing.
    q, k, v, *masks = op.operands
    if not masks or not has_fused_kernel(op) or (masks[0].dtype == q.dtype and not op["zero_blind_rows"]):
        return None
    bias, sighted = additive_mask(b, masks[0], torch.float32, op["zero_blind_rows"])
    if masks[0].dtype != torch.bool:
        peaks = b.reduce_max(bias, axes=(3,))
        bias = b.sub(bias, peaks)
        # A row of nothing but finfo.min attends to every key alike.
        q = b.mul(q, b.cast(b.greater(peaks, _SWAMPS_ANY_SCORE), q.dtype))
    mask = b.cast(b.maximum(bias, torch.finfo(q.dtype).min / 2), q.dtype)
    mixed: Value = b.attention(q, k, v, mask, scale=op["scale"], causal=False, zero_blind_rows=False)
    return b.mul(mixed, b.cast(sighted, q.dtype)) if sighted else mixed


@SUBSTITUTES.on()
def carry_wide(b: Builder, op: Op) -> Sequence[Value] | None:
    """Replace an op on narrow integers with that op on wider ones, between casts that `skip_narrow_tensor` removes."""
    if op.kind in ("cast", *QUANTIZING) or op.regions or op.definition.opaque:
        return None
    if not any(one.dtype in CARRIERS for one in op.operands):
        return None
    wide = b.build(op.kind, *(b.cast(one, CARRIERS.get(one.dtype, one.dtype)) for one in op.operands), **op.attributes)
    return [b.cast(new, old.dtype) for new, old in zip(wide.results, op.results, strict=True)]


@SUBSTITUTES.on("cast")
def skip_narrow_tensor(b: Builder, op: Op) -> Value | None:
    """Replace `cast` to or from a narrow integer with arithmetic that wraps in a wider dtype, or with a constant."""
    (x,), dtype = op.operands, op["dtype"]
    if x.dtype in CARRIERS and x.constant:
        recipe = Recipe(op.result.type, ("cast", dtype), partial(torch.Tensor.to, dtype=dtype), (x.constant,))
        return b.constant(recipe)
    if x.dtype in CARRIERS and (narrowing := producer(x, "cast")):
        return b.cast(_wrapped(b, narrowing.operands[0], x.dtype), dtype)
    # What TensorRT's cast makes of a number out of range is not specified.
    if dtype in CARRIERS and not _is_wrapped(x, dtype):
        return b.cast(_wrapped(b, x, dtype), dtype)
    return None


def _wrapped(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    limits = torch.iinfo(dtype)
    if _is_wrapped(x, dtype):
        return x
    whole = Term(b, x).to(torch.int64 if x.dtype == torch.int64 else CARRIERS[dtype])
    if not limits.min:
        return whole.remainder(1 << limits.bits).value
    return ((whole - limits.min).remainder(1 << limits.bits) + limits.min).value


def _is_wrapped(x: Value, dtype: torch.dtype) -> bool:
    limits = torch.iinfo(dtype)
    if limits.min:
        shift = producer(x, "add")
        if not shift or uniform_number(shift.operands[1]) != limits.min:
            return False
        x = shift.operands[0]
    modulo = producer(x, "remainder")
    return modulo is not None and uniform_number(modulo.operands[1]) == 1 << limits.bits


@SUBSTITUTES.on("matmul")
def sum_products(b: Builder, op: Op) -> Value | None:
    """Replace `matmul` of integers with a broadcast `mul` and a `reduce_sum`."""
    if not is_integer(op.result.dtype):
        return None
    products = b.mul(b.unsqueeze(op.operands[0], -1), b.unsqueeze(op.operands[1], -3))
    return b.reshape(b.reduce_sum(products, axes=(products.rank - 2,)), op.result.shape)


@SUBSTITUTES.on("fmod")
def use_long_division(b: Builder, op: Op) -> Value | None:
    """Replace `fmod` with a loop of long division, which never rounds. TensorRT's rounding makes 1 % 0.1 zero."""
    divisor = uniform_number(op.operands[1])
    if isinstance(divisor, float) and abs(divisor) >= 1 and abs(math.frexp(divisor)[0]) == 0.5:
        return None
    x, y = (Term(b, one).widened() for one in op.operands)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)

    def step(rest: Term, multiple: Term, least: Term) -> tuple[Term, ...]:
        is_short = multiple * 2 <= rest
        rest = where(~is_short & (multiple <= rest), rest - multiple, rest)
        return rest, where(is_short, multiple * 2, (multiple / 2).maximum(least)), least

    least = where(is_defined, abs(y), 1)
    rest = iterate(step, lambda rest, multiple, least: rest >= least, where(is_defined, abs(x), 0), least, least)[0]
    signed = where(x > 0, rest, where(x < 0, -rest, x))
    return where(~is_defined, math.nan, signed).to(op.result.dtype).value
