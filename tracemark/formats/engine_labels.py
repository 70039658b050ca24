"""How a TensorRT plan refers to its debug records. A plan keeps only names and each layer's metadata."""

import re

# TensorRT joins the names of fused layers in several ways, and replaces punctuation in some, so these have none.
_OP_LABEL = re.compile(r"__op(\d+)_")
_NETWORK_NAME = re.compile(rb"tracemark_build_([0-9a-f]{32})")


def op_label(op_id: int) -> str:
    """Ends the name and the metadata of each layer that the op becomes."""
    return f"__op{op_id}_"


def op_ids_in(text: str) -> list[int]:
    """From a layer's name or metadata, fused or not, or from a message that quotes them."""
    return list(dict.fromkeys(map(int, _OP_LABEL.findall(text))))


def network_name(build_id: str) -> str:
    return f"tracemark_build_{build_id}"


def build_id_in(plan: bytes | memoryview) -> str | None:
    """Found in the bytes, since asking TensorRT takes a GPU."""
    found = _NETWORK_NAME.search(plan)
    return found[1].decode() if found else None
