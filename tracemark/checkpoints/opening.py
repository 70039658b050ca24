"""Opens a checkpoint of any format: finds the weights in a file, a folder or an archive, and picks their reader."""

import os
import re
from collections.abc import Callable
from functools import partial

from tracemark.checkpoints.checkpoint import Checkpoint, Item
from tracemark.checkpoints.entries import Entry, Extra, Keys, key_filter
from tracemark.checkpoints.readers.distributed import is_distributed, read_distributed
from tracemark.checkpoints.readers.safetensors import is_safetensors
from tracemark.checkpoints.readers.shard_index import read_file, read_index
from tracemark.checkpoints.readers.torch_save import is_torch_save, read_torch_save
from tracemark.checkpoints.readers.zarr import is_zarr, read_zarr
from tracemark.checkpoints.spans import file_span, refuse_lfs_pointer
from tracemark.checkpoints.tensors import LazyTensor
from tracemark.checkpoints.trees import Folder, Tree, is_tar, tar_tree
from tracemark.errors import ArtifactError
from tracemark.support.files import PathLike, path_text
from tracemark.support.input_files import keeping_inputs
from tracemark.support.json_files import check_version

_INDEX_SUFFIX = ".index.json"
_BACKENDS: dict[str, Callable[[Tree], list[Entry]]] = {"torch_dist": read_distributed, "zarr": read_zarr}
_BACKEND_VERSION = 1
_USUAL_FILES = (
    *("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin"),
    *("model_weights.ckpt", "model_optim_rng.pt"),
)
_SUFFIXES = ((_INDEX_SUFFIX,), (".safetensors",), (".bin", ".pt", ".pth", ".ckpt"))
_RANK_FOLDER = re.compile(r"(mp|tp)_rank_\d+.*")
_NUMBERED_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")
_LATEST = "latest_checkpointed_iteration.txt"
_DEEPEST = 8


def open_checkpoint(path: PathLike, keys: Keys | None = None) -> Checkpoint:
    """Open a checkpoint as a mapping whose tensors are read when they are looked up.

    `path` is a file, a folder or a tar, in the format of safetensors, `torch.save`, `torch.distributed.checkpoint`,
    Megatron or NeMo. None of the checkpoint's code runs.

    `keys`, which is one key or several, keeps only the keys that equal one or continue it by whole components, as
    `layers.1.weight` does `layers.1`. `ArtifactError` is raised if the selected data is not all there.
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


def _read_entry(entry: Entry) -> object:
    found = entry.find()
    return found.read(entry.key) if isinstance(found, LazyTensor) else found()


def _read(path: str) -> tuple[str, list[Entry]]:
    if os.path.isdir(path):
        return _read_tree(Folder(path))
    if not os.path.isfile(path):
        raise ArtifactError(f"there is no file or folder {path}")
    if path.endswith(_INDEX_SUFFIX):
        return read_index(Folder(os.path.dirname(path) or os.curdir), os.path.basename(path))
    span = refuse_lfs_pointer(file_span(path))
    # A tar's mark is five letters some way in, which a key could spell.
    is_archive = is_tar(span) and not is_safetensors(span) and not is_torch_save(span)
    return _read_tree(tar_tree(span)) if is_archive else read_file(span)


def _read_tree(tree: Tree) -> tuple[str, list[Entry]]:
    """Find the checkpoint in a folder or an archive, and return its format and its entries."""
    if found := _search(tree, _DEEPEST):
        return found
    raise ArtifactError(f"{tree.name} holds no checkpoint: no safetensors, torch.save, distributed or zarr files")


def _search(tree: Tree, depth: int) -> tuple[str, list[Entry]] | None:
    named, folders = _weights_folder(tree), tree.folders()
    found = (_search(tree.under(named), depth - 1) if named and depth else None) or _read_here(tree)
    if not found and not named and depth and len(folders) == 1:
        return _search(tree.under(folders[0]), depth - 1)
    return found


def _weights_folder(tree: Tree) -> str | None:
    folders = tree.folders()
    if named := [name for name in ("model_weights", "weights") if name in folders]:
        return named[0]
    if _LATEST in tree.files():
        latest = tree.file(_LATEST, "the latest iteration").read(0, 64).decode("utf-8-sig", "replace").strip()
        if (name := f"iter_{latest:0>7}" if latest.isdigit() else latest) not in folders:
            raise ArtifactError(f"{tree.name} lacks the folder {name}, which {_LATEST} names")
        return name
    ranks = [name for name in folders if _RANK_FOLDER.fullmatch(name)]
    if len(ranks) > 1 or (ranks and re.search("[1-9]", ranks[0])):
        raise ArtifactError(
            f"{tree.name} is split over model-parallel ranks ({', '.join(ranks)}), and does not record how each "
            "tensor was split; save it again as a distributed checkpoint, or with one rank"
        )
    return ranks[0] if ranks else None


def _read_here(tree: Tree) -> tuple[str, list[Entry]] | None:
    files = tree.files()
    if (backend := _backend(tree, files)) is not None:
        common = read_torch_save(tree.file("common.pt", "common state"), is_aside=True) if "common.pt" in files else []
        return backend, [*_BACKENDS[backend](tree), *common]
    if is_distributed(tree):
        return "torch_dist", read_distributed(tree)
    if (name := _weights_file(tree, files)) is None:
        return None
    return read_index(tree, name) if name.endswith(_INDEX_SUFFIX) else read_file(tree.file(name, "the weights"))


def _backend(tree: Tree, files: list[str]) -> str | None:
    """Return which of Megatron's formats the folder has, if any."""
    settings = tree.file("metadata.json", "the format").json() if "metadata.json" in files else None
    if not isinstance(settings, dict) or "sharded_backend" not in settings:
        return "zarr" if "common.pt" in files and is_zarr(tree) else None
    if (backend := str(settings["sharded_backend"])) not in _BACKENDS:
        raise ArtifactError(
            f"{tree.name} has the sharded_backend {backend!r}; those supported are {' and '.join(_BACKENDS)}"
        )
    check_version(
        f"{tree.name}/metadata.json", settings.get("sharded_backend_version", 1), _BACKEND_VERSION, is_foreign=True
    )
    return backend


def _weights_file(tree: Tree, files: list[str]) -> str | None:
    if usual := [name for name in _USUAL_FILES if name in files]:
        return usual[0]
    for suffixes in _SUFFIXES:
        names = [name for name in files if name.endswith(suffixes) and not name.startswith("._")]
        if shards := [name for name in names if _NUMBERED_SHARD.search(name)]:
            raise ArtifactError(f"{tree.name} holds the shard {shards[0]}, but not its {_INDEX_SUFFIX} file")
        if len(names) > 1:
            raise ArtifactError(f"{tree.name} holds several checkpoints; name one of: {', '.join(names)}")
        if names:
            return names[0]
    return None
