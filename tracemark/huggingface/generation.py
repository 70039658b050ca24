"""Models that generate text from a source: `encode` reads it into state, and `decode` gives one token after another."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tracemark.converter.checking.trials import Call
from tracemark.converter.huggingface import caches
from tracemark.converter.huggingface.entries import Axes, Entry, Tensors
from tracemark.converter.huggingface.library import Model, transformers
from tracemark.huggingface.entry_points import Sizes, inputs_of, tokens
from tracemark.huggingface.repository import Repository
from tracemark.huggingface.tasks import spans

_IDS = "decoder_input_ids"
_ENCODED = "encoder_last_hidden_state"
_MASK = "encoder_attention_mask"


class EncoderDecoder:
    def __init__(self, model: Model, repository: Repository) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self.inputs = inputs_of(model.get_encoder(), repository, length="source")

    def entries(self) -> list[Entry]:
        sizes = self.inputs.example_sizes
        source, ids = self.inputs.values(sizes), tokens(self._config, sizes["batch"], sizes["length"])
        result = self._model(**source, decoder_input_ids=ids, use_cache=True, return_dict=True)
        both = result.get("cache")
        own = caches.checked_cache(self._model, getattr(both, "self_attention_cache", None))
        cross = caches.checked_cache(self._model, getattr(both, "cross_attention_cache", None))

        is_source_fixed = all(set(axes) <= {"batch", None} for axes in self.inputs.axes.values())
        source_axis = None if is_source_fixed else "source"
        past = caches.zeros_like_cache(own, "past", sizes["past"])
        read = caches.zeros_like_cache(cross, "cross", result[_ENCODED].shape[1])
        axes: dict[str, Axes] = {_IDS: ("batch", "length"), _MASK: ("batch", source_axis)}
        axes |= dict.fromkeys(past, ("batch", None, "past")) | dict.fromkeys(read, ("batch", None, source_axis))
        read |= {_MASK: source["attention_mask"]} if "attention_mask" in source else {}

        written = {name: f"new_{name}" for name in (*past, *read)}
        decode = partial(self._decode, len(own), result[_ENCODED].shape[-1])
        return [
            Entry("encode", self._encode, source, self.inputs.axes, written),
            Entry(
                "decode", decode, {_IDS: ids, **past, **read}, axes, caches.appended_pairs(own) | dict.fromkeys(read)
            ),
        ]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        calls = caches.comparable_spans(self._config, spans(sizes["length"]))
        source, ids = self.inputs.values(sizes), tokens(self._config, sizes["batch"], calls[-1][1])
        result = self._model(**source, decoder_input_ids=ids, use_cache=False, return_dict=True)
        yield Call("encode", source, {_ENCODED: result[_ENCODED]}, self._read(source)[1])
        for start, end in calls:
            yield Call("decode", {_IDS: ids[:, start:end]}, {"logits": result.logits[:, end - 1]})

    def _encode(self, given: Tensors) -> Tensors:
        encoded, states = self._read(given)
        return {_ENCODED: encoded, **{f"new_{name}": state for name, state in states.items()}}

    def _read(self, given: Tensors) -> tuple[torch.Tensor, Tensors]:
        """The encoder's output, and the states that the decoder starts from."""
        # Only the decoder knows how it projects the source. The rest of its work here is dead code.
        first = next(iter(given.values()))
        ids = first.new_zeros(first.shape[0], 1).long()
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        result = self._forward(cache, **given, decoder_input_ids=ids)
        states = caches.zeros_like_cache(cache.self_attention_cache, "past", 0)
        states |= caches.cache_tensors(cache.cross_attention_cache, "cross")
        states |= {_MASK: given["attention_mask"].clone()} if "attention_mask" in given else {}
        return result[_ENCODED], states

    def _decode(self, layers: int, width: int, given: Tensors) -> Tensors:
        own, cross = (caches.cache_from(given, prefix, layers) for prefix in ("past", "cross"))
        _require_source(given["cross_key_0"])
        rows, new, cached = *given[_IDS].shape, own.get_seq_length()
        caches.require_same_rotation(self._config, given[_IDS].new_ones(rows, cached + new), cached)
        # With its keys and values in the cache, only the shape of the encoder's output is read.
        encoded = given["cross_key_0"].new_zeros(rows, cross.get_seq_length(), width)
        result = self._forward(
            transformers.EncoderDecoderCache(own, cross),
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded),
            attention_mask=given.get(_MASK),
            decoder_input_ids=given[_IDS],
        )
        return {"logits": result.logits[:, -1], **caches.cache_tensors(own, "present")}

    def _forward(self, cache: Any, **arguments: Any) -> Any:
        return self._model.forward(**arguments, cache=cache, use_cache=True, return_dict=True)


def _require_source(keys: torch.Tensor) -> None:
    """Until `encode` has run, the source's keys have no positions or, where their number is fixed, are all zeros."""
    length = keys.shape[2]
    traces = keys[:, :, 0] if isinstance(length, int) else keys.new_ones(length)
    torch._assert_async(traces.any(), "there is no source to decode from; call encode first, in the same session")
