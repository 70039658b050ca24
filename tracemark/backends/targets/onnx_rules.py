"""Rewrites ops into the forms that ONNX Runtime computes most accurately and most quickly."""

from collections.abc import Sequence

import torch

from tracemark.backends.onnx.emitters.elementwise import shows_small_errors
from tracemark.backends.onnx.emitters.quantization import has_blockwise_kernel
from tracemark.backends.targets.old_kernels import top_k_with_nans
from tracemark.ir import Builder, Module, Op, Rewriter, Rules, Value, dims
from tracemark.ir.definition import as_tuple
from tracemark.ir.matching import producer
from tracemark.ir.ops.activations import Elu
from tracemark.ir.ops.complex_numbers import DFT
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.ops.deform_conv import DeformConv
from tracemark.ir.ops.normalization import InstanceNorm
from tracemark.ir.ops.quantization import QuantizedLinear, in_integers
from tracemark.ir.types import with_axis_replaced
from tracemark.passes.folding import folded

ACCURACY_RULES = Rules()
"""Rules that replace the kernels that are less accurate than eager's for some input that the model accepts."""
STANDARD_QUANTIZATION_RULES = Rules()
ONNXRUNTIME_QUANTIZATION_RULES = Rules()
SORTED_SCATTER_RULES = Rules()

_FEW_FACTORS = 16
_MOST_TERMS = {"layer_norm": 2**16, "instance_norm": 2**18, "rms_norm": 2**15, "skip_rms_norm": 2**14}
"""Each norm's kernel adds its squares into a few float32 totals, which stay within about 1e-4 over this many."""

_LONGEST_AS_MATMUL = 512


@ACCURACY_RULES.on("layer_norm", "rms_norm", "skip_rms_norm")
def spell_out_long_norm(b: Builder, op: Op) -> Sequence[Value] | None:
    """Replace a norm over too many elements for its kernel with plain sums, which are emitted so as not to drift."""
    x, parameter = op.operands[0], op.operands[-1]
    # ONNX Runtime may join a sum and the norm after it into one of its skip kernels.
    kernel = "skip_rms_norm" if producer(x, "add") and parameter.rank == 1 else op.kind
    if dims.at_most(parameter.type.numel, _MOST_TERMS[kernel]):
        return None
    assert op.definition.decompose is not None
    return as_tuple(op.definition.decompose(b, *op.operands, **op.attributes))


def guard_instance_norms(module: Module, rewriter: Rewriter) -> None:
    """Replace `instance_norm` with plain sums, or a branch to them, where it may have too many pixels for the kernel.

    This is a pass and not a rule, since a rule would match the guarded op again.
    """
    for op in [op for op in module.walk() if op.kind == "instance_norm"]:
        rewriter.rewrite(op, _choose_by_pixels)


def _choose_by_pixels(b: Builder, op: Op) -> Value | None:
    pixels, most = dims.product(op.result.shape[2:]), _MOST_TERMS[op.kind]

    def by_kernel(inner: Builder) -> Value:
        return inner.build(op.kind, *op.operands, **op.attributes).result

    def by_sums(inner: Builder) -> Value:
        return InstanceNorm.decompose(inner, *op.operands, **op.attributes)

    if pixels == 0 or dims.at_most(most + 1, pixels):
        return by_sums(b)
    if op.result.dtype == torch.float64 or dims.at_most(pixels, most):
        return None
    return choose(b, b.less_equal(b.tensor(pixels, torch.int64), most), by_kernel, by_sums)


def guard_deform_convs(module: Module, rewriter: Rewriter) -> None:
    """Branch from `deform_conv` to its decomposition where the first pixel of an image is not finite.

    For a point outside the image the kernel multiplies that pixel by zero, and so would spread its NaN to every border.
    """
    for op in [op for op in module.walk() if op.kind == "deform_conv"]:
        rewriter.rewrite(op, _choose_by_first_pixels)


def _choose_by_first_pixels(b: Builder, op: Op) -> Value:
    first = b.select(b.select(op.operands[0], 3, 0), 2, 0)
    return choose(
        b,
        b.is_all_finite(first),
        lambda inner: inner.build(op.kind, *op.operands, **op.attributes).result,
        lambda inner: DeformConv.decompose(inner, *op.operands, **op.attributes),
    )


@ACCURACY_RULES.on("elu")
def spell_out_elu(b: Builder, op: Op) -> Value | None:
    """Replace `elu` with its decomposition where small errors show. The kernel's `exp(x) - 1` cancels near zero."""
    return Elu.decompose(b, *op.operands, **op.attributes) if shows_small_errors(op.result) else None


