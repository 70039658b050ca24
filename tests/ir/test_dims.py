import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tracemark.ir import Symbol, dims
from tracemark.signatures import size_expressions

N, M, SIGNED = Symbol("n"), Symbol("m", 1, 9), Symbol("k", -6, 6)
n, m = N.dim, M.dim

OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (dims.minimum, min),
    (dims.maximum, max),
]
trees = st.recursive(
    st.sampled_from([N, M, SIGNED]) | st.integers(-8, 8),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)


def evaluate(tree, values=None):
    if isinstance(tree, tuple):
        return tree[0][values is not None](evaluate(tree[1], values), evaluate(tree[2], values))
    return tree if isinstance(tree, int) else tree.dim if values is None else values[tree]


@settings(max_examples=600, derandomize=True, deadline=None)
@given(trees, st.integers(0, 30), st.integers(1, 9), st.integers(-6, 6))
def test_simplification_bounds_and_text_agree_with_python(tree, first, second, third):
    values = {N: first, M: second, SIGNED: third}
    try:
        want = evaluate(tree, values)
    except ZeroDivisionError:
        assume(False)
    dim = evaluate(tree)
    assert dims.substitute(dim, values) == want
    assert dims.bounds(dim)[0] <= want <= dims.bounds(dim)[1]
    by_name = {symbol.name: value for symbol, value in values.items()}
    assert size_expressions.formula(size_expressions.parse(str(dim)))(by_name) == want


def test_equal_polynomials_are_one_object():
    assert (n + 1) * (m + 2) is n * m + 2 * n + m + 2
    assert n - n == 0
    assert (6 * n * m + 6 * m) // (2 * n + 2) is 3 * m
    assert (4 * n + 3) // 4 is n
    assert ((n + 1) // 2 + 1) // 2 is (n + 3) // 4


def test_equality_is_yes_no_or_unknown():
    assert dims.differ(n, n + 1)
    assert dims.differ(m, 10)
    assert n != m
    assert not dims.differ(n, m)


def test_order_is_proved_through_calls():
    assert dims.at_most(dims.minimum(n, 8), n)
    assert dims.at_most(n // 2, n)
    assert dims.at_most(n, dims.ceil_divide(n, 4) * 4)
    assert not dims.at_most(1, n)
    assert dims.minimum(m, 9) is m


def test_order_is_proved_between_products():
    assert dims.at_most(n, n * m)
    assert not dims.at_most(m, n * m)
    assert m % (m * (m + 1)) is m


def test_a_size_has_no_truth_value():
    with pytest.raises(TypeError, match="not known until"):
        bool(n)
