"""Replaces the weights and inputs of a graph with random ones, wherever the fault shows with those too."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import ml_dtypes
import numpy as np

from tracemark.debugging.cutting.bench import Bench
from tracemark.debugging.cutting.faults import Finding, Sighting
from tracemark.debugging.cutting.graph import Source, array_of, value_of
from tracemark.support.arrays import Array

_DRAWS = 6
_DRAWS_WITH_ZEROS = 2
"""The further draws for tensors that have zeros, which random numbers never hit and a division by zero needs."""
_MOST_OPS_RUN = 10_000
"""Bounds the work on a graph that has stayed large, and has many tensors to try."""


def with_random_values(bench: Bench, finding: Finding) -> tuple[Finding, list[str]]:
    """Return the finding with as few real tensors as were found to do, and the names of those."""
    graph, generator = finding.recording.graph, np.random.default_rng(0)
    given = {
        name: value for name, value in {**graph.inputs, **graph.stored}.items() if graph.sources[name] > Source.CODE
    }
    # Zeros give nothing away.
    real = {name: array for name, value in given.items() if (array := array_of(value)).astype(bool).any()}
    earlier = finding.sighting
    # If the fault needs some tensor of a group, its halves join the list while that is being read.
    groups = [list(real)] if real else []
    for names in islice(groups, max(1, _MOST_OPS_RUN // (_DRAWS * len(graph.ops)))):
        with_zeros = [name for name in names if not real[name].astype(bool).all()]
        for draw in range(_DRAWS + _DRAWS_WITH_ZEROS * bool(with_zeros)):
            drawn = {name: _like(real[name], generator, is_wide=draw % 2 == 1) for name in names}
            if draw >= _DRAWS:
                drawn |= {name: _with_zeros(drawn[name], generator) for name in with_zeros}
            is_new = not any(np.array_equal(array, real[name]) for name, array in drawn.items())
            if is_new and (again := _tried_with(bench, finding, drawn, earlier)):
                finding, real = again, {name: array for name, array in real.items() if name not in drawn}
                break
        else:
            if len(names) > 1:
                groups += names[: len(names) // 2], names[len(names) // 2 :]
    return finding, list(real)


def _tried_with(bench: Bench, finding: Finding, arrays: Mapping[str, Array], earlier: Sighting) -> Finding | None:
    graph = finding.recording.graph
    inputs, stored = (
        {name: value_of(arrays[name]) if name in arrays else value for name, value in side.items()}
        for side in (graph.inputs, graph.stored)
    )
    recording = bench.record(replace(graph, inputs=inputs, stored=stored))
    sighting = finding.fault.look_again(recording, earlier)
    return Finding(finding.fault, recording, sighting) if sighting else None


def _with_zeros(array: Array, generator: np.random.Generator) -> Array:
    """Zero random elements, since the places of the real zeros are private too."""
    is_zero = np.asarray(generator.random(array.shape) < 0.5)
    # The zeros of two operands then meet, however those are broadcast.
    is_zero.flat[0] = True
    return np.where(is_zero, np.zeros((), array.dtype), array)


def _like(real: Array, generator: np.random.Generator, is_wide: bool) -> Array:
    """Return random values that take only their range from the real ones.

    They are of the usual size, or with `is_wide` spread beyond the largest, since a fault may need an extreme value.
    """
    if real.dtype == bool:
        return np.asarray(generator.random(real.shape) < 0.5)
    if "int" in real.dtype.name:
        bounds, stretch = ml_dtypes.iinfo(real.dtype), 2 if is_wide else 1  # type: ignore[no-untyped-call]
        low, high = (
            max(min(int(real.min()), 0) * stretch, bounds.min),
            min(max(int(real.max()), 0) * stretch, bounds.max),
        )
        drawn = generator.integers(low, high, real.shape, np.int64 if low < 0 else np.uint64, endpoint=True)
        return np.asarray(drawn).astype(real.dtype)
    finite = (wide := real.astype(np.float64))[np.isfinite(wide)]
    sizes = np.abs(finite[finite != 0]) if finite.any() else np.ones(1)
    largest = float(ml_dtypes.finfo(real.dtype).max)  # type: ignore[no-untyped-call]
    with np.errstate(over="ignore"):
        values = generator.standard_normal(real.shape) * 2 ** np.ceil(
            np.log2(sizes.max() if is_wide else np.median(sizes))
        )
    signed = np.abs(values) if (wide >= 0).all() else -np.abs(values) if (wide <= 0).all() else values
    return np.asarray(np.clip(signed, -largest, largest)).astype(real.dtype)
