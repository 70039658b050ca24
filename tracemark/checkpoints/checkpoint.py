"""An opened checkpoint and its views, as lazy mappings."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from tracemark.checkpoints import rearranging
from tracemark.checkpoints.entries import Extra, Keys, Path, Position, dotted, key_filter
from tracemark.checkpoints.readers.safetensors import write_safetensors
from tracemark.checkpoints.tensors import LazyTensor
from tracemark.errors import UsageError
from tracemark.support.files import PathLike
from tracemark.support.input_files import InputFiles, keeping_inputs, note_inputs

# MERGED Lazy mappings of values that are read when they are looked up, flat or nested.

_Read = Callable[[], Any]


class LazyValues(Mapping[Any, Any]):
    def __init__(self, reads: Mapping[Any, _Read]) -> None:
        self._reads = reads

    def __getitem__(self, key: Any) -> Any:
        return self._reads[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._reads

    def __iter__(self) -> Iterator[Any]:
        return iter(self._reads)

    def __len__(self) -> int:
        return len(self._reads)

    def __repr__(self) -> str:
        return f"<lazy mapping of {list(self._reads)}>"


def nest(leaves: Iterable[tuple[Path, _Read]], above: Path = ()) -> LazyValues:
    groups: dict[str | int, list[tuple[Path, _Read]]] = {}
    for path, read in leaves:
        groups.setdefault(path[0], []).append((path[1:], read))
    return LazyValues({step: _branch(group, (*above, step)) for step, group in groups.items()})


def _branch(leaves: list[tuple[Path, _Read]], above: Path) -> _Read:
    if not all(path for path, _ in leaves):
        if len(leaves) > 1:
            raise UsageError(f"there is no nested form, since {dotted(above)!r} is both an entry and a group of them")
        return leaves[0][1]
    branch = nest(leaves, above)
    # A list that a selection has left gaps in stays a mapping from positions.
    if all(isinstance(step, Position) for step in branch) and set(branch) == set(range(len(branch))):
        return lambda: [branch[index] for index in range(len(branch))]
    return lambda: branch


# MERGED An opened checkpoint, and its views.

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Shard:
    """A block of a tensor, and the file that holds it."""

    file: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What is known of a tensor without reading it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    shards: tuple[Shard, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Item(Generic[_Value]):
    """With its place in the nested structure that was saved, which renaming loses."""

    value: _Value
    path: Path | None = None


class Checkpoint(Mapping[str, torch.Tensor]):
    """Made by `open_checkpoint`. Each lookup reads a fresh tensor. The methods that give another one read nothing."""

    def __init__(
        self, format: str, tensors: Mapping[str, Item[LazyTensor]], extras: Mapping[str, Item[Extra]], files: InputFiles
    ) -> None:
        self._format = format
        self._tensors = tensors
        self._extras = extras
        self._files = files

    def __getitem__(self, key: str) -> torch.Tensor:
        return self._tensors[key].value.read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors, {self.format}>"

    @property
    def format(self) -> str:
        """One of "safetensors", "torch.save", "torch_dist" and "zarr"."""
        return self._format

    def info(self, key: str) -> TensorInfo:
        """The dtype, shape and shards, without reading data."""
        tensor = self._tensors[key].value
        shards = (Shard(chunk.replicas[0].span.name, chunk.offsets, chunk.sizes) for chunk in tensor.chunks)
        return TensorInfo(tensor.dtype, tensor.shape, tuple(shards))

    @property
    def extras(self) -> Mapping[str, Any]:
        """What is not a tensor, and what was saved beside the model's state. An object appears as its class's name."""
        return LazyValues({key: item.value for key, item in self._extras.items()})

    def nested(self) -> Mapping[Any, Any]:
        """Tensors and extras in the structure they were saved in, or else split at the dots of their keys."""
        tensors: dict[str, Item[Extra]] = {
            key: Item(partial(one.value.read, key), one.path) for key, one in self._tensors.items()
        }
        leaves = (*tensors.items(), *self._extras.items())
        return nest((one.path or tuple(key.split(".")), one.value) for key, one in leaves)

    def select(self, keys: Keys) -> "Checkpoint":
        """Keep these keys, and those that continue them by whole components."""
        return self._filtered(key_filter(keys))

    def drop(self, keys: Keys) -> "Checkpoint":
        """Keep what `select` would not."""
        matches = key_filter(keys)
        return self._filtered(lambda key, path: not matches(key, path))

    def rename(
        self, pattern: str | re.Pattern[str] | Callable[[str], str | None], replacement: str | None = None
    ) -> "Checkpoint":
        """Rename as `re.sub(pattern, replacement, key)` does, or by a function, which drops a key by giving None."""
        if callable(pattern) and replacement is None:
            names = {key: pattern(key) for key in self}
        elif isinstance(pattern, str | re.Pattern) and isinstance(replacement, str):
            try:
                names = {key: re.sub(pattern, replacement, key) for key in self}
            except (re.error, IndexError) as error:
                raise UsageError(f"cannot rename {pattern!r} to {replacement!r}: {error}") from error
        else:
            raise UsageError("rename takes a pattern and its replacement, or a function")
        return self._changed(
            ([key], [] if name is None else [(name, self._tensors[key].value)])
            for key, name in names.items()
            if name != key
        )

    def rename_prefix(self, old: str, new: str) -> "Checkpoint":
        """Replace leading whole components. Either can be empty, to add a prefix or to remove one."""
        if not isinstance(old, str) or not isinstance(new, str):
            raise UsageError(f"rename_prefix takes two strings, not {old!r} and {new!r}")
        before, after = (f"{one.removesuffix('.')}." if one else "" for one in (old, new))
        return self.rename(
            lambda key: f"{after}{key[len(before) :]}".removesuffix(".") if f"{key}.".startswith(before) else key
        )

    def unstack(self, name: str) -> "Checkpoint":
        """Turn axis 0 of the tensors that have `name` in their key into a number after it, as in `layers.0`."""
        return self._changed(rearranging.unstack(self._lazy(), name))

    def split(
        self, name: str, parts: Sequence[str], sizes: Sequence[int] | None = None, *, axis: int = 0, groups: int = 1
    ) -> "Checkpoint":
        """Split the tensors that have `name` in their key, in proportion to `sizes` or else equally.

        With `groups`, the axis is that many runs, each of which holds its share of every part.
        """
        return self._changed(rearranging.split(self._lazy(), name, parts, sizes, axis, groups))

    def join(self, parts: Sequence[str], name: str, *, axis: int = 0, groups: int = 1) -> "Checkpoint":
        """The inverse of `split`."""
        return self._changed(rearranging.join(self._lazy(), parts, name, axis, groups))

    def save_safetensors(self, path: PathLike) -> None:
        """Write the tensors to one file, without holding them all in memory."""
        with keeping_inputs(self._files):
            write_safetensors(self._lazy(), path)

    def _lazy(self) -> dict[str, LazyTensor]:
        return {key: item.value for key, item in self._tensors.items()}

    def _filtered(self, keep: Callable[[str, Path | None], bool]) -> "Checkpoint":
        tensors = {key: item for key, item in self._tensors.items() if keep(key, item.path)}
        extras = {key: one for key, one in self._extras.items() if keep(key, one.path)}
        return Checkpoint(self.format, tensors, extras, self._files)

    def _changed(self, changes: Iterable[rearranging.Change]) -> "Checkpoint":
        replaced: dict[str, list[tuple[str, LazyTensor]]] = {}
        for old, new in changes:
            replaced |= {key: [] for key in old} | {old[0]: new}
        tensors: dict[str, Item[LazyTensor]] = {}
        sources: dict[str, str] = {}
        for key, item in self._tensors.items():
            for name, one in [(name, Item(new)) for name, new in replaced[key]] if key in replaced else [(key, item)]:
                if not isinstance(name, str) or not name:
                    raise UsageError(f"{key!r} would be named {name!r}, which is no key")
                if name in tensors:
                    raise UsageError(f"{sources[name]!r} and {key!r} would both be named {name!r}")
                tensors[name], sources[name] = one, key
        return Checkpoint(self.format, tensors, self._extras, self._files)


def lazy_tensor(checkpoint: Checkpoint, key: str) -> LazyTensor:
    """The tensor, unread. The job that asks for it counts as reading the checkpoint's files."""
    note_inputs(checkpoint._files)
    return checkpoint._tensors[key].value
