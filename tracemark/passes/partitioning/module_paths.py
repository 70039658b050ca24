"""Finds the ops that came from a `torch.nn.Module`."""

from tracemark.errors import UsageError
from tracemark.formats.places import is_within
from tracemark.ir import Graph, Module, Op
from tracemark.passes.partitioning.flow import ALWAYS_COPIED
from tracemark.passes.partitioning.names import suggestion


def ops_from(graph: Graph, path: str) -> list[Op]:
    """An op that was merged from several counts if any of them does."""
    ops = (op for op in graph if op.kind not in ALWAYS_COPIED)
    return [op for op in ops if any(is_within(origin.module_path, path) for origin in op.origins)]


def unknown_module(module: Module, path: str, where: str = "") -> UsageError:
    paths = {origin.module_path for graph in module.graphs() for op in graph for origin in op.origins} - {""}
    known = {one.rsplit(".", levels)[0] for one in paths for levels in range(one.count(".") + 1)} - {path}
    longer = sorted(one for one in known if one.endswith(f".{path}"))
    tops = sorted(one for one in known if "." not in one)
    advice = f"; did you mean {longer[0]!r}?" if longer else suggestion(path, known)
    listing = f"; the outermost modules are: {', '.join(tops)}" if tops else ""
    return UsageError(f"no op{where} comes from a module {path!r}{advice or listing}")
