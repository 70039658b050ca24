"""Builds one op at a chosen precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tracemark.ir import Builder, Op, Value
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.matching import REARRANGING
from tracemark.ir.ops.quantization import LARGEST_CODE, rounded
from tracemark.passes.precision import quantizers
from tracemark.passes.precision.choice import Calibration, Choice
from tracemark.passes.precision.formats import FLOATS, QUANTIZATIONS, Quantization
from tracemark.passes.precision.survey import Site, float_dtype

_LEAST_SCALE = 1e-30
_KEEPING_FINITE = (
    *(*REARRANGING, "concat", "repeat_pixels", "max_pool", "avg_pool"),
    *("add", "mul", "relu", "leaky_relu", "clip", "sigmoid", "hard_sigmoid", "gelu"),
)


@dataclass(frozen=True, slots=True)
class FormBuilder:
    block_size: int | None
    tables: frozenset[Constant]
    """The weights that something gathers from."""
    shared_wide: frozenset[Constant] = frozenset()
    """The weights whose readers differ in dtype. Each is stored once, as it is, and cast when the model loads."""

    def build(self, b: Builder, op: Op, operands: Sequence[Value], choice: Choice) -> Sequence[Value]:
        """The op's results, in the chosen dtype, from operands in their original ones."""
        old, new, site = float_dtype(op), FLOATS[choice.floats], Site.of(op)
        if op.kind == "cast":
            return b.build("cast", *operands, dtype=new).results
        kept = {site.position} if site and choice.quantization else set()
        if op.kind == "attention" and old == torch.float32:
            kept.add(3)
        given = [
            self._cast(b, one, new) if one.dtype == old and index not in kept else one
            for index, one in enumerate(operands)
        ]
        if site is None or choice.quantization is None:
            return b.build(op.kind, *given, **op.attributes).results
        form, calibration = QUANTIZATIONS[choice.quantization], choice.calibration or Calibration(0, 0, 0)
        if form.activations == "static" and site.kind != "gather" and not _is_made_of_codes(operands[0]):
            _require_finite(b, given[0])
        if site.kind == "linear":
            return [self._linear(b, site, form, calibration, *given)]
        bias = given[2] if site.kind == "conv" and len(given) > 2 else None
        codes, scales = map(b.constant, self._quantized(site.weight, form, calibration, new, bias))
        if site.kind == "gather":
            return [b.quantized_gather(given[1], codes, scales, bits=form.bits, activations=form.activations)]
        x, weight = given[0], b.dequantize(codes, scales, axis=0, bits=form.bits)
        if form.activations == "static":
            x = rounded(b, x, _scale(calibration.input_peak, form), form.codes)
        result = b.build(op.kind, x, weight, *given[2:], **op.attributes).result
        # An integer convolution has to give integers.
        gives_codes = form.activations == "static" and form.codes == torch.int8
        return [rounded(b, result, _scale(calibration.output_peak, form), form.codes) if gives_codes else result]

    def _cast(self, b: Builder, value: Value, dtype: torch.dtype) -> Value:
        if value.constant is None or value.dtype == dtype or value.constant in self.shared_wide:
            return b.cast(value, dtype)
        return b.constant(converted(value.constant, dtype))

    def _quantized(
        self, weight: Constant, form: Quantization, calibration: Calibration, floats: torch.dtype, bias: Value | None
    ) -> tuple[Constant, Constant]:
        block = quantizers.block_for(form, self.block_size, weight.type.shape[1]) if weight.type.rank == 2 else None
        # A tied table has no bias, and must get the same codes.
        known = bias and weight not in self.tables and bias.constant
        in_units = quantizers.in_units(known, _scale(calibration.input_peak, form)) if known else None
        return quantizers.quantized(weight, form, block, floats, in_units)

    def _linear(
        self,
        b: Builder,
        site: Site,
        form: Quantization,
        calibration: Calibration,
        x: Value,
        _: Value,
        bias: Value | None = None,
    ) -> Value:
        weight, means = site.weight, calibration.means
        if form.activations != "float" and calibration.balance is not None:
            weight = quantizers.balanced(weight, calibration.balance)
            x = b.mul(x, b.constant(calibration.balance.reciprocal().to(x.dtype)))
            means = None if means is None else means / calibration.balance
        codes, scales = self._quantized(weight, form, calibration, x.dtype, bias)
        if means is not None and scales.type.rank == 1 and (bias is None or bias.constant):
            bias = b.constant(quantizers.corrected_bias(weight, codes, scales, means, bias.constant if bias else None))
        result: Value = b.quantized_linear(
            *(x, b.constant(codes), b.constant(scales), bias),
            bits=form.bits,
            activations=form.activations,
            input_scale=_scale(calibration.input_peak, form) if form.activations == "static" else 0.0,
            tied=site.weight in self.tables,
        )
        return result


def _require_finite(b: Builder, x: Value) -> None:
    """Fail the run on what codes cannot hold. Putting NaN in the result would take a further pass over it."""
    mark = b.reshape(b.nan_marks(x, axes=range(x.rank)), ())
    b.require(b.equal(mark, 0.0), message="a statically quantised layer was given a NaN or an infinity")


def _is_made_of_codes(x: Value) -> bool:
    """Whether it comes from quantised results and constants alone, by ops that keep finite numbers finite."""
    pending, seen = [x], {x}
    while pending:
        op = pending.pop().op
        if op is None or op.kind not in (*_KEEPING_FINITE, "dequantize", "constant"):
            return False
        fresh = set(op.operands) - seen if op.kind in _KEEPING_FINITE else set()
        pending += fresh
        seen |= fresh
    return True


def _scale(peak: float, form: Quantization) -> float:
    return max(peak / LARGEST_CODE[form.codes], _LEAST_SCALE)


def converted(constant: Constant, dtype: torch.dtype) -> Constant:
    return Recipe(constant.type.with_dtype(dtype), "converted", lambda tensor: tensor.to(dtype), (constant,))
