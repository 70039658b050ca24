"""Reads what `generate` is given, which is one prompt or a batch of them, into tokens or into an encoder's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tracemark.errors import InputError
from tracemark.runtime.text import speech
from tracemark.runtime.text.companions import Companions
from tracemark.runtime.text.embedding import checked_text, text_inputs
from tracemark.signatures.signature import TensorSpec
from tracemark.support.arrays import Array, numpy_dtype

_KINDS = "a string, a list of chat messages or a list of token ids"


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    """Empty for an image or a clip."""
    is_text: bool
    """Whether its answer is to be text, and not token ids."""
    is_continued: bool = False
    """Whether the answer goes on from the prompt's last word, which decides the space before it."""


@dataclass(frozen=True, slots=True)
class Prompts:
    rows: list[Prompt]
    is_batch: bool
    source: Mapping[str, Array]
    """The inputs of the encoder, if the model has one."""


def read_prompts(given: Any, companions: Companions, encoder: Sequence[TensorSpec] | None) -> Prompts:
    """Read the prompts of a model, whose `encoder` has these inputs if it has one."""
    if encoder and all(spec.name != "input_ids" for spec in encoder):
        return _media(given, companions, encoder[0])
    given = given.tolist() if hasattr(given, "tolist") else given
    is_batch = isinstance(given, list | tuple) and bool(given) and not isinstance(given[0], Integral | Real | Mapping)
    labelled = [(f"prompt {index}", one) for index, one in enumerate(given)] if is_batch else [("the prompt", given)]
    rows = [_prompt(one, label, companions, encoder is None) for label, one in labelled]
    return Prompts(rows, is_batch, text_inputs(encoder, companions, [one.tokens for one in rows]) if encoder else {})


def _prompt(given: Any, label: str, companions: Companions, is_causal: bool) -> Prompt:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        prompt = Prompt(companions.tokenizer.encode(checked_text(given, label)), True, is_causal)
    elif not isinstance(given, list | tuple):
        raise InputError(f"{label} is of type {type(given).__name__}, but {_KINDS} is expected")
    elif all(isinstance(one, Integral) and not isinstance(one, bool) for one in given):
        prompt = Prompt(list(map(int, given)), False, is_causal)
    elif all(isinstance(one, Mapping) and "role" in one for one in given):
        prompt = Prompt(companions.tokenizer.encode_chat(given), True)
    else:
        raise InputError(f"{label} is not {_KINDS}; a message is a dict with a role and a content")
    if not prompt.tokens:
        raise InputError(f"{label} is empty")
    if companions.context and len(prompt.tokens) > companions.context:
        raise InputError(
            f"{label} has {len(prompt.tokens):,} tokens, but the model's context is {companions.context:,}"
        )
    words = companions.vocabulary_size
    if (unknown := next((one for one in prompt.tokens if not 0 <= one < words), None)) is not None:
        raise InputError(f"{label} has the token id {unknown}, which is not in the model's vocabulary")
    return prompt


def _media(given: Any, companions: Companions, spec: TensorSpec) -> Prompts:
    """Read the arrays that an encoder takes, with or without their batch axis, or clips of sound for Whisper."""
    preprocessor = companions.files.settings("preprocessor_config")
    takes_sound = speech.takes_sound(preprocessor)
    is_list = isinstance(given, list | tuple) and bool(given) and not isinstance(given[0], Real)
    arrays = [np.asarray(one) for one in given] if is_list else [np.asarray(given)]
    for wrong in (one for one in arrays if one.dtype.kind != "f" or not one.ndim):
        sound = "samples of sound as floats from -1 to 1, or " * takes_sound
        fault = "does not read text" if wrong.dtype.kind in "US" else f"was given {wrong.dtype}{list(wrong.shape)}"
        raise InputError(f"this model {fault}; its prompt is {sound}an array for {spec}")
    is_stacked = not is_list and arrays[0].ndim == len(spec.shape)
    arrays = list(arrays[0]) if is_stacked else arrays
    arrays = [speech.as_features(one, preprocessor) if takes_sound else one for one in arrays]
    if len({one.shape for one in arrays}) != 1:
        raise InputError(f"a batch needs at least one prompt, and all of one shape, for {spec}")
    source = {spec.name: np.array(arrays, numpy_dtype(spec.dtype))}
    return Prompts([Prompt([], True)] * len(arrays), is_list or is_stacked, source)
