"""Defines `Artifact`, the form in which the runtime and the debugger see a saved model of any kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.debug_table import DebugTable, decode_debug_table, table_bytes
from tracemark.signatures.signature import Route, Signature, TensorSpec

HALF_PRECISIONS = "tracemark.half_precisions"
"""The key in a graph's `metadata_props` for "fp16", "bf16" or both, when ops are meant to be computed in them."""

TARGET = "tracemark.target"
"""The key in a graph's `metadata_props` for the name of the target that it was written for."""

IN_PLACE_CACHES = "tracemark.in_place_caches"
"""The key in a graph's `metadata_props` for the positions of the inputs that grow in place along `CACHE_AXIS`."""
CACHE_AXIS = 2
CACHE_WINDOWS = "tracemark.cache_windows"
"""A key that is there too if some of those are sliding windows. It has the width of each, which is 0 for the others."""

KEPT_POSITIONS = "tracemark.kept_positions"
"""The key in a graph's `metadata_props` for which of its optional inputs says how many positions give logits."""
STEADY_LOGITS = "tracemark.steady_logits"
"""A key that is there too if the number of tokens in a call changes the logits only by the rounding of float32."""


@dataclass(frozen=True, slots=True)
class StoredGraph:
    """An ONNX model whose weights are all external, and the mapped bytes of each location that they name."""

    model: bytes
    data: Mapping[str, memoryview]
    is_aligned: bool = True
    """Whether kernels can read the weights where they lie."""
    source: str = field(default="the graph", kw_only=True)
    """The graph's file, for messages."""

    @property
    def has_caches_in_place(self) -> bool:
        return IN_PLACE_CACHES.encode() in self.model


@dataclass(frozen=True, slots=True)
class EngineProfile:
    """The min, opt and max of each input's shape or value."""

    shapes: Mapping[str, tuple[tuple[int, ...], ...]]
    values: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class StoredEngine:
    """A TensorRT engine, which is stored as a plan."""

    plan: Callable[[], memoryview]
    settings: Mapping[str, Any]
    """The settings that it was built with, as in a manifest. Empty for a plan that has left its folder."""


@dataclass(frozen=True, slots=True)
class StoredPart:
    signature: Signature
    graph: Callable[[], StoredGraph]
    """Reads the part's graph. For an engine, it raises an ArtifactError that says so."""
    engine: StoredEngine | None = None

    @staticmethod
    def of_engine(path: str, signature: Signature, engine: StoredEngine) -> "StoredPart":
        def graph() -> StoredGraph:
            raise ArtifactError(f"{path} holds {signature.name} as a TensorRT engine, which keeps no graph to read")

        return StoredPart(signature, graph, engine)


@dataclass(frozen=True, slots=True)
class State:
    spec: TensorSpec
    initial: Callable[[], memoryview]


@dataclass(frozen=True, slots=True)
class PackedFile:
    """A file inside an asset. Its path starts with the name of its role's file or folder."""

    role: str
    path: str
    read: Callable[[], bytes | memoryview]


@dataclass(frozen=True)
class Artifact:
    """A saved model's routes, parts, initial states and debug table. Graphs and weights are read only on demand."""

    path: str
    format: str
    routes: tuple[Route, ...]
    parts: Mapping[str, StoredPart]
    states: tuple[State, ...]
    stored_table: bytes | DebugTable
    """The debug table in the form that its reader had. Use `table` or `debug_table`, which convert on demand."""
    user_files: Mapping[str, Path] = field(default_factory=dict, kw_only=True)
    """The files and folders that a bundle was given, by role."""
    packed_files: tuple[PackedFile, ...] = field(default=(), kw_only=True)
    """The same for an asset, which holds them itself."""
    onnx_fallback: "Callable[[], Artifact] | None" = field(default=None, kw_only=True)
    """The same artifact with a graph in place of each engine, if it was saved with those."""
    oldest_onnxruntime: str = field(default="", kw_only=True)
    """The oldest release of ONNX Runtime that runs the graphs, such as "1.24". Empty if the file does not say."""
    provider: str = field(default="", kw_only=True)
    """The execution provider that the graphs were compiled for, as ONNX Runtime spells it. Empty for the CPU."""

    @property
    def debug_table(self) -> bytes:
        return table_bytes(self.stored_table)

    @cached_property
    def table(self) -> DebugTable:
        try:
            table = decode_debug_table(self.stored_table) if isinstance(self.stored_table, bytes) else self.stored_table
        except ArtifactError as error:
            raise ArtifactError(f"{self.path}: {error}") from error
        if table.records and sorted(record.identifier for record in table.records) != sorted(self.parts):
            raise ArtifactError(f"{self.path} is damaged: its debug records are not those of its parts")
        return table

    def records(self) -> dict[str, DebugInfoRecord]:
        """Return the debug records by part, or raise an ArtifactError if there are none."""
        if not self.table.records:
            raise ArtifactError(
                f"{self.path} is stripped; give the symbol file that was made with it"
                if self.table.build_id
                else f"{self.path} was saved without debug records"
            )
        return {record.identifier: record for record in self.table.records}

    def route(self, name: str | None = None) -> Route:
        """Return the route of the named entry point. Without a name, take the only entry point, or "main"."""
        routes = {route.signature.name: route for route in self.routes}
        wanted = name if name is not None else next(iter(routes)) if len(routes) == 1 else "main"
        if wanted not in routes:
            problem = (
                "choose an entry point (--entrypoint)" if name is None else f"there is no entry point named {name!r}"
            )
            raise UsageError(f"{problem}; the model has {', '.join(routes)}")
        return routes[wanted]
