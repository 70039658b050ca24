"""TensorRT as a target. What it builds was learnt from trial builds, since `supports_operator` errs both ways.

The graphs keep to standard ONNX and, bfloat16 aside, to ONNX Runtime's kernels, so their results can be checked there.
"""

import torch

from tracemark.backends.onnx.tensorrt_rules import attention, floats, fourier, layers, limits, quantization, scatters
from tracemark.backends.targets import tensorrt_rules
from tracemark.backends.targets.kernel_dtypes import BFLOAT16_KINDS, BFLOAT16_OPSET
from tracemark.backends.targets.onnx_rules import ATTENTION_OPSET
from tracemark.ir import Builder, Op, Rules
from tracemark.passes.target import Target

_BFLOAT16_KINDS = BFLOAT16_KINDS - {"grid_sample"}
_CHECKS = Rules()


@_CHECKS.on("require")
def _drop_check(b: Builder, op: Op) -> tuple[()]:
    """An engine cannot fail on its data."""
    return ()


def tensorrt_target(standard: Target, opset: int) -> Target:
    """As it differs from standard ONNX at that opset."""

    def keeps_bfloat16(op: Op) -> bool:
        return op.kind in _BFLOAT16_KINDS and (opset >= BFLOAT16_OPSET or standard.keeps_bfloat16(op))

    composites = {kind: keeps for kind, keeps in standard.composites.items() if kind not in ("rms_norm", "cumprod")}
    composites["grid_sample"] = lambda op: op.result.rank == 4 and standard.keeps(op)
    rewrites = Rules(_CHECKS, fourier.RULES, scatters.RULES, layers.RULES, quantization.RULES)
    if opset >= ATTENTION_OPSET:
        composites["attention"] = attention.has_fused_kernel
        rewrites = Rules(rewrites, attention.RULES)
    return Target(
        "tensorrt",
        composites,
        {**standard.dtypes, "relu": set(standard.dtypes["relu"]) - {torch.int8, torch.int32}},
        rewrites,
        keeps_bfloat16,
        substitutes=Rules(tensorrt_rules.RULES, floats.RULES),
        limits=limits.RULES,
        quirks=frozenset(),
    )
