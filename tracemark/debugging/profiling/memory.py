"""Holds the part of a profile that is about memory, and gives it as text.

An *activation* is a tensor that a kernel makes. It is *live* from then until the last kernel that reads it has ended,
or until its graph ends if it is an output or nothing reads it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracemark.debugging.text import byte_size, counted, place_text, ranked_table, source_labels


@dataclass(frozen=True, slots=True)
class LiveTensor:
    """An activation that is live at the peak. A view is not listed, since it shares another's memory."""

    part: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    op_id: int | None
    """The op that last wrote it, or None if its kernel could not be traced."""
    file_name: str
    line: int
    module: str


@dataclass(frozen=True, slots=True)
class LineMemory:
    """The share of the peak that is in the tensors of one source line."""

    file_name: str
    line: int
    nbytes: int
    tensor_count: int
    text: str

    @property
    def place(self) -> str:
        return place_text(self.file_name, self.line)


@dataclass(frozen=True, slots=True)
class ModuleMemory:
    """The memory of a module with its submodules. `activation_bytes` is its share of the peak."""

    path: str
    weight_bytes: int
    state_bytes: int
    activation_bytes: int

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.activation_bytes


@dataclass(frozen=True, slots=True)
class Moment:
    """The bytes of the activations that are live while a kernel runs. For a loop or a branch, it is the most."""

    part: str
    kernel: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class Memory:
    """The memory of one call, in bytes. Tables start with the largest."""

    peak: Moment
    """The `kernel` during which the most activations are live, and their `nbytes`."""
    weight_bytes: int
    """The weights of the parts that ran, as they are stored. Shared ones count once."""
    state_bytes: int
    """The state as the call finds it, with the spare room of caches that grow in place."""
    input_bytes: int
    """The inputs that are not state."""
    tensors: tuple[LiveTensor, ...]
    """The activations that make up the peak, each with its `shape`, `nbytes`, `file_name` and `line`."""
    lines: tuple[LineMemory, ...]
    """The `nbytes` of those activations by source line."""
    modules: tuple[ModuleMemory, ...]
    """The `weight_bytes`, `state_bytes` and `activation_bytes` of each module, with its submodules."""
    timeline: tuple[Moment, ...]
    """The live `nbytes` during each kernel, in the order in which they ran."""


def byte_counts(memory: Memory) -> Iterator[int]:
    yield from (memory.peak.nbytes, memory.weight_bytes, memory.state_bytes, memory.input_bytes)
    yield from (one.nbytes for table in (memory.tensors, memory.lines, memory.timeline) for one in table)
    yield from (count for one in memory.modules for count in (one.weight_bytes, one.state_bytes, one.activation_bytes))


def describe_memory(memory: Memory, top: int) -> Iterator[str]:
    others = {"weights": memory.weight_bytes, "state": memory.state_bytes, "inputs": memory.input_bytes}
    beside = ", ".join(f"{name} {byte_size(count)}" for name, count in others.items() if count)
    peak = f"{byte_size(memory.peak.nbytes)} of live activations at the peak, in {memory.peak.kernel}"
    yield from ("", f"{peak}; {beside}" if beside else peak)
    lines = [
        (
            byte_size(one.nbytes),
            f"{one.nbytes / (memory.peak.nbytes or 1):.1%}",
            counted(one.tensor_count, "tensor"),
            label,
        )
        for one, label in zip(memory.lines, source_labels(memory.lines, top), strict=True)
    ]
    yield from ranked_table(("at peak", "share", "", "source line"), lines, top)
    heading = "weights", "state", "at peak", "module, with its submodules"
    yield from ranked_table(heading, _module_rows(memory.modules), top)


def _module_rows(modules: Sequence[ModuleMemory]) -> list[tuple[str, ...]]:
    """Return a row for each module, except those that only wrap one other."""
    wrappers = {(one.path.rpartition(".")[0], one.nbytes) for one in modules if one.path}
    return [
        (*map(byte_size, (one.weight_bytes, one.state_bytes, one.activation_bytes)), one.path or "(root)")
        for one in modules
        if (one.path, one.nbytes) not in wrappers
    ]
