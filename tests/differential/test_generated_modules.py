"""A short, seeded run of the generated modules, and checks that its judge can tell right from wrong."""

from contextlib import closing

import pytest
import torch

from tests.differential.judge import judge
from tests.differential.programs import SOURCE
from tests.differential.search import Worker, search
from tracemark.converter.lowerings import LOWERINGS

PROGRAMS = 40


def test_generated_modules_match_eager_or_are_refused():
    findings = search(PROGRAMS, seed=0)
    assert not findings.failures, "\n".join(map(str, findings.failures))
    assert findings.counts["converted"] >= 0.8 * PROGRAMS, findings
    assert findings.counts["compared"] >= 5 * PROGRAMS, findings


def program(result, data):
    inputs = f"{data}, {data}"
    parts = {"members": "super().__init__()", "body": f"return {result}", "shapes": None}
    return SOURCE.format(**parts, example=inputs, calls=f"yield {inputs}")


@pytest.mark.parametrize(
    ("lowering", "fault"),
    [(lambda b, x: b.mul(x, -1.001), "a value is wrong"), (lambda b, x: 1 / 0, "conversion fails on a bug")],
)
def test_a_planted_fault_is_found(lowering, fault, monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.neg.default, lowering)
    assert judge(program("-x", "torch.randn(3, 4)")).fault == fault


def test_rounding_in_an_ill_conditioned_program_is_no_fault(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.neg.default, lambda b, x: b.mul(x, -1 - 2**-23))
    verdict = judge(program("-x + y", "torch.rand(3, 4) + 100_000"))
    assert (verdict.fault, verdict.counts["compared"]) == ("", 2)


def test_a_crash_is_a_fault():
    with closing(Worker()) as worker:
        assert worker.judge("import os; os._exit(1)").fault == "the process dies or hangs"


def test_a_check_that_is_missing_is_found_even_if_its_result_is_unused(monkeypatch):
    source = program("y", "torch.randn(3, 4)").replace(
        "return y", "v0 = x[(x[0] > 9).long() - (x.sum() > 99) * 9]\n        return y + 1"
    )
    source = source.replace("yield torch.randn(3, 4)", "yield torch.full((3, 4), 50.0)")
    assert judge(source).fault == ""
    monkeypatch.setitem(
        LOWERINGS, torch.ops.aten.index.Tensor, lambda b, x, indices: b.expand(b.select(x, 0, 0), (4, 4))
    )
    assert judge(source).fault == "a call that eager rejects is accepted"
