"""Runs calls into a loaded model, and keeps the state that lives between them."""

import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import onnxruntime as ort

from tracemark.errors import InputError, UsageError
from tracemark.runtime import state_axes
from tracemark.runtime.entry_points import EntryPoint, EntryPointGroup, Outputs
from tracemark.runtime.forks import repair_in_children
from tracemark.runtime.gpu.arrays import DeviceArray, copied, copy_to, on_gpu
from tracemark.runtime.inputs import Interface
from tracemark.runtime.pipeline import Pipeline, SharedRuns
from tracemark.runtime.states import Cache, Dense, Tensor, as_array, as_shared, with_empty_states_sized
from tracemark.runtime.text import embedding
from tracemark.runtime.text.companions import Companions
from tracemark.runtime.text.generation import Generation
from tracemark.runtime.text.sampling import is_count
from tracemark.runtime.workers import Turns
from tracemark.signatures.signature import Signature, TensorSpec
from tracemark.support.arrays import Array
from tracemark.support.threads import Cancellation


class Session:
    """One independent copy of a model's state, with the methods that run the model. See `Model.new_session`.

    The state is what the model keeps between calls, such as a key-value cache or a buffer that it writes to. Calls that
    use it run one at a time, and a call that fails leaves it unchanged.
    """

    def __init__(
        self,
        interfaces: Mapping[str, Interface],
        pipeline: Callable[[str], Pipeline],
        initial: Mapping[str, Array],
        companions: Companions,
    ) -> None:
        self._interfaces = interfaces
        self._pipeline = pipeline
        self._initial = initial
        self._companions = companions
        self._state: dict[str, Tensor] = dict(initial)
        self._tokens: Array | None = None
        """The tokens that the caches hold, if `generate` has put them there."""
        self._lock = threading.Lock()
        self._turns = Turns()
        self._main = next(iter(interfaces.values())) if len(interfaces) == 1 else interfaces.get("main")
        repair_in_children(self)

    def _after_fork(self) -> None:
        """Replace the locks. A call in another thread never ends in a child, and has not changed the state."""
        self._lock, self._turns = threading.Lock(), Turns()

    @property
    def entrypoint_names(self) -> tuple[str, ...]:
        """The names of the model's entry points, which are the functions that it was converted with."""
        return tuple(self._interfaces)

    def __getitem__(self, name: str) -> EntryPoint:
        """Return the entry point of this name, bound to this session's state."""
        if name not in self._interfaces:
            raise UsageError(f"there is no entry point named {name!r}; the model has {', '.join(self._interfaces)}")
        return EntryPoint(self, self._interfaces[name])

    def together(self, *names: str) -> EntryPointGroup:
        """Return a group of entry points that run on one set of inputs, with each part that they share run once."""
        if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise UsageError(f"together takes the names of entry points, each once, not {names!r}")
        return EntryPointGroup(self, [self[name]._interface for name in names])

    def _default(self) -> Interface:
        if self._main is None:
            raise UsageError(f"choose an entry point with model[name]; the model has {', '.join(self._interfaces)}")
        return self._main

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs of the default entry point, which is the only one, or the one named `"main"`."""
        return self._default().inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs of the default entry point."""
        return self._default().outputs

    def run(self, /, *args: Any, **kwargs: Any) -> Outputs:
        """Run the only entry point, or the one named `"main"`, as `EntryPoint.run` does."""
        return self._call_now(self._default(), args, kwargs)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> Outputs:
        """Run the only entry point, or the one named `"main"`, as `EntryPoint.run_async` does."""
        return await EntryPoint(self, self._default()).run_async(*args, **kwargs)

    @property
    def state(self) -> dict[str, Array]:
        """A copy on the host of the present value of each state tensor, by name."""
        with self._lock:
            return {name: as_array(value).copy() for name, value in self._state.items()}

    def reset(self) -> None:
        """Return every state tensor to the value that it was exported with."""
        with self._lock:
            self._state, self._tokens = dict(self._initial), None

    def fork(self) -> "Session":
        """Return a new session that starts from this one's present state. Neither affects the other afterwards."""
        fork = self._blank()
        with self._lock:
            fork._state, fork._tokens = {name: as_shared(one) for name, one in self._state.items()}, self._tokens
        return fork

    @property
    def length(self) -> int:
        """The number of positions in the key-value cache, padding included."""
        with self._lock:
            return self._length(state_axes.length_axes(self._signatures(), self._state))

    def rewind(self, length: int) -> None:
        """Keep only the first `length` positions of the key-value cache, so that the next call goes on from there."""
        with self._lock:
            axes = state_axes.length_axes(self._signatures(), self._state)
            if not is_count(length) or length > self._length(axes):
                raise UsageError(f"rewind takes a length from 0 to {self._length(axes)}, not {length!r}")
            if 0 < length < (least := state_axes.least_length(self._state.values())):
                raise UsageError(
                    f"a sliding window has dropped what the model needs to go on from {length} positions; rewind to "
                    f"at least {least} or to 0, or keep a `fork` of the session to come back to"
                )
            self._state |= {name: state_axes.cut(self._state[name], axis, length) for name, axis in axes.items()}
            self._tokens = None if self._tokens is None else self._tokens[:, :length]

    def reorder(self, rows: Sequence[int]) -> None:
        """Give each row of the state the values of the row that `rows` names. Rows may be repeated or left out."""
        with self._lock:
            axes = state_axes.row_axes(self._signatures(), self._state)
            count = max(self._state[name].shape[axis] for name, axis in axes.items())
            if not count:
                raise UsageError("the session has no rows yet; run it first")
            chosen = list(rows) if isinstance(rows, Iterable) else []
            if not chosen or not all(is_count(row) and row < count for row in chosen):
                raise UsageError(f"reorder takes a list of rows from 0 to {count - 1}, not {rows!r:.80}")
            self._state |= {name: state_axes.with_rows(self._state[name], axis, chosen) for name, axis in axes.items()}
            self._tokens = None if self._tokens is None else self._tokens[chosen]

    def embed(self, texts: str | Iterable[str], *, prompt_name: str | None = None) -> Array:
        """Return an array with a row for each text, as `SentenceTransformer.encode` does, or one vector for one text.

        A text is cut to the model's maximum length. `prompt_name` chooses one of the model's own prompts, such as
        `"query"`, to put before each text.
        """
        return embedding.embed(self, self._companions, texts, prompt_name)

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        seed: int | None = None,
        stop: str | int | Sequence[str | int] = (),
        return_ids: bool = False,
        **settings: Any,
    ) -> Any:
        """Return the new text for a string, a list of chat messages or a clip of sound, and the new ids for token ids.

        A list of prompts gives a list of answers. `settings` replace the model's own generation settings, and have
        transformers' names, such as `temperature` and `top_p`. A `seed` makes sampling repeatable. `stop` adds token
        ids or strings that end an answer. With `return_ids`, every answer is token ids.

        Always give the whole prompt. A session from `new_session` or `fork` keeps its last text in the cache, and
        computes only what differs from that. The model itself keeps nothing, so that its callers do not meet.
        """
        return self._generation(prompt, max_new_tokens, seed, stop, return_ids, settings).run()

    def generate_async(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        seed: int | None = None,
        stop: str | int | Sequence[str | int] = (),
        return_ids: bool = False,
        **settings: Any,
    ) -> AsyncIterator[Any]:
        """Do what `generate` does on worker threads, and yield the answer piece by piece, for `async for`.

        For a batch, each item is a list with a piece for each prompt. Cancelling, or leaving the loop, stops the work
        at once and leaves the session as it was.
        """
        return Generation.stream(partial(self._generation, prompt, max_new_tokens, seed, stop, return_ids, settings))

    def _generation(
        self, prompt: Any, most: int | None, seed: int | None, stop: Any, as_ids: bool, settings: Mapping[str, Any]
    ) -> Generation:
        settings = settings if most is None else {**settings, "max_new_tokens": most}
        return Generation(self._session_for_text(), self._companions, prompt, seed, stop, as_ids, settings)

    def _session_for_text(self) -> "Session":
        return self

    def _take_over(self, other: "Session", tokens: Array | None) -> None:
        """Take the state of a session that will not be used again, whose caches hold these tokens."""
        with self._lock:
            self._state, self._tokens = other._state, tokens

    def _retract(self, count: int) -> None:
        """Drop the last positions of each cache without a copy. No fork may have been made since they were added."""
        with self._lock:
            self._state |= {name: one.without(count) for name, one in self._state.items() if isinstance(one, Cache)}

    def _blank(self) -> "Session":
        return Session(self._interfaces, self._pipeline, self._initial, self._companions)

    def _signatures(self) -> list[Signature]:
        return [interface.signature for interface in self._interfaces.values()]

    def _length(self, axes: Mapping[str, int]) -> int:
        return min(self._state[name].shape[axis] for name, axis in axes.items())

    def _call_now(self, interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outputs:
        pipeline = self._pipeline(interface.signature.name)
        inputs = interface.checker.check(args, kwargs, pipeline.gpu)
        is_split = pipeline.grouping and pipeline.grouping.may_split(inputs)
        if interface.plain_outputs is not None and pipeline.whole and not (pipeline.gpu or is_split):
            # A short cut for the smallest models, which the general way would slow down noticeably.
            return dict(zip(interface.plain_outputs, pipeline.whole.run(inputs, None)))  # noqa: B905
        return self._call(pipeline, interface, inputs, None)

    def _call(
        self, pipeline: Pipeline, interface: Interface, inputs: dict[str, Dense], cancellation: Cancellation | None
    ) -> Outputs:
        run = partial(self._run, pipeline, interface, cancellation=cancellation, shared=None)
        if interface.uses_state:
            with self._lock:
                return run(inputs)
        return pipeline.grouping.run(inputs, run) if pipeline.grouping else run(inputs)

    def _advice_on_empty_states(self, interface: Interface) -> str:
        """Name the entry point that must run first, if this one only reads a state that is still empty."""
        written = {spec.updates for spec in interface.signature.outputs}
        empty = {name for name in interface.states if name not in written and 0 in self._state[name].shape}
        for name, other in self._interfaces.items():
            if any(spec.updates in empty for spec in other.signature.outputs):
                return f"; its state is still empty, so call {name} first, in the same session"
        return ""

    def _call_together(
        self,
        pipelines: Sequence[Pipeline],
        interfaces: Sequence[Interface],
        inputs: Sequence[dict[str, Dense]],
        cancellation: Cancellation | None,
    ) -> dict[str, Outputs]:
        shared = SharedRuns(pipelines)
        with self._lock if any(interface.uses_state for interface in interfaces) else nullcontext():
            return {
                interface.signature.name: self._run(pipeline, interface, given, cancellation, shared)
                for pipeline, interface, given in zip(pipelines, interfaces, inputs, strict=True)
            }

    def _run(
        self,
        pipeline: Pipeline,
        interface: Interface,
        inputs: dict[str, Dense],
        cancellation: Cancellation | None,
        shared: SharedRuns | None,
    ) -> Outputs:
        control = None
        if cancellation:
            control = ort.RunOptions()
            cancellation.on_request(partial(setattr, control, "terminate", True))
        tensors: Mapping[str, Tensor] = inputs
        gpu = pipeline.gpu
        if interface.states:
            if gpu:
                for name in pipeline.states_read_on_gpu:
                    if not isinstance(state := self._state[name], Cache):
                        self._state[name] = on_gpu(gpu, state)
            states = with_empty_states_sized(
                interface.signature, inputs, {name: self._state[name] for name in interface.states}
            )
            try:
                interface.checker.check_sizes(inputs, {name: state.shape for name, state in states.items()})
            except InputError as error:
                raise InputError(f"{error}{self._advice_on_empty_states(interface)}") from None
            tensors = inputs | states
        destination, stay_on_gpu = None, False
        if gpu:
            # The caller gets the results where it has its inputs.
            destination = gpu if any(isinstance(one, DeviceArray) for one in inputs.values()) else None
            stay_on_gpu = bool(destination or interface.uses_state or not pipeline.whole)
        results = pipeline.run(tensors, control, shared, stay_on_gpu)
        updates: dict[str, Tensor] = {}
        outputs, writes = {}, []
        for spec, result in zip(interface.signature.outputs, results, strict=True):
            if isinstance(result, Cache) or (spec.updates is not None and spec.updates not in inputs):
                updates[str(spec.updates)] = result
            elif spec.updates is not None:
                target = inputs[spec.updates]
                # What could fail for lack of memory is done before anything is changed.
                writes.append((target, result if isinstance(target, DeviceArray) else as_array(result)))
            else:
                if gpu:
                    result = on_gpu(destination, result) if destination else as_array(result)
                # Another entry point may return the same array, or keep it as state.
                if shared and shared.holds(result):
                    result = copied(result) if isinstance(result, DeviceArray) else result.copy()
                outputs[spec.name] = result
        if updates or writes:
            if cancellation:
                cancellation.commit()
            try:
                self._apply(updates, writes, shared)
            except KeyboardInterrupt:
                self._apply(updates, writes, shared)  # A call counts whole or not at all.
                raise
        return outputs

    def _apply(
        self, updates: Mapping[str, Tensor], writes: Sequence[tuple[Dense, Dense]], shared: SharedRuns | None
    ) -> None:
        self._state.update(updates)
        self._tokens = None
        for array, result in writes:
            copy_to(array, result)
            if shared:
                shared.forget(array)
