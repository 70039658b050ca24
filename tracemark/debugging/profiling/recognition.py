"""Works out which ops the kernels of a recorded profile stand for, without the session that wrote it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tracemark.debugging.attribution import Cost, cost, main_operations
from tracemark.debugging.kernels.matching import RENUMBERED, Kernel
from tracemark.debugging.kernels.sessions import LOWER_LEVELS, likely_setups, load_kernels
from tracemark.debugging.profiling.charging import Measurement
from tracemark.debugging.profiling.kernel_events import CONTROL_FLOW, Recording, Run
from tracemark.debuginfo.node_names import Mentions
from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.bundle.engine_files import region_metadata
from tracemark.formats.onnx.graph import tensor_shapes

_OTHER_BUILD = (
    "this ONNX Runtime optimises the model differently from the one that wrote the profile, "
    "so some kernels were matched by name or by order"
)
_LAYER_ADVICE = "build with --profilingVerbosity=detailed, and give --exportLayerInfo's file too"
_LEAST_FIT = 0.5
_NODE_NAME = re.compile(r"(?<![^\W_])[A-Z][A-Za-z]*_\d+(?![^\W_]|\.\w)")
"""A node's name, such as `MatMul_12`, but not the start of a weight's, such as `Dense_0.bias`."""
_TENSORRTS_OWN_NAME = re.compile(r"(?:__my|ONNXTRT_)\w*")
_CHANNEL_BLOCK = 16
"""The most that ONNX Runtime rounds channels up to, in a kernel whose name is its result's and `_nchwc`."""


@dataclass(frozen=True, slots=True)
class Recognition:
    measurement: Measurement
    fit: float
    """The fraction of the kernels that were traced to ops."""
    note: str = ""
    misfit: str = ""
    """The evidence that the profile is of another model, if there is any."""


def identify_kernels(
    record: DebugInfoRecord, runs: Sequence[Run], kernels: Sequence[Kernel], keeps_name: Callable[[Kernel], bool]
) -> dict[str, Kernel]:
    """Match each name in the runs to its namesake, or to the ops it mentions, or to the next kernel of its kind."""
    mentions, ran = Mentions(record), _kernel_kinds(runs)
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


def recognize_onnxruntime(
    artifact: Artifact, parts: Sequence[str], runs: Sequence[Run], shapes: Mapping[str, tuple[int, ...]]
) -> Recognition:
    """Start the sessions that may have written the profile, until one has the same kernels."""
    tried: list[tuple[int, Recognition]] = []
    for part, kernels in _candidates(artifact, parts):
        missing = _count_missing(_kernel_kinds(runs), kernels)
        tried.append((missing, _in_session(artifact, part, runs, shapes, kernels, missing > 0)))
        if not missing and not tried[-1][1].misfit:
            break
    if not tried:
        return _in_session(artifact, parts[0], runs, shapes, [], True)
    # Of the sessions of one part, only the nearest says whether the profile fits it.
    nearest = {found.measurement.part: (missing, found) for missing, found in sorted(tried, key=_distance)[::-1]}
    return min(nearest.values(), key=lambda one: (bool(one[1].misfit), one[0]))[1]


def recognize_tensorrt(
    artifact: Artifact, parts: Sequence[str], recording: Recording, layers: Mapping[str, tuple[str, str]]
) -> Recognition:
    """Match each layer to the nodes that its metadata lists, or else that its name does, as most names do."""

    def in_part(part: str) -> Recognition:
        mentions, kernels = Mentions(artifact.records()[part]), {}
        for name in _kernel_kinds(recording.runs):
            kind, metadata = layers.get(name, ("", ""))
            operations = mentions.operations(metadata or region_metadata(artifact.parts[part], name))
            operations = operations or mentions.operations(name)
            main = main_operations("", operations)
            kernels[name] = Kernel(name, main[0].kind if main else kind or "unknown", tuple(operations))
        fit = sum(bool(kernel.operations) for kernel in kernels.values()) / len(kernels)
        misfit = _foreign_node(artifact, part, [*kernels, *(metadata for _, metadata in layers.values())])
        misfit = misfit or f"none of its layers names a node; if it is one, {_LAYER_ADVICE}" * (not fit)
        return Recognition(Measurement(part, recording.runs, kernels), fit, misfit=misfit)

    best, *others = sorted(map(in_part, parts), key=lambda one: (bool(one.misfit), -one.fit))
    if others and not others[0].misfit and others[0].fit == best.fit:
        raise UsageError(f"the layers' names fit several parts; name one as the entry point: {', '.join(parts)}")
    note = f"some layers name no node; {_LAYER_ADVICE}"
    return best if best.fit == 1 or any(metadata for _, metadata in layers.values()) else replace(best, note=note)


def _distance(tried: tuple[int, Recognition]) -> tuple[int, bool]:
    return tried[0], bool(tried[1].misfit)


