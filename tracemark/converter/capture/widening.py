"""Traces an example in which a dynamic axis has a size of 0 or 1, such as a batch of one image.

Tracing takes such a size for a constant, so it is given a *widened* copy of the example, in which those axes are 2.
Other axes may have to grow with them, as a mask does whose length is that of a cache plus that of the new tokens.
Nothing says which, so if the first copy fails, others are tried in dry runs. The program must accept the user's own.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice, product
from typing import TypeAlias

import torch
from torch.export import ExportedProgram

from tracemark.converter.capture.dry_run import DryRun
from tracemark.converter.capture.dynamic_shapes import DynamicAxis
from tracemark.converter.capture.examples import Examples
from tracemark.converter.capture.module_state import restoring
from tracemark.converter.fx.graphs import user_inputs
from tracemark.converter.fx.torch_private import tree_flatten, tree_unflatten
from tracemark.converter.shapes.conditions import read_sizes
from tracemark.converter.shapes.input_sizes import TRACING_LOWER_BOUND
from tracemark.converter.shapes.narrowing import FIXED_KEY
from tracemark.errors import ConversionError, UsageError
from tracemark.signatures import size_expressions

_MOST_DRY_RUNS = 200
_SECOND_START = 6
"""A size to try if 2 fails, at which `x[1:]` and `n // 2` are not 1 either."""

Trace: TypeAlias = Callable[[Examples], ExportedProgram]


def trace_widened(module: torch.nn.Module, examples: Examples, trace: Trace) -> ExportedProgram:
    """Call `trace` on the examples, widened if need be. The program's `example_inputs` are the user's own."""
    variables = _variables(examples.axes)
    small = [axis for axes in variables if _is_small(axes) for axis in axes]
    if not small:
        return trace(examples)
    errors: list[Exception] = []
    for widened in _worth_tracing(module, examples, variables):
        try:
            program = trace(widened)
            _check_example_is_accepted(program, examples, small)
        except Exception as error:
            errors.append(error)
        else:
            program.example_inputs = examples.given
            return program
    if any(one.is_optional for one in small):
        # Dim.AUTO allows an axis to be fixed, which is right if the model needs it to be 1.
        fixed = [one for one in small if one.is_optional]
        kept = tuple(one for one in examples.axes if one not in fixed)
        program = trace_widened(module, replace(examples, axes=kept), trace)
        reason = f"the model differs or fails at a larger size{_place_in(errors[0])}"
        reports = program.graph_module.meta["custom"].setdefault(FIXED_KEY, [])
        reports += (f"{one.label} is fixed at {one.size}, because {reason}" for one in fixed)
        return program
    errors[0].add_note(f"Tracing used a larger example, because {_describe(small)} in the one that was given.")
    raise errors[0]


def _variables(axes: Sequence[DynamicAxis]) -> list[list[DynamicAxis]]:
    """Group the axes that change together. Those without a name are taken to if they look alike."""
    groups: dict[Hashable, list[DynamicAxis]] = {}
    for one in axes:
        if one.name or one.axis is not None:
            place = one.axis if one.size < TRACING_LOWER_BOUND else None
            groups.setdefault(one.name or (one.size, place, one.is_optional), []).append(one)
    return [group for group in groups.values() if any(one.axis is not None for one in group)]


def _is_small(axes: Sequence[DynamicAxis]) -> bool:
    return any(min(one.size, one.variable) < TRACING_LOWER_BOUND for one in axes)


def _worth_tracing(
    module: torch.nn.Module, examples: Examples, variables: Sequence[Sequence[DynamicAxis]]
) -> Iterator[Examples]:
    """Yield the plainest widening, and then for each starting size the first one that the module can run."""

    def resized(values: Sequence[int]) -> Examples:
        sizes = {id(one): one.size_at(value) for axes, value in zip(variables, values, strict=True) for one in axes}
        return examples.resized([sizes.get(id(one), one.size) for one in examples.axes])

    plainest = [_choices(axes, TRACING_LOWER_BOUND)[0] for axes in variables]
    yield resized(plainest)
    # A dry run may fail for reasons of its own, such as a branch on data, and then does so at any size.
    expected = _dry_run_failure(module, examples)
    for start in (TRACING_LOWER_BOUND, _SECOND_START):
        candidates = islice(_by_fewest_changes([_choices(axes, start) for axes in variables]), _MOST_DRY_RUNS)
        found = next((one for one in candidates if _dry_run_failure(module, resized(one)) in (None, expected)), None)
        if found is None:
            return
        if found != plainest:
            yield resized(found)


def _choices(axes: Sequence[DynamicAxis], start: int) -> list[int]:
    """Return the values to try for a variable, the likeliest first, if the small ones grow to `start`."""
    own = axes[0].variable
    if _is_small(axes):
        least = max(own, start)
        while any(one.size_at(least) < start for one in axes):
            least += 1
        values = [least, *([own] if axes[0].is_optional else []), 2 * least, 2 * least - 1, TRACING_LOWER_BOUND]
    else:
        # It may be a sum or a product that has a small size in it.
        values = [own, own + start - 1, own + start, own * start, own + 2 * start - 1, own + 2 * start - 2]
    if allowed := [value for value in dict.fromkeys(values) if all(one.allows(value) for one in axes)]:
        return allowed
    raise UsageError(f"{axes[0].label} cannot be dynamic with so low a max; raise it to 2 or more, or fix the axis")


def _by_fewest_changes(choices: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Yield every combination of choices, starting with those that take the first choice most often."""
    for count in range(len(choices) + 1):
        for changed in combinations(range(len(choices)), count):
            options = (values[1:] if index in changed else values[:1] for index, values in enumerate(choices))
            yield from map(list, product(*options))


