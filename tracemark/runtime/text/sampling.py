"""Chooses each next token from a model's logits, by generation settings that mean what they do in transformers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from tracemark.errors import ExecutionError, UsageError, warn
from tracemark.support.arrays import Array

_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_NOT_APPLIED = {
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "watermarking_config", "stop_strings"), ()),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "return_timestamps"), 0),
}
"""The settings of transformers that would change the tokens, each with the value at which it changes nothing."""
_NOT_APPLIED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 0}
_WITHOUT_EFFECT = ("pad_token_id", "use_cache")
_ADVICE = {"num_beams": "there is no beam search", "stop_strings": "give those as stop"}
_NEAR_TIE = 2**-16
"""A share of the largest logit that is several times what float32 rounding can make of the gap between two."""


@dataclass(frozen=True, slots=True)
class Settings:
    """The generation settings that are applied, with transformers' names and defaults."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    eos_token_id: Sequence[int] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Sequence[int] = ()
    language: str | None = None
    task: str | None = None
    prompt_lookup_num_tokens: int = 0

    @staticmethod
    def of(own: Mapping[str, Any], given: Mapping[str, Any]) -> "Settings":
        """Return a model's own settings with those of a call in their place. None turns a setting off."""
        names, unapplied = [one.name for one in fields(Settings)], _NOT_APPLIED | _NOT_APPLIED_IN_SAMPLING
        for name, value in given.items():
            is_off = value is None or value == (unapplied | {"num_beams": 1}).get(name)
            if name not in (*names, *_WITHOUT_EFFECT) and not (is_off and name in (*unapplied, "num_beams")):
                advice = _ADVICE.get(name, f"it takes seed, stop, {', '.join(names)}")
                raise UsageError(f"{name} is not a setting of generate; {advice}")
        asks_to_sample = {"do_sample": True} if any(given.get(name) for name in _FOR_SAMPLING) else {}
        chosen = {name: value for name, value in {**own, **asks_to_sample, **given}.items() if value is not None}
        for name in ("eos_token_id", "forced_eos_token_id"):
            chosen[name] = [ids] if isinstance(ids := chosen.get(name, ()), Integral) else ids
        for name in filter(chosen.__contains__, names):
            is_valid, wanted = _VALID[name]
            if not is_valid(chosen[name]):
                raise UsageError(f"{name} must be {wanted}, not {chosen[name]!r:.80}")
        chosen["do_sample"] = chosen.get("do_sample", False) and chosen.get("temperature") != 0
        for name, idle in (unapplied if chosen["do_sample"] else _NOT_APPLIED).items():
            if chosen.get(name) and chosen[name] != idle:
                raise UsageError(f"the model's settings have {name}, which is not applied here; pass {name}=None")
        if chosen.get("num_beams", 1) != 1:
            warn("the model's settings ask for beam search, but one beam is followed; pass num_beams=1 to accept that")
        return Settings(**{name: chosen[name] for name in names if name in chosen})


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_between(low: float, high: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high


def _is_list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


_COUNTS = "max_new_tokens max_length min_new_tokens min_length top_k no_repeat_ngram_size forced_bos_token_id"
_TOKENS = "suppress_tokens begin_suppress_tokens eos_token_id forced_eos_token_id"
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys((*_COUNTS.split(), "prompt_lookup_num_tokens"), (is_count, "an int that is not negative")),
    **dict.fromkeys(_TOKENS.split(), (_is_list_of(is_count), "a list of token ids")),
    **dict.fromkeys(("top_p", "min_p"), (_is_between(0, 1), "a number from 0 to 1")),
    **dict.fromkeys(("language", "task"), (lambda value: isinstance(value, str), "a string")),
    "do_sample": (lambda value: isinstance(value, bool), "True or False"),
    "temperature": (_is_between(0, math.inf), "a number that is not negative"),
    "repetition_penalty": (_is_between(math.ulp(0), math.inf), "a positive number"),
    "bad_words_ids": (_is_list_of(lambda word: word and _is_list_of(is_count)(word)), "lists of token ids"),
}


def next_token(
    logits: Array, tokens: Sequence[int], made: int, is_last: bool, settings: Settings, random: np.random.Generator
) -> int:
    """Choose the token that follows `tokens`, of which the last `made` were generated."""
    if settings.forced_eos_token_id and is_last:
        return min(settings.forced_eos_token_id)
    if settings.forced_bos_token_id is not None and len(tokens) == 1:
        return settings.forced_bos_token_id
    scores = _scores(logits, tokens, made, settings)
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):
        cause = "the settings allow no token" if np.isfinite(logits).all() else "its logits hold NaN or infinity"
        raise ExecutionError(f"the model cannot choose token {len(tokens)}, as {cause}")
    return _sampled(scores, settings, random) if settings.do_sample else best


def is_near_tie(logits: Array, tokens: Sequence[int], made: int, settings: Settings) -> bool:
    """Return whether rounding could change which token is likeliest after `tokens`, or the logits have gone wrong."""
    scores = _scores(logits, tokens, made, settings)
    best, scores[scores.argmax()] = float(scores.max()), -np.inf
    penalty = max(settings.repetition_penalty, 1 / settings.repetition_penalty)
    peak = float(np.abs(logits).max(initial=0, where=logits != -np.inf))
    return not best - float(scores.max()) > _NEAR_TIE * penalty * peak


def _scores(logits: Array, tokens: Sequence[int], made: int, settings: Settings) -> Array:
    scores = np.array(logits, np.float32)
    if settings.repetition_penalty != 1:
        seen, penalty = np.unique(tokens), np.float32(settings.repetition_penalty)
        seen = seen[seen < len(scores)]
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    scores[[one for one in _banned(tokens, made, settings) if one < len(scores)]] = -np.inf
    return scores


def _banned(tokens: Sequence[int], made: int, settings: Settings) -> list[int]:
    banned, stops = list(settings.suppress_tokens), settings.eos_token_id
    follows_forced_token = settings.forced_bos_token_id is not None and len(tokens) - made == 1
    if made == follows_forced_token:
        banned += settings.begin_suppress_tokens
    if len(tokens) < settings.min_length if settings.min_new_tokens is None else made < settings.min_new_tokens:
        banned += stops
    words = [list(word) for word in settings.bad_words_ids if len(word) > 1 or word[0] not in stops]
    if size := settings.no_repeat_ngram_size:
        words += [list(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return banned + [last for *first, last in words if not first or list(tokens[-len(first) :]) == first]


def _sampled(scores: Array, settings: Settings, random: np.random.Generator) -> int:
    least = np.partition(scores, -settings.top_k)[-settings.top_k] if 0 < settings.top_k < len(scores) else -np.inf
    choices = np.flatnonzero(scores >= least)
    choices = choices[np.argsort(-scores[choices], kind="stable")]
    weights = np.exp((scores[choices].astype(np.float64) - scores[choices[0]]) / settings.temperature)
    # A token stays while those that are likelier do not yet make up top_p.
    likelier = (np.cumsum(weights) - weights) / weights.sum()
    weights[1:] *= (likelier[1:] < settings.top_p) & (weights[1:] >= settings.min_p)
    return int(random.choice(choices, p=weights / weights.sum()))
