"""Replays the calls of one run, to find when the memory of each activation is taken and when it is free again.

The rules are those of ONNX Runtime's allocation planner on the CPU. A tensor's memory is held until its last reader
has run, or until its graph ends if it has none. A view shares its operand's, and some kernels write over an operand
that nothing else will read. An output of a graph does neither: it has its own memory, unless the caller gave it some.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tracemark.debugging.profiling.calls import Call
from tracemark.debugging.profiling.kernel_events import TensorType
from tracemark.debugging.profiling.memory import Moment
from tracemark.formats.onnx.graph import Node, OnnxGraph, Region
from tracemark.signatures.signature import Route

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_ACTIVATION_FUNCTIONS = (
    *("Celu", "Clip", "Elu", "HardSigmoid", "LeakyRelu", "LogSoftmax", "Relu", "Selu", "Shrink", "Sigmoid"),
    *("Softmax", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
)
_OVERWRITTEN_OPERAND = {
    **dict.fromkeys((*_ACTIVATION_FUNCTIONS, "Cast", "ScatterElements", "TensorScatter", "Trilu"), 0),
    **dict.fromkeys(("Conv", "FusedConv"), -1),
}
"""The kernels that may work in place, with the operand that they write over. A convolution's is a residual."""


class UnfitCalls(Exception):
    """The calls are not those of one run of their graph."""


@dataclass(eq=False, slots=True)
class Lifetime:
    """The time for which memory holds one tensor, from `start` and up to `end`, which count the calls so far."""

    part: str
    call: Call
    name: str
    type: TensorType
    start: int
    end: int | None = None


@dataclass(eq=False, slots=True)
class _Buffer:
    contents: Lifetime
    holders: int = 1


_Held = _Buffer | None
"""The memory behind a name. It is None for memory that the run does not own: an input, a state or a weight."""


@dataclass(frozen=True, slots=True)
class StepRun:
    """The calls of one step of a route, and the outputs that it writes into the buffers of caches."""

    calls: Sequence[Call]
    in_place: Collection[str]


