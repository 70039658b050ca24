"""The table of lowerings, which turn torch operators into IR, and the builder that they write with."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias, TypeVar

import torch
from torch.fx import Node

from tracemark.converter.fx.graphs import UniqueNames
from tracemark.converter.fx.torch_private import OpOverload
from tracemark.converter.importer.signs.patterns import SignSources
from tracemark.ir import Builder, Dim, Graph, Symbol, SymDim, Value, dims
from tracemark.signatures.signature import Condition

Lowering: TypeAlias = Callable[..., Any]
"""A function that takes a `LoweringBuilder` and an operator's arguments, and returns the operator's results.

Tensors are `Value`s and ints are `Dim`s. A lowering returns NotImplemented to leave a case to torch's decomposition,
and raises `Unsupported` to refuse it. That of an in-place operator returns the new value of the tensor written to.
"""

LOWERINGS: dict[object, Lowering] = {}
"""The built-in lowerings, by operator, overload, Python function, or the name of a library's operator."""

MISSING_OPERATORS: set[str] = set()
"""The operators that have a lowering but are not in the installed torch. A test reads this to find misspelt names."""

_Function = TypeVar("_Function", bound=Lowering)


def lowers(*targets: object) -> Callable[[_Function], _Function]:
    """Register a lowering for each target.

    A target is an operator's name under `torch.ops` ("aten.add"), one overload's ("aten.add.Tensor"), a Python function
    (`operator.add`), or the name of an operator that a library may define later ("example::quick_gelu").
    """
    keys = resolve(*targets)

    def add(lowering: _Function) -> _Function:
        if taken := [key for key in keys if key in LOWERINGS]:
            raise ValueError(f"{taken[0]} has two lowerings")
        LOWERINGS.update(dict.fromkeys(keys, lowering))
        return lowering

    return add


def decomposes(*targets: object) -> Callable[[_Function], _Function]:
    """Register a lowering that is written with torch. It is traced once for each combination of argument types."""

    def add(function: _Function) -> _Function:
        lowers(*targets)(lambda b, *args, **kwargs: b.call(function, *args, **kwargs))
        return function

    return add


def resolve(*targets: object) -> list[Any]:
    """Return the keys that targets have in a table of lowerings, leaving out the operators that this torch lacks."""
    keys = []
    for target in targets:
        if not isinstance(target, str) or "::" in target:
            keys.append(target)
            continue
        try:
            keys.append(operator_named(target))
        except AttributeError:
            MISSING_OPERATORS.add(target)
    return keys


def operator_named(name: str) -> Any:
    """Return the operator or overload under `torch.ops` that has a name such as "aten.add.Tensor"."""
    return operator.attrgetter(name)(torch.ops)


@dataclass
class ImportContext:
    """The state that the lowerings of one entry point share."""

    graph: Graph
    dispatch: Callable[..., Any]
    lowerings: Mapping[object, Lowering]
    traced_sizes: Mapping[Symbol, Dim]
    """For each input size, a copy of it that has the narrower range which tracing assumed."""
    data_ranges: Callable[[Any], tuple[float, float]]
    """A function that gives the range which the export established for one of its data-dependent symbols."""
    size_names: UniqueNames
    conditions: dict[str, Condition] = field(default_factory=dict)
    layout_sizes: set[str] = field(default_factory=set)
    """The sizes that decide whether an op copies, where a write shows that. Their ranges must be checked."""
    warnings: dict[str, str] = field(default_factory=dict)
    signs: SignSources = field(default_factory=SignSources)
    active_calls: list[object] = field(default_factory=list)
    """The decompositions being lowered, outermost first. The list is empty while the user's own call is lowered."""
    size_numbers: "count[int]" = field(default_factory=count)
    identity: object = field(default_factory=object)
    """A token that stands for this import in the key of a cache, without keeping its graph alive."""

    def find(self, target: object) -> Lowering | None:
        """Return the target's lowering, if any. An overload without its own takes that of its operator."""
        lowering = self.lowerings.get(target)
        if lowering is None and isinstance(target, OpOverload):
            return self.lowerings.get(target.overloadpacket) or self.lowerings.get(target.name())
        return lowering


class LoweringBuilder(Builder):
    """A builder of IR that can also call other lowerings, and make and check sizes."""

    def __init__(self, context: ImportContext) -> None:
        super().__init__(context.graph)
        self.context = context
        self.node: Node | None = None
        """The FX node being lowered, for the rare operator whose meaning depends on strides."""
        self.updates: dict[Value, Value] = {}
        """New values for arguments that the operator writes to besides giving its results, as batch norm does."""

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lower a call of an operator overload, or of any function written with torch."""
        return self.context.dispatch(self, target, args, kwargs)

    def is_read(self, position: int) -> bool:
        """Return whether the program uses the current node's result at this position."""
        users = self.node.users if self.node else ()
        return any(user.target is not operator.getitem or (user.args[1] == position and user.users) for user in users)

    def new_size(self, lower: float = 0, upper: float = math.inf, example: int | None = None) -> SymDim:
        """Make a size that is known only once the op that lists it in `binds` has run."""
        name = self.context.size_names.unique(f"u{next(self.context.size_numbers)}")
        return Symbol(name, lower, upper, example).dim

    def as_size(
        self, scalar: Value, lower: float = -math.inf, upper: float = math.inf, example: int | None = None
    ) -> SymDim:
        """Turn a one-element tensor into a size. The caller vouches for the range."""
        size = self.new_size(lower, upper, example)
        self.bind_size(self.cast(self.reshape(scalar, ()), torch.int64), binds=(size,))
        return size

    def assumes_at_most(self, a: Dim, b: Dim) -> bool:
        """Return whether `a <= b` for all sizes that tracing allowed. If so, have the runtime refuse any others."""
        if dims.at_most(a, b):
            return True
        if not dims.at_most(0, dims.substitute(b - a, self.context.traced_sizes)):
            return False
        self.assume(a, "<=", b)
        return True

    def ensure_at_most(self, a: Dim, b: Dim) -> None:
        """Have a run fail unless `a <= b`: up front if tracing assumed as much, else inside the graph."""
        if not self.assumes_at_most(a, b):
            self.check_sizes(a, "<=", b)

    def assume(self, a: Dim, relation: str, b: Dim) -> None:
        """Have the runtime check up front that `a <= b`, `a == b` or `a != b`, which the current op relies on."""
        if self.graph is self.context.graph and dims.symbols(b - a) <= self.context.traced_sizes.keys():
            expression = f"{a} {relation} {b}"
            self.context.conditions.setdefault(expression, Condition(expression, f"{self.origins[-1]} relies on it"))
        else:
            self.check_sizes(a, relation, b)

    def check_sizes(self, a: Dim, relation: str, b: Dim) -> None:
        """Check the same relations as `assume`, but inside the graph, so that every runtime checks them."""
        left, right = self.tensor(a, torch.int64), self.tensor(b, torch.int64)
        holds = self.less_equal(left, right) if relation == "<=" else self.equal(left, right)
        self.require(self.logical_not(holds) if relation == "!=" else holds, message=f"expected {a} {relation} {b}")

    def warn(self, topic: str, advice: str) -> None:
        """Record a warning at the current op, unless there is already one on this topic."""
        self.context.warnings.setdefault(topic, f"{self.origins[-1]}: {advice}")


def axis_of(x: Value, dim: int) -> int:
    """Return `dim` counted from the front. As in torch, a 0-d tensor counts as having one axis."""
    return operator.index(dim) % max(x.rank, 1)
