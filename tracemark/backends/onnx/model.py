"""Turns one lowered entry point into an ONNX model and its debug record."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import count

import onnx
import torch
from onnx import helper

from tracemark.backends.build import Part, Weight
from tracemark.backends.onnx import emitters as emitters
from tracemark.backends.onnx.emitters.foreign import unchanged_since
from tracemark.backends.onnx.nodes import Namespace, Node, NodeGraph, NodeWriter, has_onnx_dtype, onnx_dtype
from tracemark.backends.onnx.versions import lowest_ir_version, lowest_opset
from tracemark.debuginfo.records import DebugInfoRecord, Metadata, OperationRecord, metadata_entries, metadata_value
from tracemark.debuginfo.source_files import SourceFile
from tracemark.errors import ConversionError
from tracemark.formats.artifact import CACHE_AXIS, CACHE_WINDOWS, IN_PLACE_CACHES, KEPT_POSITIONS, STEADY_LOGITS
from tracemark.ir import EntryPoint, TensorType, Value
from tracemark.ir.constants import Constant
from tracemark.ir.refusals import refusal_error
from tracemark.passes.target import Target
from tracemark.version import VERSION

_CARRYING_CODES = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool"),
    *("Identity", "Expand", "Add", "Sub", "Mul", "Div"),  # ONNX Runtime may drop these
)


def emit_part(
    entry: EntryPoint, target: Target, sources: Mapping[str, SourceFile], numbers: "count[int] | None" = None
) -> tuple[Part, Callable[[], DebugInfoRecord]]:
    """Emit an entry point as an ONNX graph. Return that part, and a function that makes its debug record.

    Its nodes take the next `numbers`, which by default start from 0.
    """
    input_names = [argument.name for argument in entry.graph.arguments]
    namespace = Namespace([*input_names, *(output.name for output in entry.outputs)])
    namespace.node_numbers = numbers or namespace.node_numbers
    writer = NodeWriter(namespace, target.opset, target.quirks)
    inputs = [writer.add_input(one.type, one.name) for one in entry.graph.arguments]
    caches = _declare_caches(writer, entry)
    results = writer.write(entry.graph, inputs)
    if namespace.refusals:
        raise refusal_error(namespace.refusals, sources)
    if odd := [one for one in (*entry.graph.arguments, *entry.graph.results) if not has_onnx_dtype(one.dtype)]:
        raise ConversionError(f"ONNX has no type for an input or output of {odd[0].type}")
    renames = _name_outputs(writer, entry, results)
    _keep_codes_from_branches(writer.graph, namespace)

    nodes = list(_walk(writer.graph))
    read = {name for node in nodes for name in node.inputs}.union(name for name, _ in writer.graph.inputs)
    constants = {name: constant for constant, name in namespace.initializers.items() if name in read}
    dtypes = _known_dtypes(writer.graph, nodes, constants)
    proto = onnx.ModelProto(producer_name="tracemark", producer_version=VERSION)
    proto.ir_version = lowest_ir_version(dtypes.values())
    proto.opset_import.add(domain="", version=_opset(entry, target, nodes, dtypes))
    for domain in sorted({node.domain for node in nodes} - {""}):
        proto.opset_import.add(domain=domain, version=namespace.domain_versions.get(domain, 1))
    _Serializer(renames).fill(proto.graph, entry.name, writer.graph)

    if caches:
        proto.metadata_props.add(key=IN_PLACE_CACHES, value=" ".join(map(str, caches)))
    if any(caches.values()):
        proto.metadata_props.add(key=CACHE_WINDOWS, value=" ".join(map(str, caches.values())))
    for op in (op for op in entry.graph if op.kind == "kept_positions"):
        optional = [name for name, _ in writer.graph.inputs[len(inputs) :]]
        proto.metadata_props.add(key=KEPT_POSITIONS, value=str(optional.index(writer.name_of(op.result))))
        if op["steady"]:
            proto.metadata_props.add(key=STEADY_LOGITS, value="true")

    weights = {}
    for name, constant in constants.items():
        if constant.is_small:
            proto.graph.initializer.append(_weight(constant).header(name))
            proto.graph.initializer[-1].raw_data = bytes(constant.data())
        else:
            weights[name] = _weight(constant)
    record = partial(_debug_record, entry.name, nodes, renames, namespace.tensors)
    return Part(entry.signature(), proto, weights), record


def _known_dtypes(main: NodeGraph, nodes: list[Node], constants: Mapping[str, Constant]) -> dict[str, int]:
    """Return the ONNX dtype of each input, constant and result of an op."""
    graphs = [main, *(one for node in nodes for one in node.attributes.values() if isinstance(one, NodeGraph))]
    types = {name: constant.type for name, constant in constants.items()}
    for graph in graphs:
        types.update((*graph.inputs, *graph.outputs, *graph.types.items()))
    return {name: onnx_dtype(type.dtype) for name, type in types.items()}


def _opset(entry: EntryPoint, target: Target, nodes: list[Node], dtypes: Mapping[str, int]) -> int:
    if not target.lowers_opset:
        return target.opset
    foreign = (unchanged_since(op, target.opset) for op in entry.graph.walk() if op.kind == "onnx_node")
    return max((lowest_opset(nodes, dtypes, target.opset), *foreign))


def _declare_caches(writer: NodeWriter, entry: EntryPoint) -> dict[int, int]:
    """Let the graph take its key-value caches in buffers, and return the window of each by its position as an input.

    An optional input gives each buffer's length less that of its cache. If there are windows, a second gives the
    positions that each buffer lacks at its start. Both are zero by default, so the graph also runs on plain tensors,
    and then returns longer copies.
    """
    attentions = (op for op in entry.graph if op.kind == "cached_attention")
    windows = {past: op.attributes.get("window", 0) for op in attentions for past in op.operands[3:5]}
    pasts = {position: argument for position, argument in enumerate(entry.graph.arguments) if argument in windows}
    counts = TensorType(torch.int64, (len(pasts),))
    spare = writer.add_optional_input(counts, 0, "no spare room") if pasts else ""
    dropped = writer.add_optional_input(counts, 0, "nothing dropped") if any(windows.values()) else ""
    first_alike: dict[object, int] = {}
    for index, past in enumerate(pasts.values()):
        writer.sizes.leave_out(past.name, CACHE_AXIS, spare, index)
        if window := windows[past]:
            first = first_alike.setdefault((window, past.shape[CACHE_AXIS]), index)
            writer.namespace.dropped_positions[past] = dropped, first
    return {position: windows[past] for position, past in pasts.items()}


def _weight(constant: Constant) -> Weight:
    shape = tuple(size for size in constant.type.shape if isinstance(size, int))
    return Weight(constant, onnx_dtype(constant.type.dtype), shape, constant.nbytes, constant.data)


def _name_outputs(writer: NodeWriter, entry: EntryPoint, results: list[str]) -> dict[str, str]:
    """Rename each result after its output. An input, a weight or a repeated result needs a node to carry the name."""
    made = {name for node in writer.graph.nodes for name in node.outputs}
    renames: dict[str, str] = {}
    for output, value, name in zip(entry.outputs, entry.graph.results, results, strict=True):
        if name not in made or name in renames:
            writer.origins, writer.metadata = (output.origin,), {"passes": ()}
            name = _copy(writer, value, name)
        renames[name] = output.name
        writer.graph.outputs.append((name, value.type))
    return renames


def _copy(writer: NodeWriter, value: Value, name: str) -> str:
    if value.constant and value.dtype in (torch.uint8, torch.int8):
        # TensorRT takes a constant of bytes for quantised floats.
        return writer.cast(writer.constant(value.constant.tensor().int()), value.dtype)
    return writer.node("Identity", name)


def _keep_codes_from_branches(graph: NodeGraph, namespace: Namespace) -> None:
    """Copy each tensor that a nested graph reads, if it may be only a rearranged result of `DequantizeLinear`.

    ONNX Runtime drops the nodes that do nothing, carries a tensor's one scale along the others, and kills the process
    on reaching a branch or a loop. It stops at a `Max` of one operand.
    """
    nested = [one for node in graph.nodes for one in node.attributes.values() if isinstance(one, NodeGraph)]
    read = {name for one in nested for node in _walk(one) for name in node.inputs}
    nodes, dequantized = [], set[str]()
    for node in graph.nodes:
        nodes.append(node)
        is_to_float32 = node.op_type == "Cast" and node.attributes["to"] == onnx.TensorProto.FLOAT
        may_carry = is_to_float32 or node.op_type in _CARRYING_CODES
        is_carried = may_carry and not dequantized.isdisjoint(node.inputs)
        if is_carried and (result := node.outputs[0]) in read:
            name, source = f"Max_{next(namespace.node_numbers)}", namespace.unique(result)
            nodes.append(Node(name, "Max", "", [source], [result], {}, node.origins, node.metadata))
            node.outputs = [source, *node.outputs[1:]]
        elif is_carried or (node.op_type == "DequantizeLinear" and "axis" not in node.attributes):
            dequantized.add(node.outputs[0])
    graph.nodes = nodes
    for one in nested:
        _keep_codes_from_branches(one, namespace)


def _walk(graph: NodeGraph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for value in node.attributes.values():
            if isinstance(value, NodeGraph):
                yield from _walk(value)


def _debug_record(
    identifier: str, nodes: list[Node], renames: Mapping[str, str], tensors: Mapping[Value, str]
) -> DebugInfoRecord:
    held: dict[str, list[str]] = {}
    for value, name in tensors.items():
        if value.holds:
            held.setdefault(name, []).extend(value.holds)
    entries = cache(lambda items: metadata_entries(dict(items)))

    def record(op_id: int, node: Node) -> OperationRecord:
        metadata, made = entries(tuple(node.metadata.items())), list(filter(None, node.outputs))
        if not held.keys().isdisjoint(made):
            metadata += (Metadata("fx_values", metadata_value([held.get(name, ()) for name in made])),)
        outputs = tuple([renames.get(name, name) for name in made])
        return OperationRecord(op_id, node.name, node.op_type, outputs, node.origins, metadata)

    return DebugInfoRecord(identifier, tuple(record(op_id, node) for op_id, node in enumerate(nodes)))


class _Serializer:
    def __init__(self, renames: Mapping[str, str]) -> None:
        self._renames = renames
        self._type = cache(_type_proto)

    def fill(self, proto: onnx.GraphProto, name: str, graph: NodeGraph) -> None:
        proto.name = name
        inner = {name for node in graph.nodes for name in node.outputs}.difference(dict(graph.outputs))
        typed = [(name, type) for name, type in graph.types.items() if name in inner]
        for infos, tensors in ((proto.input, graph.inputs), (proto.output, graph.outputs), (proto.value_info, typed)):
            for tensor, type in tensors:
                infos.add(name=self._renames.get(tensor, tensor), type=self._type(type))
        for node in graph.nodes:
            self._add_node(proto, node)

    def _add_node(self, graph: onnx.GraphProto, node: Node) -> None:
        inputs, outputs = ([self._renames.get(name, name) for name in names] for names in (node.inputs, node.outputs))
        proto = graph.node.add(name=node.name, op_type=node.op_type, input=inputs, output=outputs)
        if node.domain:
            proto.domain = node.domain
        for key, value in node.attributes.items():
            if isinstance(value, NodeGraph):
                self.fill(proto.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g, f"{node.name}_{key}", value)
            else:
                proto.attribute.append(helper.make_attribute(key, value))


def _type_proto(type: TensorType) -> onnx.TypeProto:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_type_proto(onnx_dtype(type.dtype), shape)
