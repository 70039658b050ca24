"""Applies a plan: builds each op at its chosen precision, and lets the casts between neighbours cancel.

Cancelling builds no ops, so each op keeps its own origins and does not collect those of the ops before it.
This is "fp16", with the weights' constants left out.

Before:

    t2 = linear(x, t0)
    t3 = linear(t2, t1)

After:

    t0 = cast(x, dtype=float16)
    t2 = linear(t0, t1)
    t4 = linear(t2, t3)
    t5 = cast(t4, dtype=float32)
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tracemark.errors import ConversionError
from tracemark.ir import Builder, EntryPoint, Module, Op, Rewriter, Value
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.matching import REARRANGING
from tracemark.ir.ops.quantization import LARGEST_CODE, rounded
from tracemark.passes.precision import quantizers
from tracemark.passes.precision.formats import FLOATS, QUANTIZATIONS, Calibration, Choice, Quantization, dtype_label
from tracemark.passes.precision.hazards import finite_peak
from tracemark.passes.precision.notes import note_choice
from tracemark.passes.precision.survey import Site, float_dtype

_LEAST_SCALE = 1e-30
_UNCALIBRATED = Calibration(0, 0, 0)
_KEEPING_FINITE = (
    *(*REARRANGING, "concat", "repeat_pixels", "max_pool", "avg_pool"),
    *("add", "mul", "relu", "leaky_relu", "clip", "sigmoid", "hard_sigmoid", "gelu"),
)


def apply_choices(
    module: Module,
    rewriter: Rewriter,
    choices: Mapping[Op, Choice],
    block_size: int | None = None,
    interface: tuple[Mapping[str, torch.dtype], torch.dtype] | None = None,
) -> None:
    """Rewrite each op at its chosen precision."""
    # `interface` is the dtype that each entry point's inputs, outputs and states leave, and the one that they take.
    forms = FormBuilder(block_size, gathered_weights(choices), _read_in_several_dtypes(module, choices))
    restorers: list[Op] = []

    def retype(choice: Choice, b: Builder, op: Op) -> Sequence[Value]:
        results = []
        for old, new in zip(op.results, forms.build(b, op, op.operands, choice), strict=True):
            if new.dtype != old.dtype:
                restorers.append(b.build("cast", new, dtype=old.dtype))
                new.holds, new = old.holds.copy(), restorers[-1].result
            results.append(new)
        return results

    for op, choice in choices.items():
        note_choice(rewriter, op, choice)
        if op.graph and choice.precision != dtype_label(float_dtype(op) or torch.float32):
            rewriter.rewrite(op, partial(retype, choice))
    if interface:
        olds, new = interface
        module.states = {name: _retyped(one, {*olds.values()} - {new}, new) for name, one in module.states.items()}
        for name, entry in module.entry_points.items():
            restorers += _retype_interface(entry, rewriter, olds[name], new) if olds[name] != new else []
    for restorer in restorers:
        for reader in list(restorer.result.users):
            if isinstance(reader, Op) and reader.kind == "cast":
                rewriter.rewrite(reader, partial(_recast, restorer.operands[0]))


def gathered_weights(ops: Iterable[Op]) -> frozenset[Constant]:
    return frozenset(site.weight for op in ops if op.kind == "gather" and (site := Site.of(op)))


@dataclass(frozen=True, slots=True)
class FormBuilder:
    """A builder of one op at a chosen precision."""

    block_size: int | None
    tables: frozenset[Constant]
    """The weights that something gathers from."""
    shared_wide: frozenset[Constant] = frozenset()
    """The weights whose readers differ in dtype. Each is stored once, as it is, and cast when the model loads."""

    def build(self, b: Builder, op: Op, operands: Sequence[Value], choice: Choice) -> Sequence[Value]:
        """Build the op's results in the chosen dtype, from operands in their original ones."""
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
        if choice.cache_ranges is not None:
            steps = (choice.cache_ranges / LARGEST_CODE[torch.int8]).chunk(2)
            given[1:3] = (b.round_cache(one, scales=step.tolist()) for one, step in zip(given[1:3], steps, strict=True))
        if site is None or choice.quantization is None:
            return b.build(op.kind, *given, **op.attributes).results
        form, calibration = QUANTIZATIONS[choice.quantization], choice.calibration or _UNCALIBRATED
        if form.activations == "static" and site.kind != "gather" and not _is_made_of_codes(operands[0]):
            # Putting NaN in the result would take a further pass over it.
            b.require(b.is_all_finite(given[0]), message="a statically quantised layer was given a NaN or an infinity")
        if site.kind == "linear":
            return [self._linear(b, site, form, choice, *given)]
        bias = given[2] if site.kind == "conv" and len(given) > 2 else None
        codes, scales = map(b.constant, self._quantized(site.weight, form, choice, new, bias))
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
        return b.constant(_converted(value.constant, dtype))

    def _quantized(
        self, weight: Constant, form: Quantization, choice: Choice, floats: torch.dtype, bias: Value | None
    ) -> tuple[Constant, Constant]:
        if choice.compensated:
            return choice.compensated
        calibration = choice.calibration or _UNCALIBRATED
        block = quantizers.block_for(form, self.block_size, weight.type.shape[1]) if weight.type.rank == 2 else None
        # A tied table has no bias, and must get the same codes.
        known = bias and weight not in self.tables and bias.constant
        in_units = quantizers.in_units(known, _scale(calibration.input_peak, form)) if known else None
        return quantizers.quantized(weight, form, block, floats, in_units, choice.rounding)

    def _linear(
        self,
        b: Builder,
        site: Site,
        form: Quantization,
        choice: Choice,
        x: Value,
        _: Value,
        bias: Value | None = None,
    ) -> Value:
        calibration = choice.calibration or _UNCALIBRATED
        weight, means = site.weight, calibration.means
        if form.activations != "float" and calibration.balance is not None:
            weight = quantizers.balanced(weight, calibration.balance)
            x = b.mul(x, b.constant(calibration.balance.reciprocal().to(x.dtype)))
            means = None if means is None else means / calibration.balance
        codes, scales = self._quantized(weight, form, choice, x.dtype, bias)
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


