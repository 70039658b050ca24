"""The entry points of a hub folder, which take and give what the libraries that read it expect.

Those libraries keep the cache themselves, and may read the logits of any position.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import torch

from tracemark.converter.checking.trials import Call
from tracemark.errors import ConversionError
from tracemark.huggingface.embedding import transformer_of
from tracemark.huggingface.entry_points import Entry, SinglePass, Sizes, Task, Tensors, spans, tokens
from tracemark.huggingface.generation import (
    Causal,
    EncoderDecoder,
    cache_from,
    cache_tensors,
    comparable_spans,
    require_same_rotation,
    task_of,
)
from tracemark.huggingface.repository import Config, Model, Repository, transformers
from tracemark.huggingface.sentence_configs import is_sentence_model

PAST, PRESENT = "past_key_values", "present"
POSITIONS = "position_ids"

_ENCODED, _SOURCE_MASK, _HAS_CACHE = "encoder_hidden_states", "encoder_attention_mask", "use_cache_branch"
_TOKENS, _TARGET = "last_hidden_state", "decoder_input_ids"
_CACHE_NAME = re.compile(r"(past|cross)_(key|value)_(\d+)")
_BATCH = "batch_size"
"""transformers.js makes the first, empty cache with 0 for every dynamic axis but the one of this name."""
_ENCODER_INPUTS = {"input_ids", "attention_mask", "input_features", "input_values", "pixel_values"}
_PLACEHOLDER = "at the first step the cache must be empty, and not filled with zeros"


def hub_task(model: Model, repository: Repository) -> Task:
    """Choose how a model is exported and checked for a hub folder."""
    if is_sentence_model(repository):
        # The library runs the pooling and the layers after it itself.
        return SinglePass(transformer_of(model), repository)
    usual = task_of(model, repository)
    if isinstance(usual, EncoderDecoder):
        return HubEncoderDecoder(model, repository)
    return HubCausal(model, repository) if isinstance(usual, Causal) else usual


class HubCausal(Causal):
    """A causal language model. Its prompts may be padded on either side."""

    text_inputs = ("input_ids", "attention_mask")
    """What `samples` needs of a batch of texts."""

    def entries(self) -> list[Entry]:
        (usual,) = super().entries()
        names = _cache_names(usual.examples)
        entry = _with_hub_names(usual, names)
        ids, mask, *_ = entry.examples.values()
        examples = self._given(ids, mask) | entry.examples
        axes = {**entry.axes, POSITIONS: entry.axes["input_ids"]}
        return [replace(entry, run=partial(self._run, names), examples=examples, axes=axes)]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        calls = comparable_spans(self._config, spans(sizes["length"]))
        ids = tokens(self._config, sizes["batch"], calls[-1][1])
        # ONNX Runtime GenAI pads a prompt on the right, and the others on the left.
        mask = torch.ones_like(ids)
        mask[1:2, :2] = mask[2:, sizes["length"] - 3 : sizes["length"]] = 0
        for start, end in calls:
            whole = self._arguments(ids[:, :end], mask[:, :end])
            logits = self._model(**whole, use_cache=False, return_dict=True).logits
            yield Call("main", self._given(ids[:, start:end], mask[:, :end]), {"logits": logits[:, start:]})

    def samples(self, batch: Tensors) -> list[tuple[str, Tensors]]:
        return [("main", self._given(batch["input_ids"], batch["attention_mask"]))]

    def _given(self, ids: torch.Tensor, mask: torch.Tensor) -> Tensors:
        """Return the inputs other than the cache. Callers count positions from 0, so any other model counts its own."""
        arguments, two = self._arguments(ids, mask), torch.ones(1, 2, dtype=torch.int64)
        if POSITIONS in arguments and self._arguments(two, two)[POSITIONS].tolist() != [[0, 1]]:
            del arguments[POSITIONS]
        return {name: tensor.clone() for name, tensor in arguments.items()}

    def _run(self, names: Mapping[str, str], given: Tensors) -> Tensors:
        ids, mask = given["input_ids"], given["attention_mask"]
        cache = cache_from({usual: given[name] for usual, name in names.items()}, "past", _layers(names))
        torch._check(mask.shape[1] == cache.get_seq_length() + ids.shape[1])
        require_same_rotation(self._config, mask, cache.get_seq_length())
        arguments = self._arguments(ids, mask) | {name: given[name] for name in given.keys() & {POSITIONS}}
        result = self._model.forward(**arguments, cache=cache, use_cache=True, return_dict=True)
        return {"logits": result.logits, **_presents(cache_tensors(cache, "past"), names)}


class HubEncoderDecoder(EncoderDecoder):
    """An encoder, and one decoder for the first step and the later ones, which Optimum calls a merged decoder."""

    def __init__(self, model: Model, repository: Repository) -> None:
        super().__init__(model, repository)
        self.text_inputs = (*self.inputs.shapes, _TARGET)
        if others := sorted(self.inputs.shapes.keys() - _ENCODER_INPUTS):
            raise ConversionError(
                f"the encoder of {type(model).__name__} takes {others[0]}, which the libraries that read a hub folder "
                "do not give it; convert it to an asset or a bundle"
            )

    def entries(self) -> list[Entry]:
        encoder, usual = super().entries()
        encoded = self._read(encoder.examples)[_TOKENS]
        names = _cache_names(usual.examples)
        decoder = _with_hub_names(usual, names)
        examples = self._given(usual.examples[_TARGET], encoded, encoder.examples, has_cache=True)
        source = decoder.axes[_SOURCE_MASK]
        axes = {"input_ids": decoder.axes[_TARGET], _ENCODED: source, _SOURCE_MASK: source, _HAS_CACHE: ()}
        for own, name in names.items():
            examples[name], axes[name] = decoder.examples[name], decoder.axes[name]
            if own.startswith("cross"):
                # At the first step this cache is empty, so its length is not that of the source.
                examples[name], axes[name] = examples[name][:, :, :3].clone(), (_BATCH, None, "cached_source")
        return [
            replace(_with_hub_names(encoder, {}), run=self._read),
            replace(decoder, run=partial(self._run, names), examples=examples, axes=axes),
        ]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        calls = comparable_spans(self._config, spans(sizes["length"]))
        source, ids = self.inputs.values(sizes), tokens(self._config, sizes["batch"], calls[-1][1])
        result = self._model(**source, decoder_input_ids=ids, use_cache=False, return_dict=True)
        encoded = result.encoder_last_hidden_state
        yield Call("encode", source, {_TOKENS: encoded})
        for start, end in calls:
            given = self._given(ids[:, start:end], encoded, source, has_cache=start > 0)
            yield Call("decode", given, {"logits": result.logits[:, start:end]})

    def samples(self, batch: Tensors) -> list[tuple[str, Tensors]]:
        source = {name: batch[name] for name in self.inputs.shapes}
        encoded = self._read(source)[_TOKENS]
        return [("encode", source), ("decode", self._given(batch[_TARGET], encoded, source, has_cache=False))]

    @staticmethod
    def _given(ids: torch.Tensor, encoded: torch.Tensor, source: Tensors, has_cache: bool) -> Tensors:
        """Return the decoder's inputs other than the cache."""
        mask = {_SOURCE_MASK: source["attention_mask"]} if "attention_mask" in source else {}
        return {"input_ids": ids, _ENCODED: encoded, **mask, _HAS_CACHE: torch.tensor([has_cache])}

    def _read(self, given: Tensors) -> Tensors:
        return {_TOKENS: self._model.get_encoder().forward(**given, return_dict=True).last_hidden_state}

    def _run(self, names: Mapping[str, str], given: Tensors) -> Tensors:
        ids, encoded, layers = given["input_ids"], given[_ENCODED], _layers(names)
        stored = {usual: given[name] for usual, name in names.items()}
        own = cache_from(stored, "past", layers)
        cached = own.get_seq_length()
        # Some callers fill an unused cache with a position of zeros, which would be attended to.
        torch._assert_async(given[_HAS_CACHE][0] | stored["past_key_0"].any(-1).all(), _PLACEHOLDER)
        require_same_rotation(self._config, ids.new_ones(ids.shape[0], cached + ids.shape[1]), cached)
        kept = {name: one for name, one in stored.items() if name.startswith("cross")}
        # Unlike the cached tensors themselves, those selected are known to be as long as the projected ones.
        branches = (
            lambda: tuple(one.index_select(2, torch.arange(encoded.shape[1])) for one in kept.values()),
            lambda: tuple(self._projected(encoded).values()),
        )
        read = dict(zip(kept, torch.cond(given[_HAS_CACHE], *branches), strict=True))
        cache = transformers.EncoderDecoderCache(own, cache_from(read, "cross", layers))
        logits = self._decoded(cache, ids, encoded, given.get(_SOURCE_MASK))
        return {"logits": logits, **_presents(cache_tensors(own, "past") | read, names)}

    def _projected(self, encoded: torch.Tensor) -> Tensors:
        """Return the keys and values of the encoder's output. The decoder's other work here is dead code."""
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        self._decoded(cache, encoded.new_zeros(encoded.shape[0], 1).long(), encoded, None)
        return cache_tensors(cache.cross_attention_cache, "cross")

    def _decoded(self, cache: Any, ids: torch.Tensor, encoded: torch.Tensor, mask: torch.Tensor | None) -> Any:
        outputs = transformers.modeling_outputs.BaseModelOutput(encoded)
        return self._forward(cache, encoder_outputs=outputs, attention_mask=mask, decoder_input_ids=ids).logits


