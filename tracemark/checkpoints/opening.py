"""Opens a checkpoint of any format."""

import os
from functools import partial

from tracemark.checkpoints.checkpoint import Checkpoint, Item
from tracemark.checkpoints.entries import Entry, Extra, Keys, key_filter
from tracemark.checkpoints.layouts import INDEX_SUFFIX, read_tree
from tracemark.checkpoints.readers.safetensors import is_safetensors
from tracemark.checkpoints.readers.shard_index import read_file, read_index
from tracemark.checkpoints.readers.torch_save import is_torch_save
from tracemark.checkpoints.spans import file_span, with_content
from tracemark.checkpoints.tensors import LazyTensor
from tracemark.checkpoints.trees import Folder, is_tar, tar_tree
from tracemark.errors import ArtifactError
from tracemark.support.files import PathLike, path_text
from tracemark.support.input_files import keeping_inputs


def open_checkpoint(path: PathLike, keys: Keys | None = None) -> Checkpoint:
    """Open a file, a folder or a tar of safetensors, `torch.save`, distributed, Megatron or NeMo format.

    `keys` selects by key or by a prefix of whole components. What is selected is checked to be complete, and is read
    when it is looked up. None of the checkpoint's code runs.
    """
    with keeping_inputs() as files:
        return Checkpoint(*_selection(path, keys), files)


def _selection(path: PathLike, keys: Keys | None) -> tuple[str, dict[str, Item[LazyTensor]], dict[str, Item[Extra]]]:
    is_selected = None if keys is None else key_filter(keys)
    format, entries = _read(path_text(path))
    tensors: dict[str, Item[LazyTensor]] = {}
    extras: dict[str, Item[Extra]] = {}
    for entry in sorted(entries, key=lambda entry: entry.is_aside):
        if is_selected and not is_selected(entry.key, entry.path):
            continue
        if entry.is_aside and (not is_selected or entry.key in tensors):
            extras.setdefault(entry.key, Item(partial(_read_entry, entry), entry.path))
        elif entry.key in tensors:
            raise ArtifactError(f"{os.fspath(path)} has two entries with the key {entry.key!r}")
        elif isinstance(found := entry.find(), LazyTensor):
            tensors[entry.key] = Item(found, entry.path)
        else:
            extras.setdefault(entry.key, Item(found, entry.path))
    return format, tensors, extras


def _read(path: str) -> tuple[str, list[Entry]]:
    if os.path.isdir(path):
        return read_tree(Folder(path))
    if not os.path.isfile(path):
        raise ArtifactError(f"there is no file or folder {path}")
    if path.endswith(INDEX_SUFFIX):
        return read_index(Folder(os.path.dirname(path) or os.curdir), os.path.basename(path))
    span = with_content(file_span(path))
    # A tar's mark is five letters some way in, which a key could spell.
    is_archive = is_tar(span) and not is_safetensors(span) and not is_torch_save(span)
    return read_tree(tar_tree(span)) if is_archive else read_file(span)


def _read_entry(entry: Entry) -> object:
    found = entry.find()
    return found.read(entry.key) if isinstance(found, LazyTensor) else found()
