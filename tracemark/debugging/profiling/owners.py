"""Finds the line and the module that each weight and each state belongs to, without reading its values."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from tracemark.debugging.attribution import main_origin
from tracemark.debugging.kernels.correspondence import SHAPE_READERS
from tracemark.debugging.profiling.charging import module_chain
from tracemark.debuginfo.locations import Origin
from tracemark.formats.artifact import Artifact
from tracemark.formats.onnx.graph import OnnxGraph
from tracemark.formats.onnx.weights import weight_sizes


@dataclass(frozen=True, slots=True)
class Owned:
    """A weight or a state, with the origin of the first op that reads its values."""

    nbytes: int
    module: str
    reader: Origin | None


class Owners:
    """Says whose the tensors are that one part reads."""

    def __init__(self, artifact: Artifact, part: str) -> None:
        self._part, self._stored, self._hidden = part, artifact.parts[part].graph(), artifact.table.hidden
        self._graph = OnnxGraph(self._stored.model)
        operations = artifact.records()[part].operations
        self._operations = {name: op for op in operations for name in op.outputs}
        paths = {origin.module_path for op in operations for origin in op.origins}
        self._modules = {enclosing for path in paths for enclosing in module_chain(path)}

    def weights(self) -> Iterator[tuple[Hashable, Owned]]:
        """Yield each weight after a key that is equal where parts share it."""
        for place, weight in weight_sizes(self._part, self._stored, {}):
            yield place, self.owned(weight.name, weight.nbytes)

    def owned(self, tensor: str, nbytes: int) -> Owned:
        """A parameter or a buffer belongs to the module that its name starts with, and all else to its reader's."""
        readers = (node for node in self._graph.readers(tensor) if node.kind not in SHAPE_READERS)
        operations = (self._operations[name] for node in readers for name in node.outputs if name in self._operations)
        reader = next(filter(None, map(main_origin, operations)), None)
        named = [path for path in module_chain(self._hidden.get(tensor, tensor))[:-1] if path in self._modules]
        return Owned(nbytes, named[-1] if named else reader.module_path if reader else "", reader)


def distinct_weights(parts: Iterable[Owners]) -> list[Owned]:
    """Return the weights of the parts. One that they share counts once, for the first."""
    found: dict[Hashable, Owned] = {}
    for place, weight in (pair for part in parts for pair in part.weights()):
        found.setdefault(place, weight)
    return list(found.values())
