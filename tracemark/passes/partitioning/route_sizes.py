"""Says what each part's sizes are, in the sizes that the caller of an entry point knows."""

import math

from tracemark.ir import Dim, Module, Shape, Symbol, dims
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Route


def sizes_by_part(module: Module, route: Route) -> dict[str, dict[str, Dim]]:
    """By part and name, each size that a part's inputs determine. One that depends on data stands for itself."""
    outer: dict[str, Dim] = {
        one.name: Symbol(one.name, -math.inf if one.lower is None else one.lower).dim for one in route.signature.sizes
    }

    def parsed(axis: int | str) -> Dim:
        dim = dims.from_syntax(size_expressions.parse(str(axis)), outer)
        assert dim is not None
        return dim

    shapes: dict[str, Shape] = {spec.name: tuple(map(parsed, spec.shape)) for spec in route.signature.inputs}
    scalars = {size.input: outer[size.name] for size in route.signature.sizes if size.input}
    found = {}
    for step in route.steps:
        part = module.entry_points[step.part]
        given = dict(zip(part.input_names, step.inputs, strict=True))
        sizes = {size: scalars.get(given[name], size.dim) for size, name in part.input_sizes().items() if name}
        for argument in part.graph.arguments:
            for own, axis in zip(argument.shape, shapes[given[argument.name]], strict=True):
                if linear := dims.solve(own):
                    sizes.setdefault(linear[0], (axis - linear[2]) // linear[1])
        for name, result in zip(step.outputs, part.graph.results, strict=True):
            shapes[name] = tuple(dims.substitute(axis, sizes) for axis in result.shape)
            if result.op and result.op.kind == "size":
                scalars[name] = dims.substitute(result.op["value"], sizes)
        found[step.part] = {size.name: dim for size, dim in sizes.items()}
    return found
