"""Generates text with a causal model or an encoder-decoder, one call of the model for each token.

A generation works on a fork of its session, and hands over that fork's state only when it ends. So one that fails or is
cancelled changes nothing. It yields the calls that it needs, for a caller that blocks or awaits to make.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from tracemark.errors import ArtifactError, UsageError
from tracemark.runtime.text import speech
from tracemark.runtime.text.companions import Companions
from tracemark.runtime.text.prompts import Prompt, read_prompts
from tracemark.runtime.text.sampling import Settings, is_count, next_token
from tracemark.runtime.text.tokenizer import padded
from tracemark.support.arrays import Array

if TYPE_CHECKING:
    from tracemark.runtime.session import Session

_USUAL_NEW_TOKENS = 256
_PADDING = -1
"""What stands for padding among the tokens that a session has cached."""


@dataclass(slots=True)
class _Call:
    entrypoint: str
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Tally:
    """The tokens of one prompt and of its answer, and whether a stop ended that, and not a limit on its length."""

    prompt_tokens: int
    new_tokens: int
    has_stopped: bool


class _Answer:
    """The tokens that one prompt has got so far, and the part of them that its caller has not seen."""

    def __init__(self, decode: Callable[[int], str | None] | None, stops: Sequence[str], is_text: bool) -> None:
        self.tokens: list[int] = []
        self.is_finished = self.has_stopped = False
        self._decode, self._stops, self._is_text = decode, stops, is_text
        self._text, self._taken = "", 0

    def add(self, token: int, is_stop: bool, is_last: bool) -> None:
        self.tokens.append(token)
        self._text += (self._decode(token) or "") if self._decode else ""
        ends = [end for stop in self._stops if (end := self._text.find(stop)) >= 0]
        self._text = self._text[: min(ends, default=None)]
        self.has_stopped = is_stop or bool(ends)
        self.is_finished = self.has_stopped or is_last

    def take(self) -> str | list[int]:
        """Return what is new. Text that may turn out to begin a stop string is held back."""
        if not self._is_text:
            piece, self._taken = self.tokens[self._taken :], len(self.tokens)
            return piece
        begun = (size for stop in self._stops for size in range(len(stop)) if self._text.endswith(stop[:size]))
        start, self._taken = self._taken, len(self._text) - (0 if self.is_finished else max(begun, default=0))
        return self._text[start : self._taken]


def generates(session: "Session") -> bool:
    return _decoder_of(session) is not None


def _decoder_of(session: "Session") -> str | None:
    for name, first in (("decode", "decoder_input_ids"), ("main", "input_ids")):
        interface = session._interfaces.get(name)
        if interface and interface.states and first in interface.checker.specs:
            return name if any(spec.name == "logits" for spec in interface.outputs) else None
    return None


class Generation:
    """One call of `generate`, whose arguments have been checked."""

    def __init__(
        self,
        session: "Session",
        companions: Companions,
        prompt: Any,
        seed: int | None,
        stop: Any,
        as_ids: bool,
        settings: Mapping[str, Any],
    ) -> None:
        if (decoder := _decoder_of(session)) is None:
            raise UsageError(
                f"{companions.files.owner} does not generate text, as it keeps no cache of tokens; convert a causal "
                "model or an encoder-decoder with hf:NAME, to an asset or a bundle"
            )
        stops = [stop] if isinstance(stop, str) or is_count(stop) else stop
        if not isinstance(stops, Sequence) or not all(is_count(one) or (isinstance(one, str) and one) for one in stops):
            raise UsageError(f"stop takes token ids and strings that are not empty, not {stop!r:.80}")
        if seed is not None and not is_count(seed):
            raise UsageError(f"seed must be an int that is not negative, not {seed!r:.80}")
        self._session, self._work, self._decoder = session, session.fork(), decoder
        self._companions, self._config = companions, companions.generation_config
        self._settings = Settings.of(self._config, settings)
        self._has_max_length = settings.get("max_length") is not None
        forced = (*self._settings.forced_eos_token_id, self._settings.forced_bos_token_id or 0)
        if max(forced) >= companions.vocabulary_size:
            raise UsageError(f"the forced token {max(forced)} is not in the model's vocabulary")
        self._forced = speech.forced_tokens(self._config, self._settings)
        self._prompts = read_prompts(prompt, companions, session["encode"].inputs if decoder == "decode" else None)
        self._stop_tokens = {*self._settings.eos_token_id, *filter(is_count, stops)}
        texts = [one for one in stops if isinstance(one, str)]
        self._answers = [self._answer(one, texts, one.is_text and not as_ids) for one in self._prompts.rows]
        self._cached = 0
        self._randoms = np.random.default_rng(seed).spawn(len(self._answers))

    def run(self) -> Any:
        for call in self._calls():
            call.outputs = self._work[call.entrypoint].run(**call.inputs)
        return self._shaped(self._take())

    @staticmethod
    async def stream(make: Callable[[], "Generation"]) -> AsyncIterator[Any]:
        # The first generation loads the tokenizer, and a long prompt takes a while to encode.
        self = await asyncio.to_thread(make)
        for call in self._calls():
            if any(pieces := self._take()):
                yield self._shaped(pieces)
            call.outputs = await self._work[call.entrypoint].run_async(**call.inputs)
        if any(pieces := self._take()):
            yield self._shaped(pieces)

    def tallies(self) -> list[Tally]:
        rows = zip(self._prompts.rows, self._answers, strict=True)
        return [Tally(len(prompt.tokens), len(answer.tokens), answer.has_stopped) for prompt, answer in rows]

    def _answer(self, prompt: Prompt, stops: Sequence[str], is_text: bool) -> _Answer:
        before = prompt.tokens if prompt.is_continued else []
        return _Answer(self._companions.tokenizer.decoder(before) if is_text or stops else None, stops, is_text)

    def _take(self) -> list[str | list[int]]:
        return [answer.take() for answer in self._answers]

    def _shaped(self, pieces: list[str | list[int]]) -> Any:
        return pieces if self._prompts.is_batch else pieces[0]

    def _calls(self) -> Iterator[_Call]:
        if self._prompts.source:
            yield _Call("encode", self._prompts.source)
            rows = [[self._first_token()] for _ in self._answers]
            yield from self._force_tokens(rows)
            tokens = np.array(rows, np.int64)
        else:
            rows = [list(one.tokens) for one in self._prompts.rows]
            tokens = padded(rows, _PADDING, on_left=True)[0]
            self._keep_shared_start(tokens)
        rooms, active = [self._room(len(row)) for row in rows], list(range(len(rows)))
        for made in count():
            yield (call := self._step(tokens))
            for index, logits in zip(active, call.outputs["logits"], strict=True):
                row, answer, is_last = rows[index], self._answers[index], made + 1 == rooms[index]
                answer.is_finished |= not rooms[index]
                if not answer.is_finished:
                    row.append(next_token(logits, row, made, is_last, self._settings, self._randoms[index]))
                    answer.add(row[-1], row[-1] in self._stop_tokens, is_last)
            if not (unfinished := [index for index in active if not self._answers[index].is_finished]):
                break
            if tokens.shape[1] == self._companions.context:
                # The longest row has filled the context, so the others start again with less padding.
                self._work.reset()
                active, self._cached = unfinished, 0
                tokens = padded([rows[index] for index in active], _PADDING, on_left=True)[0]
            else:
                # A row that has finished goes on with its last token.
                tokens = np.column_stack([tokens, [rows[index][-1] for index in active]])
        self._session._take_over(self._work, None if self._prompts.source else tokens)

    def _step(self, tokens: Array) -> _Call:
        """Return the call that gives the decoder the tokens that it has not cached."""
        new, self._cached = tokens[:, self._cached :], tokens.shape[1]
        if self._prompts.source:
            return _Call(self._decoder, {"decoder_input_ids": new})
        mask = (tokens != _PADDING).astype(np.int64)
        return _Call(self._decoder, {"input_ids": np.maximum(new, 0), "attention_mask": mask})

    def _keep_shared_start(self, tokens: Array) -> None:
        """Go back to the last position up to which the session has cached these very tokens."""
        cached = self._work._tokens
        if cached is not None and len(cached) in (1, len(tokens)):
            # The last token is always run, for its logits.
            width = min(cached.shape[1], tokens.shape[1] - 1)
            self._cached = int(np.cumprod((cached[:, :width] == tokens[:, :width]).all(0)).sum())
        if cached is None or not self._cached:
            self._work.reset()
            return
        self._work.rewind(self._cached)
        if len(cached) < len(tokens):
            self._work.reorder([0] * len(tokens))

    def _first_token(self) -> int:
        token: Any = self._config.get("decoder_start_token_id", self._config.get("bos_token_id"))
        if not is_count(token):
            raise ArtifactError(
                f"{self._companions.files.owner} does not say which token its decoder starts with; convert it again"
            )
        return int(token)

    def _force_tokens(self, rows: list[list[int]]) -> Iterator[_Call]:
        """Add the tokens that tell Whisper its task, with the language that it finds likeliest if none is given."""
        for token in self._forced:
            chosen: list[Any] = [token] * len(rows)
            if token is None:
                yield (call := self._step(np.array(rows, np.int64)))
                languages = np.array(sorted(self._config["lang_to_id"].values()))
                chosen = languages[call.outputs["logits"][:, languages].argmax(1)].tolist()
            for row, one in zip(rows, chosen, strict=True):
                row.append(one)

    def _room(self, length: int) -> int:
        """Return how many tokens may follow a prompt of this length."""
        settings, context = self._settings, self._companions.context
        wanted = settings.max_new_tokens
        if wanted is None and self._has_max_length and (settings.max_length or 0) <= length:
            raise UsageError(f"max_length leaves no room after a prompt of {length} tokens; set max_new_tokens instead")
        if wanted is None:
            wanted = max((settings.max_length or 0) - length, 0) or _USUAL_NEW_TOKENS
        return min(wanted, context + 1 - length) if context else wanted
