"""Describes ONNX Runtime's CUDA provider as the target of an asset.

The graphs keep to the kernels that the provider has, so that no tensor goes back to the CPU on its way through. They
run on the CPU as well, which is how a save is checked, and so they keep the CPU's workarounds.
`make placement` tests this file against the provider itself.
"""

from dataclasses import replace
from functools import partial

import torch

from tracemark.backends.onnx.emitters.quantization import has_blockwise_kernel
from tracemark.backends.targets import cuda_rules, onnx_rules
from tracemark.formats.providers import CUDA
from tracemark.ir import Op, Rules
from tracemark.passes.fusion import linear_layers
from tracemark.passes.fusion.caches import fuse_caches
from tracemark.passes.manager import Pass
from tracemark.passes.narrow_caches import narrow_caches
from tracemark.passes.pipeline import FUSE_CACHES, FUSE_SKIP_NORMS, PACK_PROJECTIONS
from tracemark.passes.target import Quirk, Target

CUDA_OPSET = 21
"""The last opset for which the provider has MaxPool, InstanceNormalization and Elu.

Attention, RMS norm and rotary embedding came later, and are written as ONNX Runtime's own operators instead.
"""

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = frozenset({torch.float16, torch.float32, torch.float64})
_WIDE_NUMBERS = _FLOATS | {torch.int32, torch.int64}

_WITHOUT_KERNELS = ("integer_linear", "roi_pool", "antialiased_resize")

_FEWER_DTYPES = {
    _FLOATS: "relu",
    _WIDE_NUMBERS: "minimum maximum less less_equal remainder",
    _WIDE_NUMBERS | {torch.uint8}: "where",
    _WIDE_NUMBERS | {torch.bool}: "equal",
    _FLOATS | {torch.int64, torch.bool}: "gather_nd",
    _FLOATS - {torch.float64}: "instance_norm",
    frozenset({torch.float32}): "grid_sample",
}
"""The ops for which the provider lacks some of the CPU's dtypes, with those that both have."""

_IN_BFLOAT16 = (
    "add sub mul div pow neg abs sqrt exp erf tanh sigmoid relu gelu minimum maximum where is_nan expand pad gather_nd "
    "matmul linear softmax reduce_sum reduce_mean nan_marks layer_norm rms_norm rotary_embedding"
)
_BFLOAT16_KINDS = frozenset(_IN_BFLOAT16.split())
"""The ops that have a bfloat16 kernel at this opset. The others, convolution among them, are computed in float32."""

_PASSES = (
    Pass("check-divisors", cuda_rules.check_divisors),
    Pass("narrow-caches", narrow_caches),
    # The provider has no GroupQueryAttention in float32, so such a decoder's attention stays matrix products.
    replace(FUSE_CACHES, run=partial(fuse_caches, dtypes=_HALVES)),
    PACK_PROJECTIONS,
    FUSE_SKIP_NORMS,
)


def cuda_target(on_cpu: Target) -> Target:
    """Return the CUDA provider's target, given that of the CPU provider at `CUDA_OPSET`."""
    composites = {
        **on_cpu.composites,
        **dict.fromkeys(("quantized_linear", "quantized_gather"), has_blockwise_kernel),
        "linear": lambda op: op.result.dtype.is_floating_point,
        "rms_norm": on_cpu.composites["layer_norm"],
        "rotary_embedding": _has_rotary_kernel,
    }
    composites = {kind: keeps for kind, keeps in composites.items() if kind not in _WITHOUT_KERNELS}
    fewer = {kind: dtypes for dtypes, kinds in _FEWER_DTYPES.items() for kind in kinds.split()}
    return replace(
        on_cpu,
        name="cuda",
        provider=CUDA,
        composites=composites,
        dtypes={**on_cpu.dtypes, **fewer},
        keeps_bfloat16=lambda op: op.kind in _BFLOAT16_KINDS,
        rewrites=Rules(onnx_rules.ACCURACY_RULES, linear_layers.RULES, cuda_rules.REWRITES),
        substitutes=Rules(on_cpu.substitutes, cuda_rules.SUBSTITUTES),
        passes=(*on_cpu.passes, *_PASSES),
        quirks=on_cpu.quirks - {Quirk.ROUNDED_ACTIVATIONS} | {Quirk.MISREAD_TABLES},
    )


def _has_rotary_kernel(op: Op) -> bool:
    # The kernel gives each feature of a head a thread of one block.
    width = op.result.shape[2]
    fits = isinstance(width, int) and 0 < width // op["heads"] <= cuda_rules.MOST_HEAD_FEATURES
    return fits and op.result.dtype != torch.float64
