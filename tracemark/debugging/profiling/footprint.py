"""Works out the memory of a call, and charges it to lines and modules."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from tracemark.debugging.attribution import main_operations, main_origin
from tracemark.debugging.profiling.calls import Call, call_of
from tracemark.debugging.profiling.charging import Measurement, line_of, module_chain
from tracemark.debugging.profiling.kernel_events import Run, TensorType
from tracemark.debugging.profiling.liveness import Lifetime, Replay, StepRun, UnfitCalls
from tracemark.debugging.profiling.memory import LineMemory, LiveTensor, Memory, ModuleMemory
from tracemark.debugging.profiling.owners import Owned, Owners, distinct_weights
from tracemark.debugging.sources import Sources
from tracemark.formats.artifact import IN_PLACE_CACHES, Artifact
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.protobuf import Message
from tracemark.signatures.signature import Route


def memory_of(
    artifact: Artifact, route: Route, measurements: Sequence[Measurement], groups: int, sources: Sources
) -> Memory | None:
    """Return the memory of the run with the highest peak, or None if the kernels are not all known with their shapes.

    The first run of each measurement belongs to the same call, and so on. A call goes through the route `groups` times.
    """
    runs = {_outline(run): run for run in zip(*(one.runs for one in measurements), strict=False)}
    caches = {one.part: _caches(artifact, one.part) for one in measurements}
    try:
        each = (steps for run in runs.values() for steps in _passes(route, measurements, run, groups, caches))
        replayed = ((Replay(route, steps), steps) for steps in each if any(step.calls for step in steps))
        replay, steps = max(replayed, key=lambda pair: pair[0].peak.nbytes, default=(None, []))
    except UnfitCalls:
        return None
    if replay is None:
        return None
    owners = {one.part: Owners(artifact, one.part) for one in measurements}
    tensors = sorted(map(_live_tensor, replay.live_at_peak()), key=lambda tensor: -tensor.nbytes)
    weights, given = distinct_weights(owners.values()), _given(artifact, route, steps, owners)
    states = [given.pop(state.spec.name) for state in artifact.states if state.spec.name in given]
    return Memory(
        peak=replay.peak,
        weight_bytes=sum(one.nbytes for one in weights),
        state_bytes=sum(one.nbytes for one in states),
        input_bytes=sum(one.nbytes for one in given.values()),
        tensors=tuple(tensors),
        lines=_lines(tensors, sources),
        modules=_modules(weights, states, tensors),
        timeline=tuple(replay.timeline),
    )


def _outline(runs: Sequence[Run]) -> Hashable:
    """Return a value that is equal for runs that differ only in their times."""
    return tuple((event.name, event.operands, event.results) for run in runs for event in run)


def _caches(artifact: Artifact, part: str) -> dict[str, str]:
    """Return the output that updates each of a part's caches that can grow in place."""
    stored = artifact.parts[part]
    positions = Message(memoryview(stored.graph().model), None).pairs(schema.MODEL_METADATA).get(IN_PLACE_CACHES, "")
    names = {spec.name for index, spec in enumerate(stored.signature.inputs) if str(index) in positions.split()}
    return {spec.updates: spec.name for spec in stored.signature.outputs if spec.updates in names}


def _passes(
    route: Route,
    measurements: Sequence[Measurement],
    runs: Sequence[Run],
    groups: int,
    caches: Mapping[str, Mapping[str, str]],
) -> Iterator[list[StepRun]]:
    """Yield the steps of each pass that one call made through the route."""
    parts, pairs = [step.part for step in route.steps], zip(measurements, runs, strict=True)
    repeats = {one.part: _repeats(one, run, parts.count(one.part) * groups) for one, run in pairs}

    def step(part: str) -> StepRun:
        calls = next(repeats[part])
        types = _types(calls)
        # Given a plain tensor in place of a buffer with room, the same graph returns a longer copy.
        return StepRun(calls, {new for old, new in caches[part].items() if types.get(old) == types.get(new)})

    return (list(map(step, parts)) for _ in range(groups))


def _repeats(measurement: Measurement, run: Run, count: int) -> Iterator[list[Call]]:
    """Divide a part's calls among the steps that run it. Each of those starts with the same kernel."""
    calls = list(filter(None, (call_of(event, measurement.kernels) for event in run)))
    starts = [index for index, call in enumerate(calls) if call.node is calls[0].node] if calls else [0] * count
    if len(calls) < len(run) or len(starts) != count:
        raise UnfitCalls
    return (calls[start:end] for start, end in zip(starts, [*starts[1:], len(calls)], strict=True))


def _types(calls: Iterable[Call]) -> dict[str, TensorType]:
    return {name: type for call in calls for name, type in call.types.items()}


def _given(
    artifact: Artifact, route: Route, steps: Sequence[StepRun], owners: Mapping[str, Owners]
) -> dict[str, Owned]:
    """Return the inputs and states that the kernels read, at the sizes that they had."""
    given, wanted = {}, {spec.name for spec in route.signature.inputs}
    for step, run in zip(route.steps, steps, strict=True):
        types = _types(run.calls)
        for spec, name in zip(artifact.parts[step.part].signature.inputs, step.inputs, strict=True):
            if name in wanted and name not in given and spec.name in types:
                given[name] = owners[step.part].owned(spec.name, types[spec.name].nbytes)
    return given


def _live_tensor(live: Lifetime) -> LiveTensor:
    """Charge a tensor to the op whose result it is. One that the engine renamed goes to its kernel's main op."""
    kernel, type = live.call.kernel, live.type
    makers = [op for op in kernel.operations if live.name in op.outputs]
    op = next(iter(makers or main_operations(kernel.kind, kernel.operations)), None)
    origin = main_origin(op, live.name) if op else None
    place = *line_of(origin), origin.module_path if origin else ""
    return LiveTensor(live.part, live.name, type.dtype, type.shape, type.nbytes, op.op_id if op else None, *place)


def _lines(tensors: Iterable[LiveTensor], sources: Sources) -> tuple[LineMemory, ...]:
    sizes: dict[tuple[str, int], list[int]] = defaultdict(list)
    for tensor in tensors:
        sizes[tensor.file_name, tensor.line].append(tensor.nbytes)
    lines = (LineMemory(*at, sum(own), len(own), sources.line_text(*at)) for at, own in sizes.items())
    return tuple(sorted(lines, key=lambda line: -line.nbytes))


def _modules(*kinds: Iterable[Owned | LiveTensor]) -> tuple[ModuleMemory, ...]:
    """Add up weights, states and activations, in that order, for each module and those around it."""
    totals: list[Counter[str]] = [Counter() for _ in kinds]
    for total, tensors in zip(totals, kinds, strict=True):
        for tensor in tensors:
            total.update(dict.fromkeys(["", *module_chain(tensor.module)], tensor.nbytes))
    modules = (ModuleMemory(path, *(total[path] for total in totals)) for path in sum(totals, Counter()))
    return tuple(sorted(modules, key=lambda module: (-module.nbytes, module.path)))