def _in_session(
    artifact: Artifact,
    part: str,
    runs: Sequence[Run],
    shapes: Mapping[str, tuple[int, ...]],
    kernels: Sequence[Kernel],
    is_other_build: bool,
) -> Recognition:
    """Read the runs as those of a session that has these kernels."""
    record = artifact.records()[part]
    mentions = Mentions(record)

    def keeps_name(kernel: Kernel) -> bool:
        # A name that is only a kind and a serial number means nothing to another build of ONNX Runtime.
        return bool(mentions.operations(kernel.name)) if is_other_build else kernel.kind != RENUMBERED

    found = identify_kernels(record, runs, kernels, keeps_name)
    unknown = [name for name, kernel in found.items() if not kernel.operations]
    fit = 1 - len(unknown) / len(found)
    same_named = [one for one in kernels if keeps_name(one) and found.get(one.name) is one]
    misfit = (
        "most of its kernels are unknown" * (fit < _LEAST_FIT)
        or _foreign_node(artifact, part, unknown)
        or _wrong_shape(same_named, shapes, tensor_shapes(artifact.parts[part].graph().model) if kernels else {})
        or ("" if is_other_build else _idle_kernel(record, kernels, found))
    )
    return Recognition(Measurement(part, runs, found), fit, _OTHER_BUILD if is_other_build else "", misfit)


def _foreign_node(artifact: Artifact, part: str, texts: Sequence[str]) -> str:
    """Say which node the texts name that the part lacks, if any."""
    own = [name for op in artifact.records()[part].operations for name in (op.name, *op.outputs)]
    own += [spec.name for spec in artifact.parts[part].signature.inputs]
    known = set(_NODE_NAME.findall(" ".join(own)))
    named = _NODE_NAME.findall(_TENSORRTS_OWN_NAME.sub("", " ".join(texts)))
    return next((f"it names the node {name}, which that lacks" for name in named if name not in known), "")


def _wrong_shape(
    kernels: Sequence[Kernel], shapes: Mapping[str, tuple[int, ...]], declared: Mapping[str, tuple[int | str, ...]]
) -> str:
    """Say which kernel gave a shape that the graph rules out. The order of the axes is the provider's to choose."""
    for kernel in (kernel for kernel in kernels if kernel.name in shapes and kernel.outputs):
        is_blocked = kernel.name.endswith("_nchwc")
        ours = declared.get(kernel.name.removesuffix("_nchwc") if is_blocked else kernel.outputs[0], ())
        theirs, fixed = list(shapes[kernel.name]), [size for size in ours if isinstance(size, int)]
        if is_blocked and len(ours) == len(theirs) > 1 and ours[1] in range(theirs[1] - _CHANNEL_BLOCK + 1, theirs[1]):
            theirs[1] = int(ours[1])
        if ours and (len(ours) != len(theirs) or Counter(fixed) - Counter(theirs)):
            return f"its {kernel.name} gives the shape {theirs}, not [{', '.join(map(str, ours))}]"
    return ""


def _idle_kernel(record: DebugInfoRecord, kernels: Sequence[Kernel], ran: Mapping[str, Kernel]) -> str:
    """Say which kernel never ran, in a graph where all must. The profile is then of a model that stops earlier."""
    if any(op.kind in CONTROL_FLOW for op in record.operations):
        return ""
    idle = (one for one in kernels if one.name and one.name not in ran and cost(one.kind) is not Cost.MOVEMENT)
    return next((f"it never runs {one.name}" for one in idle), "")


def _candidates(artifact: Artifact, parts: Sequence[str]) -> Iterator[tuple[str, list[Kernel]]]:
    for setup in (*likely_setups(artifact), *LOWER_LEVELS):
        for part in parts:
            try:
                yield part, load_kernels(artifact, part, setup)
            except ArtifactError:
                # A model that ran on a GPU may have kernels that the CPU lacks.
                continue


def _count_missing(ran: Mapping[str, str], kernels: Sequence[Kernel]) -> int:
    """Count the kernels that ran but the session lacks. The profiler makes up names for an expanded op's pieces."""
    strangers = Counter(kind for _, kind in ran.items() - {(kernel.name, kernel.kind) for kernel in kernels})
    return (strangers - Counter(kernel.kind for kernel in kernels if not kernel.name)).total()


def _paired(names: Sequence[str], kernels: Sequence[Kernel], before: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """Pair names with kernels in order, except that one with a single input tends to run straight after its maker."""
    left, pairs = list(kernels), {}
    for name, earlier in before.items():
        readers = [kernel for kernel in left if len(kernel.inputs) == 1 and kernel.inputs[0] in earlier.outputs]
        if len(readers) == 1:
            pairs[name] = left.pop(left.index(readers[0]))
    return pairs | dict(zip((name for name in names if name not in pairs), left, strict=True))


def _kernel_kinds(runs: Sequence[Run]) -> dict[str, str]:
    """Return each kernel's kind by its name, in the order in which they first ran."""
    return {event.name: event.kind for run in runs for event in run}