def free_head_size(graph: onnx.GraphProto, config: Config) -> None:
    """Declare the head size of the cache as dynamic if it is not the one that Optimum works out from the config.

    Optimum gives the first, empty cache that size, and ONNX Runtime joins an empty tensor to one of any shape.
    """
    config = config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None)
    for cache in (one for one in graph.input if heads and one.name.startswith(PAST)):
        if (size := cache.type.tensor_type.shape.dim[-1]).dim_value != config.hidden_size // heads:
            size.dim_param = f"head_size_{size.dim_value}"


def _cache_names(inputs: Tensors) -> dict[str, str]:
    """Map each usual name of a cache to the hub's, in the order by which Optimum pairs inputs with outputs."""
    found = sorted(filter(None, map(_CACHE_NAME.fullmatch, inputs)), key=lambda one: int(one[3]))
    sides = {"past": ".decoder", "cross": ".encoder"} if any(one[1] == "cross" for one in found) else {"past": ""}
    return {one[0]: f"{PAST}.{one[3]}{sides[one[1]]}.{one[2]}" for one in found}


def _layers(names: Mapping[str, str]) -> int:
    return 1 + max(int(name.split(".")[1]) for name in names.values())


def _presents(caches: Tensors, names: Mapping[str, str]) -> Tensors:
    return {name.replace(PAST, PRESENT): caches[usual] for usual, name in names.items()}


def _with_hub_names(entry: Entry, caches: Mapping[str, str]) -> Entry:
    """Rename an entry point's caches and its batch axis."""
    return replace(
        entry,
        examples={caches.get(name, name): example for name, example in entry.examples.items()},
        axes={caches.get(name, name): (_BATCH, *axes[1:]) for name, axes in entry.axes.items()},
        state_pairs={name: name.replace(PAST, PRESENT) for name in caches.values()},
    )
