import inspect

import pytest
import torch

from tests.helpers import precision
from tests.helpers.precision import at, language, precisions, tokens
from tracemark import Converter, InputError, UsageError
from tracemark.passes.precision.policy import parse_rule
from tracemark.precision import Budget, Plan, Policy, Rule

LINES, FIRST_LINE = inspect.getsourcelines(precision.Language.forward)
LAST_LINE = f"precision.py:{FIRST_LINE + len(LINES) - 1}"


@pytest.mark.parametrize(
    ("rules", "wide"),
    [
        ([Rule("fp32", module="up")], {"up"}),
        ([Rule("fp32", module="[qd]*")], {"query", "down"}),
        ([Rule("fp32", kind="linear"), Rule("fp16", module="down")], {"query", "up", ""}),
        ([Rule("fp32", line=LAST_LINE)], {"up", "down", ""}),
        ([Rule("fp32", line=LAST_LINE, module="up", entrypoint="main")], {"up"}),
    ],
)
def test_rules_pick_ops_and_the_last_wins(rules, wide):
    graph = at(Policy("fp16", rules))._module.entry_points["main"].graph
    layers = [op for op in graph if op.kind == "linear"]
    assert {op.origins[-1].module_path for op in layers if op.result.dtype == torch.float32} == wide


def test_a_rule_for_an_entry_point(tmp_path):
    converter = (
        Converter()
        .add_exported_program(language()[1], entrypoint_name="exact")
        .add_exported_program(language()[1], entrypoint_name="quick")
    )
    program = converter.convert(precision=Policy("fp32", [Rule("fp16", entrypoint="quick")]))
    for name, expected in (("exact", "fp32"), ("quick", "fp16")):
        program.save_onnx(tmp_path / "m.onnx", entrypoint_name=name)
        assert precisions(tmp_path / "m.onnx", "MatMul")["up"] == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "half", "'half' is unknown; choose one of: fp32, fp16, bf16, int8, int4, fp8"),
        (lambda: torch.float16, "takes a name such as 'fp16'"),
        (lambda: Policy("fp16", [Rule("fp32")]), "at least one of: entrypoint, module, kind, line"),
        (lambda: Policy("fp16", ["fp32"]), "a list of tracemark.precision.Rule"),
        (lambda: Policy("fp16", [Rule("fp32", line="42")]), "not a place in the source"),
        (lambda: Policy("fp16", [Rule("fp32", module="upp")]), "matches no op.*module are: down, embedding"),
        (lambda: Policy("fp16", [Rule("fp32", kind="Gemm")]), "matches no op.*kind are: add, attention"),
        (lambda: Policy("fp16", [Rule("fp32", entrypoint="other")]), "entrypoint are: main"),
        (lambda: Policy("fp16", [Rule("fp32", line="precision.py:1")]), r"line are: .*precision\.py:"),
        (lambda: Policy("fp16", [Rule("fp16", module="absent", force=True)]), "matches no op"),
        (lambda: Policy("fp32", [Rule("fp16", module="norm")]), "stays in fp32, as .*; add force"),
        (lambda: Policy("fp32", [Rule("int8", module="norm")]), "no op with a weight to quantise.*gather, linear"),
        (lambda: Policy("int4", block_size=24), "one of 0, 16, 32"),
        (lambda: Policy("int8", convert_io=True), "convert_io needs"),
        (lambda: Policy("int8", budget=Budget(min_cosine=0.9)), "needs samples"),
        (lambda: Policy("int8", samples={"other": [tokens(1, 2)]}), "lists by: main"),
        (lambda: Policy("fp16", convert_io=1), "convert_io takes True or False, not 1"),
        (lambda: Rule("fp16", module="norm", force="no"), "force takes True or False"),
        (lambda: Plan("plan.json"), "comes from Plan.load"),
        (lambda: Budget(), "needs a number"),
        (lambda: Budget(min_cosine=0.9, metric=max), "max_error is the bound"),
        (lambda: parse_rule("fp32,modul=up"), "has 'modul'"),
    ],
)
def test_mistakes_say_what_is_valid(make, message):
    with pytest.raises(UsageError, match=message):
        at(make())


def test_a_rule_reads_back_from_its_text():
    rule = Rule("int8", module="*.up", line="model.py:4-9", force=True)
    assert parse_rule(str(rule)) == rule


def test_samples_are_arguments_or_named_arrays_and_are_checked(tmp_path):
    ids, mask = tokens(2, 9)
    for number, sample in enumerate([(ids, mask), {"mask": mask.numpy(), "ids": ids.tolist()}]):
        at(Policy("int8-static", samples=[sample])).save_asset(tmp_path / f"{number}.tmk")
    assert (tmp_path / "0.tmk").read_bytes() == (tmp_path / "1.tmk").read_bytes()
    with pytest.raises(InputError, match="sample 1 for 'main' does not fit: input 'mask' is missing"):
        at(Policy("int8-static", samples=[(ids, mask), ids]))
