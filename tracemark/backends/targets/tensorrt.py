"""Describes TensorRT as a target, and refuses what it cannot build once every other rule has had its turn.

The limits come from trial builds, since TensorRT's `supports_operator` errs both ways. The graphs keep to standard ONNX
and, bfloat16 aside, to ONNX Runtime's kernels, so their results can be checked there.
"""

import math

import torch

from tracemark.backends.targets import bitwise_rules, float8_rules, tensorrt_rules
from tracemark.backends.targets.attention_rules import ATTENTION_OPSET
from tracemark.backends.targets.kernel_dtypes import BFLOAT16_KINDS, BFLOAT16_OPSET
from tracemark.backends.targets.quantized_models import TensorRTForms
from tracemark.backends.targets.tensorrt_rules import CARRIERS, QUANTIZING
from tracemark.errors import NO_FLOAT64
from tracemark.ir import Builder, Op, Rules, dims
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import dtype_name
from tracemark.passes.precision.notes import MEANT_FOR
from tracemark.passes.target import Target

NO_SHAPES_FROM_DATA = "TensorRT cannot make a tensor whose shape depends on the data"

_LIMITS = Rules()
_MOST_AXES = 8
_LARGEST_K = 3840
_WITHOUT_KERNELS = ("rms_norm", "cumprod", "nms", "roi_align", "roi_pool", "deform_conv")
_BYTES = (torch.uint8, torch.int8)
_BFLOAT16_KINDS = BFLOAT16_KINDS - {"grid_sample"}


def is_meant_for_bfloat16(op: Op) -> bool:
    """Return whether bfloat16 is the precision of the op's model or policy. That of an autocast region is not."""
    return (MEANT_FOR, "bf16") in op.notes


def tensorrt_target(standard: Target) -> Target:
    """Return TensorRT's target, given that of standard ONNX at the same opset."""
    opset = standard.opset

    def keeps_bfloat16(op: Op) -> bool:
        if opset < BFLOAT16_OPSET and op.kind in _BFLOAT16_KINDS and is_meant_for_bfloat16(op):
            raise Unsupported(f"bf16 cannot be honoured at opset {opset}; it needs {BFLOAT16_OPSET} or later")
        return opset >= BFLOAT16_OPSET and op.kind in _BFLOAT16_KINDS

    composites = {kind: keeps for kind, keeps in standard.composites.items() if kind not in _WITHOUT_KERNELS}
    composites["grid_sample"] = lambda op: op.result.rank == 4 and standard.keeps(op)
    rewrites = tensorrt_rules.REWRITES
    if opset >= ATTENTION_OPSET:
        composites["attention"] = tensorrt_rules.has_fused_kernel
        rewrites = Rules(rewrites, tensorrt_rules.ATTENTION_RULES)
    return Target(
        "tensorrt",
        opset,
        composites,
        {**standard.dtypes, "relu": set(standard.dtypes["relu"]) - {torch.int8, torch.int32}},
        rewrites,
        keeps_bfloat16,
        substitutes=Rules(tensorrt_rules.SUBSTITUTES, bitwise_rules.RULES, float8_rules.AVOIDING_RULES),
        limits=_LIMITS,
        passes=(TensorRTForms(opset).as_pass(),),
        quirks=frozenset(),
    )


@_LIMITS.on()
def refuse_types(b: Builder, op: Op) -> None:
    if op.kind == "constant":
        return
    for value in (*op.operands, *op.results):
        if value.dtype == torch.float64:
            raise Unsupported(NO_FLOAT64)
        is_taken = value.dtype in _BYTES and op.kind in ("cast", *QUANTIZING)
        if value.dtype in (*CARRIERS, torch.uint64) and not is_taken:
            raise Unsupported(f"TensorRT cannot pass {dtype_name(value.dtype)} into or out of an engine or a loop")
        if value.rank > _MOST_AXES:
            raise Unsupported(f"TensorRT's tensors have at most {_MOST_AXES} axes")


@_LIMITS.on("nonzero", "cond", "bind_size", "onnx_node")
def refuse_shape_from_data(b: Builder, op: Op) -> None:
    if shapes_by_data(op) if op.kind == "bind_size" else op.binds:
        raise Unsupported(NO_SHAPES_FROM_DATA)


def shapes_by_data(binding: Op) -> bool:
    """Return whether a `bind_size` turns a number that the graph computes into the shape of something."""
    if binding.operands[0].op is None or binding.graph is None:
        return False
    return any(op.kind != "size" and binding.binds[0] in op.needed_sizes() for op in binding.graph.walk())


@_LIMITS.on("scatter_elements")
def refuse_large_reduction(b: Builder, op: Op) -> None:
    if op["reduction"] != "none":
        raise Unsupported("TensorRT has no scatter that reduces, and this one may be too large to do by comparisons")


@_LIMITS.on("dft")
def refuse_long_transform(b: Builder, op: Op) -> None:
    raise Unsupported("TensorRT has no Fourier transform, and this one may be too long to do as a matrix product")


@_LIMITS.on("top_k")
def refuse_long_sort(b: Builder, op: Op) -> None:
    most = dims.bounds(op["k"])[1]
    if (most if math.isfinite(most) else dims.example(op["k"]) or 0) > _LARGEST_K:
        raise Unsupported(f"TensorRT sorts or selects at most {_LARGEST_K} elements")
