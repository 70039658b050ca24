"""Decides which of the ops that share a kernel, and which of the origins that share an op, did the work.

A *label* names a value of the exported FX graph, as `debuginfo.labels` spells it. A tensor *holds* a label if it is
exactly that value, which a tensor in the middle of a lowering or a fusion is not.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache
from typing import Any

from tracemark.debuginfo.labels import fx_node_of, labels_in_run, run_names
from tracemark.debuginfo.locations import Origin, Position
from tracemark.debuginfo.records import OperationRecord, metadata_entries
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.signatures.signature import Route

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
_RANDOM = re.compile(r"random.*|bernoulli|multinomial|dropout")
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


class Cost(IntEnum):
    """How costly a kind of op is, from moving data up to a matrix product."""

    MOVEMENT = 0
    ARITHMETIC = 1
    PRODUCT = 2


@cache
def plain_kind(kind: str) -> str:
    """Return one spelling for ONNX's "LogSoftmax", the IR's "log_softmax" and torch's "aten._log_softmax.default"."""
    return (kind.split(".")[1] if "." in kind else kind).replace("_", "").lower()


@cache
def cost(kind: str) -> Cost:
    word = plain_kind(kind)
    return Cost.MOVEMENT if _MOVEMENT.fullmatch(word) else Cost.PRODUCT if _PRODUCT.fullmatch(word) else Cost.ARITHMETIC


def draws_random(kind: str) -> bool:
    return bool(_RANDOM.fullmatch(plain_kind(kind)))


def working_kind(op: OperationRecord) -> str:
    """Return the op's kind, or "Attention" for an `If` that only keeps an empty input from an attention kernel."""
    if op.kind != "If":
        return op.kind
    written = [plain_kind(origin.torch_op) for origin in op.origins]
    is_guard = "cond" not in written and any(word.endswith(("attention", "softmax")) for word in written)
    return "Attention" if is_guard else op.kind


def main_operations(kernel_kind: str, operations: Sequence[OperationRecord]) -> list[OperationRecord]:
    """Return a kernel's costliest ops, preferring those that it is named after, as BiasGelu is after Gelu."""

    def rank(op: OperationRecord) -> tuple[bool, Cost, bool]:
        is_own = any(origin.position != Position.DERIVED for origin in op.origins)
        return is_own, cost(op.kind), kernel_kind.endswith(op.kind)

    best = max(map(rank, operations), default=None)
    return [op for op in operations if rank(op) == best]


def main_origins(op: OperationRecord) -> list[Origin]:
    """Return the origins that do the op's sort of work: `softmax`, not `matmul`, for an attention's Softmax."""
    kind = working_kind(op)
    ranks = [(origin.position != Position.DERIVED, _likeness(kind, origin.torch_op)) for origin in op.origins]
    best = max(ranks, default=None)
    return [origin for origin, rank in zip(op.origins, ranks, strict=True) if rank == best]


def main_origin(op: OperationRecord, tensor: str = "") -> Origin | None:
    """Return the main origin whose value `tensor` holds, or else that of the earliest result, or else the first."""
    if len(op.origins) < 2:
        return next(iter(op.origins), None)
    main = main_origins(op)
    held = (origin for name in (tensor, *op.outputs) for origin in origins_of_tensor(op, name) if origin in main)
    return next(held, main[0]) if len(main) > 1 else main[0]


def origins_of_tensor(op: OperationRecord, tensor: str) -> list[Origin]:
    """Return the origins whose exact value `tensor`, a result of the op, holds."""
    labels = dict(zip(op.outputs, fx_values(op), strict=False)).get(tensor, ())
    nodes = set(map(fx_node_of, labels))
    return [origin for origin in op.origins if origin.fx_node in nodes]


def fx_values(op: OperationRecord) -> list[list[str]]:
    """Return the labels that each result of the op holds."""
    held: Any = op.metadata("fx_values")
    return held or [[] for _ in op.outputs]


def with_labels(op: OperationRecord, held: list[list[str]]) -> OperationRecord:
    """Return the record with these labels for each result, in place of its own."""
    if held == fx_values(op):
        return op
    others = (entry for entry in op.metadatas if entry.key != "fx_values")
    return replace(op, metadatas=(*others, *metadata_entries({"fx_values": held})))


def records_by_step(artifact: Artifact, route: Route) -> Iterator[tuple[OperationRecord, ...]]:
    """Yield the records of each step's ops, with only the labels that are true of that step."""

    def in_run(op: OperationRecord, run: str) -> OperationRecord:
        return with_labels(op, [labels_in_run(labels, run) for labels in fx_values(op)])

    records, parts = artifact.records(), [step.part for step in route.steps]
    for part, run in zip(parts, run_names(route.signature.name, parts), strict=True):
        if part not in records or part not in artifact.parts:
            raise ArtifactError(f"{artifact.path} is damaged: the part {part!r} or its records are missing")
        yield tuple(in_run(op, run) for op in records[part].operations)


def held_fx_nodes(op: OperationRecord) -> set[str]:
    return {fx_node_of(label) for labels in fx_values(op) for label in labels}


@cache
def _likeness(kind: str, torch_op: str) -> tuple[int, ...]:
    """Score how likely it is that the torch op is the reason for a node of this kind."""
    ours, theirs = plain_kind(kind), plain_kind(torch_op)
    is_namesake = ours.removeprefix("reduce") == theirs and cost(torch_op) != Cost.PRODUCT
    is_akin = theirs in _WRITTEN_FOR.get(ours, ())
    # An attention call does every sort of work itself, and the ops that built its mask may have been fused into it.
    does_everything = "attention" in theirs
    is_same_role = bool(_MASK_MAKING.fullmatch(ours)) == bool(_MASK_MAKING.fullmatch(theirs))
    return is_namesake, is_akin, does_everything, is_same_role, cost(kind) == cost(torch_op), cost(torch_op)
