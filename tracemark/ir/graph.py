"""The SSA graph: values, the ops that make them with their origins, and the ordered list that holds the ops."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from tracemark.debuginfo.locations import Origin
from tracemark.errors import IRError
from tracemark.ir.attributes import Attributes, dims_in, symbols_in
from tracemark.ir.constants import Constant
from tracemark.ir.definition import OpDef, as_tuple
from tracemark.ir.dims import Symbol, SymDim
from tracemark.ir.types import Shape, TensorType

Notes: TypeAlias = tuple[tuple[str, str], ...]
"""Keys and texts that go into the debug records of all the nodes that an op becomes."""

Lineage: TypeAlias = "tuple[Origin, ...] | Merged"
"""The origins of an op, or the union that gives them if the op stands for several others."""


class Value:
    """A tensor. `op` is None for a graph's argument, and only an entry point's arguments have names."""

    __slots__ = ("holds", "name", "op", "type", "users")

    def __init__(self, type: TensorType, op: "Op | None" = None, name: str = "") -> None:
        self.type = type
        self.op = op
        self.name = name
        self.holds: list[str] = []  # the FX nodes whose result this is; "name:2" for one of several results
        self.users: dict[User, None] = {}  # a set that keeps its order, so that passes are deterministic

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def constant(self) -> Constant | None:
        return self.op.attributes["value"] if self.op and self.op.kind == "constant" else None

    def redirect_users(self, other: "Value") -> None:
        for user in list(self.users):
            user.replace_operand(self, other)

    def __repr__(self) -> str:
        return f"<{self.op.kind if self.op else self.name or 'argument'}: {self.type}>"


class User:
    """Something that reads values: an op, or the end of a graph."""

    __slots__ = ("_operands", "_replacements")
    _operands: tuple[Value, ...]
    _replacements: list[tuple[Value, Value]] | None

    def __init__(self, operands: Iterable[Value] = ()) -> None:
        self._attach(operands)

    @property
    def operands(self) -> tuple[Value, ...]:
        if self._replacements:
            # From the last one back, since what replaced an operand may have been replaced in turn.
            final: dict[Value, Value] = {}
            for old, new in reversed(self._replacements):
                final[old] = final.get(new, new)
            self._operands, self._replacements = tuple([final.get(one, one) for one in self._operands]), None
        return self._operands

    def set_operands(self, operands: Iterable[Value]) -> None:
        for operand in self.operands:
            operand.users.pop(self, None)
        self._attach(operands)

    def replace_operand(self, old: Value, new: Value) -> None:
        """Read `new` in place of `old`. `operands` catches up when read, so replacing thousands takes linear time."""
        del old.users[self]
        new.users[self] = None
        if self._replacements is None:
            self._replacements = []
        self._replacements.append((old, new))

    def _attach(self, operands: Iterable[Value]) -> None:
        self._operands, self._replacements = tuple(operands), None
        for operand in self._operands:
            operand.users[self] = None


class Op(User):
    """One operation in a graph. `op["axis"]` reads an attribute, and `passes` names the passes that touched it."""

    __slots__ = (
        "attributes",
        "definition",
        "graph",
        "kind",
        "lineage",
        "next",
        "notes",
        "passes",
        "previous",
        "regions",
        "results",
        "verified",
    )

    def __init__(
        self,
        definition: OpDef,
        operands: Sequence[Value],
        attributes: Attributes,
        lineage: Lineage,
        regions: tuple["Graph", ...] = (),
        types: Sequence[TensorType] | None = None,
    ) -> None:
        if not lineage:
            raise IRError(f"{definition.kind} was built without an origin")
        if types is None:
            types = infer_types(definition, operands, attributes, regions)
        super().__init__(operands)
        self.definition = definition
        self.kind = definition.kind
        self.attributes = attributes
        self.lineage = lineage
        self.regions = regions
        self.results = tuple([Value(type, self) for type in types])
        self.passes: tuple[str, ...] = ()
        self.notes: Notes = ()
        self.graph: Graph | None = None
        self.previous: Op | None = None
        self.next: Op | None = None
        self.verified: tuple[object, Sequence[SymDim]] | None = None  # what was last verified, and its dims

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def origins(self) -> tuple[Origin, ...]:
        return self.lineage.origins() if isinstance(self.lineage, Merged) else self.lineage

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The sizes that become known when this op runs."""
        return tuple(symbols_in(self.attributes["binds"])) if "binds" in self.attributes else ()

    @property
    def has_effect(self) -> bool:
        return self.definition.has_effect or any(op.has_effect for region in self.regions for op in region)

    def reads(self) -> Iterator[Value]:
        """Yield the operands, and every value that is read inside the regions."""
        yield from self.operands
        for region in self.regions:
            yield from (value for op in region for value in op.reads())
            yield from region.results

    def dims(self) -> list[SymDim]:
        """Return the symbolic dimensions of the attributes and results, in an order that all ops of one kind share."""
        attributes = [self.attributes[name] for name in sorted(self.attributes)]
        return dims_in(*attributes, *[result.type for result in self.results])

    def needed_sizes(self) -> set[Symbol]:
        """Return the sizes that must be known before the op runs."""
        return set().union(*[dim.symbols for dim in self.dims()]).difference(self.binds)

    def clone(self, copies: dict[Value, Value]) -> "Op":
        """Copy the op, outside any graph. The copy reads the `copies` of the operands, and adds its results there."""
        operands = [copies.get(operand, operand) for operand in self.operands]
        regions = tuple([region.clone(copies) for region in self.regions])
        twin = Op(self.definition, operands, self.attributes, self.lineage, regions, [one.type for one in self.results])
        twin.passes, twin.notes, twin.verified = self.passes, self.notes, self.verified
        for result, copy in zip(self.results, twin.results, strict=True):
            copies[result], copy.holds = copy, result.holds.copy()
        return twin

    def __repr__(self) -> str:
        operands = ", ".join(str(operand.type) for operand in self.operands)
        return f"{self.kind}({operands})" + "".join(f" from {origin}" for origin in self.origins[-1:])


