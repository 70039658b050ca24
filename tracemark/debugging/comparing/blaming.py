"""Narrows an op's error down to a weight or a folded expression, where the stored values show that it lies there."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracemark.debugging.comparing.holding import Cone
from tracemark.debugging.comparing.reference import Stored
from tracemark.runtime.inputs import Array
from tracemark.support.differences import Tolerance, error_of, is_integral


def misstored(expected: Sequence[Stored], cone: Cone, tolerance: Tolerance) -> Stored | None:
    """The first value that the ops should have read but did not, while they read another of its size."""
    if _has_rescaled_weights(cone):
        return None
    tolerance = replace(tolerance, is_averaged=False)

    def agree(one: Array, other: Array) -> bool:
        # The artifact may lay a weight out in any way.
        return _alike(one, other) and error_of(_sorted(one), _sorted(other), tolerance) <= tolerance.limit

    strangers = [leaf for leaf in cone.leaves if not any(agree(one.array, leaf.array) for one in expected)]
    for one in expected:
        rivals = (leaf for leaf in strangers if _alike(one.array, leaf.array))
        is_replaced = any(leaf.array.size > 1 or leaf.name == one.name for leaf in rivals)
        if is_replaced and not any(agree(one.array, leaf.array) for leaf in cone.leaves):
            return one
    return None


def _has_rescaled_weights(cone: Cone) -> bool:
    folded = (op for op in cone.operations if "batch" not in op.kind.lower())
    return any("batch_norm" in origin.torch_op for op in folded for origin in op.origins)


def _alike(one: Array, other: Array) -> bool:
    return one.size == other.size and is_integral(one) == is_integral(other)


def _sorted(array: Array) -> Array:
    return np.sort(array if array.dtype.kind in "biuf" else array.astype(np.float32), axis=None)
