"""Files of whole tensors, alone or listed by an index as Hugging Face writes it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from tracemark.checkpoints.entries import Entry, Extra
from tracemark.checkpoints.readers.safetensors import is_safetensors, read_safetensors
from tracemark.checkpoints.readers.torch_save import is_torch_save, read_torch_save
from tracemark.checkpoints.spans import Span
from tracemark.checkpoints.tensors import LazyTensor
from tracemark.checkpoints.trees import Tree
from tracemark.errors import ArtifactError
from tracemark.support.file_kinds import START_BYTES, FileKind, kind_note
from tracemark.support.input_files import note_input
from tracemark.support.json_files import from_json, member


@dataclass(frozen=True, slots=True)
class _Index:
    weight_map: Mapping[str, str]


def read_file(span: Span) -> tuple[str, list[Entry]]:
    """Return the format of a file, which its content decides, and its entries."""
    if is_safetensors(span):
        return "safetensors", read_safetensors(span)
    if is_torch_save(span):
        return "torch.save", read_torch_save(span)
    if span.size < 32:
        raise ArtifactError(f"{span.name} is {'cut short, or no checkpoint' if span.size else 'empty'}")
    note = kind_note(span.read(0, START_BYTES), FileKind.SAFETENSORS)
    raise ArtifactError(f"{span.name} is neither a safetensors file nor one that torch.save wrote{note}")


def read_index(tree: Tree, name: str) -> tuple[str, list[Entry]]:
    """Return the format and the entries of an index. A shard is opened only if one of its keys is selected."""
    index = tree.file(name, "the index")
    try:
        shards = from_json(_Index, {"weight_map": member(index.json(), "weight_map")}).weight_map
    except ValueError as error:
        raise ArtifactError(f"{index.name} is not an index of shards: {error}") from error
    first_keys = {shard: key for key, shard in reversed([*shards.items()])}
    for shard in first_keys:
        note_input(os.path.join(tree.name, shard))  # No save may replace one, even if it is never opened.

    @cache
    def open_shard(shard: str) -> Mapping[str, Entry]:
        return {entry.key: entry for entry in read_file(tree.file(shard, repr(first_keys[shard])))[1]}

    format = "safetensors" if any(shard.endswith(".safetensors") for shard in first_keys) else "torch.save"
    return format, [Entry(key, partial(_find, key, shard, open_shard, index.name)) for key, shard in shards.items()]


def _find(key: str, shard: str, open_shard: Callable[[str], Mapping[str, Entry]], index: str) -> LazyTensor | Extra:
    if key not in open_shard(shard):
        raise ArtifactError(f"{index} puts {key!r} in {shard}, which does not hold it")
    return open_shard(shard)[key].find()