@ACCURACY_RULES.on("cumprod")
def multiply_in_float64(b: Builder, op: Op) -> Value | None:
    """Replace a float32 `cumprod` with a float64 one between casts, since eager keeps the product in float64."""
    (x,) = op.operands
    if x.dtype != torch.float32:
        return None
    return b.cast(b.cumprod(b.cast(x, torch.float64), **op.attributes), x.dtype)


@ACCURACY_RULES.on("reduce_prod")
def multiply_many_in_float64(b: Builder, op: Op) -> Value | None:
    """Replace a long float32 product with a float64 one. The kernel's one running product overflows before eager's."""
    (x,) = op.operands
    if x.dtype != torch.float32 or dims.at_most(dims.product(x.shape[axis] for axis in op["axes"]), _FEW_FACTORS):
        return None
    return b.cast(b.reduce_prod(b.cast(x, torch.float64), **op.attributes), x.dtype)


@ACCURACY_RULES.on("log_softmax")
def spell_out_log_softmax(b: Builder, op: Op) -> Value | None:
    """Replace a float64 `log_softmax` with its formula. The kernel clamps the sum, which turns NaN into a number."""
    (x,), axes = op.operands, (op["axis"],)
    if x.dtype != torch.float64:
        return None
    shifted = b.sub(x, b.reduce_max(x, axes=axes))
    return b.build("sub", shifted, b.log(b.reduce_sum(b.exp(shifted), axes=axes))).result


@ACCURACY_RULES.on("dft")
def avoid_inaccurate_dft(b: Builder, op: Op) -> Value | None:
    """Replace a `dft` whose length is not a power of two with a `matmul` if it is short, or else a float64 `dft`.

    At such lengths ONNX Runtime's float32 kernel is five times slower, and its error grows with the length: 5e-4 of a
    typical coefficient at 400 points, and 2e-2 at 16,000.
    """
    (x,) = op.operands
    length = x.shape[op["axis"]]
    if isinstance(length, int) and length.bit_count() == 1:
        return None
    if isinstance(length, int) and length <= _LONGEST_AS_MATMUL:
        return as_matmul(b, x, op["axis"], length, op["onesided"])
    return None if x.dtype == torch.float64 else b.cast(b.dft(b.cast(x, torch.float64), **op.attributes), x.dtype)


