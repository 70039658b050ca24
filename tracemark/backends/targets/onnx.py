"""Defines the targets that ONNX is written for: standard ONNX, ONNX Runtime and assets."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tracemark.backends.onnx.emitters.detection import DEFORM_CONV_OPSET, detection_kernels
from tracemark.backends.onnx.emitters.layers import layer_kernels
from tracemark.backends.onnx.emitters.quantization import has_blockwise_kernel
from tracemark.backends.onnx.emitters.resizing import resizing_kernels
from tracemark.backends.targets import attention_rules, bitwise_rules, float8_rules, onnx_rules
from tracemark.backends.targets.cuda import CUDA_OPSET, cuda_target
from tracemark.backends.targets.kernel_dtypes import KERNEL_DTYPES
from tracemark.backends.targets.old_kernels import GUARD_OLD_KERNELS
from tracemark.backends.targets.opsets import OPSETS, default_opset
from tracemark.backends.targets.quantized_models import OnnxForms, OnnxRuntimeForms
from tracemark.backends.targets.tensorrt import tensorrt_target
from tracemark.errors import UsageError
from tracemark.formats.providers import CPU, CUDA, provider_named, short_name
from tracemark.ir import Module, Op, Rules, dims
from tracemark.passes.fusion import linear_layers
from tracemark.passes.manager import Pass
from tracemark.passes.pipeline import DECODER_FUSIONS, ROUTE_EXPERTS
from tracemark.passes.target import Target

_ASSET_OPSET = 23

_TARGETS = ("standard", "onnxruntime", "tensorrt")
_PROVIDERS = (CPU, CUDA)
_GUARD_NORMS = Pass("guard-norms", onnx_rules.guard_instance_norms)
_GUARD_DEFORM_CONVS = Pass("guard-deform-convs", onnx_rules.guard_deform_convs)


def named_target(name: str, opset: int | None, module: Module) -> Target:
    """Return the target "asset", or that of an ONNX file."""
    if name != "asset":
        return file_target(name, opset, module)
    if opset is not None:
        raise UsageError("an asset's opset cannot be chosen")
    return asset_target()


def file_target(name: str, opset: int | None, module: Module) -> Target:
    """Return the target of an ONNX file or a bundle. With no opset, each graph gets the lowest that it needs."""
    if opset is None:
        return replace(onnx_target(name, default_opset(module, name)), lowers_opset=True)
    return onnx_target(name, opset)


def onnx_target(name: str, opset: int) -> Target:
    """Return the target "standard", "onnxruntime" or "tensorrt" at this opset."""
    if name not in _TARGETS:
        raise UsageError(f"the target {name!r} is unknown; choose one of: {', '.join(_TARGETS)}")
    if not isinstance(opset, int) or opset not in OPSETS:
        raise UsageError(f"the opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset!r}")
    composites: dict[str, Callable[[Op], bool]] = {
        "layer_norm": _fits_norm_kernel,
        "batch_norm": lambda op: _not_double(op) and op.operands[1].dtype == op.result.dtype,
        "linear": _is_gemm,
        **layer_kernels(opset),
        **detection_kernels(opset),
        **dict.fromkeys(("leaky_relu", "elu", "hard_sigmoid", "softplus", "prelu"), _not_double),
    }
    if opset >= 20:
        composites["gelu"] = _not_double
    if opset >= 23:
        composites["rms_norm"] = _fits_norm_kernel
    if opset >= 26:
        composites["cumprod"] = lambda op: True
    rewrites = Rules(onnx_rules.ACCURACY_RULES, onnx_rules.STANDARD_QUANTIZATION_RULES)
    guards = (_GUARD_NORMS, _GUARD_DEFORM_CONVS) if opset >= DEFORM_CONV_OPSET else (_GUARD_NORMS,)
    passes = GUARD_OLD_KERNELS, *guards, (OnnxRuntimeForms if name == "onnxruntime" else OnnxForms)(opset).as_pass()
    substitutes = float8_rules.MOVING_RULES if opset >= float8_rules.FLOAT8_OPSET else float8_rules.AVOIDING_RULES
    plain = Target(name, opset, composites, KERNEL_DTYPES, rewrites, substitutes=substitutes, passes=passes)
    if name == "tensorrt":
        return tensorrt_target(plain)
    if opset < 18:
        plain = replace(plain, substitutes=Rules(substitutes, bitwise_rules.RULES, onnx_rules.SORTED_SCATTER_RULES))
    return _standard_target(plain) if name == "standard" else _onnxruntime_target(plain)


def asset_target(provider: str = CPU) -> Target:
    """Return the target of an asset: a provider's own kernels, with the fusions that need Tracemark's runtime."""
    if (known := provider_named(provider, _PROVIDERS)) is None:
        names = ", ".join(f"{short_name(one)} ({one})" for one in _PROVIDERS)
        raise UsageError(f"an asset cannot be compiled for the provider {provider!r}; choose one of: {names}")
    if known == CUDA:
        return for_own_runtime(cuda_target(onnx_target("onnxruntime", CUDA_OPSET)))
    target = for_own_runtime(onnx_target("onnxruntime", _ASSET_OPSET))
    return replace(target, passes=(*target.passes, ROUTE_EXPERTS, *DECODER_FUSIONS))


def for_own_runtime(target: Target) -> Target:
    """Adapt a target to Tracemark's runtime, which checks sizes itself."""
    return replace(target, checks_sizes=False)


def _standard_target(plain: Target) -> Target:
    plain = replace(plain, composites={**plain.composites, **resizing_kernels(plain.opset, for_any_engine=True)})
    if plain.opset < attention_rules.ATTENTION_OPSET:
        return plain
    composites = {**plain.composites, **dict.fromkeys(("joined_attention", "rotary_embedding"), _not_double)}
    return replace(plain, composites=composites, rewrites=Rules(plain.rewrites, attention_rules.STANDARD_RULES))


def _onnxruntime_target(plain: Target) -> Target:
    composites = {
        **_standard_target(plain).composites,
        **resizing_kernels(plain.opset, for_any_engine=False),
        # These read a weight as torch lays it out, so it is stored untouched and can be shared with an embedding.
        "linear": lambda op: _is_gemm(op) or op.result.dtype == torch.float32,
        **dict.fromkeys(("quantized_linear", "quantized_gather"), has_blockwise_kernel),
        **dict.fromkeys(("flash_attention", "cached_attention", "skip_rms_norm", "integer_linear"), _not_double),
        "nibble_linear": _not_double,
    }
    has_attention = plain.opset >= attention_rules.ATTENTION_OPSET
    attention = attention_rules.ONNXRUNTIME_RULES if has_attention else attention_rules.FLASH_RULES
    rewrites = Rules(
        onnx_rules.ACCURACY_RULES, linear_layers.RULES, attention, onnx_rules.ONNXRUNTIME_QUANTIZATION_RULES
    )
    return replace(plain, composites=composites, rewrites=rewrites)


def _not_double(op: Op) -> bool:
    # The kernels that ask this take float32 attributes, and may compute in float32.
    return op.results[0].dtype != torch.float64


def _fits_norm_kernel(op: Op) -> bool:
    # The kernel fails on an empty normalised axis.
    return _not_double(op) and dims.at_most(1, op.operands[1].type.numel)


def _is_gemm(op: Op) -> bool:
    return op.result.rank == 2 and op.result.dtype.is_floating_point
