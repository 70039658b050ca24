"""Folders from `torch.distributed.checkpoint`, which Megatron calls `torch_dist`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from tracemark.checkpoints.blocks import Block, Piece, Sizes
from tracemark.checkpoints.entries import Entry, Extra, Path, Position
from tracemark.checkpoints.parsing import brief, counts, parsing
from tracemark.checkpoints.pickles import SavedTensor, Unpickler
from tracemark.checkpoints.readers.safetensors import is_safetensors, read_safetensors
from tracemark.checkpoints.readers.torch_save import load, read_value
from tracemark.checkpoints.spans import Span
from tracemark.checkpoints.tensors import Box, Chunk, LazyTensor, tiling_fault
from tracemark.checkpoints.trees import Tree
from tracemark.errors import ArtifactError
from tracemark.support.json_files import check_version
from tracemark.support.limits import DEEPEST_NESTING

_VERSION = 1
_FORM = "the metadata of a distributed checkpoint"
_RANK_METADATA = re.compile(r"__\d+\.metadata")


@dataclass(frozen=True, slots=True)
class _SavedShard:
    """A shard that is stored as a whole `torch.save` inside a rank's file."""

    span: Span
    dtype: torch.dtype
    shape: Sizes
    key: str = field(compare=False)

    def locate(self) -> Block:
        saved = load(self.span)
        tensor = saved.root
        if not isinstance(tensor, SavedTensor) or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
            raise _other_shard(self.span, self.key)
        return saved.block(tensor, repr(self.key))


