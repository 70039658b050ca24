"""Tells by its first bytes what a file is, for the message when it is given in the place of another kind."""

import re

ENGINE_MAGICS = (b"vtrt", b"ftrt", b"ptrt")
START_BYTES = 64
"""How many bytes it takes to tell."""

ASSET = "a Tracemark asset"
JSON = "JSON"
NPY = "an .npy file"
ONNX_MODEL = "an ONNX model"
PLAN = "a TensorRT engine"
SAFETENSORS = "a safetensors file"
ZIP = "a zip archive, as .pt2, .pt and .npz files are"

_KINDS = {
    rb"TMKA": ASSET,
    rb"TMKD": "a symbol file",
    b"|".join(ENGINE_MAGICS): PLAN,
    rb"\x08[\x03-\x1f]\x12": ONNX_MODEL,
    rb"PK\x03\x04": ZIP,
    rb"\x1f\x8b\x08": "a gzip file",
    rb"\x93NUMPY": NPY,
    rb'.{4}\0{4}\{"': SAFETENSORS,
    rb"version https://git-lfs": "a Git LFS pointer, not the data; fetch it with `git lfs pull`",
    rb"(?i)\s*<(!doctype )?html": "a web page, as a failed download leaves",
    rb"\0{16}": "filled with zeros, as an interrupted copy leaves it",
    rb'(\xef\xbb\xbf)?\s*[{\[]\s*["{\[\]}]': JSON,
}


def kind_note(content: bytes | memoryview, *expected: str) -> str:
    """The end of a sentence, such as ": it is a gzip file". Empty for a kind that is unknown or `expected`."""
    kind = file_kind(content)
    return "" if kind is None or kind in expected else f": it is {kind}"


def file_kind(content: bytes | memoryview) -> str | None:
    start = bytes(content[:START_BYTES])
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, start, re.DOTALL)), None)
