"""Opens a file that `torch.onnx.export` wrote, with records made from the stack traces on its nodes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

from tracemark.debuginfo.locations import Origin, Position, SourceLocation, derived_from
from tracemark.debuginfo.records import DebugInfoRecord, OperationRecord, metadata_entries
from tracemark.debuginfo.source_files import SourceFile
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, StoredPart
from tracemark.formats.debug_table import DebugTable
from tracemark.formats.onnx.file import ForeignOnnx, stored_graph
from tracemark.formats.onnx.graph import Node, OnnxGraph, ValueInfo
from tracemark.formats.onnx.schema import DTYPES
from tracemark.signatures.signature import Route, Signature, SizeRange, TensorSpec
from tracemark.support.files import PathLike, map_file, path_text

_ENTRY_POINT = "main"
_TRACE, _FX_NODE = "pkg.torch.onnx.stack_trace", "pkg.torch.onnx.fx_node"
_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_REWRITE_RULES = "pkg.onnxscript.rewriter.rule_name"
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"

_FRAME = re.compile(r'^ *File "(.+)", line (\d{1,9}), in (.+)(?:\n {4}(.*))?', re.MULTILINE)
_TORCHSCRIPT_FRAME = re.compile(r"^(.+)\((\d{1,9})\): (\S+)()$", re.MULTILINE)
_FX_NAME = re.compile(r"%(\w+)")
_LISTED = re.compile(r"'([^']*)'")
_LIBRARY_ROOT = re.compile(r"^.*/(?:site|dist)-packages/|^.*/(?=torch/(?:nn|fx|jit|onnx|export)/)")


def open_foreign_onnx(path: PathLike) -> Artifact:
    """Open the file as an artifact with one entry point. Raise ForeignOnnx if no node has a stack trace."""
    name = path_text(path)
    try:
        graph = OnnxGraph(map_file(path))
    except ValueError as error:
        raise ArtifactError(f"{name} is not a whole ONNX model: {error}") from error
    traces = _TraceReader()
    origins = _all_origins(graph, {node: traces.origin(node) for node in graph.nodes})
    if not any(origin.call_stack for origin in origins.values()):
        raise ForeignOnnx(
            f"{name} has no Tracemark debug records and no stack traces, so its nodes cannot be traced to source; "
            "convert the model with Tracemark, or export it with torch.onnx.export(dynamo=True)"
        )
    operations = tuple(_operation(op_id, node, origins[node]) for op_id, node in enumerate(graph.nodes))
    sources = {file_name: SourceFile("", lines) for file_name, lines in traces.quotes.items()}
    table = DebugTable((DebugInfoRecord(_ENTRY_POINT, operations),), sources)
    signature = _signature(graph)
    parts = {_ENTRY_POINT: StoredPart(signature, partial(stored_graph, name))}
    return Artifact(name, "onnx", (Route.whole(signature),), parts, (), table)


def _operation(op_id: int, node: Node, origin: Origin) -> OperationRecord:
    rules = [rule.strip() for rule in node.metadata.get(_REWRITE_RULES, "").split(",") if rule]
    return OperationRecord(op_id, node.name, node.kind, node.outputs, (origin,), metadata_entries({"passes": rules}))


class _TraceReader:
    def __init__(self) -> None:
        self.quotes: dict[str, dict[int, str]] = {}
        self._stack = cache(self._read_stack)

    def origin(self, node: Node) -> Origin:
        # Both lists run from the root module inwards, and end with the op itself.
        *paths, _ = _LISTED.findall(node.metadata.get(_SCOPES, "")) or [""]
        *classes, torch_op = _LISTED.findall(node.metadata.get(_CLASSES, "")) or [node.kind]
        path, owner = (names[-1] if names and names[-1] != _NO_MODULE else "" for names in (paths, classes))
        fx_name = _FX_NAME.match(node.metadata.get(_FX_NODE, ""))
        stack = self._stack(node.metadata.get(_TRACE) or node.doc)
        return Origin(torch_op, fx_name[1] if fx_name else node.name, path, owner, stack, Position.LINE)

    def _read_stack(self, trace: str) -> tuple[SourceLocation, ...]:
        frames = []
        for path, line, function, text in _FRAME.findall(trace)[::-1] or _TORCHSCRIPT_FRAME.findall(trace):
            name = _LIBRARY_ROOT.sub("", path.replace("\\", "/"), count=1)
            # Of torch's own frames, only those of its layers say anything about the model.
            if not name.startswith(("torch/", "<eval_with_key>")) or (function == "forward" and "/nn/" in name):
                frames.append(SourceLocation(name, int(line), function=function))
                self.quotes.setdefault(name, {}).update({int(line): text.strip()} if text.strip() else {})
        return tuple(frames)


def _all_origins(graph: OnnxGraph, own: dict[Node, Origin]) -> dict[Node, Origin]:
    """Give a node with no trace, such as shape arithmetic, the origin of one that reads it, or else feeds it."""
    origins = dict(own)

    def derive(nodes: Iterable[Node], neighbours: Callable[[Node], list[Node]]) -> None:
        for node in (node for node in nodes if not origins[node].call_stack):
            if traced := next((origins[one] for one in neighbours(node) if origins[one].call_stack), None):
                origins[node] = replace(derived_from(traced), torch_op=own[node].torch_op, fx_node=own[node].fx_node)

    derive(reversed(graph.nodes), lambda node: graph.readers(*node.outputs))
    derive(graph.nodes, lambda node: graph.writers(*node.inputs))
    derive(reversed(graph.nodes), lambda node: graph.readers(*node.outputs))
    return origins


def _signature(graph: OnnxGraph) -> Signature:
    """Build a signature in which each dynamic axis is a free size. The file has no ranges or expressions of ours."""
    inputs, outputs = (tuple(map(_spec, side)) for side in (graph.inputs, graph.outputs))
    names = dict.fromkeys(size for spec in inputs for size in spec.shape if isinstance(size, str))
    return Signature(_ENTRY_POINT, inputs, outputs, tuple(SizeRange(name, None, None, None) for name in names), ())


def _spec(value: ValueInfo) -> TensorSpec:
    shape = tuple(f"{value.name}_{axis}" if size == "" else size for axis, size in enumerate(value.shape))
    return TensorSpec(value.name, DTYPES.get(value.element_type, "object"), shape)
