"""Finds the way around an exported program."""

from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec
from torch.fx import Graph, GraphModule, Node


def graphs_of(program: ExportedProgram) -> list[Graph]:
    """Its own, and those of its regions and control flow."""
    return [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def placeholders(program: ExportedProgram) -> dict[Node, InputSpec]:
    """In order, each with what the signature says of it."""
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))
