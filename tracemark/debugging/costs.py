"""Decides which of the ops that share a kernel, and which of the origins that share an op, did the work."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import cache

from tracemark.formats.locations import Origin, Position
from tracemark.formats.records import OperationRecord


class Cost(IntEnum):
    MOVEMENT = 0
    ARITHMETIC = 1
    PRODUCT = 2


# These match ONNX's kinds and torch's names alike, in lower case and without underscores.
_PRODUCT = re.compile(r".*(matmul|gemm|attention|conv(?!ert)|lstm|gru|rnn).*|(bi)?linear|einsum|.*mm|(add)?mv|.*dot")
_MOVEMENT = re.compile(
    r"reshape|(unsafe)?view(as)?|(un)?flatten|(un)?squeeze|transpose|permute|t|movedim|expand(as)?|slice|select|narrow"
    r"|split.*|chunk|unbind|getitem|(constant)?pad(nd)?|identity|alias|clone|contiguous|detach|dropout|cast(like)?"
    r"|to(copy)?|typeas|(de)?quantizelinear|shape|symsize|reorder(in|out)put|memcpy.*"
)


@cache
def cost(kind: str) -> Cost:
    word = _word(kind)
    return Cost.MOVEMENT if _MOVEMENT.fullmatch(word) else Cost.PRODUCT if _PRODUCT.fullmatch(word) else Cost.ARITHMETIC


def main_operations(kernel_kind: str, operations: Sequence[OperationRecord]) -> list[OperationRecord]:
    """The costliest, and of those the ones that the kernel is named after, as BiasGelu is after Gelu."""

    def rank(op: OperationRecord) -> tuple[bool, Cost, bool]:
        is_own = any(origin.position != Position.DERIVED for origin in op.origins)
        return is_own, cost(op.kind), kernel_kind.endswith(op.kind)

    best = max(map(rank, operations), default=None)
    return [op for op in operations if rank(op) == best]


def main_origins(op: OperationRecord) -> list[Origin]:
    """Those that do the op's own sort of work. The Softmax of a fused attention belongs to `softmax`, not `matmul`."""

    def rank(origin: Origin) -> tuple[bool, bool, bool, Cost]:
        is_own, theirs = origin.position != Position.DERIVED, cost(origin.torch_op)
        is_namesake = theirs != Cost.PRODUCT and _word(origin.torch_op) == _word(op.kind)
        return is_own, is_namesake, theirs == cost(op.kind), theirs

    best = max(map(rank, op.origins), default=None)
    return [origin for origin in op.origins if rank(origin) == best]


def _word(kind: str) -> str:
    """Both "aten._softmax.default" and "Softmax" are "softmax"."""
    return (kind.split(".")[1] if "." in kind else kind).replace("_", "").lower()
