"""Finds the graphs and placeholders of an exported program, and traces it again in the one case that needs that."""

import contextlib
import warnings

from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec
from torch.fx import Graph, GraphModule, Node

from tracemark.converter.fx.torch_private import TRACING


def graphs_of(program: ExportedProgram) -> list[Graph]:
    """Return the program's own graph, and those of its regions and control flow."""
    return [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def placeholders(program: ExportedProgram) -> dict[Node, InputSpec]:
    """Return the program's placeholders in order, each with what the signature says of it."""
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def without_transforms(program: ExportedProgram) -> ExportedProgram:
    """Trace the program again if it uses `vmap` or its kin, and otherwise return it as it is.

    They leave markers that change the meaning of every op between them, so no node can be read alone. If torch cannot
    trace the program again, the importer refuses the markers at their line.
    """
    targets = {node.target for graph in graphs_of(program) for node in graph.nodes}
    if any(getattr(target, "__module__", "") == "torch._functorch.predispatch" for target in targets):
        with TRACING, contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = program.run_decompositions({})
    return program
