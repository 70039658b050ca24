"""Sends the ops that a target cannot run, or that the user names, to fallback parts."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import torch

from tracemark.debuginfo.locations import Origin, Refusal
from tracemark.errors import ConversionError, UsageError
from tracemark.ir import Builder, EntryPoint, Graph, Module, Op, Output, Rewriter, SymDim, TensorType, Value
from tracemark.ir.attributes import symbols_in
from tracemark.ir.definition import DEFINITIONS
from tracemark.ir.module import tensor_spec
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import dtype_name
from tracemark.passes.manager import PassManager
from tracemark.passes.partitioning.cutter import schedule
from tracemark.passes.partitioning.names import suggestion
from tracemark.passes.partitioning.tags import ALWAYS_COPIED, Flow, Strategy, Tag, Tags, sizes_read, values_read
from tracemark.passes.partitioning.weights import StoredWeights
from tracemark.passes.pipeline import lowering_passes
from tracemark.passes.target import Target
from tracemark.signatures.signature import TensorSpec

_NOTE = "fallback"


@dataclass(frozen=True, slots=True)
class OpSummary:
    """One op of the converted graph, as a function given for `ByCapability`'s `unsupported` sees it."""

    kind: str
    """The op's name in Tracemark's IR, such as `"conv"`."""
    inputs: tuple[TensorSpec, ...]
    """The dtype and shape of each operand. These tensors have no names."""
    outputs: tuple[TensorSpec, ...]
    """The dtype and shape of each result."""
    attributes: Mapping[str, Any]
    """The op's settings by name, such as a convolution's `groups`. A dtype or a dynamic size is a string."""
    origins: tuple[Origin, ...]
    """The torch operators and source lines that the op came from."""

    def __getitem__(self, attribute: str) -> Any:
        """Return one of the `attributes`, as in `op["groups"]`."""
        return self.attributes[attribute]


@dataclass(frozen=True)
class ByCapability:
    """A strategy that moves the ops that a target cannot run, even in terms of simpler ops, to fallback parts."""

    target: str = "standard"
    """The name of the target, such as `"standard"`, `"onnxruntime"` or `"tensorrt"`."""
    _: KW_ONLY
    unsupported: Collection[str] | Callable[[OpSummary], object] = ()
    """More ops to rule out: a list of IR ops (`"nonzero"`) and torch operators (`"aten.cumsum"`), or a function.

    The function takes an `OpSummary`, and returns true or a reason for an op that must fall back.
    """
    min_ops: int = 1
    """The fewest ops that are worth a part between fallbacks. A shorter run of ops falls back too."""

    def __post_init__(self) -> None:
        if not isinstance(self.target, str):
            raise UsageError(f"target takes a name, not {self.target!r}; give ops or a function as unsupported")
        if not isinstance(self.min_ops, int) or self.min_ops < 1:
            raise UsageError(f"min_ops must be a positive int, not {self.min_ops!r}")
        if callable(self.unsupported):
            return
        if isinstance(self.unsupported, str) or not isinstance(self.unsupported, Collection):
            raise UsageError(f"unsupported takes a list of ops or a function, not {self.unsupported!r}")
        for kind in map(str, self.unsupported):
            if "." not in kind and kind not in DEFINITIONS:
                advice = suggestion(kind.lower(), DEFINITIONS) or "; a torch operator is written as in 'aten.cumsum'"
                raise UsageError(f"there is no IR op named {kind!r}{advice}")


