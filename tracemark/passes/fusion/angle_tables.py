"""Proves that a table of sines or cosines holds each angle twice, as a rotation needs."""

from tracemark.ir import Op, Value
from tracemark.ir.buffers import same_bytes
from tracemark.ir.matching import producer

_LONGEST_PROOF = 64


def repeats_each_angle(table: Value, interleaved: bool) -> bool:
    """Along the last axis: in neighbours if `interleaved`, and else in its two halves."""
    pending = [table]
    for _ in range(_LONGEST_PROOF):
        if not pending:
            return True
        value = pending.pop()
        if value.shape[-1:] in ((), (1,)) or _is_doubled(value, interleaved):
            continue
        sources = _row_sources(value.op) if value.op and len(value.op.results) == 1 else None
        if sources is None:
            return False
        pending += sources
    return False


def _is_doubled(value: Value, interleaved: bool) -> bool:
    if value.constant:
        table = value.constant.tensor()
        return same_bytes(*((table[..., ::2], table[..., 1::2]) if interleaved else table.tensor_split(2, -1)))
    if not interleaved:
        joining = producer(value, "concat")
        return bool(joining and joining["axis"] == value.rank - 1 and joining.operands == joining.operands[:1] * 2)
    flattening = producer(value, "reshape")
    copying = flattening and producer(flattening.operands[0], "expand", "concat")
    if not copying or copying.result.shape[-1] != 2 or value.shape[-1] % 2 != 0:
        return False
    return copying.operands[0].shape[-1:] == (1,) and len(set(copying.operands)) == 1


def _row_sources(op: Op) -> list[Value] | None:
    """The operands, if the op treats all positions on the last axis alike and keeps them in their places."""
    if op.definition.elementwise and op.definition.is_pure:
        return list(op.operands)
    if not op.operands or not op.operands[0].rank:
        return list(op.operands) if op.kind == "expand" else None
    x = op.operands[0]
    keeps_rows = (
        op.kind == "expand"
        or (op.kind == "reshape" and x.shape[-1] == op.result.shape[-1])
        or (op.kind == "transpose" and op["perm"][-1] == x.rank - 1)
        or (op.kind in ("slice", "gather") and op["axis"] != x.rank - 1)
    )
    return [x] if keeps_rows else None
