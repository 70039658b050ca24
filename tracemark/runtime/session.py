"""Runs calls into a loaded model, and keeps the state that lives between them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import onnxruntime as ort

from tracemark.errors import InputError, UsageError
from tracemark.runtime.forks import repair_in_children
from tracemark.runtime.gpu.arrays import DeviceArray, copied, copy_to, on_gpu
from tracemark.runtime.inputs import Interface, check_together, joint_inputs
from tracemark.runtime.pipeline import Pipeline, SharedRuns
from tracemark.runtime.states import Cache, Dense, Tensor, as_array, with_empty_states_sized
from tracemark.runtime.workers import Turns, on_worker
from tracemark.signatures.signature import TensorSpec
from tracemark.support.arrays import Array
from tracemark.support.threads import Cancellation

Outputs: TypeAlias = dict[str, Any]
"""A call's results by name. They are NumPy arrays, unless an input was on a GPU, when they are `DeviceArray`s."""


class Session:
    """One independent copy of a model's state, with the methods that run the model. See `Model.new_session`.

    The state is what the model keeps between calls, such as a key-value cache or a buffer that it writes to. Calls that
    use it run one at a time, and a call that fails leaves it unchanged.
    """

    def __init__(
        self, interfaces: Mapping[str, Interface], pipeline: Callable[[str], Pipeline], initial: Mapping[str, Array]
    ) -> None:
        self._interfaces = interfaces
        self._pipeline = pipeline
        self._initial = initial
        self._state: dict[str, Tensor] = dict(initial)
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

    def __getitem__(self, name: str) -> "EntryPoint":
        """Return the entry point of this name, bound to this session's state."""
        if name not in self._interfaces:
            raise UsageError(f"there is no entry point named {name!r}; the model has {', '.join(self._interfaces)}")
        return EntryPoint(self, self._interfaces[name])

    def together(self, *names: str) -> "EntryPointGroup":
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
            self._state = dict(self._initial)

    def _call_now(self, interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outputs:
        pipeline = self._pipeline(interface.signature.name)
        inputs = interface.checker.check(args, kwargs, pipeline.gpu)
        if interface.plain_outputs is not None and pipeline.whole and not pipeline.gpu:
            # A short cut for the smallest models, which the general way would slow down noticeably.
            return dict(zip(interface.plain_outputs, pipeline.whole.run(inputs, None)))  # noqa: B905
        return self._call(pipeline, interface, inputs, None)

    def _call(
        self, pipeline: Pipeline, interface: Interface, inputs: dict[str, Dense], cancellation: Cancellation | None
    ) -> Outputs:
        if not interface.uses_state:
            return self._run(pipeline, interface, inputs, cancellation, None)
        with self._lock:
            return self._run(pipeline, interface, inputs, cancellation, None)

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
        for array, result in writes:
            copy_to(array, result)
            if shared:
                shared.forget(array)


class EntryPoint:
    """One function of a model, which uses the state of one session. Get it as `model[name]` or `session[name]`."""

    def __init__(self, session: Session, interface: Interface) -> None:
        self._session = session
        self._interface = interface

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that `run` takes, in order."""
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs that `run` returns, in order."""
        return self._interface.outputs

    def run(self, /, *args: Any, **kwargs: Any) -> Outputs:
        """Run on inputs given by position or by name, and return NumPy arrays by output name, in order.

        An input is a NumPy array or a CPU tensor of the exact dtype, or a list or number that the dtype can hold. A
        wrong input raises `InputError`, and a failure inside the model raises `ExecutionError`.

        A model on an NVIDIA GPU also takes contiguous arrays on that GPU, from any library that supports DLPack. If one
        input is such an array, each output is a `DeviceArray`.
        """
        return self._session._call_now(self._interface, args, kwargs)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> Outputs:
        """Do what `run` does, on a worker thread. Cancelling stops it before its next node, and changes nothing."""
        session, interface = self._session, self._interface
        pipeline = session._pipeline(interface.signature.name)
        # This thread, and not the worker, has the stream on which an input is being computed.
        inputs = interface.checker.check(args, kwargs, pipeline.gpu)
        call = partial(session._call, pipeline, interface, inputs)
        return await on_worker(call, session._turns if interface.uses_state else None)


class EntryPointGroup:
    """Entry points that run in one call, from `Session.together`. The results are those of calling each in turn."""

    def __init__(self, session: Session, interfaces: Sequence[Interface]) -> None:
        self._session = session
        self._interfaces = interfaces
        self._checkers = [interface.checker for interface in interfaces]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The first entry point's inputs, and then those that the others add. Inputs of one name are one input."""
        return tuple(joint_inputs(self._checkers).values())

    def run(self, /, *args: Any, **kwargs: Any) -> dict[str, Outputs]:
        """Run on inputs given by position or by name, and return each entry point's outputs under its name."""
        return self._checked(args, kwargs)(None)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> dict[str, Outputs]:
        """Do what `run` does, on a worker thread."""
        uses_state = any(interface.uses_state for interface in self._interfaces)
        return await on_worker(self._checked(args, kwargs), self._session._turns if uses_state else None)

    def _checked(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[Cancellation | None], dict[str, Outputs]]:
        pipelines = [self._session._pipeline(interface.signature.name) for interface in self._interfaces]
        inputs = check_together(self._checkers, args, kwargs, [pipeline.gpu for pipeline in pipelines])
        return partial(self._session._call_together, pipelines, self._interfaces, inputs)
