"""Walks an ONNX graph and the graphs of its control flow."""

from collections.abc import Iterator, Mapping

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def nodes_in(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and those of its subgraphs at any depth."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nodes_in(inner)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of the model's functions too."""
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        yield from nodes_in(node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def rename_tensors(model: onnx.ModelProto, aliases: Mapping[str, str]) -> None:
    for graph in all_graphs(model):
        for info in (*graph.input, *graph.output, *graph.value_info):
            info.name = aliases.get(info.name, info.name)
        for tensor in graph.initializer:
            tensor.name = aliases.get(tensor.name, tensor.name)
        for names in (side for node in graph.node for side in (node.input, node.output)):
            names[:] = [aliases.get(name, name) for name in names]
