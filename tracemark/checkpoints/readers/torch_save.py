"""Files from `torch.save`, in its zip format and in the one before."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

from tracemark.checkpoints.blocks import Block
from tracemark.checkpoints.entries import Entry, Extra, Path, Position, dotted
from tracemark.checkpoints.parsing import parsing
from tracemark.checkpoints.pickles import Opaque, SavedTensor, Unpickler, check_keys, check_tree
from tracemark.checkpoints.spans import Span
from tracemark.checkpoints.tensors import LazyTensor
from tracemark.checkpoints.trees import zip_tree
from tracemark.errors import ArtifactError
from tracemark.support.file_kinds import START_BYTES, FileKind, file_kind
from tracemark.support.json_files import check_version
from tracemark.support.limits import MOST_ITEMS, check_count

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LONGEST_WORD = 16
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_NEWEST_ARCHIVE, _NEWEST_LEGACY = 10, 1001
"""The latest versions of the two formats that torch 2.13 reads."""


@dataclass(frozen=True, slots=True)
class Saved:
    """The content of a `torch.save` file, with a `SavedTensor` for each tensor."""

    root: Any
    storage: Callable[[str, str], Span]
    """A function that finds a storage by its key. Its second argument names the content in errors."""
    unbuilt: tuple[str, ...]
    """The classes and functions that the pickle names, and that were left as `Opaque`."""

    def block(self, tensor: SavedTensor, holding: str) -> Block:
        span = self.storage(tensor.storage, holding)
        return Block(span, tensor.dtype, tensor.shape, tensor.strides, tensor.offset).checked(holding)

    def plain(self, value: Any, key: str) -> object:
        """Return the value with its tensors read, and with any object replaced by the name of its class."""
        match value:
            case SavedTensor():
                return LazyTensor.whole(self.block(value, repr(key))).read(key)
            case Opaque() if value.items:
                return self.plain(value.items, key)
            case dict():
                return {name: self.plain(item, key) for name, item in value.items()}
            case list() | tuple():
                return (list if isinstance(value, list) else tuple)(self.plain(item, key) for item in value)
            case None | int() | float() | str() | bytes() | torch.dtype():
                return value
        return f"<{getattr(value, 'kind', type(value).__name__)}>"


def is_torch_save(span: Span) -> bool:
    start = span.read(0, 32)
    return file_kind(start) is FileKind.ZIP or _LEGACY_MAGIC in start


def load(span: Span) -> Saved:
    with parsing(span.name, "a torch.save file"):
        saved = _load_zip(span) if file_kind(span.read(0, START_BYTES)) is FileKind.ZIP else _load_legacy(span)
    with parsing(span.name, "a state dict"):
        check_tree(saved.root)
    return saved


def read_value(span: Span, key: str) -> object:
    saved = load(span)
    return _read_plain(saved, saved.root, key, span.name)


def _load_zip(span: Span) -> Saved:
    archive = zip_tree(span)
    tree = archive.under(archive.folders()[0]) if archive.folders() else archive
    if "data.pkl" not in tree.files():
        raise ArtifactError(f"{span.name} is a zip archive, but not one that torch.save wrote")
    if "version" in tree.files():
        check_version(
            span.name, int(tree.file("version", "the version").read(0, _LONGEST_WORD)), _NEWEST_ARCHIVE, is_foreign=True
        )
    order = tree.file("byteorder", "the byte order").read(0, _LONGEST_WORD) if "byteorder" in tree.files() else None
    if order not in (None, b"little", b"big"):
        raise ValueError("its byte order is neither little nor big")
    if order == b"big":
        raise ArtifactError(f"{span.name} was saved on a big-endian machine, which is not supported")
    unpickler = Unpickler(tree.file("data.pkl", "the structure").pickled())
    root = unpickler.load()
    return Saved(root, lambda key, holding: tree.file(f"data/{key}", holding), tuple(unpickler.unbuilt))


def _load_legacy(span: Span) -> Saved:
    """Load the old format: five pickles, the last of which lists the storages that follow, each after its length."""
    stream = span.stream()
    magic, version, _ = (Unpickler(stream).load() for _ in range(3))
    if magic != int.from_bytes(_LEGACY_MAGIC, "little"):
        raise ValueError("it does not start as one")
    check_version(span.name, version if type(version) is int else None, _NEWEST_LEGACY, is_foreign=True)
    unpickler = Unpickler(stream)
    root, keys, storages = unpickler.load(), Unpickler(stream).load(), {}
    position = stream.tell()
    check_keys(keys)
    for key in keys:
        dtype = unpickler.storages[key].dtype
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"it holds a {dtype.kind}")
        count = int.from_bytes(span.part(position, 8, "a tensor").read(), "little")
        storages[key] = span.part(position + 8, count * dtype.itemsize, "a tensor")
        position += 8 + storages[key].size
    if storages.keys() != unpickler.storages.keys():
        raise ValueError("it lacks the data of a tensor")
    return Saved(root, lambda key, holding: storages[key], tuple(unpickler.unbuilt))


def read_torch_save(span: Span, is_aside: bool = False) -> list[Entry]:
    """List a file's entries. The keys of a wrapped state dict omit the wrapper, and all beside it is set aside."""
    saved = load(span)
    if isinstance(saved.root, Opaque) and not saved.root.items:
        raise _pickled(span.name, saved.root)
    if type(saved.root) is not list and not isinstance(saved.root, dict | Opaque):
        raise ArtifactError(f"{span.name} holds a single value, not a state dict")
    with parsing(span.name, "a state dict"):
        leaves = list(islice(_leaves(saved.root, ()), MOST_ITEMS + 1))
        check_count("entries", len(leaves), MOST_ITEMS)
    wrapper = () if is_aside else _wrapper([path for path, value in leaves if isinstance(value, SavedTensor)])
    entries = []
    for path, value in leaves:
        is_inside = path[: len(wrapper)] == wrapper
        key = dotted(path[len(wrapper) :] if is_inside else path)
        entries.append(Entry(key, partial(_find, saved, value, key, span.name), path, is_aside or not is_inside))
    return entries


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Opaque) and value.items:
        yield from _leaves(value.items, path)
    elif isinstance(value, dict) and (value or not path):
        for key, item in value.items():
            yield from _leaves(item, (*path, key if isinstance(key, int) else str(key)))
    elif type(value) in (list, tuple) and any(isinstance(item, dict | list | tuple) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, Position(index)))
    else:
        yield path, value


