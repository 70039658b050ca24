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

_Value = TypeVar("_Value")
_Read = Callable[[], Any]


@dataclass(frozen=True, slots=True)
class Shard:
    """A rectangular part of a tensor, and the file that holds it."""

    file: str
    """The path of the file. For a file in a tar, it is the tar's path followed by the path inside."""
    offsets: tuple[int, ...]
    """The index in the whole tensor of the shard's first element."""
    sizes: tuple[int, ...]
    """The shard's size along each axis."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What a checkpoint says about a tensor without reading its data."""

    dtype: torch.dtype
    """The dtype that the tensor was saved in."""
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    shards: tuple[Shard, ...]
    """The parts that the tensor is stored in."""

    @property
    def nbytes(self) -> int:
        """The number of bytes that the tensor takes once it is read."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Item(Generic[_Value]):
    """A tensor or an extra, with its path in the nested structure that was saved. Renaming loses the path."""

    value: _Value
    path: Path | None = None


class Checkpoint(Mapping[str, torch.Tensor]):
    """A read-only mapping from keys to the tensors of a checkpoint, as `open_checkpoint` returns it.

    The methods that select, rename, split or join tensors return another `Checkpoint`, and read no data. They match
    keys by whole components, which are the parts between dots: `layers.1` matches `layers.1.weight`, but not
    `layers.10.weight`.
    """

    def __init__(
        self, format: str, tensors: Mapping[str, Item[LazyTensor]], extras: Mapping[str, Item[Extra]], files: InputFiles
    ) -> None:
        self._format = format
        self._tensors = tensors
        self._extras = extras
        self._files = files

    def __getitem__(self, key: str) -> torch.Tensor:
        """Read a tensor from its files. Each lookup reads it again, and returns a fresh tensor."""
        return self._tensors[key].value.read(key)

    def __contains__(self, key: object) -> bool:
        """Return whether a tensor has this key, without reading it."""
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        """Iterate over the keys of the tensors."""
        return iter(self._tensors)

    def __len__(self) -> int:
        """Return the number of tensors."""
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors, {self.format}>"

    @property
    def format(self) -> str:
        """The format of the files: `"safetensors"`, `"torch.save"`, `"torch_dist"` or `"zarr"`."""
        return self._format

    def info(self, key: str) -> TensorInfo:
        """Return the dtype, shape and shards of a tensor, without reading its data."""
        tensor = self._tensors[key].value
        shards = (Shard(chunk.replicas[0].span.name, chunk.offsets, chunk.sizes) for chunk in tensor.chunks)
        return TensorInfo(tensor.dtype, tensor.shape, tuple(shards))

    @property
    def extras(self) -> Mapping[str, Any]:
        """A lazy mapping of all that is not a tensor, and of all that was saved beside the model's state dict.

        An object of any class but a container appears as its class's name, such as `"<argparse.Namespace>"`.
        """
        return _LazyValues({key: item.value for key, item in self._extras.items()})

    def nested(self) -> Mapping[Any, Any]:
        """Return the tensors and extras as nested lazy mappings and lists, in the structure they were saved in.

        A key that was renamed, or whose format records no structure, is split at its dots instead.
        """
        tensors: dict[str, Item[Extra]] = {
            key: Item(partial(one.value.read, key), one.path) for key, one in self._tensors.items()
        }
        leaves = (*tensors.items(), *self._extras.items())
        return _nest((one.path or tuple(key.split(".")), one.value) for key, one in leaves)

    def select(self, keys: Keys) -> "Checkpoint":
        """Return a checkpoint with only the keys that equal or start with `keys`, which is one key or several."""
        return self._filtered(key_filter(keys))

    def drop(self, keys: Keys) -> "Checkpoint":
        """Return a checkpoint without the keys that equal or start with `keys`, which is one key or several."""
        matches = key_filter(keys)
        return self._filtered(lambda key, path: not matches(key, path))

    def rename(
        self, pattern: str | re.Pattern[str] | Callable[[str], str | None], replacement: str | None = None
    ) -> "Checkpoint":
        """Return a checkpoint with each tensor's key replaced by `re.sub(pattern, replacement, key)`.

        `pattern` can instead be a function, which takes a key and returns its replacement, or `None` to drop the
        tensor.
        """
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
        """Return a checkpoint in which the keys that start with the components `old` start with `new` instead.

        An empty `old` adds a prefix to every tensor's key, and an empty `new` removes one.
        """
        if not isinstance(old, str) or not isinstance(new, str):
            raise UsageError(f"rename_prefix takes two strings, not {old!r} and {new!r}")
        before, after = (f"{one.removesuffix('.')}." if one else "" for one in (old, new))
        return self.rename(
            lambda key: f"{after}{key[len(before) :]}".removesuffix(".") if f"{key}.".startswith(before) else key
        )

    def unstack(self, name: str) -> "Checkpoint":
        """Return a checkpoint in which each tensor that has `name` in its key is cut into its slices along axis 0.

        Each slice's number follows `name` in its key, so `unstack("layers")` turns `layers.weight` into
        `layers.0.weight`, `layers.1.weight` and so on.
        """
        return self._changed(rearranging.unstack(self._lazy(), name))

    def split(
        self, name: str, parts: Sequence[str], sizes: Sequence[int] | None = None, *, axis: int = 0, groups: int = 1
    ) -> "Checkpoint":
        """Return a checkpoint in which each tensor that has `name` in its key is split along `axis`.

        The pieces have the names in `parts` in place of `name`. Their lengths are in proportion to `sizes`, or else
        equal. With `groups`, the axis is that many runs, each of which holds its share of every part.
        """
        return self._changed(rearranging.split(self._lazy(), name, parts, sizes, axis, groups))

    def join(self, parts: Sequence[str], name: str, *, axis: int = 0, groups: int = 1) -> "Checkpoint":
        """Return a checkpoint in which tensors whose keys differ only by the names in `parts` are joined along `axis`.

        The result has `name` in its key instead. With `groups`, the parts are interleaved in that many runs. This is
        the inverse of `split`.
        """
        return self._changed(rearranging.join(self._lazy(), parts, name, axis, groups))

    def save_safetensors(self, path: PathLike) -> None:
        """Write the tensors to one safetensors file at `path`, without holding them all in memory."""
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
    """Return a tensor without reading it, and count the checkpoint's files among the current job's inputs."""
    note_inputs(checkpoint._files)
    return checkpoint._tensors[key].value


class _LazyValues(Mapping[Any, Any]):
    """A mapping whose values are read when they are looked up."""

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


def _nest(leaves: Iterable[tuple[Path, _Read]], above: Path = ()) -> _LazyValues:
    """Group values by the steps of their paths, into nested lazy mappings and lists."""
    groups: dict[str | int, list[tuple[Path, _Read]]] = {}
    for path, read in leaves:
        groups.setdefault(path[0], []).append((path[1:], read))
    return _LazyValues({step: _branch(group, (*above, step)) for step, group in groups.items()})


def _branch(leaves: list[tuple[Path, _Read]], above: Path) -> _Read:
    if not all(path for path, _ in leaves):
        if len(leaves) > 1:
            raise UsageError(f"there is no nested form, since {dotted(above)!r} is both an entry and a group of them")
        return leaves[0][1]
    branch = _nest(leaves, above)
    # A list that a selection has left gaps in stays a mapping from positions.
    if all(isinstance(step, Position) for step in branch) and set(branch) == set(range(len(branch))):
        return lambda: [branch[index] for index in range(len(branch))]
    return lambda: branch
