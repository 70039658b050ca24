"""Decides which weights a part may copy, and which it reads where they are mapped."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tracemark.errors import ArtifactError, warn
from tracemark.formats.artifact import Artifact, StoredGraph
from tracemark.formats.onnx.weights import ExternalWeight, arithmetic_operands, external_weights
from tracemark.runtime.onnxruntime.releases import is_before
from tracemark.support.mapped_files import mapped_files

FIRST_TO_MAP = "1.31"
"""The first release of ONNX Runtime that can read weights where they are mapped."""


def weights_left_mapped(
    artifact: Artifact, graphs: Mapping[str, StoredGraph], low_memory: bool
) -> Mapping[str, list[ExternalWeight]]:
    """Return the weights that each part must not copy while it loads. ONNX Runtime repacks the other factors."""
    if is_before(FIRST_TO_MAP):
        # Listing a weight as an input would save nothing there, and before 1.30 a float16 one kills the process.
        if low_memory:
            warn(
                f"ONNX Runtime copies the weights of {artifact.path} before release {FIRST_TO_MAP}; "
                "upgrade it to leave them mapped"
            )
        return {}
    if low_memory and not all(graph.is_aligned for graph in graphs.values()):
        warn(
            f"{artifact.path} does not align its weights, so they are copied despite low_memory; "
            "save it as an asset, or with external_data=True"
        )
    if not low_memory and len(graphs) < 2:
        return {}
    try:
        weights = {part: external_weights(graph) for part, graph in graphs.items() if graph.is_aligned}
        return weights if low_memory else _copied_by_others(artifact, graphs, weights)
    except ValueError as error:
        raise ArtifactError(f"{artifact.path} is damaged: {error}") from error


def gains_by_copying(graph: StoredGraph, weights: Iterable[ExternalWeight]) -> bool:
    """Return whether the graph computes with any of the weights. Looking rows up is as fast in a mapped one."""
    return not arithmetic_operands(graph).isdisjoint(weight.name for weight in weights)


def safe_from_writers(graph: StoredGraph) -> StoredGraph:
    """Return the graph, set to have its weights copied if another program could truncate them during a call."""
    can_stay = all(file.holds_writers_back for file in mapped_files(graph.data.values()))
    return graph if can_stay else replace(graph, is_aligned=False)


def _copied_by_others(
    artifact: Artifact, graphs: Mapping[str, StoredGraph], weights: Mapping[str, list[ExternalWeight]]
) -> dict[str, list[ExternalWeight]]:
    """Let one part copy each shared weight at once, and return those that each of the others leaves mapped."""

    def rows(part: str) -> tuple[bool, int, int]:
        """Rank a part. A pause in its first call shows most if it has one row, as a step with caches does."""
        shape = next((spec.shape for spec in artifact.parts[part].signature.inputs), ())
        fixed = [size for size in shape if isinstance(size, int)]
        return not graphs[part].has_caches_in_place, len(shape) - len(fixed), math.prod(fixed)

    readers = Counter(place for own in weights.values() for place in {weight.place for weight in own})
    taken, mapped = set[object](), {}
    for part in sorted(weights, key=rows):
        shared = [weight for weight in weights[part] if readers[weight.place] > 1]
        mapped[part] = [weight for weight in shared if weight.place in taken]
        if len(mapped[part]) < len(shared):
            used = arithmetic_operands(graphs[part])
            taken.update(weight.place for weight in shared if weight.name in used)
    return mapped
