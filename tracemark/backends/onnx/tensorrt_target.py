"""TensorRT as a target. What it builds was learnt from trial builds, since `supports_operator` errs both ways.

The graphs keep to standard ONNX and, bfloat16 aside, to ONNX Runtime's kernels, so their results can be checked there.
"""

from collections.abc import Callable, Mapping

import torch

from tracemark.backends.onnx.kernel_dtypes import KERNEL_DTYPES
from tracemark.backends.onnx.tensorrt_rules import attention, floats, fourier, integers, layers, limits, scatters
from tracemark.ir import Builder, Op, Rules
from tracemark.passes.target import Target

ATTENTION_OPSET = 23

_DTYPES = {
    kind: dtypes | {torch.bfloat16} if torch.float16 in dtypes else dtypes for kind, dtypes in KERNEL_DTYPES.items()
}
_DTYPES["relu"] -= {torch.int8, torch.int32}
_DTYPES["grid_sample"] -= {torch.bfloat16}

_CHECKS = Rules()


@_CHECKS.on("require")
def _drop_check(b: Builder, op: Op) -> tuple[()]:
    """An engine cannot fail on its data."""
    return ()


def tensorrt_target(standard: Mapping[str, Callable[[Op], bool]], opset: int) -> Target:
    """`standard` has the composites that standard ONNX has an operator for."""
    composites = {kind: keeps for kind, keeps in standard.items() if kind not in ("rms_norm", "cumprod")}
    composites["grid_sample"] = lambda op: op.result.rank == 4 and standard["grid_sample"](op)
    rewrites = Rules(_CHECKS, fourier.RULES, scatters.RULES, layers.RULES)
    if opset >= ATTENTION_OPSET:
        composites["attention"] = attention.has_fused_kernel
        rewrites = Rules(rewrites, attention.RULES)
    substitutes = Rules(integers.RULES, floats.RULES)
    return Target("tensorrt", composites, _DTYPES, rewrites, substitutes, limits.RULES, quirks=frozenset())
