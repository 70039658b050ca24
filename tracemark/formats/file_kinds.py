"""Tells by its first bytes what a file is, for the message when it is given in the place of another kind."""

import re

ENGINE_MAGICS = (b"vtrt", b"ftrt", b"ptrt")

_KINDS = {
    rb"TMKA": "a Tracemark asset",
    rb"TMKD": "a symbol file",
    b"|".join(ENGINE_MAGICS): "a TensorRT engine",
    rb"\x08[\x03-\x1f]\x12": "an ONNX model",
    rb"PK\x03\x04": "a zip archive, as .pt2, .pt and .npz files are",
    rb"\x1f\x8b\x08": "a gzip file",
    rb"\x93NUMPY": "an .npy file",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; fetch it with `git lfs pull`",
    rb"(?i)\s*<(!doctype )?html": "a web page, as a failed download leaves",
    rb"\0{16}": "filled with zeros, as an interrupted copy leaves it",
    rb'(\xef\xbb\xbf)?\s*[{\[]\s*["{\[\]}]': "JSON",
}
_START = 64


def kind_note(content: bytes | memoryview, expected: str = "") -> str:
    """The end of a sentence, such as ": it is a gzip file". Empty for a kind that is unknown or `expected`."""
    start = bytes(content[:_START])
    kind = next((kind for pattern, kind in _KINDS.items() if re.match(pattern, start, re.DOTALL)), expected)
    return "" if kind == expected else f": it is {kind}"
