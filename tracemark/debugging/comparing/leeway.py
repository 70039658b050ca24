"""What an eager op leaves open: which of tied elements it picks, and what rounding does to its result."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node, map_arg

from tracemark.converter.fx import schemas
from tracemark.debugging.comparing.eager_run import Call, EagerRun, written_tensors

_PICKING = ("topk", "sort", "argsort", "kthvalue", "mode", "median", "nanmedian")
_STEPPED = ("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "heaviside", "floor_divide", "remainder", "fmod")
_NOISE_SAMPLES = 3


def is_stepped(call: Call) -> bool:
    return _name(call) in _STEPPED or call.arguments[1].get("rounding_mode") is not None


def is_a_tie(call: Call, values: Mapping[Node, Any], expected: torch.Tensor, found: torch.Tensor) -> bool:
    """Whether both results pick equal elements, in an order that the op allows."""
    if _name(call) not in _PICKING or not isinstance(op := call.node.target, OpOverload):
        return False
    bound: Any = map_arg(schemas.bind(op, *call.arguments), values.__getitem__)
    x, axis = bound["self"], bound.get("dim")
    if axis is None or bound.get("stable") or not x.ndim:
        return False
    picks = [one if one.ndim == x.ndim else one.unsqueeze(axis) for one in (expected, found)]
    if not expected.is_floating_point():
        ordered = picks[1].sort(axis).values
        if ordered.min() < 0 or ordered.max() >= x.shape[axis] or (ordered.diff(dim=axis) == 0).any():
            return False
        picks = [x.gather(axis, one) for one in picks]
    if bound.get("sorted") is False:
        picks = [one.sort(axis).values for one in picks]
    return bool(((picks[0] == picks[1]) | picks[0].isnan() & picks[1].isnan()).all())


def rounding_noise(call: Call, run: EagerRun, index: int | None, epsilon: float) -> torch.Tensor | None:
    """How far each element of a result moves when the operands are rounded otherwise. A sum that cancels moves far."""
    if written_tensors(call, run.values):
        return None
    generator = torch.Generator().manual_seed(0)

    def shaken(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        # Towards zero, so that nothing overflows.
        shift = torch.rand(value.shape, generator=generator).to(value.device, value.dtype) * (2 * epsilon)
        return torch.where(value.isfinite(), value - value * shift, value)

    def pick(result: Any) -> torch.Tensor:
        tensor: torch.Tensor = result if index is None else result[index]
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    exact = pick(run.values[call.node])
    noise = torch.zeros_like(exact, dtype=torch.promote_types(exact.dtype, torch.float32))
    for _ in range(_NOISE_SAMPLES):
        try:
            moved = pick(run.evaluate(call, {node: shaken(run.values[node]) for node in call.operands}))
            noise = torch.maximum(noise, (moved - exact).abs().nan_to_num(0, 0, 0))
        except RuntimeError:
            # The operands no longer suit the op, or its result changed shape.
            return None
    # So few samples miss the noise of some elements.
    return noise.clamp_min(noise.median())


def _name(call: Call) -> str:
    return str(getattr(call.node.target, "_opname", "")).rstrip("_")