def infer_types(
    definition: OpDef, operands: Sequence[Value], attributes: Attributes, regions: tuple["Graph", ...]
) -> tuple[TensorType, ...]:
    types = [operand.type for operand in operands]
    try:
        if regions:
            return as_tuple(definition.infer(*types, regions=regions, **attributes))
        return as_tuple(definition.infer(*types, **attributes))
    except IRError as error:
        arguments = [*map(str, types), *(f"{name}={value}" for name, value in attributes.items())]
        raise IRError(f"{definition.kind}({', '.join(arguments)}): {error}") from None


class Graph:
    """Ops in execution order. As a region of an op, a graph may also read values from around that op."""

    __slots__ = ("arguments", "end", "first", "last")

    def __init__(self) -> None:
        self.arguments: list[Value] = []
        self.end = User()
        self.first: Op | None = None
        self.last: Op | None = None

    @property
    def results(self) -> tuple[Value, ...]:
        return self.end.operands

    def set_results(self, results: Iterable[Value]) -> None:
        self.end.set_operands(results)

    def add_argument(self, type: TensorType, name: str = "") -> Value:
        self.arguments.append(Value(type, name=name))
        return self.arguments[-1]

    def insert(self, op: Op, before: Op | None = None) -> None:
        op.graph, op.next, op.previous = self, before, before.previous if before else self.last
        self._link(op.previous, op)
        self._link(op, before)

    def remove(self, op: Op) -> None:
        self._link(op.previous, op.next)
        op.graph = op.previous = op.next = None
        op.set_operands(())
        for region in op.regions:
            region.set_results(())
            for inner in region:
                region.remove(inner)

    def _link(self, earlier: Op | None, later: Op | None) -> None:
        if earlier:
            earlier.next = later
        else:
            self.first = later
        if later:
            later.previous = earlier
        else:
            self.last = earlier

    def __iter__(self) -> Iterator[Op]:
        """Iterate over a snapshot of the ops, skipping any that is removed along the way."""
        ops, op = [], self.first
        while op:
            ops.append(op)
            op = op.next
        return (op for op in ops if op.graph is self)

    def walk(self) -> Iterator[Op]:
        """Yield every op, each followed by those in its regions."""
        for op in self:
            yield op
            for region in op.regions:
                yield from region.walk()

    def clone(self, copies: dict[Value, Value] | None = None) -> "Graph":
        copies = {} if copies is None else copies
        graph = Graph()
        for argument in self.arguments:
            copies[argument] = graph.add_argument(argument.type, argument.name)
        for op in self:
            graph.insert(op.clone(copies))
        graph.set_results(copies.get(result, result) for result in self.results)
        return graph


class Merged:
    """A union of origins, worked out when it is first read, since an op may absorb thousands of others one by one."""

    __slots__ = ("_origins", "_parts", "sample")

    def __init__(self, parts: Sequence[Lineage]) -> None:
        self._parts = parts
        self._origins: tuple[Origin, ...] = ()
        self.sample: Origin = any_origin(parts[-1])

    def origins(self) -> tuple[Origin, ...]:
        """Return each origin once, in the order of the parts."""
        if not self._origins:
            self._origins = tuple(dict.fromkeys(origin for leaf in self._leaves() for origin in leaf))
            self._parts = (self._origins,)
        return self._origins

    def _leaves(self) -> Iterator[tuple[Origin, ...]]:
        """Yield the tuples of origins, visiting a shared part once. Unions nest too deeply for recursion."""
        pending: list[Lineage] = [self]
        seen: set[int] = set()
        while pending:
            if id(part := pending.pop()) in seen:
                continue
            seen.add(id(part))
            if isinstance(part, Merged):
                pending += reversed(part._parts)
            else:
                yield part


def merged(parts: Sequence[Lineage]) -> Lineage:
    return parts[0] if len(parts) == 1 else Merged(parts)


def any_origin(lineage: Lineage) -> Origin:
    """Return one of the origins, without working out a union."""
    return lineage.sample if isinstance(lineage, Merged) else lineage[-1]
