"""Finds in a plan the ops of a fused region.

TensorRT names a region after its first and last layers, in an order of its own that puts constants first, so the name
does not bound the ops. The plan has the layers' metadata straight after the name.
"""

import re

from tracemark.formats.artifact import StoredPart

REGION_NAME = re.compile(r"ForeignNode\[[^{}\n]*\]")

_METADATA = rb"\}.{0,40}?((?:[\x1e\x1f]?(?:\[ONNX Layer: [^\]\0]*\])?__op\d+_)+)"


def region_metadata(part: StoredPart, text: str) -> str:
    """That of each region which the text names, as trtexec's layer information has it. Empty if the plan has none."""
    if part.engine is None or not (names := dict.fromkeys(REGION_NAME.findall(text))):
        return ""
    plan = part.engine.plan()
    found = (re.search(re.escape(name.encode(errors="replace")) + _METADATA, plan, re.DOTALL) for name in names)
    return " ".join(one[1].decode(errors="replace") for one in found if one)
