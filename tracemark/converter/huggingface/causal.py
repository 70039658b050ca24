"""Causal language models: one entry point for the prompt and for each token after it, with the cache as state."""

from collections.abc import Iterator
from functools import partial

import torch

from tracemark.converter.checking.trials import Call
from tracemark.converter.huggingface import caches
from tracemark.converter.huggingface.entries import Entry, Tensors
from tracemark.converter.huggingface.library import Model
from tracemark.huggingface.entry_points import Sizes, inputs_of, takes, tokens
from tracemark.huggingface.repository import Repository
from tracemark.huggingface.tasks import spans

_ENDS_IN_PADDING = (
    "a row of attention_mask ends in 0, so its logits would be those of padding; pad prompts on the left, "
    'as a tokenizer does with padding_side="left"'
)


class Causal:
    def __init__(self, model: Model, repository: Repository) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._options = {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}
        self.inputs = inputs_of(model, repository)

    def entries(self) -> list[Entry]:
        batch, length, past = (self.inputs.example_sizes[name] for name in ("batch", "length", "past"))
        ids = tokens(self._config, batch, length)
        result = self._model(input_ids=ids, use_cache=True, return_dict=True)
        cache = caches.checked_cache(self._model, result.get("cache"))
        stored = caches.zeros_like_cache(cache, "past", past)
        examples = {"input_ids": ids, "attention_mask": ids.new_ones(batch, past + length), **stored}
        axes = {"input_ids": ("batch", "length"), "attention_mask": ("batch", "total")}
        cached = dict.fromkeys(stored, ("batch", None, "past"))
        return [Entry("main", partial(self._step, len(cache)), examples, axes | cached, caches.appended_pairs(cache))]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        calls = caches.comparable_spans(self._config, spans(sizes["length"]))
        ids = tokens(self._config, sizes["batch"], calls[-1][1])
        # Prompts are padded on the left, by more in each row.
        mask = (torch.arange(ids.shape[1]) >= 2 * torch.arange(len(ids))[:, None]).long()
        logits = self._model(**self._arguments(ids, mask), use_cache=False, return_dict=True).logits
        for start, end in calls:
            given = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
            yield Call("main", given, {"logits": logits[:, end - 1]})

    def _step(self, layers: int, given: Tensors) -> Tensors:
        ids, mask, cache = given["input_ids"], given["attention_mask"], caches.cache_from(given, "past", layers)
        torch._check(mask.shape[1] == cache.get_seq_length() + ids.shape[1])
        torch._assert_async(mask[:, -1].all(), _ENDS_IN_PADDING)
        caches.require_same_rotation(self._config, mask, cache.get_seq_length())
        arguments = self._arguments(ids, mask) | self._options
        result = self._model.forward(**arguments, cache=cache, use_cache=True, return_dict=True)
        return {"logits": result.logits[:, -1], **caches.cache_tensors(cache, "present")}

    def _arguments(self, ids: torch.Tensor, mask: torch.Tensor) -> Tensors:
        arguments = {"input_ids": ids, "attention_mask": mask}
        if takes(self._model, "position_ids"):
            # As `generate` counts them, so that padding takes up no positions.
            positions = self._model._prepare_position_ids_for_generation(ids, arguments)
            arguments["position_ids"] = positions[..., mask.shape[1] - ids.shape[1] :]
        return arguments
