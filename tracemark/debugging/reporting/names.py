"""Lists the names that `explain` knows and no record holds, so that page/search.js can find them too.

They are those of inputs and weights, of the kernels that ONNX Runtime makes, and of the regions that TensorRT fuses.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tracemark.debugging.explaining.kernel_queries import kernels_by_name
from tracemark.debugging.profiling.timings import Profile
from tracemark.debugging.reporting.contents import Contents, Row
from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, StoredPart
from tracemark.formats.bundle.engine_files import REGION_NAME, region_metadata
from tracemark.formats.onnx.graph import OnnxGraph

_Named = tuple[str, int]
"""A name, and the id of one of the ops that it stands for."""


def name_tables(contents: Contents, profile: Profile | None) -> Row:
    """Return the names in each part, and the own name of each tensor or part that stripping has numbered."""
    artifact = contents.artifact

    def table(part: str, named: Iterable[_Named]) -> list[tuple[str, list[int]]]:
        found = defaultdict(set)
        for name, op_id in named:
            found[name].add(contents.op_indexes[part, op_id])
        return sorted((name, sorted(ops)) for name, ops in found.items())

    parts = [
        {
            "operands": table(part, _operands(artifact.parts[part], record)),
            "kernels": table(part, _kernels(artifact, record, profile)),
            "regions": _regions(artifact.parts[part]),
        }
        for part, record in artifact.records().items()
    ]
    return {"parts": parts, "hidden": list(artifact.table.hidden.items())}


def _operands(part: StoredPart, record: DebugInfoRecord) -> Iterator[_Named]:
    try:
        graph = OnnxGraph(part.graph().model)
    except (ArtifactError, ValueError):
        return  # The page already has a note that the part's graph cannot be read.
    ids = {name: op.op_id for op in record.operations for name in op.outputs}
    for node in graph.nodes:
        if node.outputs and node.outputs[0] in ids:
            yield from ((name, ids[node.outputs[0]]) for name in node.inputs if name not in ids)


def _kernels(artifact: Artifact, record: DebugInfoRecord, profile: Profile | None) -> Iterator[_Named]:
    """Yield the kernels of this machine and those of the profile, except for the nodes that run as they are."""
    part = record.identifier
    nodes = {(op.name, op.kind) for op in record.operations}
    tensors = {name for op in record.operations for name in op.outputs}
    for _, named in kernels_by_name(artifact, part):
        for name, kernels in named.items():
            made_up = (one for one in kernels if name not in tensors and (name, one.kind) not in nodes)
            yield from ((name, op.op_id) for kernel in made_up for op in kernel.operations)
    for timed in profile.kernels if profile else ():
        if timed.part == part and (timed.name, timed.kind) not in nodes:
            yield from ((timed.name, op_id) for op_id, _ in timed.shares)


def _regions(part: StoredPart) -> list[tuple[str, str]]:
    found = re.findall(REGION_NAME.pattern.encode(), part.engine.plan()) if part.engine else []
    names = dict.fromkeys(name.decode(errors="replace") for name in found)
    return [(name, region_metadata(part, name)) for name in names]