class _Metadata:
    """A pickle of metadata, which describes all ranks' files or, from a save without collectives, one rank's."""

    def __init__(self, tree: Tree, name: str) -> None:
        span = tree.file(name, "the metadata")
        self._tree, self.name = tree, span.name
        with parsing(self.name, _FORM):
            fields = Unpickler(span.pickled()).load().state
            check_version(self.name, int((fields.get("version") or "1").partition(".")[0]), _VERSION, is_foreign=True)
            self.items: dict[str, Any] = {str(key): item for key, item in fields["state_dict_metadata"].items()}
            # A planner may keep anything here. The default one keeps each key's path.
            planned = fields.get("planner_data")
            self.paths: dict[str, Path] = {
                key: tuple(Position(step) if isinstance(step, int) else str(step) for step in path)
                for key, path in (planned.items() if isinstance(planned, dict) else ())
                if isinstance(path, list | tuple)
                and len(path) <= DEEPEST_NESTING
                and all(isinstance(step, int | str) for step in path)
            }
            self._places = {_place_key(index.state): place.state for index, place in fields["storage_data"].items()}
        self._safetensors = cache(_tensors_from)

    def shard(self, key: str, dtype: torch.dtype, box: Box) -> Piece:
        """Return the stored piece that holds one shard of a tensor."""
        offsets, sizes = box
        span = self.place(key, offsets)
        # In the safetensors form, a file's shards all give the place of one header, and the length of their data.
        if span.size == math.prod(sizes) * dtype.itemsize and is_safetensors(rest := self.place(key, offsets, True)):
            found = entry.find() if (entry := self._safetensors(rest).get(key)) else None
            if not isinstance(found, LazyTensor) or (found.dtype, found.shape) != (dtype, sizes):
                raise _other_shard(span, key)
            return found.chunks[0].replicas[0]
        return _SavedShard(span, dtype, sizes, key)

    def place(self, key: str, offsets: Sizes | None, to_the_end: bool = False) -> Span:
        with parsing(self.name, _FORM):
            if (place := self._places.get((key, offsets))) is None:
                where = "" if offsets is None else f"the shard at {list(offsets)} of "
                raise ArtifactError(f"{self.name} does not say which file holds {where}{key!r}")
            if transforms := place.get("transform_descriptors"):
                raise ArtifactError(f"{key!r} in {self._tree.name} has the unsupported encoding {brief(transforms)}")
            offset, length = counts([place["offset"], place["length"]])
            file = self._tree.file(place["relative_path"], repr(key))
            return file.part(offset, file.size - offset if to_the_end else length, repr(key))

    def tensor(self, key: str) -> tuple[tuple[torch.dtype, Sizes], list[Box]] | None:
        """Return a tensor's dtype and shape, and its shards that are not empty, or None if the key is no tensor's."""
        with parsing(self.name, _FORM):
            if self.items[key].kind.endswith("BytesStorageMetadata"):
                return None
            fields = self.items[key].state
            properties = fields["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f"{key!r} has an unknown dtype")
            boxes = [(counts(one.state["offsets"]), counts(one.state["sizes"])) for one in fields["chunks"]]
            return (dtype, counts(fields["size"])), [box for box in boxes if 0 not in box[1]]


def _place_key(index: dict[str, Any]) -> tuple[str, Sizes | None]:
    if not isinstance(key := index["fqn"], str):
        raise ValueError("a key is not a string")
    return key, None if index.get("offset") is None else counts(index["offset"])


def _tensors_from(span: Span) -> dict[str, Entry]:
    return {entry.key: entry for entry in read_safetensors(span, may_be_pieces=True)}


def _other_shard(span: Span, key: str) -> ArtifactError:
    return ArtifactError(f"{span.name} does not hold the shard of {key!r} that the metadata describes")


def is_distributed(tree: Tree) -> bool:
    return any(name.endswith(".distcp") or name == ".metadata" for name in tree.files())


def read_distributed(tree: Tree) -> list[Entry]:
    files = tree.files()
    ranks = 0 if ".metadata" in files else sum(bool(_RANK_METADATA.fullmatch(name)) for name in files)
    if ranks:
        # A rank that left data must have left its metadata too.
        writers = (re.fullmatch(r"__(\d{1,6})_\d+\.distcp", name) for name in files)
        ranks = max([ranks, *(int(writer[1]) + 1 for writer in writers if writer)])
    holders: dict[str, list[_Metadata]] = {}
    paths: dict[str, Path] = {}
    for name in [f"__{rank}.metadata" for rank in range(ranks)] or [".metadata"]:
        metadata = _Metadata(tree, name)
        paths |= metadata.paths
        for key in metadata.items:
            holders.setdefault(key, []).append(metadata)
    return [Entry(key, partial(_find, key, among, tree.name), paths.get(key)) for key, among in holders.items()]


def _find(key: str, ranks: Sequence[_Metadata], folder: str) -> LazyTensor | Extra:
    described = {rank: tensor for rank in ranks if (tensor := rank.tensor(key))}
    if not described:
        return partial(read_value, ranks[0].place(key, None), key)
    types = {type for type, _ in described.values()}
    if len(types) > 1 or len(described) < len(ranks):
        raise ArtifactError(f"the ranks that saved {folder} disagree on the dtype or shape of {key!r}")
    dtype, shape = types.pop()
    # Ranks that do not coordinate each save their own copy of a replicated shard.
    savers: dict[Box, list[_Metadata]] = {}
    for rank, (_, boxes) in described.items():
        for box in boxes:
            savers.setdefault(box, []).append(rank)
    repeats = [box for box, among in savers.items() if len(set(among)) < len(among)]
    if fault := tiling_fault(shape, [*savers, *repeats]):
        raise ArtifactError(f"the shards of {key!r} in {folder} {fault}")
    chunks = tuple(
        Chunk.of(offsets, sizes, *(rank.shard(key, dtype, (offsets, sizes)) for rank in among))
        for (offsets, sizes), among in sorted(savers.items())
    )
    # In the safetensors form, a rank with two shards of one key writes one over the other.
    if len({chunk.replicas[0] for chunk in chunks}) < len(chunks):
        raise ArtifactError(f"{folder} is damaged: two shards of {key!r} have the same data, so one is lost")
    return LazyTensor(dtype, shape, chunks)
