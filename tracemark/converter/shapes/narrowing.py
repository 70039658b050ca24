"""Reports where a converted program accepts less than its user asked for."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress

from torch.export import ExportedProgram

from tracemark.ir import Symbol
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition

FIXED_KEY = "tracemark.fixed_axes"
"""Under the program's `meta["custom"]`: a sentence for each axis that was free to be dynamic, and became fixed."""
ONE_SIDED_KEY = "tracemark.one_sided"
"""In the same place: a message for each line that depends on the data, and was kept only as it ran on the example."""

_SAMPLES = (*range(1, 34), *(2**power for power in range(6, 31)))
"""The sizes at which a condition is tried. One that rules out only an empty axis is not worth a report."""


def narrowing_report(program: ExportedProgram, sizes: Iterable[Symbol], conditions: Iterable[Condition]) -> list[str]:
    """Return a message for each line that kept only the example's case, and one that lists the narrowed axes."""
    custom = program.graph_module.meta.get("custom", {})
    axes = [*custom.get(FIXED_KEY, ()), *_bounds({size.name: size for size in sizes}, conditions)]
    heading = "the converted model does not take every size of its dynamic axes:"
    return [*custom.get(ONE_SIDED_KEY, ()), *(["\n  ".join([heading, *axes])] if axes else [])]


def _bounds(sizes: dict[str, Symbol], conditions: Iterable[Condition]) -> Iterator[str]:
    example = {name: size.example or 0 for name, size in sizes.items()}
    for condition in conditions:
        with suppress(ArithmeticError, LookupError, ValueError):
            tree = size_expressions.parse(condition.expression)
            names, holds = size_expressions.names_in(tree), size_expressions.formula(tree)
            # How one axis must compare with another is no bound on either.
            if len(names) > 1 and _compares_axes(tree, example):
                continue
            if not all(holds(example | {name: size}) for name in names & sizes.keys() for size in _SAMPLES):
                yield f"it needs {condition.expression}, because {condition.reason}"


def _compares_axes(tree: ast.expr, example: dict[str, int]) -> bool:
    """Return whether a condition sets sizes against each other, as both `a + b <= c` and `a + b - c <= 0` do."""
    if not isinstance(tree, ast.Compare):
        return False
    if all(map(size_expressions.names_in, (tree.left, *tree.comparators))):
        return True
    excess = size_expressions.formula(ast.BinOp(tree.left, ast.Sub(), tree.comparators[0]))
    changes = [excess(example | {name: _SAMPLES[-1]}) - excess(example) for name in size_expressions.names_in(tree)]
    return bool(min(changes) < 0 < max(changes))
