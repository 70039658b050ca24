"""Makes the calls that give a decoder its tokens, and keeps track of which of them its cache holds."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from tracemark.errors import ExecutionError, InputError
from tracemark.runtime.entry_points import EntryPoint
from tracemark.runtime.inputs import Interface
from tracemark.runtime.state_axes import least_length
from tracemark.signatures.signature import TensorSpec
from tracemark.support.arrays import Array

if TYPE_CHECKING:
    from tracemark.runtime.session import Session

PADDING = -1
"""What stands for padding among the tokens that a session has cached."""


@dataclass(slots=True)
class Call:
    """A call for a caller that blocks or awaits to make. A `harmless` error only leaves it without outputs."""

    entry_point: EntryPoint
    inputs: Mapping[str, Array]
    harmless: tuple[type[Exception], ...] = ()
    outputs: Mapping[str, Array] = field(default_factory=dict)


_Result = TypeVar("_Result")
Calls: TypeAlias = Generator[Call, None, _Result]


class Decoder:
    """The entry point `name` of a session that nothing else uses. Its methods take all tokens so far, a row each."""

    def __init__(self, session: "Session", name: str) -> None:
        self.session, self._interface = session, session._interfaces[name]
        self.several_logits = session._pipeline(name).several_logits
        self._cached = 0
        self._before_proposals: tuple[Session, int] | None = None
        """The session and its length, as they were before a call first took proposed tokens."""

    def logits(self, tokens: Array) -> Calls[Array]:
        """Return the logits that follow each row."""
        yield (call := Call(EntryPoint(self.session, self._interface), self._inputs(tokens)))
        self._cached = tokens.shape[1]
        return call.outputs["logits"]

    def verify(self, tokens: Array, proposal: Sequence[int]) -> Calls[Array | None]:
        """Return the logits that follow the one row, and then each proposed token. Call `retract` next.

        The answer is None if the model refuses the proposal, as it may at a length that the answer would never reach.
        """
        assert self.several_logits is not None
        self._before_proposals = self._before_proposals or (self.session.fork(), self._cached)
        inputs = self._inputs(np.append(tokens, [proposal], axis=1))
        inputs[self.several_logits.input] = np.array(1 + len(proposal), np.int64)
        yield (call := Call(EntryPoint(self.session, self._verifying), inputs, (ExecutionError, InputError)))
        self._cached = tokens.shape[1] + len(proposal) if call.outputs else self._cached
        return call.outputs.get("logits")

    def retract(self, length: int) -> None:
        """Drop the proposed tokens that lie beyond this length."""
        if length < self._cached:
            self.session._retract(self._cached - length)
            self._cached = length

    @property
    def has_taken_proposals(self) -> bool:
        return self._before_proposals is not None

    def logits_without_proposals(self, tokens: Array) -> Calls[Array]:
        """Return what `logits` would give, to the last bit, had every token since the first proposal had its call."""
        assert self._before_proposals is not None
        (self.session, self._cached), self._before_proposals = self._before_proposals, None
        while self._cached < tokens.shape[1] - 1:
            yield from self.logits(tokens[:, : self._cached + 1])
        return (yield from self.logits(tokens))

    def keep_shared_start(self, tokens: Array) -> None:
        """Go back to the last position up to which the session has cached these very tokens."""
        cached = self.session._tokens
        if cached is not None and len(cached) in (1, len(tokens)):
            # The last token is always run, for its logits.
            width = min(cached.shape[1], tokens.shape[1] - 1)
            self._cached = int(np.cumprod((cached[:, :width] == tokens[:, :width]).all(0)).sum())
        if self._cached < least_length(self.session._state.values()):
            self._cached = 0
        if cached is None or not self._cached:
            self.session.reset()
            return
        self.session.rewind(self._cached)
        if len(cached) < len(tokens):
            self.session.reorder([0] * len(tokens))

    def restart(self) -> None:
        self.session.reset()
        self._cached, self._before_proposals = 0, None

    def takes_rows(self, count: int) -> bool:
        """Return whether the model takes a batch of this size, which a fixed axis or an engine's profile may not."""
        rows = self._interface.inputs[0].shape[0]
        return any(size.name == rows and count in size for size in self._interface.signature.sizes)

    def _inputs(self, tokens: Array) -> dict[str, Array]:
        new = tokens[:, self._cached :]
        if "decoder_input_ids" in self._interface.checker.specs:
            return {"decoder_input_ids": new}
        return {"input_ids": np.maximum(new, 0), "attention_mask": (tokens != PADDING).astype(np.int64)}

    @cached_property
    def _verifying(self) -> Interface:
        """The entry point's interface, with the optional input that asks for the logits of several positions."""
        assert self.several_logits is not None
        signature, count = self._interface.signature, TensorSpec(self.several_logits.input, "int64", ())
        return Interface.of(replace(signature, inputs=(*signature.inputs, count)), self.session._initial)
