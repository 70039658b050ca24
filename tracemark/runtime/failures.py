"""Traces a failure of ONNX Runtime to the source."""

from collections.abc import Mapping
from itertools import groupby

from tracemark.debuginfo.node_names import Names, failed_nodes
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ExecutionError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.caches import Tensor


def run_failure(artifact: Artifact, part: str, error: Exception, inputs: Mapping[str, Tensor]) -> ExecutionError:
    runs = ((list(shape), list(names)) for shape, names in groupby(inputs, lambda name: inputs[name].shape))
    shapes = ", ".join(
        f"{names[0]} to {names[-1]} {shape}" if len(names) > 3 else ", ".join(f"{one} {shape}" for one in names)
        for shape, names in runs
    )
    return ExecutionError(f"{explain_failure(artifact, part, error)}\nThe inputs' shapes were: {shapes}")


def explain_failure(artifact: Artifact, part: str, error: Exception) -> str:
    message = " ".join(str(error).split())
    failed = _failed_operation(artifact, part, message)
    if failed is None:
        return f"entry point {part!r} failed: {message}"
    cause = failed.metadata("requirement") or message.rpartition("Status Message: ")[2]
    places = "; ".join(dict.fromkeys(map(str, failed.origins)))
    return f"{failed.kind} failed at {places}: {cause}"


def _failed_operation(artifact: Artifact, part: str, message: str) -> OperationRecord | None:
    """The innermost node that the message names. A node that the engine fused keeps a name or a tensor's."""
    if not (quoted := failed_nodes(message)):
        return None
    operations = (op for one in artifact.table.records if one.identifier == part for op in one.operations)
    named = {name: op for op in operations for name in (op.name, *op.outputs)}
    return next((named[stem] for stem in map(Names(named).stem, quoted) if stem), None)
