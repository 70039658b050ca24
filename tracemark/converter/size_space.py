"""Picks input sizes, other than the example's, that an exported program accepts."""

import ast
from collections.abc import Callable, Iterator

from torch.export import ExportedProgram

from tracemark.converter.accepted_sizes import read_sizes
from tracemark.converter.fx.interface import user_inputs
from tracemark.converter.rehearsal import Sizes
from tracemark.converter.shapes.conditions import as_size_expression
from tracemark.ir import Symbol, dims
from tracemark.signatures import size_expressions

_LONGEST_SEARCH = 4096
_LARGE_FACTORS = (1021, 1024, 31, 32, 2)
"""What a size is multiplied by to make it large. The first that the export's guards allow is taken."""


class SizeSpace:
    """The input sizes that the converted program would accept, by the names of torch's symbols."""

    def __init__(self, program: ExportedProgram) -> None:
        inputs = user_inputs(program)
        sizes = read_sizes(program, inputs, {one.node: one.path for one in inputs if not one.is_baked_in})
        self.symbols: dict[str, Symbol] = sizes.by_torch_name
        self._example = {name: symbol.example or 0 for name, symbol in self.symbols.items()}
        torch_names = {symbol.name: name for name, symbol in self.symbols.items()}
        trees = [as_size_expression(condition, torch_names) for condition in sizes.conditions]
        self._tests = list(map(size_expressions.formula, trees))
        self._derived: dict[str, Callable[[Sizes], int]] = {}
        for tree in trees:
            self._derive_from(tree)
        self.free = [name for name in self.symbols if name not in self._derived]

    def require(self, condition: str) -> None:
        self._tests.append(size_expressions.formula(size_expressions.parse(condition)))

    def accepts(self, sizes: Sizes) -> bool:
        in_range = all(symbol.lower <= sizes[name] <= symbol.upper for name, symbol in self.symbols.items())
        return in_range and all(holds(test, sizes) for test in self._tests)

    def extreme(self, size: int | str, but: str | None = None) -> Sizes:
        """Each size, `but` for one, as near to a number or to "large" as is accepted."""
        sizes: Sizes = self._example
        for name in (one for one in self.free if one != but):
            large = [int(min(self._example[name] * factor, self.symbols[name].upper)) for factor in _LARGE_FACTORS]
            choices = (self._with(sizes, name, one) for one in ([size] if isinstance(size, int) else large))
            sizes = next(filter(self.accepts, choices), sizes)
        return sizes

    def varying(self, name: str, others: int | str) -> Iterator[Sizes]:
        """That size from 0 up to the example's, with the others at an `extreme`."""
        base = self.extreme(others, but=name)
        return (self._with(base, name, size) for size in range(min(self._example[name], _LONGEST_SEARCH)))

    def _with(self, sizes: Sizes, name: str, size: int) -> Sizes:
        changed = {**sizes, name: size}
        for derived, value in self._derived.items():
            changed[derived] = value(changed)
        return changed

    def _derive_from(self, condition: ast.expr) -> None:
        """An equality such as `total == past + length` gives its largest size in terms of the others."""
        if not (isinstance(condition, ast.Compare) and isinstance(condition.ops[0], ast.Eq)):
            return
        symbols = {name: Symbol(name) for name in self.symbols}
        difference = ast.BinOp(condition.left, ast.Sub(), condition.comparators[0])
        if (gap := dims.from_syntax(difference, {name: one.dim for name, one in symbols.items()})) is None:
            return
        candidates = sorted(size_expressions.names_in(condition) - self._derived.keys())
        for name in sorted(candidates, key=lambda name: -self._example[name]):
            for value in (symbols[name].dim - gap, symbols[name].dim + gap):
                if symbols[name] not in dims.symbols(value):
                    self._derived[name] = size_expressions.formula(size_expressions.parse(str(value)))
                    return


def holds(test: size_expressions.Formula, sizes: Sizes) -> bool:
    try:
        return bool(test(sizes))
    except (ArithmeticError, ValueError):
        return False
