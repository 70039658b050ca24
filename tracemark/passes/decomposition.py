"""Replaces the ops and dtypes that a target has no kernel for."""

from collections.abc import Callable, Sequence

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.definition import DEFINITIONS, as_tuple
from tracemark.ir.formulas import arithmetic, error_function, trigonometry
from tracemark.ir.formulas.terms import Term
from tracemark.ir.matching import uniform_number
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import dtype_name
from tracemark.passes.target import Target

_WIDER = {
    torch.bool: (torch.uint8, torch.int32, torch.int64),
    torch.uint8: (torch.int32, torch.int64),
    torch.int8: (torch.int32, torch.int64),
    torch.int16: (torch.int32, torch.int64),
    torch.uint16: (torch.int32, torch.int64),
    torch.int32: (torch.int64,),
    torch.uint32: (torch.int64,),
    torch.float16: (torch.float32,),
    torch.bfloat16: (torch.float32,),
    torch.float32: (torch.float64,),
}


def decomposition_rules(target: Target) -> Rules:
    """Build the rules that expand each composite op for which the target has no kernel.

    Before:
        y = linear(x, w, bias)
    After:
        turned = transpose(w, perm=[1, 0])
        product = matmul(x, turned)
        y = add(product, bias)
    """
    rules = Rules()

    @rules.on(*(kind for kind, definition in DEFINITIONS.items() if definition.decompose))
    def decompose(b: Builder, op: Op) -> Sequence[Value] | None:
        if target.keeps(op):
            return None
        assert op.definition.decompose is not None
        return as_tuple(op.definition.decompose(b, *op.operands, **op.attributes))

    return rules


def legalization_rules(target: Target) -> Rules:
    """Build the rules that compute an op in a wider dtype, or from other ops, where the target lacks its dtype.

    They never narrow a dtype, and refuse an op that would need it.

    Before:
        y = exp(x)  # x is bfloat16
    After:
        wide = cast(x, dtype=float32)
        result = exp(wide)
        y = cast(result, dtype=bfloat16)
    """
    rules = Rules()

    @rules.on(*target.dtypes)
    def widen(b: Builder, op: Op) -> Sequence[Value] | None:
        first_data = 1 if op.kind in ("where", "dequantize") else 0
        dtype, supported = op.operands[first_data].dtype, target.dtypes.get(op.kind)
        if supported is None or dtype in supported or (dtype == torch.bfloat16 and target.keeps_bfloat16(op)):
            return None
        wider = next((one for one in _WIDER.get(dtype, ()) if one in supported), None)
        if wider is None and op.kind in _FORMULAS:
            return [_FORMULAS[op.kind](*(Term(b, operand) for operand in op.operands), **op.attributes).value]
        if wider is None:
            raise Unsupported(
                f"the target {target.name} has no {op.kind} kernel for {dtype_name(dtype)}, and a "
                "narrower dtype would change the result; cast the operands in the model if that is acceptable"
            )
        data = [b.cast(operand, wider) if operand.dtype == dtype else operand for operand in op.operands[first_data:]]
        wide = b.build(op.kind, *op.operands[:first_data], *data, **op.attributes)
        return [b.cast(new, old.dtype) for new, old in zip(wide.results, op.results, strict=True)]

    return rules


def _integer_power(base: Term, exponent: Term) -> Term:
    number = uniform_number(exponent.value)
    if isinstance(number, int) and number > 0 and not exponent.value.rank:
        return arithmetic.fixed_power(base, number)
    return arithmetic.power(base, exponent)


_FORMULAS: dict[str, Callable[..., Term]] = {
    "relu": lambda x: x.maximum(0),
    "pow": _integer_power,
    "erf": error_function.erf,
    **{
        kind: getattr(trigonometry, kind)
        for kind in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
}
"""Elementwise ops built from others at full precision, for the dtypes that cannot be widened to a kernel's."""
