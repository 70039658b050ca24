"""Works out what the kernels of a profile stand for, when it was written by a session that is gone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tracemark.debugging.charging import Measurement
from tracemark.debugging.costs import main_operations
from tracemark.debugging.kernel_events import Recording, Run
from tracemark.debugging.kernels import Kernel
from tracemark.debugging.mentions import Mentions
from tracemark.debugging.sessions import LOWER_LEVELS, likely_setups, load_kernels
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.formats.records import DebugInfoRecord


@dataclass(frozen=True, slots=True)
class Recognition:
    measurement: Measurement
    fit: float
    """The fraction of the kernels that are known for certain."""
    note: str = ""


def ran_kernels(record: DebugInfoRecord, runs: Sequence[Run], known: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """One for each name in the runs. Those that are not `known` get the ops that their names mention."""
    mentions = Mentions(record)
    return {
        name: known.get(name) or Kernel(name, kind, (), tuple(mentions.operations(name)))
        for name, kind in _kinds(runs).items()
    }


def recognize_onnxruntime(artifact: Artifact, parts: Sequence[str], runs: Sequence[Run]) -> Recognition:
    """Starts the sessions that may have written the profile, until one has every kernel in it."""
    ran = _kinds(runs)
    best: tuple[float, str, list[Kernel]] = -1, parts[0], []
    for part, kernels in _candidates(artifact, parts):
        fit = len(ran.items() & {(kernel.name, kernel.kind) for kernel in kernels}) / max(len(ran), 1)
        best = max(best, (fit, part, kernels), key=lambda one: one[0])
        if fit == 1:
            known = {kernel.name: kernel for kernel in kernels}
            return Recognition(Measurement(part, runs, ran_kernels(artifact.records()[part], runs, known)), fit)
    fit, part, kernels = best
    record = artifact.records()[part]
    found = ran_kernels(record, runs, _still_trusted(record, kernels, ran))
    note = (
        "this ONNX Runtime optimises the model differently from the one that wrote the profile, "
        "so some kernels were matched by name or by order"
    )
    return Recognition(
        Measurement(part, runs, found), sum(bool(one.operations) for one in found.values()) / len(ran), note
    )


def recognize_tensorrt(
    artifact: Artifact, parts: Sequence[str], recording: Recording, layers: Mapping[str, tuple[str, str]]
) -> Recognition:
    """A layer's metadata lists its nodes. Without it, most names do."""

    def in_part(part: str) -> Recognition:
        mentions, kernels = Mentions(artifact.records()[part]), {}
        for name in _kinds(recording.runs):
            kind, metadata = layers.get(name, ("", ""))
            operations = mentions.operations(metadata) or mentions.operations(name)
            main = main_operations("", operations)
            kernels[name] = Kernel(name, main[0].kind if main else kind or "unknown", (), tuple(operations))
        fit = sum(bool(kernel.operations) for kernel in kernels.values()) / len(kernels)
        return Recognition(Measurement(part, recording.runs, kernels), fit)

    best = max(map(in_part, parts), key=lambda one: one.fit)
    note = "some layers name no node; build with --profilingVerbosity=detailed, and give --exportLayerInfo's file too"
    return best if best.fit == 1 or any(metadata for _, metadata in layers.values()) else replace(best, note=note)


def _candidates(artifact: Artifact, parts: Sequence[str]) -> Iterator[tuple[str, list[Kernel]]]:
    for setup in (*likely_setups(artifact), *LOWER_LEVELS):
        for part in parts:
            try:
                yield part, load_kernels(artifact, part, setup)
            except ArtifactError:
                # A model that ran on a GPU may have kernels that the CPU lacks.
                continue


def _still_trusted(record: DebugInfoRecord, kernels: Iterable[Kernel], ran: Mapping[str, str]) -> dict[str, Kernel]:
    """A name that is only a kind and a serial number means nothing in another build, but its place in the run does."""
    mentions, trusted = Mentions(record), {}
    numbered: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        if not mentions.operations(kernel.name):
            numbered[kernel.kind].append(kernel)
        elif ran.get(kernel.name) == kernel.kind:
            trusted[kernel.name] = kernel
    for kind, ours in numbered.items():
        theirs = [name for name in ran if ran[name] == kind and not mentions.operations(name)]
        if len(theirs) == len(ours):
            trusted |= {name: replace(kernel, name=name) for name, kernel in zip(theirs, ours, strict=True)}
    return trusted


def _kinds(runs: Sequence[Run]) -> dict[str, str]:
    """By kernel name, in the order they first ran."""
    return {event.name: event.kind for run in runs for event in run}
