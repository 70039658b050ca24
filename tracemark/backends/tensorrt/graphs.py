"""Questions about anyone's ONNX graph, and the pieces that a search for a fault cuts it into."""

from collections.abc import Iterator

import onnx

from tracemark.backends.build import Part

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and all that its subgraphs hold."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested(inner)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        yield from nested(node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def tensor_types(part: Part) -> dict[str, int]:
    """The element type of each tensor that the graph states one for. All other tensors take theirs from these."""
    types = {name: weight.onnx_dtype for name, weight in part.weights.items()}
    for graph in all_graphs(part.proto):
        types |= {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info, *graph.output)}
        types |= {one.name: one.data_type for one in graph.initializer}
    for node in all_nodes(part.proto):
        for attribute in node.attribute if node.output else ():
            if attribute.HasField("t"):
                types[node.output[0]] = attribute.t.data_type
            elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i:
                types[node.output[0]] = attribute.i
    return types


def first_nodes(model: onnx.ModelProto, count: int) -> onnx.ModelProto:
    """A model of the first nodes, whose outputs are what the others would read. It needs the tensors' types."""
    graph = model.graph
    later = {name for node in graph.node[count:] for inner in nested(node) for name in inner.input}
    wanted = later | {output.name for output in graph.output}
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.value_info, *graph.output)}
    # TensorRT takes these only as part of what follows them.
    names = (name for node in graph.node[:count] if node.op_type not in _QUANTIZING for name in node.output)
    head = onnx.ModelProto()
    head.CopyFrom(model)
    del head.graph.node[count:], head.graph.output[:]
    head.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, types[name], None)
        for name in names
        if name in wanted and types.get(name)
    )
    return head
