"""Megatron's zarr backend: a version 2 array for each key, without compression, and one chunk for each shard."""

import math
import re
from collections.abc import Iterator
from functools import partial

import torch

from tracemark.checkpoints.blocks import Block, Sizes, dense_strides
from tracemark.checkpoints.entries import Entry, Extra
from tracemark.checkpoints.parsing import counts, parsing
from tracemark.checkpoints.readers.torch_save import read_value
from tracemark.checkpoints.tensors import Chunk, LazyTensor
from tracemark.checkpoints.trees import Tree
from tracemark.errors import ArtifactError
from tracemark.support.json_files import check_version, member
from tracemark.support.limits import MOST_AXES

_VERSION = 2
_DESCRIPTION, _LATER_DESCRIPTION = ".zarray", "zarr.json"
_CHUNK = re.compile(r"\d+(\.\d+)*")
_OBJECT = re.compile(rf"shard_[\d.]+_(\d{{1,18}}(\.\d{{1,18}}){{0,{MOST_AXES}}})\.pt")
_DTYPES = {
    "bfloat16": torch.bfloat16,
    "|b1": torch.bool,
    "|i1": torch.int8,
    "|u1": torch.uint8,
    **{f"<{kind[0]}{n}": getattr(torch, f"{kind}{8 * n}") for kind in ("int", "uint", "float") for n in (2, 4, 8)},
    "<c8": torch.complex64,
    "<c16": torch.complex128,
}
_SUPPORTED: dict[str, list[object]] = {
    "dtype": list(_DTYPES),
    "order": ["C", "F"],
    "compressor": [None],
    "filters": [None, []],
}


def is_zarr(tree: Tree) -> bool:
    return any(_DESCRIPTION in tree.under(key).files() for key in tree.folders())


def read_zarr(tree: Tree) -> list[Entry]:
    """List the arrays and objects. Other folders, such as a tokenizer's at the root of a .nemo, are passed over."""
    entries = []
    for key in tree.folders():
        folder = tree.under(key)
        held = [*folder.files(), *folder.folders()]
        if objects := _object_files(held):
            names = {f"{key}/{name.removesuffix('.pt')}": name for name in objects}
            entries += [Entry(inner, partial(_find_object, folder, name, inner)) for inner, name in names.items()]
        elif not held or _DESCRIPTION in held or _LATER_DESCRIPTION in held or any(map(_CHUNK.fullmatch, held)):
            entries.append(Entry(key, partial(_find_array, folder, key)))
    return entries


def _object_files(names: list[str]) -> list[str]:
    """Return the files of saved objects, and the first that their names say is missing, to be refused if selected."""
    found = {name: match[1] for name in names if (match := _OBJECT.fullmatch(name))}
    for spelled in sorted(set(found.values())):
        shape = tuple(map(int, spelled.split(".")))
        places = () if 0 in shape else _grid(shape, (1,) * len(shape))
        expected = (f"shard_{'.'.join(map(str, place))}_{spelled}.pt" for place in places)
        if missing := next((name for name in expected if name not in found), None):
            return [*found, missing]
    return list(found)


def _find_object(folder: Tree, name: str, key: str) -> Extra:
    return partial(read_value, folder.file(name, repr(key)), key)


def _find_array(folder: Tree, key: str) -> LazyTensor:
    span = folder.find(_LATER_DESCRIPTION) or folder.file(_DESCRIPTION, f"the shape of {key!r}")
    with parsing(span.name, "a zarr array"):
        array = span.json()
        check_version(span.name, member(array, "zarr_format"), _VERSION, is_foreign=True)
        shape, step = counts(member(array, "shape")), counts(member(array, "chunks"))
        separator = array.get("dimension_separator", ".")
        for field, values in _SUPPORTED.items():
            if (array.get(field) if None in values else member(array, field)) not in values:
                raise ArtifactError(
                    f"{key!r} in {span.name} has the {field} {array.get(field)}, which is not supported"
                )
        if len(step) != len(shape) or (0 in step and 0 not in shape) or separator not in (".", "/"):
            raise ValueError("its chunks do not divide its shape")
    dtype = _DTYPES[array["dtype"]]
    strides = dense_strides(step) if array["order"] == "C" else dense_strides(step[::-1])[::-1]
    chunks = []
    for offsets in () if 0 in shape else _grid(shape, step):
        name = separator.join(str(low // size) for low, size in zip(offsets, step, strict=True)) or "0"
        data = folder.file(name, f"the chunk at {list(offsets)} of {key!r}")
        # A chunk at the edge is stored at full size too.
        if data.size != (expected := math.prod(step) * dtype.itemsize):
            fault = "cut short" if data.size < expected else "damaged"
            raise ArtifactError(f"{data.name} is {fault}: a chunk of {key!r} has {expected:,} bytes, not {data.size:,}")
        sizes = tuple(min(size, end - low) for low, size, end in zip(offsets, step, shape, strict=True))
        chunks.append(Chunk.of(offsets, sizes, Block(data, dtype, step, strides)))
    return LazyTensor(dtype, shape, tuple(chunks))


def _grid(shape: Sizes, step: Sizes) -> Iterator[Sizes]:
    """Yield each chunk's offsets. Unlike with `itertools.product`, the chunks after a missing one cost nothing."""
    if not shape:
        yield ()
        return
    for low in range(0, shape[0], step[0]):
        yield from ((low, *rest) for rest in _grid(shape[1:], step[1:]))
