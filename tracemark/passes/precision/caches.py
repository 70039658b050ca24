"""Plans `int8-cache`: which attentions can store their keys and values as codes, and in which ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from tracemark.errors import ConversionError
from tracemark.ir import Op, Value
from tracemark.ir.matching import before_rearranging, producer
from tracemark.passes.fusion.caches import own_caches
from tracemark.passes.precision.formats import INT8_CACHE, Choice
from tracemark.passes.precision.planning import Planner

_HEADROOM = 1.25
"""How far beyond the samples a feature may go before it saturates."""
_LEAST_SHARE = 1e-3
"""The least range of a feature beside the largest in its cache, since the samples may have left it at zero."""

_NOT_IN_PLACE = "its keys and values are not float32 caches of its own that grow in place"


def cache_choices(planner: Planner, peaks: Mapping[Value, torch.Tensor]) -> dict[Op, Choice]:
    """Return a choice for each attention that is asked for an int8 cache, given each head's and feature's peak."""
    asked = {op: planner.requests[op].choice for op in planner.cache_requests}
    choices = {op: replace(choice, reason=_NOT_IN_PLACE) for op, choice in asked.items()}
    for ops in own_caches(planner.module) if asked else ():
        if not all(op in asked and asked[op].floats == "fp32" for op in ops):
            reason = "an attention that reads its cache is asked for another precision"
            choices |= {op: replace(asked[op], reason=reason) for op in ops if op in asked}
            continue
        ranges = torch.stack([_ranges([op.operands[side] for op in ops], peaks, ops[0]) for side in (1, 2)])
        # A plan stores them in bfloat16, and must give the same bytes again.
        choices |= {op: replace(asked[op], cache_ranges=ranges.flatten().bfloat16().float()) for op in ops}
    return choices


def _ranges(caches: Sequence[Value], peaks: Mapping[Value, torch.Tensor], attention: Op) -> torch.Tensor:
    """Return the range of each head's features in one state, given its next value in each entry point."""
    seen = [_at_any_angle(cache, peaks[cache]) for cache in caches if cache in peaks]
    if not any(one.any() for one in seen):
        raise ConversionError(
            f"{INT8_CACHE} takes its ranges from samples, and none gives more than zeros to {attention.origins[-1]}; "
            "give real inputs as the policy's samples (--inputs, or --sample-text for an hf: model)"
        )
    ranges = torch.stack(seen).amax(0) * _HEADROOM
    return ranges.clamp(min=ranges.max() * _LEAST_SHARE)


def _at_any_angle(cache: Value, peaks: torch.Tensor) -> torch.Tensor:
    """Give both features of a rotated pair the length of the pair. A slow one turns only beyond the samples' end."""
    assert cache.op is not None
    if not (rotation := producer(before_rearranging(cache.op.operands[1]), "rotary_embedding")):
        return peaks
    count, axis = rotation.operands[1].shape[2], 2 if rotation["interleaved"] else 1
    turned, rest = peaks[:, : 2 * count], peaks[:, 2 * count :]
    if turned.shape[1] != 2 * count:
        return peaks
    pairs = turned.unflatten(1, (-1, 2) if axis == 2 else (2, -1))
    return torch.cat([pairs.norm(dim=axis, keepdim=True).expand_as(pairs).flatten(1), rest], 1)
