"""Describes the parts of a module without saving any."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tracemark.debuginfo.locations import Refusal
from tracemark.ir import Module
from tracemark.passes.partitioning.by_capability import fallback_reasons
from tracemark.passes.partitioning.weights import StoredWeights, total_bytes
from tracemark.signatures.signature import TensorSpec
from tracemark.support.terminal import escaped


@dataclass(frozen=True, slots=True)
class PartSummary:
    """A description of one part in a `PartitionReport`."""

    name: str
    """The part's name, which `save_onnx` takes as `entrypoint_name`."""
    inputs: tuple[TensorSpec, ...]
    """The name, dtype and shape of each tensor that the part takes."""
    outputs: tuple[TensorSpec, ...]
    """The name, dtype and shape of each tensor that the part returns."""
    op_count: int
    """The number of ops in the part, constants aside."""
    weight_bytes: int
    """The size of the part's weights, as they will be stored."""
    fallbacks: tuple[Refusal, ...]
    """For a fallback part, the source and the reason of each op that caused it. Otherwise empty."""


@dataclass(frozen=True, slots=True)
class PartitionReport:
    """The parts of a program, as `Program.partition_report` returns them. Print it to see what a save would write."""

    entry_points: Mapping[str, tuple[str, ...]]
    """The names of the parts that each entry point runs, in order."""
    parts: Mapping[str, PartSummary]
    """The summary of each part, by name."""
    weight_bytes: int
    """The size of all parts' weights, with equal weights counted once."""

    def __str__(self) -> str:
        lines = [f"{name}: {' -> '.join(parts)}" for name, parts in self.entry_points.items()]
        lines += [line for part in self.parts.values() for line in _part_lines(part)]
        lines += ["", f"{_counted(len(self.parts), 'part')}, {self.weight_bytes:,} bytes of weights"]
        return "\n".join(map(escaped, lines))


def partition_report(module: Module) -> PartitionReport:
    weights, parts = StoredWeights(module), {}
    for name, part in module.entry_points.items():
        signature = part.signature()
        count = sum(op.kind != "constant" for op in part.graph.walk())
        held = total_bytes(weights.read_by(part.graph))
        parts[name] = PartSummary(name, signature.inputs, signature.outputs, count, held, tuple(fallback_reasons(part)))
    routes = {name: tuple(step.part for step in route.steps) for name, route in module.all_routes().items()}
    return PartitionReport(routes, parts, total_bytes(weights.read_by(op for graph in module.graphs() for op in graph)))


def _part_lines(part: PartSummary) -> Iterator[str]:
    yield ""
    yield f"{part.name}: {_counted(part.op_count, 'op')}, {part.weight_bytes:,} bytes of weights"
    yield from (f"  in   {spec}" for spec in part.inputs)
    yield from (f"  out  {spec}" for spec in part.outputs)
    causes = Counter(
        (one.origin.source_location or f"FX node {one.origin.fx_node}", one.origin.torch_op, one.reason)
        for one in part.fallbacks
    )
    for (place, torch_op, reason), count in causes.items():
        yield f"  fell back at {place} ({torch_op}{f', {count} ops' if count > 1 else ''}): {reason}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
