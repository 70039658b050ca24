"""Generates text with a causal model or an encoder-decoder, in as few calls of the model as it can.

A generation works on a fork of its session, and hands over that fork's state only when it ends. So one that fails or is
cancelled changes nothing. It yields the calls that it needs, for a caller that blocks or awaits to make.

Where one row is left, tokens are proposed and verified in one call. Each is still chosen from the model's own logits,
with the same settings and random numbers, so a proposal only decides which logits are at hand.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tracemark.errors import ArtifactError, UsageError
from tracemark.runtime.text import speech
from tracemark.runtime.text.companions import Companions
from tracemark.runtime.text.decoder import PADDING, Call, Calls, Decoder
from tracemark.runtime.text.prompts import Prompt, read_prompts
from tracemark.runtime.text.proposals import Proposer
from tracemark.runtime.text.sampling import Settings, is_count, is_near_tie, next_token
from tracemark.runtime.text.tokenizer import padded
from tracemark.support.arrays import Array

if TYPE_CHECKING:
    from tracemark.runtime.session import Session

_USUAL_NEW_TOKENS = 256
_USUAL_PROPOSAL = 10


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
        self._session, self._decoder = session, Decoder(session.fork(), decoder)
        self._companions, self._config = companions, companions.generation_config
        self._is_steady = bool((several := self._decoder.several_logits) and several.is_steady)
        defaults = {"prompt_lookup_num_tokens": _USUAL_PROPOSAL} if self._is_steady else {}
        self._settings = Settings.of(defaults | self._config, settings)
        self._has_max_length = settings.get("max_length") is not None
        forced = (*self._settings.forced_eos_token_id, self._settings.forced_bos_token_id or 0)
        if max(forced) >= companions.vocabulary_size:
            raise UsageError(f"the forced token {max(forced)} is not in the model's vocabulary")
        self._forced = speech.forced_tokens(self._config, self._settings)
        self._prompts = read_prompts(prompt, companions, session["encode"].inputs if decoder == "decode" else None)
        self._stop_tokens = {*self._settings.eos_token_id, *filter(is_count, stops)}
        texts = [one for one in stops if isinstance(one, str)]
        self._answers = [self._answer(one, texts, one.is_text and not as_ids) for one in self._prompts.rows]
        self._rows: list[list[int]] = []
        """For each prompt, the tokens that the decoder has been given or has chosen."""
        self._rooms: list[int] = []
        self._randoms = np.random.default_rng(seed).spawn(len(self._answers))

    def run(self) -> Any:
        for call in self._calls():
            with suppress(*call.harmless):
                call.outputs = call.entry_point.run(**call.inputs)
        return self._shaped(self._take())

    @staticmethod
    async def stream(make: Callable[[], "Generation"]) -> AsyncIterator[Any]:
        # The first generation loads the tokenizer, and a long prompt takes a while to encode.
        self = await asyncio.to_thread(make)
        for call in self._calls():
            if any(pieces := self._take()):
                yield self._shaped(pieces)
            with suppress(*call.harmless):
                call.outputs = await call.entry_point.run_async(**call.inputs)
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

    def _calls(self) -> Calls[None]:
        tokens, decoder = (yield from self._start()), self._decoder
        self._rooms = [self._room(len(row)) for row in self._rows]
        active, idle_steps = list(range(len(tokens))), 0
        whole_batch: tuple[Session, Array] | None = None
        while True:
            for index, logits in zip(active, (yield from decoder.logits(tokens)), strict=True):
                self._choose(index, logits)
            if not (unfinished := [index for index in active if not self._answers[index].is_finished]):
                break
            idle_steps += len(active) - len(unfinished)
            if tokens.shape[1] == self._companions.context:
                # The longest row has filled the context, so the others start again with less padding.
                decoder.restart()
                active, tokens = unfinished, padded([self._rows[one] for one in unfinished], PADDING, on_left=True)[0]
                continue
            # Dropping rows copies the caches of the others, which costs each of them about as much as a step.
            if idle_steps >= len(unfinished) and len(unfinished) < len(active) and decoder.takes_rows(len(unfinished)):
                whole_batch = whole_batch or (decoder.session.fork(), tokens)
                decoder.session.reorder(places := [active.index(one) for one in unfinished])
                active, tokens, idle_steps = unfinished, tokens[places], 0
            if len(active) == 1 and decoder.several_logits and self._settings.prompt_lookup_num_tokens:
                tokens = yield from self._continue_with_proposals(active[0], tokens)
                if self._answers[active[0]].is_finished:
                    break
                decoder.restart()
                tokens = np.array([self._rows[active[0]]], np.int64)
            else:
                # Until it is dropped, a row that has finished goes on with its last token.
                tokens = np.column_stack([tokens, [self._rows[index][-1] for index in active]])
        # The next prompts can share their start only with a cache that has all the rows.
        work, tokens = whole_batch or (decoder.session, tokens)
        self._session._take_over(work, None if self._prompts.source else tokens)

    def _start(self) -> Calls[Array]:
        """Prepare the decoder, and return the tokens of its first step."""
        if self._prompts.source:
            yield Call(self._decoder.session["encode"], self._prompts.source)
            self._rows = [[self._first_token()] for _ in self._answers]
            yield from self._force_tokens(self._rows)
            return np.array(self._rows, np.int64)
        self._rows = [list(one.tokens) for one in self._prompts.rows]
        self._decoder.keep_shared_start(tokens := padded(self._rows, PADDING, on_left=True)[0])
        return tokens

    def _choose(self, index: int, logits: Array) -> None:
        """Add the next token to a row, unless it has finished."""
        row, answer = self._rows[index], self._answers[index]
        answer.is_finished |= not self._rooms[index]
        if not answer.is_finished:
            is_last = (made := len(answer.tokens)) + 1 == self._rooms[index]
            row.append(next_token(logits, row, made, is_last, self._settings, self._randoms[index]))
            answer.add(row[-1], row[-1] in self._stop_tokens, is_last)

    def _continue_with_proposals(self, index: int, tokens: Array) -> Calls[Array]:
        """Go on with the only row, until it has finished or filled the context. Return the tokens in the cache."""
        row, answer, decoder = self._rows[index], self._answers[index], self._decoder
        source = self._prompts.rows[index].tokens if self._prompts.source else ()
        proposer, context = Proposer(source, self._settings.prompt_lookup_num_tokens), self._companions.context
        while not answer.is_finished and tokens.shape[1] != context:
            tokens, room = np.append(tokens, [row[-1:]], axis=1), self._rooms[index] - len(answer.tokens) - 1
            proposal = proposer.propose(row, min(room, context - tokens.shape[1]) if context else room)
            verified = (yield from decoder.verify(tokens, proposal)) if proposal else None
            following = (yield from decoder.logits(tokens)) if verified is None else verified
            for accepted, logits in enumerate(following):
                if self._must_repeat(index, logits):
                    self._choose(index, (yield from decoder.logits_without_proposals(tokens))[0])
                    break
                self._choose(index, logits)
                if answer.is_finished or accepted + 1 == len(following) or row[-1] != proposal[accepted]:
                    break
                tokens = np.append(tokens, [row[-1:]], axis=1)
            decoder.retract(tokens.shape[1])
            if proposal:
                proposer.learn(accepted)
        return tokens

    def _must_repeat(self, index: int, logits: Array) -> bool:
        """Return whether the likeliest token might be another without proposals, which change the rounding."""
        is_promised = self._is_steady and not self._settings.do_sample and self._decoder.has_taken_proposals
        return is_promised and is_near_tie(logits, self._rows[index], len(self._answers[index].tokens), self._settings)

    def _first_token(self) -> int:
        token: Any = self._config.get("decoder_start_token_id", self._config.get("bos_token_id"))
        if not is_count(token):
            raise ArtifactError(
                f"{self._companions.files.owner} does not say which token its decoder starts with; convert it again"
            )
        return int(token)

    def _force_tokens(self, rows: list[list[int]]) -> Calls[None]:
        """Add the tokens that tell Whisper its task, with the language that it finds likeliest if none is given."""
        for token in self._forced:
            chosen: list[Any] = [token] * len(rows)
            if token is None:
                logits = yield from self._decoder.logits(np.array(rows, np.int64))
                languages = np.array(sorted(self._config["lang_to_id"].values()))
                chosen = languages[logits[:, languages].argmax(1)].tolist()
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
