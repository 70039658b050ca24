"""Keeps what a trace assumes about symbolic numbers.

What it assumes of input sizes is a *guard*, which holds for a whole call. What it assumes of a number that is read from
data is checked where that happens, and may be relied on only until the end of the enclosing branch or loop body.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import sympy
import torch

from tracemark.converter.fx.torch_private import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    SymNode,
    int_oo,
    statically_known_true,
)
from tracemark.converter.shapes.input_sizes import TRACING_LOWER_BOUND

_FACTS = {"axioms", "divisible", "size_like", "replacements", "var_to_range"}
"""Where torch keeps what it assumes. Its later releases have no `size_like`."""
_CACHES = {
    name: method
    for name, method in vars(ShapeEnv).items()
    if hasattr(method, "cache_clear") and name != "get_implications"
}
"""The methods that remember results which rest on the facts. Each release of torch has others."""


class Listener(Protocol):
    @property
    def is_in_operator(self) -> bool:
        """Whether torch is working out an operator's result, and no Python of the model's is running."""

    def guarded(self, guard: sympy.Basic) -> None:
        """Take note that the trace now assumes this of the input sizes."""

    def asserted(self, condition: sympy.Basic) -> None:
        """Check at run time what the trace now assumes of the data."""

    def answer(self, question: sympy.Basic) -> sympy.Basic:
        """Give the value of an expression that depends on the data."""


class Assumptions(ShapeEnv):
    """torch's record of symbols, which tells a listener of all that it assumes."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False, tracked_fakes=[])
        self.listener: Listener | None = None
        self.arithmetic: dict[Any, SymNode] = {}
        """The results of arithmetic so far, which can owe something to what was assumed."""
        self._examples: dict[sympy.Basic, sympy.Basic] = {}

    def number(self, expression: sympy.Basic) -> Any:
        """Return the symbolic number of an expression."""
        if isinstance(expression, sympy.logic.boolalg.Boolean) and not expression.is_Symbol:
            return torch.SymBool(SymNode(expression, self, bool, None))
        kind, pytype = (torch.SymInt, int) if expression.is_integer else (torch.SymFloat, float)
        return kind(SymNode(expression, self, pytype, None))

    def new_size(self) -> torch.SymInt:
        """Return a size that is known only at run time."""
        return self.bounded_like(self.create_unbacked_symint(), [0, None])  # type: ignore[no-any-return]

    def bounded_like(self, number: Any, values: Sequence[Any]) -> Any:
        """Return a number that was just read from data, which is known to be between some values. None is infinite."""
        if isinstance(number, torch.SymInt) and all(isinstance(one, int | torch.SymInt | None) for one in values):
            # A symbolic value's own lower bound may be only what tracing assumes, but its sign is certain.
            lowest = [
                one if isinstance(one, int) else 0 if statically_known_true(one >= 0) else -int_oo
                for one in values
                if one is not None
            ]
            highest = [one if isinstance(one, int) else int_oo for one in values]
            self.constrain_symbol_range(number.node.expr, min(lowest), max(highest))
        return number

    def note_example(self, symbol: torch.SymInt, number: torch.SymInt) -> None:
        """Remember the example's value of a symbol that abbreviates a number. torch is not told of it."""
        if (value := self.example_size(number)) is not None:
            self._examples[symbol.node.expr] = sympy.Integer(value)

    def example_size(self, size: torch.SymInt) -> int | None:
        """Return the value that the example's sizes give an int, or None if it depends on the data."""
        value = size.node._expr.xreplace(self._examples | self.backed_var_to_val)
        return size.node.hint if value.free_symbols else int(value)

    def stand_in_for(self, symbol: sympy.Symbol) -> sympy.Symbol:
        """Replace an input size, until the scope ends, by a symbol that has no example and is not assumed to be 2."""
        bounds, stand_in = self.var_to_range[symbol], self.create_unbacked_symint().node.expr
        self.pending_fresh_unbacked_symbols.clear()
        self.constrain_symbol_range(stand_in, 0 if bounds.lower == TRACING_LOWER_BOUND else bounds.lower, bounds.upper)
        self.replacements[symbol] = stand_in
        self.num_deferred_runtime_asserts += 1
        self._forget_results()
        return stand_in

    def known_value(self, truth: torch.SymBool) -> bool | None:
        """Return a symbolic bool's value if what is assumed settles it."""
        value = self._maybe_evaluate_static(truth.node.expr)
        return None if value is None else bool(value)

    def forget_answers(self) -> None:
        for name, method in _CACHES.items():
            if "evaluate_expr" in name:
                method.cache_clear()

    def take_for_granted(self, truth: torch.SymBool | bool) -> None:
        """Rely on something that is known to hold, as a branch's test does inside the branch."""
        if isinstance(truth, torch.SymBool):
            with self.unheard():
                self.guard_or_defer_runtime_assert(truth.node.expr, "")

    @contextmanager
    def unheard(self) -> Iterator[None]:
        listener, self.listener = self.listener, None
        try:
            yield
        finally:
            self.listener = listener

    @contextmanager
    def scope(self, keeps_guards: bool = True) -> Iterator[None]:
        """Forget, on leaving, what was assumed about the numbers from data that existed before, or about any."""
        facts = {name: getattr(self, name).copy() for name in _FACTS & vars(self).keys()}
        guards, assertions = list(self.guards), self.num_deferred_runtime_asserts
        try:
            yield
        finally:
            new_guards = self.guards[len(guards) :]
            if self.num_deferred_runtime_asserts > assertions or (new_guards and not keeps_guards):
                self.guards = guards
                self._return_to(facts)
                with self.unheard():
                    for guard in new_guards if keeps_guards else ():
                        self.evaluate_expr(guard.expr)

    def _return_to(self, facts: dict[str, Any]) -> None:
        inner = self.var_to_range.keys() - facts["var_to_range"].keys()
        for name in ("replacements", "var_to_range"):
            facts[name] |= {symbol: fact for symbol, fact in getattr(self, name).items() if symbol in inner}
        vars(self).update(facts)
        self._forget_results()

    def _forget_results(self) -> None:
        vars(self).update({name: count + 1 for name, count in vars(self).items() if name.endswith("_version_counter")})
        self._prev_cache_key = self._get_key()
        self.arithmetic.clear()
        for method in _CACHES.values():
            method.cache_clear()

    def evaluate_sym_node(self, sym_node: SymNode, *args: Any, **kwargs: Any) -> Any:
        # With a fallback, torch goes on in a way that is right whatever the answer, so there is nothing to assume.
        fallback = kwargs.get("fallback_value")
        if fallback is not None and sym_node.hint is fallback and self.listener and self.listener.is_in_operator:
            return sympy.sympify(fallback)
        return super().evaluate_sym_node(sym_node, *args, **kwargs)

    def _evaluate_expr(self, orig_expr: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        known = len(self.guards)
        try:
            value = super()._evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if self.listener is None:
                raise
        else:
            if self.listener and len(self.guards) > known:
                self.listener.guarded(self.guards[-1].expr)
            return value
        return self.listener.answer(orig_expr)

    def _make_data_dependent_error(self, expr: Any, unhinted_expr: Any, **kwargs: Any) -> GuardOnDataDependentSymNode:
        # torch's own error takes long to word, and logs advice on its way.
        return GuardOnDataDependentSymNode(expr, f"the value of {unhinted_expr} depends on the data")

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:  # type: ignore[override]
        known = self.num_deferred_runtime_asserts
        holds = super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node)
        if self.listener and self.num_deferred_runtime_asserts > known:
            self.listener.asserted(orig_expr)
        return bool(holds)
