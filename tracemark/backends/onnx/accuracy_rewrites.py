"""Replaces the kernels of ONNX Runtime that are less accurate than eager's, for some input that the model accepts."""

from collections.abc import Sequence

import torch

from tracemark.backends.onnx.emitters.elementwise import shows_small_errors
from tracemark.ir import Builder, Module, Op, Rewriter, Rules, Value, dims
from tracemark.ir.definition import as_tuple
from tracemark.ir.matching import producer
from tracemark.ir.ops.activations import Elu
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.ops.normalization import InstanceNorm

RULES = Rules()

_MOST_TERMS = {"layer_norm": 2**16, "instance_norm": 2**18, "rms_norm": 2**15, "skip_rms_norm": 2**14}
"""Each norm's kernel adds its squares into a few float32 totals, which stay within about 1e-4 over this many."""


@RULES.on("layer_norm", "rms_norm", "skip_rms_norm")
def spell_out_long_norm(b: Builder, op: Op) -> Sequence[Value] | None:
    """Plain sums are made accurate at any length when they are written."""
    x, parameter = op.operands[0], op.operands[-1]
    # ONNX Runtime may join a sum and the norm after it into one of its skip kernels.
    kernel = "skip_rms_norm" if producer(x, "add") and parameter.rank == 1 else op.kind
    if dims.at_most(parameter.type.numel, _MOST_TERMS[kernel]):
        return None
    assert op.definition.decompose is not None
    return as_tuple(op.definition.decompose(b, *op.operands, **op.attributes))


def guard_instance_norms(module: Module, rewriter: Rewriter) -> None:
    """Give the kernel only the sizes that it is accurate for, and never zero pixels, on which it kills the process.

    This is no rule, since a rule would match the guarded op again.
    """
    for op in [op for graph in module.graphs() for op in graph.walk() if op.kind == "instance_norm"]:
        rewriter.rewrite(op, _choose_by_pixels)


def _choose_by_pixels(b: Builder, op: Op) -> Value | None:
    pixels = dims.product(op.result.shape[2:])
    fitting = dims.minimum(dims.maximum(pixels, 1), _MOST_TERMS[op.kind])

    def by_kernel(inner: Builder) -> Value:
        return inner.build(op.kind, *op.operands, **op.attributes).result

    def by_sums(inner: Builder) -> Value:
        return InstanceNorm.decompose(inner, *op.operands, **op.attributes)

    if op.result.dtype == torch.float64 or pixels == fitting:
        return None
    if dims.differ(pixels, fitting):
        return by_sums(b)
    return choose(b, b.equal(b.tensor(pixels, torch.int64), fitting), by_kernel, by_sums)


@RULES.on("elu")
def spell_out_elu(b: Builder, op: Op) -> Value | None:
    """The kernel computes `exp(x) - 1`, which cancels near zero."""
    return Elu.decompose(b, *op.operands, **op.attributes) if shows_small_errors(op.result) else None


@RULES.on("cumprod")
def multiply_in_float64(b: Builder, op: Op) -> Value | None:
    """Eager keeps the running product in float64."""
    (x,) = op.operands
    if x.dtype != torch.float32:
        return None
    return b.cast(b.cumprod(b.cast(x, torch.float64), **op.attributes), x.dtype)


@RULES.on("log_softmax")
def spell_out_log_softmax(b: Builder, op: Op) -> Value | None:
    """The float64 kernel clamps the sum before taking its logarithm, which turns a NaN into a number."""
    (x,), axes = op.operands, (op["axis"],)
    if x.dtype != torch.float64:
        return None
    shifted = b.sub(x, b.reduce_max(x, axes=axes))
    return b.build("sub", shifted, b.log(b.reduce_sum(b.exp(shifted), axes=axes))).result
