"""The types of the tensors in anyone's ONNX graph, and the pieces that a search for a fault cuts it into."""

from contextlib import suppress

import onnx

from tracemark.backends.build import Part
from tracemark.backends.graph_walking import all_graphs, all_nodes, nodes_in

QUANTIZING_NODES = ("QuantizeLinear", "DequantizeLinear")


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


def with_inferred_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model as it is, if it is too malformed for inference."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return onnx.shape_inference.infer_shapes(model)
    return model


def first_nodes(model: onnx.ModelProto, count: int) -> onnx.ModelProto:
    """A model of the first nodes, whose outputs are what the others would read. It needs the tensors' types."""
    graph = model.graph
    later = {name for node in graph.node[count:] for inner in nodes_in(node) for name in inner.input}
    wanted = later | {output.name for output in graph.output}
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.value_info, *graph.output)}
    # TensorRT takes these only as part of what follows them.
    names = (name for node in graph.node[:count] if node.op_type not in QUANTIZING_NODES for name in node.output)
    head = onnx.ModelProto()
    head.CopyFrom(model)
    del head.graph.node[count:], head.graph.output[:]
    head.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, types[name], None)
        for name in names
        if name in wanted and types.get(name)
    )
    return head
