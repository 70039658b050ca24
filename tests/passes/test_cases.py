"""Runs the cases in `cases/*.ir`. A file holds the cases of one pass or fusion, and a case looks like this:

    # case: negating twice changes nothing
    # passes: simplify, dead-code
    def main(x: float32[4]):
        negative = neg(x)
        y = neg(negative)
        return {"y": y}
    # becomes:
    def main(x: float32[4]):
        return {"y": x}

A case whose IR must stay as it is ends with `# unchanged` instead. Every case also runs on random inputs before and
after the passes, and must give the same results.

A pass goes by its `Pass.name`, and is found in `tracemark/passes/pipeline.py`. `lower standard 20` stands for all the
passes that lower to that ONNX target and opset. Data is made up for each `weight(type, label)`. Give a weight more than
16 elements, since a smaller one is printed as its numbers.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.helpers.ir import assert_becomes
from tracemark.backends.targets.onnx import onnx_target
from tracemark.passes import pipeline
from tracemark.passes.manager import Pass

PASSES = {
    one.name: one
    for value in vars(pipeline).values()
    for one in (value if isinstance(value, tuple | list) else [value])
    if isinstance(one, Pass)
}
ONLY_ADD_NOTES = {"note-precision", "note-widening"}

CASE = re.compile(
    r"# case: (?P<claim>.+)\n# passes: (?P<passes>.+)\n(?P<before>(?s:.+?))"
    r"^# (?:becomes:\n(?P<after>(?s:.+))|unchanged\s*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Case:
    title: str
    passes: list[str]
    before: str
    after: str


def read_cases(path):
    text = path.read_text(encoding="utf-8")
    starts = [found.start() for found in re.finditer("^# case:", text, re.MULTILINE)]
    assert starts, f"{path} has no line that starts with '# case:'"

    def placed(match, group):
        """Pad the IR with empty lines, so that an error in it gives its line in the file."""
        return "\n" * text.count("\n", 0, match.start(group)) + match[group]

    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        match, line = CASE.fullmatch(text, start, end), text.count("\n", 0, start) + 1
        assert match, f"{path}:{line}: a case needs '# passes:', its IR, and then '# becomes:' or '# unchanged'"
        yield Case(
            f"{path.stem}: {match['claim']}",
            [name.strip() for name in match["passes"].split(",")],
            placed(match, "before"),
            placed(match, "after" if match["after"] else "before"),
        )


def passes_named(name):
    if name.startswith("lower "):
        _, target, opset = name.split()
        return pipeline.lowering_passes(onnx_target(target, int(opset)))
    assert name in PASSES, f"pipeline.py has no pass named {name!r}; it has {', '.join(PASSES)}"
    return [PASSES[name]]


CASES = [case for path in sorted(Path(__file__).with_name("cases").glob("*.ir")) for case in read_cases(path)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_case(case):
    assert_becomes(case.before, [one for name in case.passes for one in passes_named(name)], case.after)


def test_every_pass_has_a_case_that_it_changes():
    covered = {name for case in CASES if case.after != case.before for name in case.passes}
    missing = PASSES.keys() - ONLY_ADD_NOTES - covered
    assert not missing, f"add a case with '# becomes:' to tests/passes/cases/ for: {', '.join(sorted(missing))}"
