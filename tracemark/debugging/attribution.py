"""Decides which of the ops that share a kernel, and which of the origins that share an op, did the work."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any

from tracemark.debuginfo.locations import Origin, Position
from tracemark.debuginfo.records import OperationRecord


class Cost(IntEnum):
    MOVEMENT = 0
    ARITHMETIC = 1
    PRODUCT = 2


# These match what `plain_kind` gives, for ONNX's kinds and torch's names alike.
_PRODUCT = re.compile(r".*(matmul|gemm|attention|conv(?!ert)|lstm|gru|rnn).*|(bi)?linear|einsum|.*mm|(add)?mv|.*dot")
_MOVEMENT = re.compile(
    r"reshape|(unsafe)?view(as)?|(un)?flatten|(un)?squeeze|transpose|permute|t|movedim|expand(as)?|slice|select|narrow"
    r"|split.*|chunk|unbind|getitem|(constant)?pad(nd)?|identity|alias|clone|contiguous|detach|dropout|cast(like)?"
    r"|to(copy)?|typeas|(de)?quantizelinear|shape|symsize|reorder(in|out)put|memcpy.*"
)
_MASK_MAKING = re.compile(
    r"a?range|(new)?(ones|zeros|full)(like)?|constantofshape|tri(l|u|lu)|eq(ual)?|ne|[gl][et]|(greater|less)(orequal)?"
    r"|(logical|bitwise)?(and|or|xor|not)|invert"
)
_WRITTEN_FOR = {
    "sqrt": ("rsqrt",),
    "div": ("rsqrt", "reciprocal"),
    "reciprocal": ("rsqrt", "div"),
    "mul": ("div",),
    "pow": ("square",),
    **dict.fromkeys(("where", "not", "add"), ("maskedfill",)),
    "softmax": ("safesoftmax",),
}
"""The torch ops of another name that a kind of node stands for."""


@cache
def plain_kind(kind: str) -> str:
    """One spelling for ONNX's "LogSoftmax", the IR's "log_softmax" and torch's "aten._log_softmax.default"."""
    return (kind.split(".")[1] if "." in kind else kind).replace("_", "").lower()


@cache
def cost(kind: str) -> Cost:
    word = plain_kind(kind)
    return Cost.MOVEMENT if _MOVEMENT.fullmatch(word) else Cost.PRODUCT if _PRODUCT.fullmatch(word) else Cost.ARITHMETIC


def working_kind(op: OperationRecord) -> str:
    """Its kind, except for the `If` that only keeps an empty input from an attention kernel."""
    if op.kind != "If":
        return op.kind
    written = [plain_kind(origin.torch_op) for origin in op.origins]
    is_guard = "cond" not in written and any(word.endswith(("attention", "softmax")) for word in written)
    return "Attention" if is_guard else op.kind


def main_operations(kernel_kind: str, operations: Sequence[OperationRecord]) -> list[OperationRecord]:
    """The costliest, and of those the ones that the kernel is named after, as BiasGelu is after Gelu."""

    def rank(op: OperationRecord) -> tuple[bool, Cost, bool]:
        is_own = any(origin.position != Position.DERIVED for origin in op.origins)
        return is_own, cost(op.kind), kernel_kind.endswith(op.kind)

    best = max(map(rank, operations), default=None)
    return [op for op in operations if rank(op) == best]


def main_origins(op: OperationRecord) -> list[Origin]:
    """Those that do the op's own sort of work. The Softmax of a fused attention belongs to `softmax`, not `matmul`."""
    kind = working_kind(op)
    ranks = [(origin.position != Position.DERIVED, _likeness(kind, origin.torch_op)) for origin in op.origins]
    best = max(ranks, default=None)
    return [origin for origin, rank in zip(op.origins, ranks, strict=True) if rank == best]


def main_origin(op: OperationRecord, tensor: str = "") -> Origin | None:
    """The main origin whose value `tensor` is, or else that of the earliest result; failing that, the first."""
    if len(op.origins) < 2:
        return next(iter(op.origins), None)
    main = main_origins(op)
    held = (origin for name in (tensor, *op.outputs) for origin in origins_held(op, name) if origin in main)
    return next(held, main[0]) if len(main) > 1 else main[0]


def origins_held(op: OperationRecord, tensor: str) -> list[Origin]:
    """Those whose exact value one of the op's results is."""
    labels = dict(zip(op.outputs, fx_values(op), strict=False)).get(tensor, ())
    nodes = set(map(node_of, labels))
    return [origin for origin in op.origins if origin.fx_node in nodes]


def fx_values(op: OperationRecord) -> list[list[str]]:
    """For each result, labels of the FX nodes whose exact value it is. "split:2" is one of several results."""
    held: Any = op.metadata("fx_values")
    return held or [[] for _ in op.outputs]


def node_of(label: str) -> str:
    return label.partition(":")[0]


def held_nodes(op: OperationRecord) -> set[str]:
    return {node_of(label) for labels in fx_values(op) for label in labels}


@cache
def _likeness(kind: str, torch_op: str) -> tuple[int, ...]:
    """Greater for a torch op that is more likely to be why a node of this kind exists."""
    ours, theirs = plain_kind(kind), plain_kind(torch_op)
    is_namesake = ours.removeprefix("reduce") == theirs and cost(torch_op) != Cost.PRODUCT
    is_akin = theirs in _WRITTEN_FOR.get(ours, ())
    # An attention call does every sort of work itself, and the ops that built its mask may have been fused into it.
    does_everything = "attention" in theirs
    is_same_role = bool(_MASK_MAKING.fullmatch(ours)) == bool(_MASK_MAKING.fullmatch(theirs))
    return is_namesake, is_akin, does_everything, is_same_role, cost(kind) == cost(torch_op), cost(torch_op)
