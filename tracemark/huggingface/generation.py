"""The tasks of models that generate text, causal ones and encoder-decoders, with their key-value caches as state."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from tracemark.converter.checking.trials import Call
from tracemark.errors import ConversionError
from tracemark.huggingface.entry_points import (
    Axes,
    Entry,
    SinglePass,
    Sizes,
    Task,
    Tensors,
    inputs_of,
    spans,
    takes,
    tokens,
)
from tracemark.huggingface.repository import Config, Model, Repository, transformers

_IDS = "decoder_input_ids"
_ENCODED = "encoder_last_hidden_state"
_MASK = "encoder_attention_mask"

_ENDS_IN_PADDING = (
    "a row of attention_mask ends in 0, so its logits would be those of padding; pad prompts on the left, "
    'as a tokenizer does with padding_side="left"'
)


def task_of(model: Model, repository: Repository) -> Task:
    """Choose how a model is exported and checked."""
    if not model.can_generate():
        return SinglePass(model, repository)
    if model.config.is_encoder_decoder:
        return EncoderDecoder(model, repository)
    if model.config.get_text_config(decoder=True) is not model.config or model.main_input_name != "input_ids":
        raise ConversionError(
            f"{type(model).__name__} mixes other media into its prompt, which is not converted; "
            "export its parts in a module:function factory"
        )
    return Causal(model, repository)


class Causal:
    """A causal language model, with one entry point for the prompt and for each token after it."""

    def __init__(self, model: Model, repository: Repository) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._options = {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}
        self.inputs = inputs_of(model, repository)

    def entries(self) -> list[Entry]:
        batch, length, past = (self.inputs.example_sizes[name] for name in ("batch", "length", "past"))
        ids = tokens(self._config, batch, length)
        result = self._model(input_ids=ids, use_cache=True, return_dict=True)
        cache = _checked_cache(self._model, result.get("cache"))
        stored = _zeros_like_cache(cache, "past", past)
        examples = {"input_ids": ids, "attention_mask": ids.new_ones(batch, past + length), **stored}
        axes = {"input_ids": ("batch", "length"), "attention_mask": ("batch", "total")}
        cached = dict.fromkeys(stored, ("batch", None, "past"))
        return [Entry("main", partial(self._step, len(cache)), examples, axes | cached, _appended_pairs(cache))]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        calls = comparable_spans(self._config, spans(sizes["length"]))
        ids = tokens(self._config, sizes["batch"], calls[-1][1])
        # Prompts are padded on the left, by more in each row.
        mask = (torch.arange(ids.shape[1]) >= 2 * torch.arange(len(ids))[:, None]).long()
        logits = self._model(**self._arguments(ids, mask), use_cache=False, return_dict=True).logits
        for start, end in calls:
            given = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
            yield Call("main", given, {"logits": logits[:, end - 1]})

    def _step(self, layers: int, given: Tensors) -> Tensors:
        ids, mask, cache = given["input_ids"], given["attention_mask"], cache_from(given, "past", layers)
        torch._check(mask.shape[1] == cache.get_seq_length() + ids.shape[1])
        torch._assert_async(mask[:, -1].all(), _ENDS_IN_PADDING)
        require_same_rotation(self._config, mask, cache.get_seq_length())
        arguments = self._arguments(ids, mask) | self._options
        result = self._model.forward(**arguments, cache=cache, use_cache=True, return_dict=True)
        return {"logits": result.logits[:, -1], **cache_tensors(cache, "present")}

    def _arguments(self, ids: torch.Tensor, mask: torch.Tensor) -> Tensors:
        arguments = {"input_ids": ids, "attention_mask": mask}
        if takes(self._model, "position_ids"):
            # As `generate` counts them, so that padding takes up no positions.
            positions = self._model._prepare_position_ids_for_generation(ids, arguments)
            arguments["position_ids"] = positions[..., mask.shape[1] - ids.shape[1] :]
        return arguments


class EncoderDecoder:
    """A model that generates text from a source: `encode` reads that into state, and `decode` predicts a token."""

    def __init__(self, model: Model, repository: Repository) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self.inputs = inputs_of(model.get_encoder(), repository, length="source")

    def entries(self) -> list[Entry]:
        sizes = self.inputs.example_sizes
        source, ids = self.inputs.values(sizes), tokens(self._config, sizes["batch"], sizes["length"])
        result = self._model(**source, decoder_input_ids=ids, use_cache=True, return_dict=True)
        both = result.get("cache")
        own = _checked_cache(self._model, getattr(both, "self_attention_cache", None))
        cross = _checked_cache(self._model, getattr(both, "cross_attention_cache", None))

        is_source_fixed = all(set(axes) <= {"batch", None} for axes in self.inputs.axes.values())
        source_axis = None if is_source_fixed else "source"
        past = _zeros_like_cache(own, "past", sizes["past"])
        read = _zeros_like_cache(cross, "cross", result[_ENCODED].shape[1])
        axes: dict[str, Axes] = {_IDS: ("batch", "length"), _MASK: ("batch", source_axis)}
        axes |= dict.fromkeys(past, ("batch", None, "past")) | dict.fromkeys(read, ("batch", None, source_axis))
        read |= {_MASK: source["attention_mask"]} if "attention_mask" in source else {}

        written = {name: f"new_{name}" for name in (*past, *read)}
        decode = partial(self._decode, len(own), result[_ENCODED].shape[-1])
        return [
            Entry("encode", self._encode, source, self.inputs.axes, written),
            Entry("decode", decode, {_IDS: ids, **past, **read}, axes, _appended_pairs(own) | dict.fromkeys(read)),
        ]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        calls = comparable_spans(self._config, spans(sizes["length"]))
        source, ids = self.inputs.values(sizes), tokens(self._config, sizes["batch"], calls[-1][1])
        result = self._model(**source, decoder_input_ids=ids, use_cache=False, return_dict=True)
        yield Call("encode", source, {_ENCODED: result[_ENCODED]}, self._read_source(source)[1])
        for start, end in calls:
            yield Call("decode", {_IDS: ids[:, start:end]}, {"logits": result.logits[:, end - 1]})

    def _encode(self, given: Tensors) -> Tensors:
        encoded, states = self._read_source(given)
        return {_ENCODED: encoded, **{f"new_{name}": state for name, state in states.items()}}

    def _read_source(self, given: Tensors) -> tuple[torch.Tensor, Tensors]:
        """Return the encoder's output, and the states that the decoder starts from."""
        # Only the decoder knows how it projects the source. The rest of its work here is dead code.
        first = next(iter(given.values()))
        ids = first.new_zeros(first.shape[0], 1).long()
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        result = self._forward(cache, **given, decoder_input_ids=ids)
        states = _zeros_like_cache(cache.self_attention_cache, "past", 0)
        states |= cache_tensors(cache.cross_attention_cache, "cross")
        states |= {_MASK: given["attention_mask"].clone()} if "attention_mask" in given else {}
        return result[_ENCODED], states

    def _decode(self, layers: int, width: int, given: Tensors) -> Tensors:
        own, cross = (cache_from(given, prefix, layers) for prefix in ("past", "cross"))
        _require_source(given["cross_key_0"])
        rows, new, cached = *given[_IDS].shape, own.get_seq_length()
        require_same_rotation(self._config, given[_IDS].new_ones(rows, cached + new), cached)
        # With its keys and values in the cache, only the shape of the encoder's output is read.
        encoded = given["cross_key_0"].new_zeros(rows, cross.get_seq_length(), width)
        result = self._forward(
            transformers.EncoderDecoderCache(own, cross),
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded),
            attention_mask=given.get(_MASK),
            decoder_input_ids=given[_IDS],
        )
        return {"logits": result.logits[:, -1], **cache_tensors(own, "present")}

    def _forward(self, cache: Any, **arguments: Any) -> Any:
        return self._model.forward(**arguments, cache=cache, use_cache=True, return_dict=True)


