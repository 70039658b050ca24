"""A key-value cache as named tensors, and back."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tracemark.converter.huggingface.entries import Tensors
from tracemark.converter.huggingface.library import Config, Model, transformers
from tracemark.errors import ConversionError


def checked_cache(model: Model, cache: Any) -> Any:
    """The cache, which is refused if it is more than the keys and values of each position."""
    kinds = transformers.cache_utils
    allowed = (kinds.DynamicLayer, kinds.DynamicSlidingWindowLayer, kinds.DummyLayer)
    is_dynamic = type(cache) is transformers.DynamicCache
    if not is_dynamic or any(type(one) not in allowed for one in cache.layers) or not cache_tensors(cache, ""):
        raise ConversionError(
            f"{type(model).__name__} does not keep plain keys and values between tokens, "
            "and no other kind of cache, such as a recurrent one, is converted"
        )
    return cache


def rescaling_lengths(config: Config) -> list[int]:
    """The lengths beyond which `longrope` rotates every position by other angles, which outdates a cache."""
    settings = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [one for one in settings.values() if isinstance(one, dict)]
    scaled = (one for one in (settings, *by_layer_type) if one.get("rope_type") == "longrope")
    return sorted({one["original_max_position_embeddings"] for one in scaled})


def require_same_rotation(config: Config, mask: torch.Tensor, cached: int) -> None:
    """Have a call fail if it takes a cache across such a length. `mask` covers the cached tokens and the new ones."""
    for limit in rescaling_lengths(config):
        is_cached = torch.arange(mask.shape[1]) < cached
        before, after = ((tokens.sum(1) > limit).any() for tokens in (mask * is_cached, mask))
        torch._assert_async(
            (before == after) | ~is_cached.any(),
            f"beyond {limit} tokens this model scales its rotary embedding differently, so the cache is out of date; "
            "empty it, and give all the tokens in one call",
        )


def comparable_spans(config: Config, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The calls of a trial, up to the first that would take the cache across such a length."""
    limit = min((one for one in rescaling_lengths(config) if one >= spans[0][1]), default=math.inf)
    return [(start, end) for start, end in spans if end <= limit]


def cache_tensors(cache: Any, prefix: str) -> Tensors:
    """Named as past_key_0 and past_value_0. A layer that uses another's has none."""
    return {
        f"{prefix}_{kind}_{index}": tensor
        for index, layer in enumerate(cache.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
        if tensor is not None
    }


def cache_from(tensors: Mapping[str, torch.Tensor], prefix: str, layers: int) -> Any:
    """Every layer keeps all positions. One with a sliding window is held to it by the mask."""
    names = [(f"{prefix}_key_{index}", f"{prefix}_value_{index}") for index in range(layers)]
    return transformers.DynamicCache([(tensors.get(key), tensors.get(value)) for key, value in names])


def zeros_like_cache(cache: Any, prefix: str, length: int) -> Tensors:
    return {
        name: tensor.new_zeros(*tensor.shape[:-2], length, tensor.shape[-1])
        for name, tensor in cache_tensors(cache, prefix).items()
    }


def appended_pairs(cache: Any) -> dict[str, str]:
    """Each input of the past, with the output that has the new positions too."""
    return dict(zip(cache_tensors(cache, "past"), cache_tensors(cache, "present"), strict=True))
