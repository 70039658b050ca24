"""Works out what the kernels of a profile stand for, when it was written by a session that is gone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tracemark.debugging.attribution import main_operations
from tracemark.debugging.kernels.matching import RENUMBERED, Kernel
from tracemark.debugging.kernels.sessions import LOWER_LEVELS, likely_setups, load_kernels
from tracemark.debugging.profiling.charging import Measurement
from tracemark.debugging.profiling.kernel_events import Recording, Run
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.engine_regions import region_metadata
from tracemark.formats.mentions import Mentions
from tracemark.formats.records import DebugInfoRecord

_OTHER_BUILD = (
    "this ONNX Runtime optimises the model differently from the one that wrote the profile, "
    "so some kernels were matched by name or by order"
)


@dataclass(frozen=True, slots=True)
class Recognition:
    measurement: Measurement
    fit: float
    """The fraction of the kernels that were traced to ops."""
    note: str = ""


def ran_kernels(
    record: DebugInfoRecord, runs: Sequence[Run], kernels: Sequence[Kernel], keeps_name: Callable[[Kernel], bool]
) -> dict[str, Kernel]:
    """Each name in the runs stands for its namesake, or for what it mentions, or for the next kernel of its kind."""
    mentions, ran = Mentions(record), _kinds(runs)
    found = {one.name: one for one in kernels if keeps_name(one) and ran.get(one.name) == one.kind}
    strangers: dict[str, list[str]] = defaultdict(list)
    for name in [name for name in ran if name not in found]:
        found[name] = Kernel(name, ran[name], tuple(mentions.operations(name)))
        if not found[name].operations:
            strangers[ran[name]].append(name)
    previous = {event.name: earlier.name for run in runs for earlier, event in pairwise(run)}
    for kind, names in strangers.items():
        ours = [one for one in kernels if one.kind == kind and not (one.name and keeps_name(one))]
        if len(ours) == len(names):
            before = {name: found[previous[name]] for name in names if name in previous}
            found |= {name: replace(kernel, name=name) for name, kernel in _paired(names, ours, before).items()}
    return found


def recognize_onnxruntime(artifact: Artifact, parts: Sequence[str], runs: Sequence[Run]) -> Recognition:
    """Starts the sessions that may have written the profile, until one has every kernel in it."""
    ran = _kinds(runs)
    best: tuple[int, str, list[Kernel]] = len(ran) + 1, parts[0], []
    for part, kernels in _candidates(artifact, parts):
        best = min(best, (_missing(ran, kernels), part, kernels), key=lambda one: one[0])
        if not best[0]:
            break
    missing, part, kernels = best
    record = artifact.records()[part]
    mentions = Mentions(record)

    def keeps_name(kernel: Kernel) -> bool:
        """A name that is only a kind and a serial number means nothing to another build of ONNX Runtime."""
        return bool(mentions.operations(kernel.name)) if missing else kernel.kind != RENUMBERED

    found = ran_kernels(record, runs, kernels, keeps_name)
    fit = sum(bool(kernel.operations) for kernel in found.values()) / len(found)
    return Recognition(Measurement(part, runs, found), fit, _OTHER_BUILD if missing else "")


def recognize_tensorrt(
    artifact: Artifact, parts: Sequence[str], recording: Recording, layers: Mapping[str, tuple[str, str]]
) -> Recognition:
    """A layer's metadata lists its nodes. Without it, most names do."""

    def in_part(part: str) -> Recognition:
        mentions, kernels = Mentions(artifact.records()[part]), {}
        for name in _kinds(recording.runs):
            kind, metadata = layers.get(name, ("", ""))
            operations = mentions.operations(metadata or region_metadata(artifact.parts[part], name))
            operations = operations or mentions.operations(name)
            main = main_operations("", operations)
            kernels[name] = Kernel(name, main[0].kind if main else kind or "unknown", tuple(operations))
        fit = sum(bool(kernel.operations) for kernel in kernels.values()) / len(kernels)
        return Recognition(Measurement(part, recording.runs, kernels), fit)

    best, *others = sorted(map(in_part, parts), key=lambda one: -one.fit)
    if others and others[0].fit == best.fit > 0:
        raise UsageError(f"the layers' names fit several parts; name one as the entry point: {', '.join(parts)}")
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


def _missing(ran: Mapping[str, str], kernels: Sequence[Kernel]) -> int:
    """The pieces of an op that ONNX Runtime expands have no names, and its profiler makes some up."""
    strangers = Counter(kind for _, kind in ran.items() - {(kernel.name, kernel.kind) for kernel in kernels})
    return (strangers - Counter(kernel.kind for kernel in kernels if not kernel.name)).total()


def _paired(names: Sequence[str], kernels: Sequence[Kernel], before: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """A kernel with one input tends to run straight after the one that makes it. The rest keep their order."""
    left, pairs = list(kernels), {}
    for name, earlier in before.items():
        readers = [kernel for kernel in left if len(kernel.inputs) == 1 and kernel.inputs[0] in earlier.outputs]
        if len(readers) == 1:
            pairs[name] = left.pop(left.index(readers[0]))
    return pairs | dict(zip((name for name in names if name not in pairs), left, strict=True))


def _kinds(runs: Sequence[Run]) -> dict[str, str]:
    """By kernel name, in the order they first ran."""
    return {event.name: event.kind for run in runs for event in run}
