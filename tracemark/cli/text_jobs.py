"""Does what `tracemark run --text` asks: embeds texts, continues them, or runs an encoder on their tokens."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracemark.cli.terminal import show_json
from tracemark.runtime import Model
from tracemark.runtime.text.embedding import EMBED, EMBEDDING, text_inputs
from tracemark.runtime.text.generation import generates
from tracemark.runtime.text.prompts import read_prompts
from tracemark.support.arrays import Array
from tracemark.support.terminal import escaped


def is_for_generating(model: Model, entrypoint: str | None) -> bool:
    # A generator in a form that cannot generate here, such as a hub folder, gets the advice of `generate`.
    is_generator = generates(model) or "generation_config" in model._companions.files
    return entrypoint is None and EMBED not in model.entrypoint_names and is_generator


def generate(model: Model, texts: Sequence[str], is_chat: bool, settings: Mapping[str, Any], as_json: bool) -> None:
    """Print the answer to each text, as it comes."""
    prompts = [[{"role": "user", "content": text}] if is_chat else text for text in texts]
    if as_json:
        show_json({"texts": [model.generate(one, **settings) for one in prompts]})
        return

    async def stream() -> None:
        for prompt in prompts:
            async for piece in model.generate_async(prompt, **settings):
                print("".join(one if one in "\n\t" else escaped(one) for one in piece), end="", flush=True)
            print()

    asyncio.run(stream())


def encode(model: Model, texts: Sequence[str], entrypoint: str | None) -> Mapping[str, Array]:
    """Return the texts' embeddings, or the outputs of a model or an entry point that has none."""
    is_for_embedding = EMBED in model.entrypoint_names or "sentence_bert_config" in model._companions.files
    if is_for_embedding and entrypoint in (None, EMBED):
        return {EMBEDDING: model.embed(texts)}
    entry = model if entrypoint is None else model[entrypoint]
    # This refuses a model of images or sound, before its lack of a tokenizer would.
    text_inputs(entry.inputs, model._companions, [[0]])
    return entry.run(**read_prompts(list(texts), model._companions, entry.inputs).source)


def likeliest_labels(model: Model, outputs: Mapping[str, Array]) -> list[str]:
    """Return a classifier's label for each text, or nothing for any other model."""
    labels, logits = model._companions.config.get("id2label") or {}, outputs.get("logits", np.empty(0))
    if logits.ndim != 2 or not 1 < len(labels) == logits.shape[1]:
        return []
    return [str(labels.get(str(best), best)) for best in logits.argmax(1)]
