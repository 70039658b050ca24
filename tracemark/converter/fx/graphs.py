"""The one case in which a whole program is traced again."""

import contextlib
import warnings

from torch.export import ExportedProgram

from tracemark.converter.exported_graphs import graphs_of
from tracemark.converter.fx.torch_private import TRACING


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
