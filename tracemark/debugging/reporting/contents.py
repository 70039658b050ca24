"""Turns an artifact into the tables that page/model.js reads. Rows refer to each other by index."""

from collections.abc import Sequence
from typing import Any

from tracemark.debugging.attribution import Cost, cost, main_origin, main_origins, plain_kind
from tracemark.debugging.dataflow import Node, Operand, Result, part_dataflow
from tracemark.debugging.inspecting.engines import as_accepted, read_engines
from tracemark.debugging.inspecting.inventory import interface_lines
from tracemark.debugging.sources import Sources, SourceText, lines_of_functions
from tracemark.debugging.text import operation_notes
from tracemark.debuginfo.locations import Origin, SourceLocation
from tracemark.debuginfo.records import OperationRecord, frames_in
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.signatures.signature import TensorSpec

Row = dict[str, Any]


class Contents:
    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        records = artifact.records()
        self.operations = {(part, op.op_id): op for part, record in records.items() for op in record.operations}
        self.op_indexes = {key: index for index, key in enumerate(self.operations)}
        self._frames_by_file: dict[str, list[SourceLocation]] = {}
        for frame in frames_in(records.values()):
            self._frames_by_file.setdefault(frame.file_name, []).append(frame)
        self.file_indexes = {name: index for index, name in enumerate(sorted(self._frames_by_file))}
        self.module_indexes: dict[str, int] = {}
        self.notes: list[str] = []
        self.part_indexes = {name: index for index, name in enumerate(records)}
        self._modules: list[Row] = []
        self._frames: dict[tuple[SourceLocation, int | None], int] = {}
        self.origin_indexes: dict[Origin, int] = {}
        self._module("")
        for op in self.operations.values():
            for origin in op.origins:
                self.origin_indexes.setdefault(origin, len(self.origin_indexes))
                self._module(origin.module_path)

    def tables(self, sources: Sources, whole_files: bool) -> Row:
        nodes = {(part, node.record.op_id): node for part in self.part_indexes for node in self._nodes(part)}
        origins = list(map(self._origin_row, self.origin_indexes))
        engines = read_engines(self.artifact)
        entry_points = [
            {
                "name": route.signature.name,
                "parts": [self.part_indexes[step.part] for step in route.steps if step.part in self.part_indexes],
                "interface": list(interface_lines(as_accepted(self.artifact, route, engines))),
            }
            for route in self.artifact.routes
        ]
        return {
            "entryPoints": entry_points,
            "parts": list(self.part_indexes),
            "files": [self._file_row(name, sources[name], whole_files) for name in self.file_indexes],
            "frames": [self._frame_row(*key) for key in self._frames],
            "modules": self._modules,
            "origins": origins,
            "ops": [self._op_row(key[0], op, nodes.get(key)) for key, op in self.operations.items()],
        }

    def _nodes(self, part: str) -> Sequence[Node]:
        try:
            return part_dataflow(self.artifact, part).nodes
        except ArtifactError as error:
            self.notes.append(f"the ops of {part} are shown without operands and types: {error}")
            return ()

    def _module(self, path: str) -> int:
        if path not in self.module_indexes:
            parent = self._module(path.rpartition(".")[0]) if path else None
            self.module_indexes[path] = len(self._modules)
            self._modules.append({"path": path, "parent": parent})
        return self.module_indexes[path]

    def _file_row(self, name: str, text: SourceText, is_whole: bool) -> Row:
        lines = text.lines if is_whole else lines_of_functions(text, self._frames_by_file[name])
        standing = {"availability": text.availability, "hasChanged": text.has_changed, "caveat": text.caveat}
        return {"name": name, **standing, "lines": list(lines.items())}

    def _origin_row(self, origin: Origin) -> Row:
        frame = None
        for location in reversed(origin.call_stack):
            frame = self._frames.setdefault((location, frame), len(self._frames))
        return {
            "torchOp": origin.torch_op,
            "fxNode": origin.fx_node,
            "module": self.module_indexes[origin.module_path],
            "className": origin.module_class.rpartition(".")[2],
            "position": origin.position,
            "innermost": frame,
            "depth": origin.call_stack.index(origin.source_location) if origin.source_location else None,
        }

    def _frame_row(self, at: SourceLocation, caller: int | None) -> Row:
        span = {"line": at.line, "column": at.column, "endLine": at.end_line, "endColumn": at.end_column}
        return {"file": self.file_indexes[at.file_name], "function": at.function, **span, "caller": caller}

    def _op_row(self, part: str, op: OperationRecord, node: Node | None) -> Row:
        first, main = main_origin(op), main_origins(op)
        origins = sorted(op.origins, key=lambda one: (one is not first, one not in main))
        types = {spec.name: _type(spec) for spec in node.results if spec} if node else {}
        return {
            "part": self.part_indexes[part],
            "id": op.op_id,
            "name": op.name,
            "kind": op.kind,
            "origins": [self.origin_indexes[one] for one in origins],
            # An attention kernel does the work of all its origins, and its helpers do that of none.
            "mainOrigins": len(origins if _is_attention(op) else main),
            "cost": Cost.PRODUCT + 1 if _is_attention(op) else cost(op.kind),
            "operands": [self._operand(one) for one in node.operands if one != ""] if node else [],
            "outputs": op.outputs,
            "types": [types.get(name, "") for name in op.outputs],
            "precision": str(op.metadata("precision") or ""),
            "attributes": list(node.attributes.items()) if node else [],
            "notes": [note for note in operation_notes(op).items() if note[0] != "partition"],
        }

    def _operand(self, operand: Operand) -> int | Row:
        """Return the index of the op that makes the operand, or else a row that describes it."""
        if isinstance(operand, Result):
            node = operand.node
            return self.op_indexes.get((node.part, node.record.op_id), {"name": node.record.name})
        if isinstance(operand, str):
            return {"name": operand, "isInput": True}
        return (
            {"name": literal} if (literal := operand.literal) else {"name": operand.name, "type": _type(operand.spec)}
        )


def _type(spec: TensorSpec) -> str:
    return str(spec).removeprefix(f"{spec.name}: ")


def _is_attention(op: OperationRecord) -> bool:
    return plain_kind(op.kind).endswith("attention")
