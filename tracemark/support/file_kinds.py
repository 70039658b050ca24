"""Tells a file's kind from its first bytes, to choose a reader or to say that the wrong file was given."""

import re
from enum import StrEnum

START_BYTES = 64
"""The number of bytes that `file_kind` looks at."""


class FileKind(StrEnum):
    """A kind of file. Each value is the words that follow "it is" in a message."""

    ASSET = "a Tracemark asset"
    SYMBOLS = "a symbol file"
    ENGINE = "a TensorRT engine"
    ONNX = "an ONNX model"
    ZIP = "a zip archive, as .pt2, .pt and .npz files are"
    GZIP = "a gzip file"
    NPY = "an .npy file"
    SAFETENSORS = "a safetensors file"
    LFS_POINTER = "a Git LFS pointer, not the data; fetch it with `git lfs pull`"
    WEB_PAGE = "a web page, as a failed download leaves"
    ZEROS = "filled with zeros, as an interrupted copy leaves it"
    JSON = "JSON"


_STARTS = {
    FileKind.ASSET: rb"TMKA",
    FileKind.SYMBOLS: rb"TMKD",
    FileKind.ENGINE: rb"[vfp]trt",
    FileKind.ONNX: rb"\x08[\x03-\x1f]\x12",
    FileKind.ZIP: rb"PK\x03\x04",
    FileKind.GZIP: rb"\x1f\x8b\x08",
    FileKind.NPY: rb"\x93NUMPY",
    FileKind.SAFETENSORS: rb'.{4}\0{4}\{"',
    FileKind.LFS_POINTER: rb"version https://git-lfs",
    FileKind.WEB_PAGE: rb"(?i)\s*<(!doctype )?html",
    FileKind.ZEROS: rb"\0{16}",
    FileKind.JSON: rb'(\xef\xbb\xbf)?\s*[{\[]\s*["{\[\]}]',
}


def file_kind(content: bytes | memoryview) -> FileKind | None:
    start = bytes(content[:START_BYTES])
    return next((kind for kind, pattern in _STARTS.items() if re.match(pattern, start, re.DOTALL)), None)


def kind_note(content: bytes | memoryview, *expected: FileKind) -> str:
    """Return the end of a message, such as ": it is a gzip file", or "" if the kind is unknown or `expected`."""
    kind = file_kind(content)
    return "" if kind is None or kind in expected else f": it is {kind}"
