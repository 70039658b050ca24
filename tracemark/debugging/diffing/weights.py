"""Compares two weights by content, a chunk at a time."""

import math
from collections.abc import Iterator

import numpy as np

from tracemark.debugging.dataflow import Constant
from tracemark.debugging.diffing.changes import Change, Drift, Site
from tracemark.debugging.diffing.interfaces import type_text

_CHUNK = 1 << 18


def weight_change(
    entrypoint: str, old: Constant | None, new: Constant | None, old_site: Site | None, new_site: Site | None
) -> Iterator[Change]:
    """One change, or none if the two hold the same values in the same form."""
    name = " -> ".join(dict.fromkeys(one.name for one in (old, new) if one and one.is_named)) or "(unnamed)"
    types = list(dict.fromkeys(type_text(one.spec) for one in (old, new) if one))
    if old is None or new is None:
        yield Change(entrypoint, "weight", "removed" if old else "added", name, tuple(types), old_site, new_site)
    elif len(types) > 1 or not _same_bytes(old, new):
        details, drift = [" -> ".join(types)] if len(types) > 1 else [], None
        if _is_transpose(old, new):
            details.append("the same values, transposed")
        elif old.weight.shape == new.weight.shape and _is_scaled(old) == _is_scaled(new):
            drift = _measure(old, new)
        yield Change(entrypoint, "weight", "changed", name, tuple(details), old_site, new_site, drift)


def _is_scaled(weight: Constant) -> bool:
    """Quantised values mean nothing without their scales, so they are not measured against plain ones."""
    return weight.spec.dtype.startswith(("int8", "uint8", "float8"))


def _same_bytes(old: Constant, new: Constant) -> bool:
    left, right = (np.frombuffer(one.weight.read(), np.uint8) for one in (old, new))
    return left.size == right.size and all(np.array_equal(left[at], right[at]) for at in _chunks(left.size))


def _is_transpose(old: Constant, new: Constant) -> bool:
    """Targets differ in which way round they store a linear layer's weight."""
    before, after, shape = old.values(), new.values(), old.weight.shape
    if before is None or after is None or before.dtype != after.dtype:
        return False
    if len(shape) != 2 or shape != new.weight.shape[::-1]:
        return False
    rows, columns = before.reshape(shape), after.reshape(shape[::-1]).T
    return all(np.array_equal(rows[at], columns[at]) for at in _chunks(shape[0], shape[1]))


def _measure(old: Constant, new: Constant) -> Drift | None:
    """For weights of one shape. None when the values of either cannot be read one by one."""
    before, after = old.values(), new.values()
    if before is None or after is None:
        return None
    wide = np.complex128 if "c" in (before.dtype.kind, after.dtype.kind) else np.float64
    changed = not_finite = 0
    largest = moved = size = 0.0
    for at in _chunks(before.size):
        left, right = before[at].astype(wide), after[at].astype(wide)
        # Widening would merge large integers.
        unequal = before[at] != after[at] if before.dtype == after.dtype else left != right
        differs = unequal & ~(np.isnan(left) & np.isnan(right))
        finite = np.isfinite(left) & np.isfinite(right)
        changed += int(differs.sum())
        not_finite += int((differs & ~finite).sum())
        with np.errstate(over="ignore"):
            gaps = np.abs(left[finite] - right[finite])
            largest = max(largest, float(gaps.max(initial=0)))
            moved, size = math.hypot(moved, np.linalg.norm(gaps)), math.hypot(size, np.linalg.norm(left[finite]))
    relative = moved / size if size else math.nan
    return Drift(before.size, changed, not_finite, largest, relative if math.isfinite(relative) else None)


def _chunks(length: int, width: int = 1) -> Iterator[slice]:
    step = _CHUNK // max(width, 1) or 1
    return (slice(start, start + step) for start in range(0, length, step))
