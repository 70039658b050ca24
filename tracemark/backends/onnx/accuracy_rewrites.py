"""Replaces the kernels of ONNX Runtime that are less accurate than eager's, for some input that the model accepts."""

from collections.abc import Sequence

import torch

from tracemark.backends.onnx.emitters.elementwise import shows_small_errors
from tracemark.ir import Builder, Op, Rules, Value, dims
from tracemark.ir.definition import as_tuple
from tracemark.ir.matching import producer
from tracemark.ir.ops.activations import Elu
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.ops.normalization import InstanceNorm

RULES = Rules()

_MOST_TERMS = {"layer_norm": 2**16, "instance_norm": 2**16, "rms_norm": 2**15, "skip_rms_norm": 2**14}
"""Each norm's kernel adds its squares into a few float32 totals, which stay within 1e-4 over this many."""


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


@RULES.on("instance_norm")
def choose_instance_norm_by_size(b: Builder, op: Op) -> Value | None:
    """The kernel gets only the sizes that it is accurate for, and never zero pixels, on which it kills the process."""
    x, weight, bias = op.operands
    pixels, most = dims.product(x.shape[2:]), _MOST_TERMS[op.kind]
    fitting = dims.minimum(dims.maximum(pixels, 1), most)

    def by_kernel(inner: Builder) -> Value:
        # With this size the new op is known to fit, so it is not rewritten again.
        rows = inner.reshape(x, (*x.shape[:2], fitting))
        return inner.reshape(inner.instance_norm(rows, weight, bias, **op.attributes), x.shape)

    def by_sums(inner: Builder) -> Value:
        return InstanceNorm.decompose(inner, x, weight, bias, **op.attributes)

    if x.dtype == torch.float64 or (dims.at_most(1, pixels) and dims.at_most(pixels, most)):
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
