"""Calls into a loaded model, and the state that lives between them."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort

from tracemark.errors import UsageError
from tracemark.formats.signature import Signature, TensorSpec
from tracemark.runtime.caches import Cache, Tensor, as_array
from tracemark.runtime.inputs import Array, InputChecker, check_together, joint_inputs
from tracemark.runtime.pipeline import Pipeline, SharedRuns
from tracemark.runtime.states import fitted

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Interface:
    """An entry point's signature, split into what the caller sees and what the session keeps."""

    signature: Signature
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[str, ...]
    uses_state: bool
    checker: InputChecker

    @staticmethod
    def of(signature: Signature, states: Mapping[str, Array], has_engines: bool = False) -> "Interface":
        inputs = tuple(spec for spec in signature.inputs if spec.name not in states)
        outputs = tuple(spec for spec in signature.outputs if spec.updates is None)
        used = tuple(spec.name for spec in signature.inputs if spec.name in states)
        uses_state = bool(used) or any(spec.updates in states for spec in signature.outputs)
        return Interface(signature, inputs, outputs, used, uses_state, InputChecker(signature, inputs, has_engines))


class Session:
    """One independent copy of a model's state. Calls that use the state run one at a time."""

    def __init__(
        self, interfaces: Mapping[str, Interface], pipeline: Callable[[str], Pipeline], initial: Mapping[str, Array]
    ) -> None:
        self._interfaces = interfaces
        self._pipeline = pipeline
        self._initial = initial
        self._state: dict[str, Tensor] = dict(initial)
        self._lock = threading.Lock()

    @property
    def entrypoint_names(self) -> tuple[str, ...]:
        return tuple(self._interfaces)

    def __getitem__(self, name: str) -> "EntryPoint":
        if name not in self._interfaces:
            raise UsageError(f"there is no entry point named {name!r}; the model has {', '.join(self._interfaces)}")
        return EntryPoint(self, self._interfaces[name])

    def together(self, *names: str) -> "EntryPointGroup":
        """Several entry points to be run on one set of inputs, with each part that they share run once."""
        if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise UsageError(f"together takes the names of entry points, each once, not {names!r}")
        return EntryPointGroup(self, [self[name]._interface for name in names])

    def _default(self) -> "EntryPoint":
        if len(self._interfaces) > 1 and "main" not in self._interfaces:
            raise UsageError(f"choose an entry point with model[name]; the model has {', '.join(self._interfaces)}")
        return self["main" if "main" in self._interfaces else next(iter(self._interfaces))]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Like `run` and `outputs`, of the only entry point or the one named "main"."""
        return self._default().inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._default().outputs

    def run(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        return self._default().run(*args, **kwargs)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        return await self._default().run_async(*args, **kwargs)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each state's present value."""
        with self._lock:
            return {name: as_array(value).copy() for name, value in self._state.items()}

    def reset(self) -> None:
        """Return every state to the value it was exported with."""
        with self._lock:
            self._state = dict(self._initial)

    def _call(self, interface: Interface, inputs: dict[str, Array], control: ort.RunOptions | None) -> dict[str, Array]:
        pipeline = self._pipeline(interface.signature.name)
        with self._lock if interface.uses_state else nullcontext():
            return self._run(pipeline, interface, inputs, control, None)

    def _call_together(
        self, interfaces: Sequence[Interface], inputs: Sequence[dict[str, Array]], control: ort.RunOptions | None
    ) -> dict[str, dict[str, Array]]:
        pipelines = [self._pipeline(interface.signature.name) for interface in interfaces]
        shared = SharedRuns(pipelines)
        with self._lock if any(interface.uses_state for interface in interfaces) else nullcontext():
            return {
                interface.signature.name: self._run(pipeline, interface, given, control, shared)
                for pipeline, interface, given in zip(pipelines, interfaces, inputs, strict=True)
            }

    def _run(
        self,
        pipeline: Pipeline,
        interface: Interface,
        inputs: dict[str, Array],
        control: ort.RunOptions | None,
        shared: SharedRuns | None,
    ) -> dict[str, Array]:
        outputs = {}
        states = fitted(interface.signature, inputs, {name: self._state[name] for name in interface.states})
        if states:
            interface.checker.check_sizes(inputs, {name: state.shape for name, state in states.items()})
        results = pipeline.run({**inputs, **states}, control, shared)
        for spec, result in zip(interface.signature.outputs, results, strict=True):
            if isinstance(result, Cache):
                self._state[str(spec.updates)] = result
            elif spec.updates is None:
                # Another entry point may return the same array, or keep it as state.
                outputs[spec.name] = result.copy() if shared and shared.holds(result) else result
            elif spec.updates in inputs:
                np.copyto(inputs[spec.updates], result)
                if shared:
                    shared.forget(inputs[spec.updates])
            else:
                self._state[spec.updates] = result
        return outputs


class EntryPoint:
    """One entry point of a model, bound to a session."""

    def __init__(self, session: Session, interface: Interface) -> None:
        self._session = session
        self._interface = interface

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._interface.outputs

    def run(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Takes arrays by position or by name, and returns the outputs by name, in order."""
        return self._session._call(self._interface, self._interface.checker.check(args, kwargs), None)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """`run` on a worker thread. Cancelling it stops the engine before its next node."""
        return await _on_thread(
            partial(self._session._call, self._interface, self._interface.checker.check(args, kwargs))
        )


class EntryPointGroup:
    """Entry points that are run in one call. The results are those of calling each in turn."""

    def __init__(self, session: Session, interfaces: Sequence[Interface]) -> None:
        self._session = session
        self._interfaces = interfaces
        self._checkers = [interface.checker for interface in interfaces]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those of the first entry point, and then those that the others add. One name is one input."""
        return tuple(joint_inputs(self._checkers).values())

    def run(self, /, *args: Any, **kwargs: Any) -> dict[str, dict[str, Array]]:
        """Returns each entry point's outputs under its name."""
        return self._session._call_together(self._interfaces, check_together(self._checkers, args, kwargs), None)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> dict[str, dict[str, Array]]:
        inputs = check_together(self._checkers, args, kwargs)
        return await _on_thread(partial(self._session._call_together, self._interfaces, inputs))


async def _on_thread(call: Callable[[ort.RunOptions], _Result]) -> _Result:
    control = ort.RunOptions()
    try:
        return await asyncio.to_thread(call, control)
    except asyncio.CancelledError:
        control.terminate = True
        raise
