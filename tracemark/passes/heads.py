"""Joins each head to the entry point that it continues, in either of the two forms that a save needs.

A head is kept apart until then, so its base gets the precision and the parts that it would get alone.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tracemark.ir import Builder, EntryPoint, Graph, Module, Rewriter, Symbol, Value, dims
from tracemark.ir.module import Head, claim_unique_name
from tracemark.passes.cleanup import remove_dead_code
from tracemark.passes.partitioning.sizes import resize
from tracemark.signatures.signature import Route, Step


def with_heads_as_parts(module: Module) -> Module:
    """Return the module with a route for each head, which runs its base's parts and then one more."""
    if not module.heads:
        return module
    parts, routes = dict(module.entry_points), dict(module.all_routes())
    for name, head in module.heads.items():
        base, part = routes[head.base], replace(head.part, name=claim_unique_name(head.part.name, set(parts)))
        outputs, conditions = part.signature().outputs, (*base.signature.conditions, *part.conditions)
        signature = replace(base.signature, name=name, outputs=outputs, conditions=conditions, rows=head.rows)
        parts[part.name] = part
        routes[name] = Route(signature, (*base.steps, Step(part.name, part.input_names, part.output_names)))
    return replace(module, entry_points=parts, routes=routes, heads={})


def with_heads_inlined(module: Module) -> Module:
    """Return an unpartitioned module with a whole graph for each head, which begins with a copy of its base's."""
    wholes = {name: _inlined(name, module.entry_points[head.base], head) for name, head in module.heads.items()}
    remove_dead_code(Module(wholes), Rewriter("dead-code"))
    return replace(module, entry_points=module.entry_points | wholes, heads={}) if wholes else module


def fitted_to(base: EntryPoint, part: EntryPoint) -> EntryPoint:
    """Return a head's part with the sizes of its base, and with its dtypes, which a precision may have narrowed."""
    graph, tensors = Graph(), _tensors(base, base.graph)
    arguments = {name: graph.add_argument(tensors[name].type, name) for name in part.input_names}
    floats = next(one.dtype for one in graph.arguments if one.dtype.is_floating_point)
    results = zip(part.outputs, _appended(graph, part, arguments), strict=True)
    graph.set_results([Builder(graph, (output.origin,)).cast(value, floats) for output, value in results])
    return replace(part, graph=graph)


def _inlined(name: str, base: EntryPoint, head: Head) -> EntryPoint:
    graph = base.graph.clone()
    graph.set_results(_appended(graph, head.part, _tensors(base, graph)))
    conditions = [*base.conditions, *head.part.conditions]
    return replace(base, name=name, graph=graph, outputs=head.part.outputs, conditions=conditions, rows=head.rows)


def _tensors(entry: EntryPoint, graph: Graph) -> dict[str, Value]:
    return dict(zip(entry.input_names + entry.output_names, (*graph.arguments, *graph.results), strict=True))


def _appended(graph: Graph, part: EntryPoint, tensors: Mapping[str, Value]) -> list[Value]:
    """Add a copy of the part's ops to the graph, reading the tensors that have its inputs' names."""
    copies: dict[Value, Value] = {}
    sizes: dict[Symbol, dims.Dim] = {}
    for argument in part.graph.arguments:
        given = tensors[argument.name]
        copies[argument] = Builder(graph, (part.outputs[0].origin,)).cast(given, argument.dtype)
        axes = zip(argument.shape, given.shape, strict=True)
        sizes |= {size: theirs for ours, theirs in axes if not isinstance(ours, int) for size in ours.symbols}
    for op in part.graph:
        resize(twin := op.clone(copies), partial(dims.substitute, values=sizes))
        graph.insert(twin)
    return [copies[result] for result in part.graph.results]
