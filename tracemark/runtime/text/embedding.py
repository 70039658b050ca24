"""Embeds texts with the entry point `embed` of a sentence-transformers model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tracemark.errors import InputError, UsageError
from tracemark.runtime.text.companions import Companions
from tracemark.runtime.text.tokenizer import padded
from tracemark.signatures.signature import TensorSpec
from tracemark.support.arrays import Array, numpy_dtype

if TYPE_CHECKING:
    from tracemark.runtime.session import Session

EMBED, EMBEDDING = "embed", "sentence_embedding"

_MOST_TOKENS = 2048
"""The most tokens in a batch of several texts, padding included. More gain no speed on a CPU, and take memory."""


def embed(session: "Session", companions: Companions, texts: str | Iterable[str], prompt_name: str | None) -> Array:
    if EMBED not in session.entrypoint_names:
        raise UsageError(
            f"{companions.files.owner} does not embed texts, as it has no entry point {EMBED!r}; "
            "convert a sentence-transformers model with hf:NAME, to an asset or a bundle"
        )
    if isinstance(texts, str):
        return embed(session, companions, [texts], prompt_name)[0]  # type: ignore[no-any-return]
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"embed takes a string or a list of strings, not {type(texts).__name__}")
    entry, rows = session[EMBED], tokenized(companions, texts, prompt_name)
    vectors = empty_vectors(entry.outputs, len(rows))
    for indexes, inputs in batches(entry.inputs, companions, rows):
        vectors[indexes] = entry.run(**inputs)[EMBEDDING]
    return vectors


def tokenized(companions: Companions, texts: Iterable[str], prompt_name: str | None) -> list[list[int]]:
    prompt, tokenizer = _prompt(companions, prompt_name), companions.embedding_tokenizer
    return [tokenizer.encode(prompt + checked_text(text, f"text {index}")) for index, text in enumerate(texts)]


def empty_vectors(outputs: Sequence[TensorSpec], count: int) -> Array:
    (output,) = (spec for spec in outputs if spec.name == EMBEDDING)
    return np.empty((count, int(output.shape[-1])), numpy_dtype(output.dtype))


def batches(
    specs: Sequence[TensorSpec], companions: Companions, rows: Sequence[Sequence[int]]
) -> Iterator[tuple[list[int], dict[str, Array]]]:
    """Yield the indexes of some of the rows, and the inputs that embed them. Rows of like lengths go together."""
    waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    while waiting:
        batch = waiting[: _MOST_TOKENS // max(1, len(rows[waiting[0]])) or 1]
        yield batch, text_inputs(specs, companions, [rows[one] for one in batch])
        del waiting[: len(batch)]


def checked_text(text: object, label: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{label} is of type {type(text).__name__}, but a string is expected")
    if not text:
        raise InputError(f"{label} is empty")
    return text


def text_inputs(specs: Sequence[TensorSpec], companions: Companions, rows: Sequence[Sequence[int]]) -> dict[str, Array]:
    """Return an encoder's inputs for rows of tokens."""
    ids, mask = padded(rows, companions.config.get("pad_token_id") or 0)
    arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    if other := next((spec for spec in specs if spec.name not in arrays), None):
        raise UsageError(f"{companions.files.owner} does not run on text alone, as it takes {other}")
    return {spec.name: arrays[spec.name] for spec in specs}


def _prompt(companions: Companions, name: str | None) -> str:
    """Return the words that the model wants before each text."""
    prompts = companions.embedding_config.get("prompts") or {}
    if name is not None and name not in prompts:
        raise UsageError(f"the model has no prompt named {name!r}; it has {', '.join(prompts) or 'none'}")
    return str(prompts.get(name or companions.embedding_config.get("default_prompt_name")) or "")
