"""Turns the inputs that a debugging call is given into the arrays that an entry point takes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tracemark.errors import UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.inputs import InputChecker, cast_inputs
from tracemark.runtime.model import Model
from tracemark.runtime.onnxruntime.executor import EngineOptions
from tracemark.runtime.states import initial_states, with_empty_states_sized
from tracemark.signatures.signature import Route, Signature
from tracemark.support.arrays import Array, read_arrays
from tracemark.support.files import PathLike

Inputs: TypeAlias = Sequence[Any] | Mapping[str, Any] | PathLike
"""Arrays or tensors by position or by name, one alone, or the path of an .npz or .npy file."""
Arguments: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]


def as_arguments(inputs: Inputs) -> Arguments:
    if isinstance(inputs, str | os.PathLike):
        return read_arrays(inputs)
    if isinstance(inputs, Mapping):
        return (), inputs
    if hasattr(inputs, "shape"):
        return (inputs,), {}
    if not isinstance(inputs, tuple | list):
        raise UsageError(f"inputs are a tuple, a dict or the path of an .npz file, not {type(inputs).__name__}")
    return inputs, {}


def bind_inputs(signature: Signature, arguments: Arguments, states: Mapping[str, Array]) -> dict[str, Array]:
    """Return a checked array for every input. Those that the arguments leave out come from `states`."""
    args = [leaf for one in arguments[0] for _, leaf in _flattened("", one)]
    kwargs = {name: leaf for key, one in arguments[1].items() for name, leaf in _flattened(key, one)}
    own = [spec for spec in signature.inputs if spec.name not in states]
    by_position = (own if len(args) <= len(own) else signature.inputs)[: len(args)]
    left_out = [spec.name for spec in signature.inputs if spec not in by_position and spec.name not in kwargs]
    kept = {name: states[name].copy() for name in left_out if name in states}
    checker = InputChecker(signature, [spec for spec in signature.inputs if spec.name not in kept])
    given = checker.check((), cast_inputs(list(checker.specs.values()), args, kwargs))
    arrays = given | with_empty_states_sized(signature, given, kept)
    return InputChecker(signature, signature.inputs).check((), arrays)


def route_inputs(artifact: Artifact, route: Route, inputs: Inputs) -> dict[str, Array]:
    """Return an array for every input of an entry point. A state that is not given has its initial value."""
    return bind_inputs(route.signature, as_arguments(inputs), initial_states(artifact))


def run_once(
    artifact: Artifact, inputs: Inputs, entrypoint: str | None, options: EngineOptions, onnx_fallback: bool
) -> Mapping[str, Array]:
    """Run an artifact as an app would, and return its outputs."""
    (args, kwargs), name = as_arguments(inputs), artifact.route(entrypoint).signature.name
    with Model._with_fallback(artifact, options, onnx_fallback) as model:
        return model[name].run(**cast_inputs(model[name].inputs, args, kwargs))


def without_engines(artifact: Artifact) -> Artifact:
    """Return the ONNX that an asset has beside its engines, or the artifact itself if it has no engine."""
    if artifact.onnx_fallback:
        return artifact.onnx_fallback()
    if any(part.engine for part in artifact.parts.values()):
        advice = "convert to an asset with --engines --onnx-fallback"
        raise UsageError(f"{artifact.path} has no ONNX to run in place of its engines; {advice}")
    return artifact


def _flattened(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Yield an argument's arrays under the names that the converter gives them. A list of numbers is one array."""
    if not _holds_arrays(tree) or hasattr(tree, "shape"):
        yield name, tree
        return
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from _flattened(f"{name}_{key}", child)


def _holds_arrays(tree: Any) -> bool:
    if isinstance(tree, Mapping | list | tuple):
        return any(map(_holds_arrays, tree.values() if isinstance(tree, Mapping) else tree))
    return hasattr(tree, "shape")
