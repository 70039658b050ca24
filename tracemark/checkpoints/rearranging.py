"""Unstacks, splits and joins tensors, which are picked by a run of whole components in their keys."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from tracemark.checkpoints.tensors import LazyTensor, concatenated
from tracemark.errors import UsageError
from tracemark.ir.types import TensorType

Tensors = Mapping[str, LazyTensor]
Change = tuple[list[str], list[tuple[str, LazyTensor]]]
"""The keys that go, and the tensors that come in their place."""


def unstack(tensors: Tensors, name: str) -> Iterator[Change]:
    for key, before, after in _matches(tensors, name):
        tensor = tensors[key]
        count = tensor.shape[_axis(key, tensor, 0)]
        yield [key], [(f"{before}{name}.{index}{after}", tensor.row(index)) for index in range(count)]


def split(
    tensors: Tensors, name: str, parts: Sequence[str], sizes: Sequence[int] | None, axis: int, groups: int
) -> Iterator[Change]:
    _check_parts(parts, groups)
    shares = [1] * len(parts) if sizes is None else list(sizes) if isinstance(sizes, Iterable) else []
    if len(shares) != len(parts) or not all(isinstance(share, int) and share > 0 for share in shares):
        raise UsageError(f"sizes must be {len(parts)} positive whole numbers, one for each part, not {sizes!r}")
    for key, before, after in _matches(tensors, name):
        tensor, pieces = tensors[key], []
        along = _axis(key, tensor, axis)
        group, rest = divmod(tensor.shape[along], groups)
        if rest or any(group * share % sum(shares) for share in shares):
            raise UsageError(
                f"the axis {axis} of {key!r} has {tensor.shape[along]} elements, "
                f"which cannot be shared as {':'.join(map(str, shares))}" + f" in {groups} groups" * (groups > 1)
            )
        lengths = [group * share // sum(shares) for share in shares]
        for part, start, length in zip(parts, accumulate(lengths, initial=0), lengths, strict=False):
            runs = [tensor.narrow(along, index * group + start, length) for index in range(groups)]
            pieces.append((f"{before}{part}{after}", concatenated(runs, along)))
        yield [key], pieces


def join(tensors: Tensors, parts: Sequence[str], name: str, axis: int, groups: int) -> Iterator[Change]:
    _check_parts(parts, groups)
    for before, after in dict.fromkeys((one[1], one[2]) for part in parts for one in _matches(tensors, part)):
        keys = [f"{before}{part}{after}" for part in parts]
        if missing := [key for key in keys if key not in tensors]:
            raise UsageError(f"{before}{name}{after} cannot be joined, since there is no {missing[0]!r}")
        pieces = [tensors[key] for key in keys]
        along = _axis(keys[0], pieces[0], axis)
        others = {(one.dtype, len(one.shape), one.shape[:along], one.shape[along + 1 :]) for one in pieces}
        if len(others) > 1 or any(one.shape[along] % groups for one in pieces):
            types = ", ".join(f"{key} is {TensorType(tensors[key].dtype, tensors[key].shape)}" for key in keys)
            raise UsageError(f"cannot join on the axis {axis}{f' in {groups} groups' * (groups > 1)}: {types}")
        lengths = [(one, one.shape[along] // groups) for one in pieces]
        runs = [one.narrow(along, index * length, length) for index in range(groups) for one, length in lengths]
        yield keys, [(f"{before}{name}{after}", concatenated(runs, along))]


def _matches(tensors: Tensors, name: str) -> list[tuple[str, str, str]]:
    """Return each key that has the name, with what stands before and after it."""
    pattern = re.compile(rf"(?<![^.]){re.escape(str(name))}(?![^.])")
    found = [
        (key, key[: match.start()], key[match.end() :])
        for key in tensors
        if (match := pattern.search(key)) and not is_extra_state(key)
    ]
    if not found:
        raise UsageError(f"no key has {name!r} as whole components; the first keys are {list(tensors)[:3]}")
    return found


def is_extra_state(key: str) -> bool:
    """Return whether a key holds the result of a module's `get_extra_state`, which is no weight even as a tensor."""
    return "_extra_state" in re.split(r"[./]", key)


def _axis(key: str, tensor: LazyTensor, axis: int) -> int:
    if not isinstance(axis, int) or not -len(tensor.shape) <= axis < len(tensor.shape):
        raise UsageError(f"{key!r} has the shape {list(tensor.shape)}, and so no axis {axis!r}")
    return axis % len(tensor.shape)


def _check_parts(parts: Sequence[str], groups: int) -> None:
    if isinstance(parts, str) or not isinstance(parts, Sequence) or not parts:
        raise UsageError(f"the parts are a list of names, not {parts!r}")
    if not isinstance(groups, int) or groups < 1:
        raise UsageError(f"groups is a positive whole number, not {groups!r}")
