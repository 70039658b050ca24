"""Small files that claim to be vast or deep. As a script, it reads each under a memory cap and prints the errors."""

import gzip
import io
import json
import pickle
import re
import resource
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import flatbuffers
import numpy as np
import torch

from tests.helpers.damage import signed_asset
from tracemark.checkpoints import open_checkpoint
from tracemark.debugging import parse_debug_infos, read_debug_infos
from tracemark.formats.debug_table import DebugTable, encode_debug_table
from tracemark.formats.generated import asset_generated as assets
from tracemark.formats.generated import debug_table_generated as tables
from tracemark.formats.onnx.protobuf import whole_field
from tracemark.ir.text import parse_module
from tracemark.precision import Plan
from tracemark.support import limits
from tracemark.support.arrays import read_arrays

HEADROOM = 400 * limits.MIB


def written(name, content, size=None):
    """Beyond its content, the file is a hole."""
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "wb") as file:
        file.write(content)
        file.truncate(size)
    return name


def deflated_zeros(mebibytes):
    stream = zlib.compressobj()
    start, block = (stream.compress(bytes(limits.MIB)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return start + block * mebibytes


def packed(root):
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder))
    return bytes(builder.Output())


class Shared:
    """A table that is written once, however often it is referred to."""

    def __init__(self, table):
        self.table, self.offset = table, None

    def Pack(self, builder):
        self.offset = self.offset or self.table.Pack(builder)
        return self.offset


def index_of_shared_tables():
    tensor = Shared(assets.TensorT("x", "float32", ["1"] * 50))
    part = Shared(assets.PartT(assets.SignatureT("main", [tensor] * 3000)))
    return signed_asset(packed(assets.AssetT("", [], [part] * 3000)))


def table_with(**columns):
    empty = encode_debug_table(DebugTable())
    table = tables.DebugTableT.InitFromPackedBuf(zlib.decompress(empty[8:]))
    vars(table).update(columns)
    return empty[:8] + zlib.compress(packed(table))


def zeros(count):
    return np.zeros(count, "<u4")


def shared_graphs(rows, times):
    lists = tables.ListsT(zeros(rows), zeros(0))
    return [Shared(tables.OperationsT("main", zeros(rows), zeros(rows), lists, lists, zeros(rows)))] * times


def nested_graphs(depth):
    graph = b""
    for _ in range(depth):
        graph = whole_field(1, whole_field(5, whole_field(6, graph)))
    return b"\x08\x0a" + whole_field(7, graph)


def doubled(kind, times=60):
    value = kind([0])
    for _ in range(times):
        value = kind([value, value])
    return value


def archive(structure):
    with zipfile.ZipFile("m.pt", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("m/data.pkl", structure)
    return "m.pt"


def read_all(path):
    checkpoint = open_checkpoint(path)
    return dict(checkpoint), dict(checkpoint.extras)


def saved(state):
    torch.save(state, "m.pt")
    return "m.pt"


def long_named_tar():
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**32
    return gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))


def vast_array():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    return header.getvalue()


def sizes_multiplied(count):
    names = [f"{letter}{number}" for number in range(count) for letter in "ab"]
    product = " * ".join(f"(a{number} + b{number})" for number in range(count))
    return "".join(f"@size('{name}')\n" for name in names) + f"def main(x: float32[{product}]):\n    return {{'y': x}}"


TABLE_HEADER = b"TMKD\1\0\0\0"
AS_KEY = b"\x80\x02}%bK\0s."
"""A pickled dict, given the opcodes of its one key."""

BOMBS = {
    "index length": (
        lambda: read_debug_infos(written("m.tmk", b"TMKA" + struct.pack("<IQ", 1, 2**33), 2**34)),
        r"m\.tmk .*over the limit of 256 MiB",
    ),
    "index of shared tables": (
        lambda: read_debug_infos(written("m.tmk", index_of_shared_tables())),
        r"m\.tmk .*far more than it holds",
    ),
    "table that inflates": (lambda: parse_debug_infos(TABLE_HEADER + deflated_zeros(4096)), "over the limit of 256"),
    "table of shared ops": (lambda: parse_debug_infos(table_with(graphs=shared_graphs(100_000, 500))), "its ops are"),
    "table of shared parts": (lambda: parse_debug_infos(table_with(graphs=shared_graphs(1, 70_000))), "its parts are"),
    "table with a long stack": (
        lambda: parse_debug_infos(table_with(frames=tables.FramesT(*[np.arange(100_000, dtype="<u4")] * 7))),
        "its links are over",
    ),
    "text as a model": (lambda: read_debug_infos(written("m.onnx", b" " * 2**25)), r"m\.onnx is neither"),
    "nested graphs": (lambda: read_debug_infos(written("m.onnx", nested_graphs(2000))), "more than 100 levels"),
    "large manifest": (lambda: read_debug_infos(written("b/manifest.json", b"{", 2**33)), "over 256 MiB"),
    "large plan": (lambda: Plan.load(written("plan.json", b"{", 2**33)), r"plan\.json .*over the limit of 256 MiB"),
    "deep plan": (lambda: Plan.load(written("plan.json", b"[" * 2**22)), r"plan\.json .*more than 32 levels"),
    "vast array": (lambda: read_arrays(written("x.npy", vast_array())), r"x\.npy .*do not fit in memory"),
    "large index of shards": (lambda: read_all(written("m.index.json", b"{", 2**33)), "over the limit of 256 MiB"),
    "safetensors header": (
        lambda: read_all(written("m.safetensors", struct.pack("<Q", 2**32) + b"{", 2**33)),
        r"m\.safetensors is neither",
    ),
    "large metadata": (lambda: read_all(Path(written("d/.metadata", b"", 2**33)).parent), "limit of 1,024 MiB"),
    "memo index": (lambda: read_all(archive(b"\x80\x02K\0r\xff\xff\xff\x7f.")), "holds a single value"),
    "long bytearray": (lambda: read_all(archive(b"\x80\x05\x96" + struct.pack("<Q", 2**33))), r"\(it is cut short"),
    "deep key": (lambda: read_all(archive(AS_KEY % (b")" + b"\x85" * 500_000))), "more than 100 levels"),
    "doubled key": (lambda: read_all(archive(AS_KEY % (b")" + b"2\x86" * 60))), "its values are over"),
    "doubled list": (lambda: read_all(archive(pickle.dumps({"a": doubled(list)}))), "its values are over"),
    "expanded tensor": (lambda: read_all(saved({"w": torch.ones(1).expand(2**33)})), "'w' in m.pt repeats 4 bytes"),
    "long name in a tar": (lambda: read_all(written("m.nemo", long_named_tar())), "one of its records is over"),
    "doubled IR": (
        lambda: parse_module("".join(f"a{n} = [a{n + 1}, a{n + 1}]\n" for n in range(60)) + "a60 = []"),
        "only a frame, an origin or notes",
    ),
    "multiplied sizes": (lambda: parse_module(sizes_multiplied(40)), "its terms are over"),
    "deep IR": (lambda: parse_module("-" * 100_000 + "1"), "the text is not IR"),
}


def cap_memory():
    """Mappings of files do not count, so this is what a reader allocates."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + HEADROOM, resource.RLIM_INFINITY))


def outcome(read):
    try:
        read()
    except Exception as error:
        return [type(error).__name__, str(error)]
    return ["nothing", ""]


if __name__ == "__main__":
    cap_memory()
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    json.dump({name: outcome(read) for name, (read, _) in BOMBS.items()}, sys.stdout)
