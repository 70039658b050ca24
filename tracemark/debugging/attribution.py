"""Picks the one expression to show for an op that several were fused into."""

from collections.abc import Collection

from tracemark.debugging.excerpts import render_stack
from tracemark.debugging.probing.subject import fx_values
from tracemark.debugging.sources import Sources
from tracemark.formats.locations import Origin
from tracemark.formats.records import OperationRecord


def kind_of(operation: OperationRecord) -> str:
    """One spelling for ONNX's "ReduceMax" and the IR's "reduce_max"."""
    return operation.kind.lower().replace("_", "")


def main_origin(operation: OperationRecord, suspects: Collection[str] = ()) -> Origin | None:
    """A suspect torch op, else the one whose result the op holds, else one of its own kind, else the last."""

    def is_one_of(origin: Origin, names: Collection[str]) -> bool:
        return any(part in names for part in origin.torch_op.replace("_", "").split("."))

    held = {label.partition(":")[0] for labels in fx_values(operation) for label in labels}
    candidates = (
        *(origin for origin in operation.origins if is_one_of(origin, suspects)),
        *(origin for origin in operation.origins if origin.fx_node in held),
        *(origin for origin in operation.origins if is_one_of(origin, [kind_of(operation)])),
        *operation.origins[-1:],
    )
    return candidates[0] if candidates else None


def render_origin(origin: Origin, sources: Sources) -> list[str]:
    """Its call stack without torch's own frames, unless there are no others."""
    outside = [frame for frame in origin.call_stack if not frame.file_name.startswith("torch/")]
    return render_stack(outside or origin.call_stack[:1], sources)
