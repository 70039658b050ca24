"""Writes a part's sizes in terms of its own inputs, and in terms of its entry point's.

Every reader of a graph expects an input's axis to be a number or a linear function of one named size. So an axis such
as `batch*length` gets a name of its own where it enters a part, and the part's other sizes are written with that name.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tracemark.ir import Dim, Graph, Module, Op, Shape, Symbol, SymDim, dims
from tracemark.ir.attributes import map_dims
from tracemark.ir.dims import Atom, Call
from tracemark.ir.module import claim_unique_name
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Route

_WORDS = {"+": "plus", "-": "minus", "*": "times", "//": "over", "%": "mod"}
_LONGEST_SPELLED_NAME = 40


def sizes_by_step(module: Module, route: Route) -> list[dict[str, Dim]]:
    """Return each step's input sizes in terms of the entry point's. One that depends on data stands for itself."""
    outer: dict[str, Dim] = {
        one.name: Symbol(one.name, -math.inf if one.lower is None else one.lower).dim for one in route.signature.sizes
    }

    def parsed(axis: int | str) -> Dim:
        dim = dims.from_syntax(size_expressions.parse(str(axis)), outer)
        assert dim is not None
        return dim

    shapes: dict[str, Shape] = {spec.name: tuple(map(parsed, spec.shape)) for spec in route.signature.inputs}
    scalars = {size.input: outer[size.name] for size in route.signature.sizes if size.input}
    found = []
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
        found.append({size.name: dim for size, dim in sizes.items()})
    return found


def resize(op: Op, change: Callable[[SymDim], Dim]) -> None:
    """Apply `change` to every symbolic size of an op and of its regions."""
    op.attributes = {name: map_dims(value, change) for name, value in op.attributes.items()}
    for result in op.results:
        result.type = map_dims(result.type, change)
    for region in op.regions:
        resize_graph(region, change)


def resize_graph(graph: Graph, change: Callable[[SymDim], Dim]) -> None:
    for argument in graph.arguments:
        argument.type = map_dims(argument.type, change)
    for op in graph:
        resize(op, change)


class AxisNames:
    """A function that gives each compound axis of one graph a named size, the same in all its parts."""

    def __init__(self, taken: Iterable[Symbol]) -> None:
        self._taken = {size.name for size in taken}
        self._names: dict[SymDim, Symbol] = {}

    def __call__(self, axis: SymDim) -> SymDim:
        if dims.solve(axis):
            return axis
        if axis not in self._names:
            name = "_".join(_WORDS.get(word, word) for word in re.findall(r"\w+|//|[-+*%]", str(axis)))
            if len(name) > _LONGEST_SPELLED_NAME or not name.isidentifier():
                name = f"from_{min(map(str, axis.symbols))}"
            lower, upper = axis.bounds
            self._names[axis] = Symbol(claim_unique_name(name, self._taken), max(lower, 0), upper, axis.example)
        return self._names[axis].dim


@dataclass(frozen=True, slots=True)
class _Identity:
    """The fact that the product of `unknown` and `factor` is `value`."""

    unknown: Counter[Atom]
    factor: Dim
    value: Dim

    def apply(self, dim: Dim) -> Dim:
        return sum((self._term(Counter(monomial), number) for monomial, number in dims.terms_of(dim)), start=0)

    def _term(self, atoms: Counter[Atom], number: int) -> Dim:
        if self.unknown <= atoms:
            others = self._product(atoms - self.unknown) * number
            if (quotient := dims.exact_quotient(others, self.factor)) is not None:
                return quotient * self.value
            # With a batch of 0, say, `batch*length` no longer tells the length.
            if dims.differ(self.factor, 0):
                return others * (self.value // self.factor)
        return self._product(atoms) * number

    def _product(self, atoms: Counter[Atom]) -> Dim:
        return dims.product(map(self._inside, atoms.elements()))

    def _inside(self, atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return atom.dim
        match list(self.unknown.elements()), atom:
            case [Call("//", dividend, int(first))], Call("//", left, int(both)) if both % first == 0:
                # Nested divisions are joined, so a later strided layer's size does not show an earlier one's.
                if (more := dims.exact_quotient(left - dividend, first)) is not None and dims.differ(self.factor, 0):
                    return (self.value // self.factor + self.apply(more)) // (both // first)
        return dims.substitute(Call(atom.function, self.apply(atom.left), self.apply(atom.right)).dim, {})


class SizeSolver:
    """A function that rewrites a size without the names that a part does not know, as far as its inputs allow."""

    def __init__(self, axes: Iterable[SymDim], given: Iterable[Symbol], bound: set[Symbol], names: AxisNames) -> None:
        # `given` sizes arrive as 0-d inputs, and `bound` ones become known while the part runs.
        axes = list(dict.fromkeys(axes))
        self.known = {*given, *bound, *(size for axis in axes for size in names(axis).symbols)}
        self._identities: list[_Identity] = []
        self._solved: dict[SymDim, Dim] = {}
        for axis in axes:
            if not axis.symbols & bound:
                self._learn(self._rewritten(axis), names(axis))

    def _learn(self, axis: Dim, name: SymDim) -> None:
        for monomial, number in dims.terms_of(axis):
            if unknown := Counter(atom for atom in monomial if not atom.dim.symbols <= self.known):
                factor = dims.product(atom.dim for atom in monomial if atom not in unknown) * number
                rest = axis - dims.product(atom.dim for atom in monomial) * number
                self._identities.append(_Identity(unknown, factor, name - rest))
                return

    def _rewritten(self, dim: Dim) -> Dim:
        for identity in self._identities:
            dim = identity.apply(dim)
        return dim

    def __call__(self, dim: SymDim) -> Dim:
        if dim not in self._solved:
            self._solved[dim] = self._rewritten(dim)
        return self._solved[dim]

    def missing(self, used: Iterable[SymDim]) -> set[Symbol]:
        return {size for dim in used for size in dims.symbols(self(dim))} - self.known