def _is_made_of_codes(x: Value) -> bool:
    """Return whether `x` comes from quantised results and constants alone, by ops that keep numbers finite."""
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


def _converted(constant: Constant, dtype: torch.dtype) -> Constant:
    return Recipe(constant.type.with_dtype(dtype), "converted", lambda tensor: tensor.to(dtype), (constant,))


def _recast(source: Value, b: Builder, op: Op) -> Value:
    return b.cast(source, op["dtype"])


def _read_in_several_dtypes(module: Module, choices: Mapping[Op, Choice]) -> frozenset[Constant]:
    dtypes: defaultdict[Constant, set[torch.dtype]] = defaultdict(set)
    for op in module.walk():
        for constant in (one.constant for one in op.operands if one.constant and not one.constant.is_small):
            is_retyped = op in choices and choices[op].floats in FLOATS
            dtypes[constant].add(FLOATS[choices[op].floats] if is_retyped else constant.type.dtype)
    return frozenset(constant for constant, read_as in dtypes.items() if len(read_as) > 1)


def _retyped(initial: Constant, olds: Collection[torch.dtype], new: torch.dtype) -> Constant:
    if initial.type.dtype not in olds:
        return initial
    if (peak := finite_peak(initial.tensor())) > torch.finfo(new).max:
        raise ConversionError(
            f"the state {initial.name!r} holds {peak:.3g}, beyond {dtype_label(new)}; drop convert_io"
        )
    return _converted(initial, new)


def _retype_interface(entry: EntryPoint, rewriter: Rewriter, old: torch.dtype, new: torch.dtype) -> list[Op]:
    """Change the dtype of the inputs and outputs, and return the casts that take the inputs back to the old one."""

    def cast(b: Builder, value: Value, dtype: torch.dtype) -> Op:
        op = b.build("cast", value, dtype=dtype)
        rewriter.note(op, precision=dtype_label(new), precision_reason="inputs and outputs are to have it")
        return op

    graph, restorers = entry.graph, []
    graph.set_results(
        [
            cast(rewriter.appending(graph, (output.origin,)), result, new).result if result.dtype == old else result
            for output, result in zip(entry.outputs, graph.results, strict=True)
        ]
    )
    for argument in (one for one in graph.arguments if one.dtype == old):
        argument.type, readers = argument.type.with_dtype(new), list(argument.users)
        if first := next((user for user in readers if isinstance(user, Op)), None):
            restorers.append(cast(Builder(graph, first.origins, before=graph.first), argument, old))
            for reader in readers:
                reader.replace_operand(argument, restorers[-1].result)
    return restorers