def as_matmul(b: Builder, x: Value, axis: int, length: int, onesided: bool) -> Value:
    """Build a Fourier transform as a product with the matrix whose rows are the transforms of unit impulses."""
    numbers = length if x.shape[-1] == 1 else 2 * length
    impulses = torch.eye(numbers, dtype=x.dtype, device="cpu").reshape(numbers, length, -1)
    matrix = DFT.evaluate(impulses, axis=1, onesided=onesided).flatten(1)
    signals = b.move_axis(x, axis, -2)
    batch = signals.shape[:-2]
    spectra = b.matmul(b.reshape(signals, (*(batch or (1,)), numbers)), b.constant(matrix))
    return b.move_axis(b.reshape(spectra, (*batch, matrix.shape[1] // 2, 2)), -2, axis)


@SORTED_SCATTER_RULES.on("scatter_elements")
def scatter_only_extremes(b: Builder, op: Op) -> Value | None:
    """Replace a `scatter_elements` that takes maxima or minima, which came in opset 18, with sorts and a plain one."""
    (x, indices, updates), axis, reduction = op.operands, op["axis"], op["reduction"]
    if reduction not in ("max", "min"):
        return None
    if x.dtype == torch.bool:
        wide = b.scatter_elements(b.cast(x, torch.int32), indices, b.cast(updates, torch.int32), **op.attributes)
        return b.cast(wide, x.dtype)
    count, size = indices.shape[axis], x.shape[axis]
    # NaN sorts as the largest value, and must also win a minimum.
    is_negated = reduction == "min" and x.dtype.is_floating_point
    keys = b.neg(updates) if is_negated else updates
    _, by_value = top_k_with_nans(b, keys, axis=axis, k=count, largest=is_negated or reduction == "max")
    # The sort is stable, so the first update of each place is now its extreme.
    places, by_place = b.top_k(b.gather_elements(indices, by_value, axis=axis), axis=axis, k=count, largest=False)
    extremes = b.gather_elements(updates, b.gather_elements(by_value, by_place, axis=axis), axis=axis)
    combine = b.maximum if reduction == "max" else b.minimum
    combined = combine(b.gather_elements(x, places, axis=axis), extremes)
    before = b.concat([b.full(with_axis_replaced(places.shape, axis, 1), -1, places.dtype), places], axis)
    is_beaten = b.equal(places, b.slice(before, axis, 0, count))
    # The others go to a spare place at the end.
    roomy = b.concat([x, b.full(with_axis_replaced(x.shape, axis, 1), 0, x.dtype)], axis)
    places = b.where(is_beaten, b.tensor(size, places.dtype), places)
    return b.slice(b.scatter_elements(roomy, places, combined, axis=axis, reduction="none"), axis, 0, size)


@STANDARD_QUANTIZATION_RULES.on("dequantize")
@ONNXRUNTIME_QUANTIZATION_RULES.on("dequantize")
def make_activations_unsigned(b: Builder, op: Op) -> Value | None:
    """Replace `dequantize` of a `quantize` to int8 with the same pair in uint8."""
    # ONNX Runtime would do so itself, and break the graph if it has first moved the pair across a reshape or a pool.
    quantizer = producer(op.operands[0], "quantize")
    if not quantizer or quantizer["codes"] != torch.int8 or len(op.operands) > 2:
        return None
    codes = b.quantize(*quantizer.operands, codes=torch.uint8)
    return b.build("dequantize", codes, op.operands[1], **op.attributes).result


@ONNXRUNTIME_QUANTIZATION_RULES.on("quantized_linear")
def multiply_integers(b: Builder, op: Op) -> Value | None:
    """Replace a static int8 `quantized_linear` with an integer product. ONNX Runtime fuses only some Q/DQ pairs."""
    x, codes, scales, *bias = op.operands
    if op["activations"] != "static" or codes.dtype != torch.int8:
        return None
    form = {name: value for name, value in op.attributes.items() if name != "bits"}
    return in_integers(b, x, codes, scales, bias[0] if bias else None, **form)


@STANDARD_QUANTIZATION_RULES.on("quantized_linear")
def keep_nan_rows(b: Builder, op: Op) -> Value | None:
    """Replace `quantized_linear` of floats and integer weights with its decomposition, plus each input row's NaN."""
    # ONNX Runtime fuses such weights into a product that rounds the activations too, which turns NaN into a number.
    if op["activations"] != "float" or op.operands[1].dtype != torch.int8:
        return None
    product = QuantizedLinear.decompose(b, *op.operands, **op.attributes)
    return b.build("add", product, b.nan_marks(op.operands[0], axes=(product.rank - 1,))).result


@ONNXRUNTIME_QUANTIZATION_RULES.on("quantized_linear", "quantized_gather")
def widen_for_blockwise_kernel(b: Builder, op: Op) -> Value | None:
    """Replace a bfloat16 layer or lookup with one in float32, whose kernel does not expand the weight on each call."""
    if op.result.dtype != torch.bfloat16 or not has_blockwise_kernel(op):
        return None
    x, codes, scales, *bias = (
        b.cast(one, torch.float32) if one.dtype == op.result.dtype else one for one in op.operands
    )
    constant = folded(scales)
    assert constant is not None
    return b.cast(b.build(op.kind, x, codes, b.constant(constant), *bias, **op.attributes).result, op.result.dtype)


@ONNXRUNTIME_QUANTIZATION_RULES.on("quantized_linear")
def keep_nan_rows_without_kernel(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    """Replace `quantized_linear` as `keep_nan_rows` does, unless ONNX Runtime has a blockwise kernel for it."""
    return None if has_blockwise_kernel(op) else keep_nan_rows(b, op)


@ONNXRUNTIME_QUANTIZATION_RULES.on("dequantize")
def expand_weight_once(b: Builder, op: Op) -> Value | None:
    """Replace `dequantize` of a weight with `cast` and `mul`, which ONNX Runtime runs at load and not on each call."""
    codes, scales, *zeros = op.operands
    if zeros or not codes.constant or scales.rank != 1 or (codes.dtype == torch.int8 and _meets_codes(op.result)):
        return None
    per_channel = b.reshape(scales, scales.shape + (1,) * (codes.rank - op["axis"] - 1))
    weight: Value = b.mul(b.cast(codes, scales.dtype), per_channel)
    return weight


def _meets_codes(weight: Value) -> bool:
    """Return whether a layer multiplies the weight by quantised activations, and so becomes an integer kernel."""
    inputs = (user.operands[0] for user in weight.users if user.operands[0] is not weight)
    return any(producer(one, "dequantize") for one in inputs)