def _wrapper(tensors: list[Path]) -> Path:
    """Return the path of the state dict's wrapper. It has one step at most, as many modules call their body `model`."""
    outer = {path[0] for path in tensors if len(path) > 1}
    return next(((name,) for name in _WRAPPERS if name in outer), ())


def _find(saved: Saved, value: Any, key: str, file: str) -> LazyTensor | Extra:
    if isinstance(value, SavedTensor):
        return LazyTensor.whole(saved.block(value, repr(key)))
    if isinstance(value, Opaque):
        if value.kind.startswith("torch.") and any(word in value.kind for word in ("_rebuild_", "ShardedTensor")):
            raise ArtifactError(f"{key!r} in {file} is not a plain dense tensor: it was saved through {value.kind}")
        if key in _WRAPPERS and isinstance(value.state, dict) and "_parameters" in value.state:
            raise _pickled(f"{key!r} in {file}", value)
    return partial(_read_plain, saved, value, key, file)


def _pickled(place: str, value: Opaque) -> ArtifactError:
    return ArtifactError(
        f"{place} holds a pickled {value.kind}, which only its own code can load; save its state_dict()"
    )


def _read_plain(saved: Saved, value: Any, key: str, file: str) -> object:
    with parsing(file, f"the value of {key!r}"):
        return saved.plain(value, key)
