"""How a torch operator becomes IR: the table of lowerings, and the builder they write with."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias, TypeVar

import torch
from torch.fx import Node

from tracemark.converter.fx.interface import Names
from tracemark.converter.fx.torch_private import OpOverload
from tracemark.ir import Builder, Dim, Graph, Symbol, SymDim, Value, dims
from tracemark.signatures.signature import Condition

Lowering: TypeAlias = Callable[..., Any]
"""Takes a `LoweringBuilder` and the operator's arguments, and returns its results.

Tensors are `Value`s and ints are `Dim`s. It returns NotImplemented to leave a case to torch's decomposition, and raises
`Unsupported` to refuse it. One registered for an in-place operator returns the new value of what that writes.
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
    """What the lowerings of one entry point share."""

    graph: Graph
    dispatch: Callable[..., Any]
    lowerings: Mapping[object, Lowering]
    traced_sizes: Mapping[Symbol, Dim]
    """Each input size's twin, which has the narrower range that tracing assumed."""
    data_ranges: Callable[[Any], tuple[float, float]]
    """The range that the export established for one of its data-dependent symbols."""
    size_names: Names
    conditions: dict[str, Condition] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)
    active_calls: list[object] = field(default_factory=list)
    size_numbers: "count[int]" = field(default_factory=count)
    identity: object = field(default_factory=object)
    """Stands for this import in the key of a cache, without keeping its graph alive."""

    def find(self, target: object) -> Lowering | None:
        lowering = self.lowerings.get(target)
        if lowering is None and isinstance(target, OpOverload):
            return self.lowerings.get(target.overloadpacket) or self.lowerings.get(target.name())
        return lowering


class LoweringBuilder(Builder):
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
        """Whether the program uses that one of the current node's several results."""
        users = self.node.users if self.node else ()
        return any(user.target is not operator.getitem or (user.args[1] == position and user.users) for user in users)

    def new_size(self, lower: float = 0, upper: float = math.inf, example: int | None = None) -> SymDim:
        """A size that is known only once the op that `binds` it has run."""
        name = self.context.size_names.unique(f"u{next(self.context.size_numbers)}")
        return Symbol(name, lower, upper, example).dim

    def as_size(
        self, scalar: Value, lower: float = -math.inf, upper: float = math.inf, example: int | None = None
    ) -> SymDim:
        """A one-element tensor as a size. The caller vouches for the range."""
        size = self.new_size(lower, upper, example)
        self.bind_size(self.cast(self.reshape(scalar, ()), torch.int64), binds=(size,))
        return size

    def assumes_at_most(self, a: Dim, b: Dim) -> bool:
        """Whether `a <= b` wherever tracing looked. If that leaves sizes out, the runtime is told to refuse them."""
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
        """Like `assume`, but checked inside the graph, and so by any runtime."""
        left, right = self.tensor(a, torch.int64), self.tensor(b, torch.int64)
        holds = self.less_equal(left, right) if relation == "<=" else self.equal(left, right)
        self.require(self.logical_not(holds) if relation == "!=" else holds, message=f"expected {a} {relation} {b}")

    def warn(self, topic: str, advice: str) -> None:
        """Warn once a topic, at the first op it concerns."""
        self.context.warnings.setdefault(topic, f"{self.origins[-1]}: {advice}")


def axis_of(x: Value, dim: int) -> int:
    """torch lets a 0-d tensor be indexed as if it had one axis."""
    return operator.index(dim) % max(x.rank, 1)
