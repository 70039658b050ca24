"""Lets ONNX Runtime multiply by int8 weights where they are mapped, without expanding them to floats.

Its usual kernels are quick only on their own repacked copy of a weight. So each layer gets a branch, between an
integer product and an expansion. A call with many rows takes the second, since one expansion then serves them all.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import StoredGraph
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.coded_layers import CodedLayer, coded_layers
from tracemark.formats.onnx.encoding import NodeList, node_field
from tracemark.formats.onnx.float_products import float_product, zero_after
from tracemark.formats.onnx.graph import OnnxGraph
from tracemark.formats.onnx.integer_products import Activations, integer_product, most_activations
from tracemark.formats.onnx.protobuf import Message, whole_field
from tracemark.formats.onnx.weights import ExternalWeight

FEWEST_CODES = 2**16
"""A smaller weight is expanded in less time than the nodes of an integer product take to start."""


def with_codes_read_in_place(stored: StoredGraph, mapped: Iterable[ExternalWeight]) -> StoredGraph:
    """Return the graph with each layer of mapped 8-bit codes rebuilt."""
    codes = {one.name.decode(errors="replace") for one in mapped if one.dtype in ("int8", "uint8")}
    if not codes:
        return stored
    try:
        model, graph = Message(memoryview(stored.model), None), OnnxGraph(stored.model)
        layers = _without_other_readers(graph, [one for one in coded_layers(graph, codes) if _gains(graph, one)])
        if not layers:
            return stored
        constants: dict[bytes, bytes] = {}
        main = _Rewriter(graph, layers).graph(model.child(schema.MODEL_GRAPH), NodeList(constants))
        main += b"".join(constants.values())
    except (ValueError, LookupError, ZeroDivisionError) as error:
        raise ArtifactError(f"{stored.source} is damaged: {error}") from error
    return replace(stored, model=model.all_but(schema.MODEL_GRAPH) + whole_field(schema.MODEL_GRAPH, main))


def _gains(graph: OnnxGraph, layer: CodedLayer) -> bool:
    """Return whether the layer is large enough to be worth its new nodes, and would be expanded without them."""
    return layer.outputs * layer.inputs >= FEWEST_CODES and not _has_integer_kernel(graph, layer)


def _may_have_few_rows(graph: OnnxGraph, layer: CodedLayer) -> bool:
    x = graph.types.get(layer.node.inputs[0])
    return 0 < math.prod(size for size in (x.shape if x else ()) if isinstance(size, int)) <= most_activations(layer)


def _has_integer_kernel(graph: OnnxGraph, layer: CodedLayer) -> bool:
    """Return whether the layer's activations are codes too, in the pattern that ONNX Runtime fuses."""
    sources = graph.writers(*layer.node.inputs[:2])
    gives_codes = any(one.kind in ("QuantizeLinear", "Relu", "Clip") for one in graph.readers(*layer.node.outputs))
    reads_codes = [one.kind for one in sources] == ["DequantizeLinear"] * 2
    return reads_codes and (gives_codes or not layer.kernel)


def _without_other_readers(graph: OnnxGraph, layers: Collection[CodedLayer]) -> Collection[CodedLayer]:
    """Leave out the layers whose weights something else needs in floats, since those are expanded anyway."""
    reads = Counter((one.node, one.node.inputs[1]) for one in layers)
    reads.update({(node, node.inputs[0]) for one in layers for node in one.expansion})

    def is_private(tensor: str) -> bool:
        are_known = (reads[node, tensor] == node.inputs.count(tensor) for node in graph.readers(tensor))
        return all(are_known) and not graph.is_returned(tensor)

    kept = [one for one in layers if all(is_private(node.outputs[0]) for node in one.expansion)]
    # A layer that is left out still reads what it shares with the others.
    return kept if len(kept) == len(layers) else _without_other_readers(graph, kept)


class _Rewriter:
    def __init__(self, graph: OnnxGraph, layers: Collection[CodedLayer]) -> None:
        self._graph, self._layers = graph, {one.node.outputs[0]: one for one in layers}
        self._expanded = {node.outputs[0] for one in layers for node in one.expansion}

    def graph(self, graph: Message, nodes: NodeList) -> bytes:
        for node in graph.children(schema.GRAPH_NODE):
            if layer := self._layers.get(result := node.text(schema.NODE_OUTPUT)):
                nodes.label = result.encode() + b" part"
                nodes.fields.append((_choice if _may_have_few_rows(self._graph, layer) else _in_floats)(layer, nodes))
            elif result not in self._expanded:
                nodes.fields.append(self._around(node, nodes))
        return graph.all_but(schema.GRAPH_NODE) + b"".join(nodes.fields)

    def _around(self, node: Message, outside: NodeList) -> bytes:
        """Return a node with the graphs inside it rewritten."""
        encoded = node.all_but(schema.NODE_ATTRIBUTE)
        for one in node.children(schema.NODE_ATTRIBUTE):
            graphs = (self.graph(graph, outside.nested()) for graph in one.children(schema.ATTRIBUTE_GRAPH))
            inside = b"".join(whole_field(schema.ATTRIBUTE_GRAPH, graph) for graph in graphs)
            encoded += whole_field(schema.NODE_ATTRIBUTE, one.all_but(schema.ATTRIBUTE_GRAPH) + inside)
        return whole_field(schema.GRAPH_NODE, encoded)


def _choice(layer: CodedLayer, outside: NodeList) -> bytes:
    """Return the node that chooses between the two products."""
    x, few, many = Activations(outside, layer), outside.nested(), outside.nested()
    branches = {
        "then_branch": few.returning(integer_product(few, layer, x)),
        "else_branch": many.returning(float_product(many, layer)),
    }
    return node_field("If", [x.suit_digits()], layer.node.outputs[0].encode(), **branches)


def _in_floats(layer: CodedLayer, nodes: NodeList) -> bytes:
    """Return the last node of a product in floats, whose codes wait for its input."""
    zero = zero_after(nodes, layer.node.inputs[0].encode(), layer.dtype)
    shape = nodes.add("Add", nodes.constant(list(layer.codes.shape)), zero)
    codes = layer.codes._replace(name=nodes.add("Reshape", layer.codes.name.encode(), shape).decode())
    return node_field("Identity", [float_product(nodes, replace(layer, codes=codes))], layer.node.outputs[0].encode())
