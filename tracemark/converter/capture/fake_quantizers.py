"""Traces the fake quantisers of quantisation-aware training as their switches stand.

A fake quantiser keeps two switches in buffers, which say whether it observes its input and whether it rounds it. They
are settings, as `training` is, so the graph gets no branch for them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tracemark.ir.refusals import OBSERVER_IS_ON

_LIBRARIES = ("torch.ao.quantization.", "torchao.quantization.pt2e.")
_PER_CHANNEL = (torch.per_channel_symmetric, torch.per_channel_affine)
_SYMMETRIC = (torch.per_channel_symmetric, torch.per_tensor_symmetric)


@contextmanager
def settling_fake_quantizers(root: nn.Module) -> Iterator[None]:
    """Give each fake quantiser of torch's or torchao's a `forward` that neither reads a switch nor writes a scale."""
    with ExitStack() as undo:
        for module in root.modules():
            if "forward" not in vars(module) and (forward := _settled_forward(module)):
                vars(module)["forward"] = forward
                undo.callback(vars(module).pop, "forward")
        yield


def _settled_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    original: Any = getattr(type(module), "forward", None)
    if not str(getattr(original, "__module__", "")).startswith(_LIBRARIES):
        return None
    advice = OBSERVER_IS_ON
    match original.__qualname__:
        case "FakeQuantize.forward":
            rounds, observes = _fixed, module.observer_enabled
        case "_LearnableFakeQuantize.forward":
            rounds, observes = _learnt_and_clamped, module.static_enabled
            advice += ". A learnable one needs toggle_observer_update(False)"
        case "LearnableFakeQuantize.forward":
            rounds, observes = _learnt, module.observer_enabled or not vars(module).get("_initialized", True)
        case _:
            return None
    if observes:
        return partial(_refuse, advice)
    return partial(rounds, module) if module.fake_quant_enabled else _unchanged


def _refuse(reason: str, X: Tensor) -> Tensor:
    raise NotImplementedError(reason)


def _unchanged(X: Tensor) -> Tensor:
    return X


def _fixed(module: Any, X: Tensor) -> Tensor:
    limits = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    if module.is_per_channel:
        return torch.fake_quantize_per_channel_affine(X, module.scale, module.zero_point, module.ch_axis, *limits)
    return torch.fake_quantize_per_tensor_affine(X, module.scale, module.zero_point, *limits)


def _learnt_and_clamped(module: Any, X: Tensor) -> Tensor:
    return _learnt(module, X, module.scale.maximum(module.eps))


def _learnt(module: Any, X: Tensor, scale: Tensor | None = None) -> Tensor:
    scale, limits = module.scale if scale is None else scale, (module.quant_min, module.quant_max)
    zero = torch.zeros_like(module.zero_point) if module.qscheme in _SYMMETRIC else module.zero_point
    zero = zero.round().clamp(*limits).int()
    if module.qscheme in _PER_CHANNEL:
        return torch.fake_quantize_per_channel_affine(X, scale, zero, module.ch_axis, *limits)
    return torch.fake_quantize_per_tensor_affine(X, scale, zero, *limits)
