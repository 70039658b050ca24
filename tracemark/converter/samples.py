"""Checks sample inputs against their entry points, and turns them into what the interpreter takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from tracemark.converter.fx.arrays import is_number_list, to_array, to_tensor
from tracemark.converter.fx.interface import user_inputs
from tracemark.errors import InputError, UsageError
from tracemark.ir import Module
from tracemark.ir.interpreter import Tensors
from tracemark.runtime.inputs import Array, InputChecker, cast_inputs
from tracemark.runtime.states import fitted


def bound_samples(
    module: Module, programs: Mapping[str, ExportedProgram], samples: Sequence[Any] | Mapping[str, Sequence[Any]]
) -> list[tuple[str, Tensors]]:
    names = list(module.entry_points)
    if not isinstance(samples, Mapping):
        samples = {names[0]: samples} if len(names) == 1 or not samples else {"": samples}
    if not set(samples) <= set(names) or not all(isinstance(one, list | tuple) for one in samples.values()):
        raise UsageError(
            f"samples takes a list of samples, or for several entry points a dict of lists by: {', '.join(names)}"
        )
    bound = []
    for name, given in samples.items():
        signature = module.entry_points[name].signature()
        checker = InputChecker(
            replace(signature, outputs=()), [one for one in signature.inputs if one.name not in module.states]
        )
        for number, sample in enumerate(given):
            try:
                args, kwargs = ((), sample) if isinstance(sample, Mapping) else (_flattened(programs[name], sample), {})
                arrays = checker.check((), cast_inputs(list(checker.specs.values()), args, kwargs))
            except InputError as error:
                raise InputError(f"sample {number} for {name!r} does not fit: {error}") from None
            bound.append((name, _entry_arguments(module, name, arrays)))
    return bound


def _entry_arguments(module: Module, name: str, arrays: Mapping[str, Array]) -> Tensors:
    """States have their initial values."""
    entry = module.entry_points[name]
    states = {one: to_array(module.states[one].tensor()) for one in entry.input_names if one not in arrays}
    arrays = {**arrays, **fitted(entry.signature(), arrays, states)}
    return tuple(to_tensor(arrays[one]) for one in entry.input_names)


def _flattened(program: ExportedProgram, sample: Any) -> list[Any]:
    """A sample may be `forward`'s own arguments, with those that the export baked in."""
    leaves, inputs = tree_leaves(sample, lambda one: one is not sample and is_number_list(one)), user_inputs(program)
    if len(leaves) not in (len(inputs), sum(not one.is_baked_in for one in inputs)):
        leaves = tree_leaves(sample)
    if len(leaves) != len(inputs):
        return leaves
    return [leaf for leaf, one in zip(leaves, inputs, strict=True) if not one.is_baked_in]
