"""Lets fake quantisation be traced with dynamic sizes, by giving its operators the shape rules that torch lacks."""

from typing import Any

import torch
from torch import Tensor

from tracemark.converter.fx.torch_private import has_kernel_for_dispatch_key


def _result(x: Tensor, *grid: Any) -> Tensor:
    return torch.empty_like(x)


def _result_and_mask(x: Tensor, *grid: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


_SHAPE_RULES = {
    "fake_quantize_per_tensor_affine_cachemask": _result_and_mask,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _result_and_mask,
    "fake_quantize_per_channel_affine_cachemask": _result_and_mask,
    "_fake_quantize_learnable_per_tensor_affine": _result,
    "_fake_quantize_learnable_per_channel_affine": _result,
}

_LIBRARY = torch.library.Library("aten", "IMPL", "Meta")
for _name, _rule in _SHAPE_RULES.items():
    if not has_kernel_for_dispatch_key(f"aten::{_name}", "Meta"):
        _LIBRARY.impl(_name, _rule)