class Replay:
    """The activations of one run of a route."""

    def __init__(self, route: Route, steps: Sequence[StepRun]) -> None:
        self.timeline: list[Moment] = []
        self._lifetimes: list[Lifetime] = []
        self._clock = self._live = 0
        self._peak = self._highest = (0, 0)
        """The most bytes and when they were first live: in the whole run, and in this moment of the timeline."""
        self._captures = cache(_captures)
        scope: dict[str, _Held] = {}
        uses = Counter(name for step in route.steps for name in step.inputs)
        uses.update(spec.name for spec in route.signature.outputs)
        for step, run in zip(route.steps, steps, strict=True):
            self._part, self._pending = step.part, deque(run.calls)
            if run.calls:
                results = self._run_region(run.calls[0].graph.main, {}, run.in_place)
                scope.update(zip(step.outputs, results, strict=False))
            if self._pending:
                raise UnfitCalls
            self._spend(step.inputs, scope, uses)

    @property
    def peak(self) -> Moment:
        return max(self.timeline, key=lambda moment: moment.nbytes)

    def live_at_peak(self) -> list[Lifetime]:
        time = self._peak[1]
        return [one for one in self._lifetimes if one.start <= time and (one.end is None or time < one.end)]

    def _run_region(self, region: Region, carried: Mapping[str, _Held], placed: Collection[str]) -> list[_Held]:
        """Replay one run of a graph, and return its outputs, which the caller must release.

        `carried` has the inputs of a loop's body, and `placed` the outputs whose memory the caller gave.
        """
        scope: dict[str, _Held] = {}
        left = set(region.nodes)
        uses = Counter(name for node in region.nodes for name in self._reads(node))
        uses.update(region.outputs)
        while left:
            if not self._pending or self._pending[0].node not in left:
                raise UnfitCalls
            call = self._pending.popleft()
            left.remove(node := call.node)
            if node.regions:
                run = {"If": self._run_branch, "Loop": self._run_loop}.get(node.kind, self._run_scan)
                results = run(call, placed)
            else:
                results = self._shared_result(call, region, scope, uses, carried) or self._allocate(call, placed)
            scope.update(zip(node.outputs, results, strict=True))
            self._tick()
            self._spend(self._reads(node), scope, uses)
            if region is call.graph.main:
                self.timeline.append(Moment(self._part, call.kernel.name, self._highest[0]))
                self._highest = 0, 0
        outputs = [scope.pop(name, None) for name in region.outputs]
        self._release(scope.values())
        return outputs

    def _shared_result(
        self, call: Call, region: Region, scope: Mapping[str, _Held], uses: Counter[str], carried: Mapping[str, _Held]
    ) -> list[_Held]:
        """Return the result of a call that takes no new memory for it, or else nothing."""
        node = call.node
        if node.outputs[0] in region.outputs:
            return [_hold(carried[node.inputs[0]])] if node.kind == "Identity" and node.inputs[0] in carried else []
        if node.kind in _VIEWS:
            return [_hold(scope.get(node.inputs[0]))]
        if (position := _OVERWRITTEN_OPERAND.get(node.kind)) is None:
            return []
        buffer, is_last_use = scope.get(node.inputs[position]), uses[node.inputs[position]] == 1
        if not (buffer and is_last_use and buffer.holders == 1 and _is_known_to_fit(call, position)):
            return []
        buffer.contents.end = self._clock
        buffer.contents = self._begin(call, node.outputs[0], call.results[0])
        return [_hold(buffer)]

    def _run_branch(self, call: Call, placed: Collection[str]) -> list[_Held]:
        """The branch that is taken writes its outputs straight into the results of the `If`."""
        for region in filter(self._is_next, call.node.regions):
            inner = {name for name, outer in zip(region.outputs, call.node.outputs, strict=True) if outer in placed}
            return self._run_region(region, {}, inner)
        return self._allocate(call, placed)

    def _run_loop(self, call: Call, placed: Collection[str]) -> list[_Held]:
        """A loop holds what one step carries until the next has ended, and all its rows until it has joined them."""
        body = call.node.regions[0]
        names = body.inputs[1:]  # The first is the number of the step.
        carried: list[_Held] = []
        rows: list[_Held] = []
        while self._is_next(body):
            outputs = self._run_region(body, dict(zip(names, carried or [None] * len(names), strict=True)), ())
            self._release(carried)
            carried = outputs[: len(names)]
            rows += outputs[len(names) :]
        results = self._allocate(call, placed)
        self._tick()
        self._release((*carried, *rows))
        return results

    def _run_scan(self, call: Call, placed: Collection[str]) -> list[_Held]:
        """A scan knows its length, so it makes its results first, and each step writes its row straight into them."""
        body, results = call.node.regions[0], self._allocate(call, placed)
        while self._is_next(body):
            self._run_region(body, {}, body.outputs)
        return results

    def _is_next(self, region: Region) -> bool:
        return bool(self._pending) and self._pending[0].node in region.nodes

    def _reads(self, node: Node) -> tuple[str, ...]:
        return node.inputs + self._captures(node) if node.regions else node.inputs

    def _allocate(self, call: Call, placed: Collection[str]) -> list[_Held]:
        results = list(zip(call.node.outputs, call.results, strict=True))
        self._live += sum(type.nbytes for name, type in results if name not in placed)
        return [None if name in placed else _Buffer(self._begin(call, name, type)) for name, type in results]

    def _begin(self, call: Call, name: str, type: TensorType) -> Lifetime:
        self._lifetimes.append(Lifetime(self._part, call, name, type, self._clock))
        return self._lifetimes[-1]

    def _tick(self) -> None:
        now = self._live, self._clock
        self._peak, self._highest = (now if now[0] > most[0] else most for most in (self._peak, self._highest))
        self._clock += 1

    def _spend(self, read: Sequence[str], scope: dict[str, _Held], uses: Counter[str]) -> None:
        """Count a use of each tensor, and release those for which it was the last."""
        uses.subtract(read)
        self._release([scope.pop(name, None) for name in read if not uses[name]])

    def _release(self, buffers: Iterable[_Held]) -> None:
        for buffer in filter(None, buffers):
            buffer.holders -= 1
            if not buffer.holders:
                buffer.contents.end = self._clock
                self._live -= buffer.contents.type.nbytes


def is_view(node: Node, graph: OnnxGraph) -> bool:
    """Return whether a node leaves its operand where it is. One that gives an output of the model copies it."""
    return node.kind in _VIEWS and node.outputs[0] not in graph.main.outputs


def _hold(buffer: _Held) -> _Held:
    if buffer:
        buffer.holders += 1
    return buffer


def _captures(node: Node) -> tuple[str, ...]:
    """Return the names that the graphs inside a node read. The node holds those from outside until it has ended."""

    def names(region: Region) -> Iterator[str]:
        yield from region.outputs
        yield from (name for inner in region.walk() for name in inner.inputs)

    return tuple({name for region in node.regions for name in names(region)})


def _is_known_to_fit(call: Call, position: int) -> bool:
    """Return whether an operand has the size of the result, as memory is planned: before any size is known.

    The graph does not store the types of the tensors that the engine added, which follow from those of their operands.
    """
    old, new = (call.graph.types.get(name) for name in (call.node.inputs[position], call.node.outputs[0]))
    is_same = not (old and new) or (old.shape == new.shape and "" not in old.shape)
    return is_same and call.operands[position].nbytes == call.results[0].nbytes