def _require_source(keys: torch.Tensor) -> None:
    """Fail a call that precedes `encode`, when the source's keys are empty or, if their number is fixed, all zeros."""
    length = keys.shape[2]
    traces = keys[:, :, 0] if isinstance(length, int) else keys.new_ones(length)
    torch._assert_async(traces.any(), "there is no source to decode from; call encode first, in the same session")


def _checked_cache(model: Model, cache: Any) -> Any:
    """Return the cache, or refuse it if it is more than the keys and values of each position."""
    kinds = transformers.cache_utils
    allowed = (kinds.DynamicLayer, kinds.DynamicSlidingWindowLayer, kinds.DummyLayer)
    is_dynamic = type(cache) is transformers.DynamicCache
    if not is_dynamic or any(type(one) not in allowed for one in cache.layers) or not cache_tensors(cache, ""):
        raise ConversionError(
            f"{type(model).__name__} does not keep plain keys and values between tokens, "
            "and no other kind of cache, such as a recurrent one, is converted"
        )
    return cache


def cache_tensors(cache: Any, prefix: str) -> Tensors:
    """Return a cache's tensors under names such as `past_key_0`. A layer that uses another's has none."""
    return {
        f"{prefix}_{kind}_{index}": tensor
        for index, layer in enumerate(cache.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
        if tensor is not None
    }


def cache_from(tensors: Mapping[str, torch.Tensor], prefix: str, layers: int) -> Any:
    """Build a cache in which every layer keeps all positions. The mask holds a layer to its sliding window."""
    names = [(f"{prefix}_key_{index}", f"{prefix}_value_{index}") for index in range(layers)]
    cache = transformers.DynamicCache([(tensors.get(key), tensors.get(value)) for key, value in names])
    # Its own method first asks whether the cache is empty, and each such question takes further traces to settle.
    for layer in (one for one in cache.layers if one.keys is not None):
        layer.get_seq_length = partial(_cached_length, layer)
    return cache


def _cached_length(layer: Any) -> int:
    return layer.keys.shape[-2]  # type: ignore[no-any-return]


def _zeros_like_cache(cache: Any, prefix: str, length: int) -> Tensors:
    return {
        name: tensor.new_zeros(*tensor.shape[:-2], length, tensor.shape[-1])
        for name, tensor in cache_tensors(cache, prefix).items()
    }


def _appended_pairs(cache: Any) -> dict[str, str]:
    """Pair each input of the past with the output that has the new positions too."""
    return dict(zip(cache_tensors(cache, "past"), cache_tensors(cache, "present"), strict=True))


def _rescaling_lengths(config: Config) -> list[int]:
    """Return the lengths beyond which `longrope` rotates every position by other angles, which outdates a cache."""
    settings = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [one for one in settings.values() if isinstance(one, dict)]
    scaled = (one for one in (settings, *by_layer_type) if one.get("rope_type") == "longrope")
    return sorted({one["original_max_position_embeddings"] for one in scaled})


def require_same_rotation(config: Config, mask: torch.Tensor, cached: int) -> None:
    """Fail a call that takes a cache across a rescaling length. `mask` covers the cached tokens and the new ones."""
    for limit in _rescaling_lengths(config):
        is_cached = torch.arange(mask.shape[1]) < cached
        before, after = ((tokens.sum(1) > limit).any() for tokens in (mask * is_cached, mask))
        torch._assert_async(
            (before == after) | ~is_cached.any(),
            f"beyond {limit} tokens this model scales its rotary embedding differently, so the cache is out of date; "
            "empty it, and give all the tokens in one call",
        )


def comparable_spans(config: Config, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the calls of a trial, up to the first that would take the cache across a rescaling length."""
    limit = min((one for one in _rescaling_lengths(config) if one >= spans[0][1]), default=math.inf)
    return [(start, end) for start, end in spans if end <= limit]
