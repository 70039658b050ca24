"""Draws programs. A program is Python source that defines `Net`, `dynamic_shapes`, `example()` and `calls()`."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from string import Template

import torch
from hypothesis import strategies as st

from tests.differential.statements import FLOATS, KINDS, MEMBERS

SOURCE = """\
import torch
import torch.nn.functional as F
from torch.export import Dim

class Net(torch.nn.Module):
    def __init__(self):
        {members}

    def forward(self, x, y):
        {body}

dynamic_shapes = {shapes}

def example():
    return {example}

def calls():
    {calls}
"""

# Each has the shapes, the example's rows, and the second input's rows when those are tied to the first's.
SHAPES = [
    ("({0: Dim.AUTO}, {0: Dim.AUTO})", (5, 5), lambda rows: rows),
    ("({0: Dim.AUTO}, {0: Dim.AUTO})", (6, 6), lambda rows: rows),
    ("({0: Dim.AUTO}, {0: Dim.AUTO})", (7, 3), None),
    ("({0: Dim.AUTO}, None)", (6, 1), lambda rows: 1),
    ('({0: Dim("n", min=2, max=999)}, None)', (5, 1), lambda rows: 1),
]
ROWS = [5, 1, 0, 2, 1, 0, 3, 4, 6, 7, 8, 9, 12, 33, 100, 1001, 60_000]
SECOND_DTYPES = ["float32", "float32", "float32", "float64", "float16", "int64", "int32", "bool"]
_TRIAL_GROWTH = 36


@dataclass(frozen=True)
class Program:
    source: str
    templates: frozenset[str]


@cache
def _indices(count):
    # `st.integers` also draws constants from the project's source, so a seed would not last.
    return st.sampled_from(range(count))


def _pick(draw, options):
    return options[draw(_indices(len(options)))]


def _several(draw, strategy, most):
    """`st.lists` is mostly short, which would waste conversions. This is mostly long, and still shrinks to nothing."""
    slot = st.tuples(st.sampled_from([False, True, True, True, True]), strategy)
    return [value for is_used, value in (draw(slot) for _ in range(most)) if is_used]


@st.composite
def _statements(draw):
    """A template, its text with the choices made, how far back its operands are, and whether to return its result."""
    template = _pick(draw, _pick(draw, KINDS))
    text = re.sub(r"\{(.*?)\}", lambda choice: _pick(draw, choice[1].split("|")), template)
    return template, text, _pick(draw, [0, 0, 0, 1, 1, 2, 3]), _pick(draw, range(6)), _pick(draw, [False, False, True])


class _Body:
    """The lines of `forward`. Each is tried in eager at two sizes, and kept if it runs at both."""

    def __init__(self, trials):
        self.lines, self.templates, self.names, self.returned = [], set(), ["y", "x"], {}
        self._scopes = []
        for inputs in trials:
            scope = {"torch": torch, "F": torch.nn.functional, "self": torch.nn.Module()}
            exec("\n".join([*MEMBERS.values(), f"x, y = {inputs}", "n, m = len(x), len(y)"]), scope)
            self._scopes.append(scope)

    def add(self, template, text, first, second, is_returned):
        recent, new = self.names[::-1], f"v{len(self.names) - 2}"
        for shift in range(len(recent)):
            a, b = recent[(first + shift) % len(recent)], recent[second % len(recent)]
            if self._runs(line := Template(text).substitute(a=a, b=b, v=new), new):
                self.lines += re.sub(r"^(if .*): ", r"\1:\n    ", line).replace("; ", "\n").splitlines()
                self.templates.add(template)
                if "$v" in text:
                    # What no later tensor is made from is always returned.
                    self.returned = {name: kept for name, kept in self.returned.items() if kept or name != a}
                    self.returned[new] = is_returned
                    self.names.append(new)
                return

    def _runs(self, line, new):
        with suppress(Exception), torch.no_grad():
            for scope in self._scopes:
                scope[new] = scope["x"]
                exec(line, scope)
            small, large = (scope[new] for scope in self._scopes)
            # A size that grew with the square of the rows would not fit in memory in the longest calls.
            return small.ndim == large.ndim <= 4 and large.numel() <= min(14 * max(small.numel(), 1), 2000)
        return False


@lru_cache
def _body(trials, statements):
    body = _Body(trials)
    for statement in statements:
        body.add(*statement)
    return body


def _inputs(data, rows, dtype):
    x, y = (Template(one).substitute(rows=count) for one, count in zip(data, rows, strict=True))
    if "float" not in dtype:
        y = f"torch.randint(-3, 4, ({rows[1]}, 4))"
    return f"{x}, {y}" if dtype == "float32" else f"{x}, ({y}).to(torch.{dtype})"


@st.composite
def _calls(draw, tied_rows, dtype):
    rows = _pick(draw, ROWS)
    other = tied_rows(rows) if tied_rows else _pick(draw, [rows, *ROWS[:-1]])
    data = _pick(draw, FLOATS), _pick(draw, FLOATS)
    if dtype == "float32" and other == rows and (shared := _pick(draw, [""] * 10 + ["x[1:], x[1:]", "x[1:], x[:-1]"])):
        return [f"x = {Template(data[0]).substitute(rows=rows + 1)}", f"yield {shared}"]
    return [f"yield {_inputs(data, (rows, other), dtype)}"]


@st.composite
def programs(draw):
    statements = _several(draw, _statements(), 7)
    (shapes, rows, tied_rows), dtype = _pick(draw, SHAPES), _pick(draw, SECOND_DTYPES)
    calls = _several(draw, _calls(tied_rows, dtype), 6)
    more = rows[0] + _TRIAL_GROWTH
    larger = more, tied_rows(more) if tied_rows else rows[1] + _TRIAL_GROWTH
    trials = [_inputs([FLOATS[0]] * 2, one, dtype) for one in (rows, larger)]
    body = _body(tuple(trials), tuple(statements))
    lines = [*body.lines, f"return {', '.join(body.returned) or 'x + 1'}"]
    text = "\n".join(lines)
    if re.search(r"\b[nm]\b", text):
        lines.insert(0, "n, m = x.shape[0], y.shape[0]")
    members = ["super().__init__()", *(line for name, line in MEMBERS.items() if f"self.{name}" in text)]
    source = SOURCE.format(
        members="\n        ".join(members),
        body="\n        ".join(lines),
        shapes=shapes,
        example=trials[0],
        calls="\n    ".join(line for call in calls for line in call) or "yield example()",
    )
    return Program(source, frozenset(body.templates))