def _dry_run_failure(module: torch.nn.Module, examples: Examples) -> type[Exception] | None:
    """Call the module without data, and return the kind of error that it raises, if any."""
    leaves, structure = tree_flatten((examples.args, examples.kwargs))
    run = DryRun({})
    try:
        with restoring(module), run.running():
            fakes = [
                run.input(index, one, list(one.shape)) if isinstance(one, torch.Tensor) else one
                for index, one in enumerate(leaves)
            ]
            args, kwargs = tree_unflatten(fakes, structure)
            module(*args, **kwargs)
    except Exception as error:
        return type(error)
    return None


def _check_example_is_accepted(program: ExportedProgram, examples: Examples, small: Sequence[DynamicAxis]) -> None:
    if reason := _reason_to_refuse(program, examples):
        raise ConversionError(
            f"{_describe(small)} in the example, where the model does not do what it does at larger sizes: {reason}. "
            "To convert it for this size alone, leave the axis out of dynamic_shapes. To convert it for the larger "
            "sizes, give a larger example"
        )


def _reason_to_refuse(program: ExportedProgram, examples: Examples) -> str | None:
    inputs = user_inputs(program)
    accepted = read_sizes(program, inputs, {one.node: one.path for one in inputs if not one.is_baked_in})
    values = {name: symbol.example for name, symbol in accepted.by_torch_name.items()}
    traced = [size.node.expr if isinstance(size, torch.SymInt) else size for size in examples.traced_sizes(program)]
    # A size such as `2 * half` is solved for its symbol, unless another axis is that symbol and so has the last word.
    pairs = sorted(zip(examples.axes, traced, strict=True), key=lambda pair: getattr(pair[1], "is_Symbol", False))
    for one, size in pairs:
        if len(symbols := list(getattr(size, "free_symbols", ()))) == 1:
            with suppress(TypeError, ZeroDivisionError):
                (symbol,), origin = symbols, size.subs(dict.fromkeys(symbols, 0))
                values[symbol.name] = (one.size - int(origin)) // int(size.subs(symbol, 1) - origin)
    for one, size in pairs:
        known = {symbol: values[symbol.name] for symbol in getattr(size, "free_symbols", ())}
        if (needed := size.subs(known) if known else size) != one.size:
            return f"it needs {one.label} to be {needed}"
    named = {symbol.name: values[name] or 0 for name, symbol in accepted.by_torch_name.items()}
    for expression, condition in accepted.conditions.items():
        with suppress(ArithmeticError, ValueError):
            if size_expressions.formula(size_expressions.parse(expression))(named):
                continue
        return f"it needs {expression}, because {condition.reason}"
    outside = (one for one in accepted.by_torch_name.values() if not one.lower <= named[one.name] <= one.upper)
    return next((f"it needs {one.lower} <= {one.name} <= {one.upper}" for one in outside), None)


def _place_in(error: Exception) -> str:
    """Return the first source line that an error names, as the end of a sentence."""
    place = re.search(r"\S+\.py:\d+", str(error))
    return f" ({place[0]})" if place else ""


def _describe(small: Sequence[DynamicAxis]) -> str:
    least = min(one.size for one in small)
    return " and ".join([f"{one.label} is {one.size}" for one in small if one.size <= max(least, 1)][:3])