@dataclass(frozen=True)
class Fallback(Strategy):
    """The strategy behind `ByCapability`, with the target itself in place of its name."""

    target: Target
    objection: Callable[[Op], str | None] | None = None
    """A function that says why an op is ruled out whatever the target says, asked before and after decomposition."""
    min_ops: int = 1

    def _tag(self, module: Module, rewriter: Rewriter) -> Tags:
        weights = StoredWeights(module)
        tags: Tags = {}
        for entry in module.entry_points.values():
            if not fallback_reasons(entry) and (
                self.objection or self._lower(replace(entry, graph=entry.graph.clone()))
            ):
                ops = [op for op in entry.graph if not weights.is_folded(op) and self._falls_back(op, rewriter)]
                ops += self._stranded(entry.graph, ops, rewriter)
                tags |= dict.fromkeys(ops, Tag(f"{entry.name}_fallback"))
        return tags

    def _falls_back(self, op: Op, rewriter: Rewriter) -> bool:
        """Return whether the op falls back, and note the reason on the innermost ops at fault."""
        if [inner for region in op.regions for inner in region if self._falls_back(inner, rewriter)]:
            return True
        reason = None if op.kind in ALWAYS_COPIED else next(self._objections(op), None)
        if reason:
            note_fallback(rewriter, op, reason)
        return bool(reason)

    def _objections(self, op: Op) -> Iterator[str]:
        yield from self._ruled_out(op)
        alone = _graph_of_one_op(op)
        yield from self._lower(alone)
        for lowered in alone.graph.walk():
            yield from (f"it needs {lowered.kind}: {reason}" for reason in self._ruled_out(lowered))

    def _lower(self, entry: EntryPoint) -> list[str]:
        """Lower the entry point in place, and return the target's reasons for refusing it."""
        try:
            PassManager().run(Module({entry.name: entry}), lowering_passes(self.target))
        except ConversionError as error:
            return [refusal.reason for refusal in error.refusals]
        return []

    def _ruled_out(self, op: Op) -> list[str]:
        reason = self.objection(op) if self.objection and op.kind not in ALWAYS_COPIED else None
        return [reason] if reason else []

    def _stranded(self, graph: Graph, fallen: list[Op], rewriter: Rewriter) -> list[Op]:
        """Return the ops that the target could run, but that are too few for a part, or only serve checks."""
        flow = Flow(graph)
        runs = [ops for tag, ops in schedule(flow, dict.fromkeys(fallen, Tag(_NOTE))) if fallen and not tag.name]
        few = [op for ops in runs if len(ops) < self.min_ops for op in ops]
        for op in few:
            note_fallback(rewriter, op, f"its part would have had fewer than {self.min_ops} ops")
        return [*few, *(op for ops in filter(flow.computing().isdisjoint, runs) for op in ops)]


def as_fallback(asked: ByCapability, target: Target) -> Fallback:
    """Return the strategy for a `ByCapability`. The caller looks up its target, as back ends lie above the passes."""
    if callable(asked.unsupported):
        return Fallback(target, partial(_verdict, asked.unsupported), asked.min_ops)
    listed = sorted(map(str, asked.unsupported))
    return Fallback(target, partial(_first_listed, listed) if listed else None, asked.min_ops)


def note_fallback(rewriter: Rewriter, op: Op, reason: str) -> None:
    """Mark the op, and so its part, as one for the fallback runtime."""
    rewriter.note(op, **{_NOTE: reason})


def fallback_reasons(part: EntryPoint) -> list[Refusal]:
    """Return why the part is a fallback, op by op. For any other part, the list is empty."""
    notes = ((op, dict(op.notes).get(_NOTE)) for op in part.graph.walk())
    return [Refusal(op.origins[-1], reason) for op, reason in notes if reason]


def _graph_of_one_op(op: Op) -> EntryPoint:
    """Build a graph of that one op, which takes all its sizes as inputs."""
    graph, read = Graph(), values_read(op)
    b = Builder(graph, op.origins)

    def argument(like: Value | None = None) -> Value:
        return graph.add_argument(like.type if like else INDEX_SCALAR, f"input_{len(graph.arguments)}")

    for size in sorted(sizes_read(op).union(*(symbols_in(value.type) for value in read)), key=str):
        b.bind_size(argument(), binds=(size.dim,))
    twin = op.clone({value: b.constant(value.constant) if value.constant else argument(value) for value in read})
    graph.insert(twin)
    graph.set_results(twin.results)
    return EntryPoint("alone", graph, [Output(f"output_{n}", op.origins[-1]) for n in range(len(twin.results))])


def _first_listed(listed: list[str], op: Op) -> str | None:
    names = [op.kind, *(origin.torch_op for origin in op.origins)]
    found = (one for one in listed if any(f"{name}.".startswith(f"{one}.") for name in names))
    return next((f"{one} was ruled out" for one in found), None)


def _verdict(is_unsupported: Callable[[OpSummary], object], op: Op) -> str | None:
    inputs, outputs = (tuple(tensor_spec("", one.type) for one in side) for side in (op.operands, op.results))
    attributes = {name: _public_attribute(value) for name, value in op.attributes.items()}
    if verdict := is_unsupported(OpSummary(op.kind, inputs, outputs, attributes, op.origins)):
        return verdict if isinstance(verdict, str) else f"{op.kind} was ruled out"
    return None


def _public_attribute(attribute: object) -> object:
    match attribute:
        case tuple():
            return tuple(map(_public_attribute, attribute))
        case torch.dtype():
            return dtype_name(attribute)
        case SymDim() | TensorType():
            return str(attribute)
    return attribute
