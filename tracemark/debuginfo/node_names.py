"""Finds the ops behind the names in an engine's messages, profiles and plans.

A TensorRT plan keeps only names and each layer's metadata, so Tracemark puts op ids and the build id into those. And
of a node that fails, ONNX Runtime prints only the name, so the name of a check says what it expected.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator

from tracemark.debuginfo.records import DebugInfoRecord, OperationRecord

_FAILED_NODE = re.compile(r"Name:'([^']+)'|[Nn]ode \(([^)]+)\)|(?:with name|[Nn]ode:?) '([^']+)'")
_PARSED_TENSOR = re.compile(r'While parsing node number \d+ \[\w+ -> \\?"([^"\\]+)')
_ONNX_LAYER = re.compile(r"\[ONNX Layer: ([^\]]+)\]")
_FOREIGN_NODE = re.compile(r"ForeignNode\[([^{}\n]*?)\.\.\.([^{}\n]*)\]")
_SERIAL_NUMBER = re.compile(r"_token_\d+")
_NAME_START = re.compile(r"(?<![^\W_])\S")
_NAME_END = re.compile(r"(?<=\S)(?![^\W_])")
_NUMBERING = re.compile(r"_\d")
_TENSORRT_SIGNS = ("ForeignNode[", "[ONNX Layer:", "_myl", "PWN(", "+")

# TensorRT joins the names of fused layers in several ways, and replaces punctuation in some, so these have none.
_OP_LABEL = re.compile(r"__op(\d+)_")
_NETWORK_NAME = re.compile(rb"tracemark_build_([0-9a-f]{32})")

# ONNX Runtime puts a name between quotes in its errors, and into the JSON of a profile without escaping it.
_UNFIT_FOR_A_NAME = re.compile(r"[^\w .,:;<>=!?+*/%&|^()-]+")
_LONGEST_REMARK = 200
_PRIVATE_REMARK = re.compile(r" \[[^][]*\]$")


class Names:
    """A set of node or tensor names to search for in text."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._longest = max(map(len, names), default=0)

    def within(self, text: str) -> Iterator[str]:
        """Yield each name that stands between punctuation. Of two that overlap, the earlier wins, then the longer."""
        ends, done = [found.start() for found in _NAME_END.finditer(text)], 0
        for start in (found.start() for found in _NAME_START.finditer(text)):
            reach = ends[bisect_right(ends, start) : bisect_right(ends, start + self._longest)] if start >= done else []
            for end in reversed(reach):
                # "add_7" is a sibling of "add", not something made from it.
                if text[start:end] in self._names and (text[end - 1].isdigit() or not _NUMBERING.match(text, end)):
                    yield text[start:end]
                    done = end
                    break

    def stem(self, made_up: str) -> str | None:
        """Return the name that ONNX Runtime put a prefix or a suffix on, as in `relu_1_nchwc`."""
        if made_up in self._names:
            return made_up
        bare = _SERIAL_NUMBER.sub("", made_up)
        return max((name for name in self.within(bare) if not name.isdigit()), key=len, default=None)


class Mentions:
    """An index of one part's ops, by their own names and by those of their results."""

    def __init__(self, record: DebugInfoRecord) -> None:
        self._operations = record.operations
        # A check also goes by its name without the remarks.
        self.nodes = {name: op for op in record.operations for name in (op.name, op.name.partition(": ")[0]) if name}
        self.tensors = {name: op for op in record.operations for name in op.outputs}
        # A name such as "output" is also a word of any message.
        self._telling = Names({name for name in (*self.nodes, *self.tensors) if not name.isalnum()})

    def operations(self, text: str) -> list[OperationRecord]:
        """Return the ops that a message or layer name is about. Nodes win over tensors, which may be mere operands."""
        if listed := [self.nodes[name] for name in _ONNX_LAYER.findall(text) if name in self.nodes]:
            return _distinct(listed)
        if parsed := [self.tensors[name] for name in _PARSED_TENSOR.findall(text) if name in self.tensors]:
            return _distinct(parsed)
        spans = [op for first, last in _FOREIGN_NODE.findall(text) for op in self._span(first, last)]
        return _distinct(spans + self._named(text))

    def _named(self, text: str) -> list[OperationRecord]:
        names = list(self._telling.within(text))
        quoted = [name for name in re.findall(r"""['"](\w+)['"]""", text) if name in self.tensors]
        return [self.nodes[name] for name in names if name in self.nodes] or [self.tensors[n] for n in names + quoted]

    def _span(self, first: str, last: str) -> tuple[OperationRecord, ...]:
        """Return the ops of a fused region, which TensorRT names after its first layer and its last."""
        ids = [op.op_id for end in (first, last) for op in self._named(end)]
        return self._operations[min(ids) : max(ids) + 1] if ids else ()


def is_message(query: str) -> bool:
    """Return whether a query is a message rather than one name, which may have a space, as "fused Conv_3" does."""
    return len(query.split()) > 2 or any(sign in query for sign in _TENSORRT_SIGNS)


def failed_nodes(message: str) -> list[str]:
    """Return the node names that an ONNX Runtime error quotes. A failure inside a loop comes before the loop."""
    return list(dict.fromkeys("".join(groups) for groups in reversed(_FAILED_NODE.findall(message))))


def failed_kind(message: str, name: str) -> str | None:
    """Return the op type that an error gives a node. A fused kernel may keep a node's name, but not its type."""
    found = re.search(rf"(\w+) node\. Name:'{re.escape(name)}'", message)
    return found[1] if found else None


def check_name(name: str, remark: str, private_remark: str) -> str:
    """Return the name for a node that fails when a check does. The second remark is for what stripping must remove."""
    public, private = (
        " ".join(_UNFIT_FOR_A_NAME.sub(" ", text).split())[:_LONGEST_REMARK] for text in (remark, private_remark)
    )
    return f"{name}: {public} [{private}]" if private else f"{name}: {public}"


def without_private_remark(name: str) -> str:
    """Return a node's name, less what a check's name may quote of the model's source."""
    return _PRIVATE_REMARK.sub("", name)


def op_label(op_id: int) -> str:
    """Return the suffix for the name and the metadata of each TensorRT layer that the op becomes."""
    return f"__op{op_id}_"


def op_ids_in(text: str) -> list[int]:
    """Return the op ids in a layer's name or metadata, fused or not, or in a message that quotes them."""
    return list(dict.fromkeys(map(int, _OP_LABEL.findall(text))))


def network_name(build_id: str) -> str:
    return f"tracemark_build_{build_id}"


def build_id_in(plan: bytes | memoryview) -> str | None:
    """Find the build id in a plan's bytes, since asking TensorRT for it takes a GPU."""
    found = _NETWORK_NAME.search(plan)
    return found[1].decode() if found else None


def _distinct(operations: list[OperationRecord]) -> list[OperationRecord]:
    return list({op.op_id: op for op in operations}.values())
