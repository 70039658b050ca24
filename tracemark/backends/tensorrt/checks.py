"""Moves run-time checks out of engines, which cannot fail on their data, into small parts for ONNX Runtime.

A check that needs only integer inputs and sizes, such as one of token ids, is made before the engine, which stays as it
is. For any other, the engine also returns whether the check holds, and a part after it fails if not.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from tracemark.debuginfo.locations import Refusal
from tracemark.ir import Builder, EntryPoint, Graph, Module, Op, Output, Rewriter, Rules, Value
from tracemark.ir.module import claim_unique_name
from tracemark.ir.ops.indexing import require_indices
from tracemark.ir.refusals import refusal_error
from tracemark.passes.cleanup import remove_dead_code
from tracemark.passes.manager import Pass, PassManager
from tracemark.passes.partitioning.by_capability import fallback_reasons, note_fallback
from tracemark.passes.partitioning.names import as_identifier, replace_steps, tensor_names
from tracemark.passes.partitioning.tags import Flow, values_read, with_inner_ops
from tracemark.passes.pipeline import DEAD_CODE, SIMPLIFY
from tracemark.passes.precision.survey import is_heavy

_REASON = "an engine cannot fail on its data"
_RULES = Rules()


def with_check_parts(placed: Module, manager: PassManager) -> Module:
    """Return a copy of the module in which ONNX Runtime makes the checks of each part that is to be an engine."""
    module = placed.clone()
    engines = {name: part for name, part in module.entry_points.items() if not fallback_reasons(part)}
    checking = {
        name: part
        for name, part in engines.items()
        if any(op.kind in ("require", "check_indices") for op in part.graph.walk())
    }
    if checking:
        manager.run(Module(checking, module.states), [Pass.of_rules("check-indices", _RULES), SIMPLIFY, DEAD_CODE])
        manager.run(module, [Pass("move-checks", lambda module, rewriter: _move_checks(module, rewriter, checking))])
    return module


@_RULES.on("check_indices")
def check_both_ends(b: Builder, op: Op) -> Value:
    """Replace `check_indices` with a `require` on both ends of the range, since TensorRT's gathers take any index."""
    require_indices(b, op.operands[0], -op["size"] if op["from_end"] else 0, op["size"])
    return op.operands[0]


def _move_checks(module: Module, rewriter: Rewriter, engines: Collection[str]) -> None:
    for part in [module.entry_points[name] for name in engines]:
        costly = _costly_ops(part.graph)
        checks = [op for op in part.graph if op.has_effect]
        late = [op for op in checks if op in costly]
        if nested := [one for op in late if op.regions for one in with_inner_ops(op) if one.kind == "require"]:
            raise refusal_error((Refusal(op.origins[-1], _REASON) for op in nested), module.sources)
        if len(late) < len(checks):
            _check_before(module, rewriter, part, late)
        if late:
            _check_after(module, rewriter, part, late)
    remove_dead_code(module, rewriter)


def _costly_ops(graph: Graph) -> set[Op]:
    """Return the ops that depend on a layer or on an input of floats, and so are not worth computing twice."""
    costly: set[Op] = set()
    for op, sources in Flow(graph).sources.items():
        reads_floats = any(one.op is None and one.dtype.is_floating_point for one in values_read(op))
        if reads_floats or any(map(is_heavy, with_inner_ops(op))) or not costly.isdisjoint(sources):
            costly.add(op)
    return costly


def _check_before(module: Module, rewriter: Rewriter, engine: EntryPoint, left_out: Collection[Op]) -> None:
    graph = engine.graph.clone()
    for op, twin in zip(engine.graph, graph, strict=True):
        if op in left_out:
            rewriter.erase(twin)
    checker = _add_checker(module, rewriter, f"{engine.name}_input_checks", graph)
    replace_steps(module, engine, [checker, engine])


def _check_after(module: Module, rewriter: Rewriter, engine: EntryPoint, checks: Collection[Op]) -> None:
    module.routes, graph, taken = module.all_routes(), Graph(), tensor_names(module)
    as_called = replace(engine)
    for op in checks:
        name, (holds,) = claim_unique_name(as_identifier(f"{engine.name}_check"), taken), op.operands
        Builder(graph, op.origins).require(graph.add_argument(holds.type, name), message=op["message"])
        engine.outputs = [*engine.outputs, Output(name, op.origins[-1])]
        engine.graph.set_results([*engine.graph.results, holds])
    checker = _add_checker(module, rewriter, f"{engine.name}_result_checks", graph)
    replace_steps(module, as_called, [engine, checker])


def _add_checker(module: Module, rewriter: Rewriter, name: str, graph: Graph) -> EntryPoint:
    """Add a part that runs the graph for its checks alone. It returns true, since a model needs an output."""
    module.routes = module.all_routes()
    checks = [op for op in graph.walk() if op.kind == "require"]
    for op in checks:
        note_fallback(rewriter, op, _REASON)
    origin, name = checks[0].origins[-1], claim_unique_name(name, set(module.entry_points))
    graph.set_results([rewriter.appending(graph, (origin,)).tensor(True, torch.bool)])
    output = Output(claim_unique_name(as_identifier(f"{name}_passed"), tensor_names(module)), origin)
    module.entry_points[name] = EntryPoint(name, graph, [output])
    return module.entry_points[name]
