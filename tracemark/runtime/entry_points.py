"""The functions of a loaded model, alone or as a group, each bound to the state of one session."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tracemark.runtime.inputs import Interface, check_together, joint_inputs
from tracemark.runtime.workers import on_worker
from tracemark.signatures.signature import Rows, TensorSpec
from tracemark.support.threads import Cancellation

if TYPE_CHECKING:
    from tracemark.runtime.session import Session

Outputs: TypeAlias = dict[str, Any]
"""A call's results by name. They are NumPy arrays, unless an input was on a GPU, when they are `DeviceArray`s."""


class EntryPoint:
    """One function of a model, which uses the state of one session. Get it as `model[name]` or `session[name]`."""

    def __init__(self, session: "Session", interface: Interface) -> None:
        self._session = session
        self._interface = interface

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._session, self._interface.signature.name)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that `run` takes, in order."""
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs that `run` returns, in order."""
        return self._interface.outputs

    @property
    def rows(self) -> Rows | None:
        """What the compiler has proved about the rows of a batch, or None if they may depend on each other."""
        return self._interface.signature.rows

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

    def __init__(self, session: "Session", interfaces: Sequence[Interface]) -> None:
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
