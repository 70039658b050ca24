"""Divides the size of an artifact among the places in its source."""

from collections.abc import Iterator, Mapping

from tracemark.debugging.attribution import main_origin
from tracemark.debugging.inspecting.inspect import file_bytes
from tracemark.debugging.profiling.owners import Owned, Owners, distinct_weights
from tracemark.debuginfo.locations import Origin
from tracemark.formats.artifact import Artifact


def total_bytes(artifact: Artifact) -> int:
    return file_bytes(artifact, {name: part.graph() for name, part in artifact.parts.items() if not part.engine})


def bytes_by_origin(artifact: Artifact) -> list[tuple[Origin | None, float]]:
    """A weight or a state goes to the first op that reads it, and a file that was added to no op.

    All ops share the rest alike, which is the graphs or the engines, and the debug records.
    """
    owners = {name: Owners(artifact, name) for name, part in artifact.parts.items() if not part.engine}
    tensors = *distinct_weights(owners.values()), *_states(artifact, owners)
    known = [*((one.reader, one.nbytes) for one in tensors), (None, _added_bytes(artifact))]
    operations = [op for record in artifact.records().values() for op in record.operations]
    rest = max(total_bytes(artifact) - sum(count for _, count in known), 0)
    return [*known, *((main_origin(op), rest / len(operations)) for op in operations)]


def _states(artifact: Artifact, owners: Mapping[str, Owners]) -> Iterator[Owned]:
    readers: dict[str, tuple[Owners, str]] = {}
    for step in (step for route in artifact.routes for step in route.steps if step.part in owners):
        for spec, name in zip(artifact.parts[step.part].signature.inputs, step.inputs, strict=True):
            readers.setdefault(name, (owners[step.part], spec.name))
    for state in (state for state in artifact.states if state.spec.name in readers):
        part, name = readers[state.spec.name]
        yield part.owned(name, len(state.initial()))


def _added_bytes(artifact: Artifact) -> int:
    beside = (file for path in artifact.user_files.values() for file in (path, *path.rglob("*")) if file.is_file())
    return sum(file.stat().st_size for file in beside) + sum(len(one.read()) for one in artifact.packed_files)
