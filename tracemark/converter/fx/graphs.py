"""Finds the way around an exported program, and traces it again in the one case that needs that."""

import contextlib
import warnings

from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec
from torch.fx import Graph, GraphModule, Node

from tracemark.converter.fx.torch_private import TRACING

# MERGED Finds the way around an exported program.


def graphs_of(program: ExportedProgram) -> list[Graph]:
    """Its own, and those of its regions and control flow."""
    return [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def placeholders(program: ExportedProgram) -> dict[Node, InputSpec]:
    """In order, each with what the signature says of it."""
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


# MERGED The one case in which a whole program is traced again.


def without_transforms(program: ExportedProgram) -> ExportedProgram:
    """`vmap` and its kin leave markers that change the meaning of every op between them, so no node can be read alone.

    If torch cannot trace the program again, the importer refuses the markers at their line.
    """
    targets = {node.target for graph in graphs_of(program) for node in graph.nodes}
    if any(getattr(target, "__module__", "") == "torch._functorch.predispatch" for target in targets):
        with TRACING, contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = program.run_decompositions({})
    return program
