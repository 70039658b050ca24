import json
from functools import cache

import pytest
import torch
from torch import nn

from tests.helpers.parity import export
from tests.helpers.precision import at, language, on_runtime, precisions, simulated, tokens
from tracemark import ArtifactError, ConversionError, UsageError
from tracemark.precision import Budget, Plan, Policy, Rule


class Branches(nn.Module):
    """Equal layers that count unequally in the output, so each one's own error says nothing of its harm."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))

    def forward(self, x):
        return sum(layer(x) * gain for layer, gain in zip(self.layers, (1, 1, 30, 1, 10, 1), strict=True))


@cache
def branches():
    torch.manual_seed(0)
    module = Branches().requires_grad_(False)
    return module, export(module, (torch.randn(2, 64),), [(0,)]), [(torch.randn(40, 64),) for _ in range(2)]


def within(precision, rules=(), **bounds):
    return at(Policy(precision, rules, samples=branches()[2], budget=Budget(**bounds)), branches()[1])


def layer_precisions(program):
    layers = (op for op in program._module.entry_points["main"].graph if op.kind.endswith("linear"))
    return [dict(op.notes)["precision"] for op in layers]


@pytest.mark.parametrize(
    ("least", "expected"),
    [
        (0.99, "int4 int4 int4 int4 int4 int4"),
        (0.999, "int4 int4 int8 int4 int4 int4"),
        (0.9999, "int4 int4 int8 int4 int8 int4"),
    ],
)
def test_only_the_ops_that_matter_are_widened(least, expected, tmp_path):
    program, x = within("int4", min_cosine=least), torch.randn(200, 64)
    assert layer_precisions(program) == expected.split()
    program.save_asset(tmp_path / "m.tmk")
    assert torch.cosine_similarity(on_runtime(tmp_path / "m.tmk", x), branches()[0](x)).mean() >= least


def test_the_report_names_the_line_the_module_and_the_reason():
    report = str(within("int4", min_cosine=0.999).precision_plan).splitlines()
    assert "on the samples: cosine 0.999" in report[1]
    (place,) = [index for index, line in enumerate(report) if line.endswith("  int8")]
    assert "test_budget.py:" in report[place]
    assert report[place + 1].startswith("    linear: in int4 it would cause ") and "(layers.2)" in report[place + 1]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8-dynamic-tensor", "int8-static", "fp8"])
def test_a_bound_on_the_error_holds(precision):
    module, _, samples = branches()

    def error(program):
        return max(float((simulated(program, *one) - module(*one)).abs().max()) for one in samples)

    bound = error(within(precision, max_error=1e9)) / 2
    program = within(precision, max_error=bound)
    assert 0 < error(program) <= bound
    assert layer_precisions(program)[2] != precision == layer_precisions(program)[0]


def test_a_metric_of_the_users_own_and_gradients_turned_off():
    def mean_square(outputs, expected):
        return (outputs[0] - expected[0]).square().mean()

    with torch.inference_mode():
        assert layer_precisions(within("int4", metric=mean_square, max_error=0.5)).count("int8") == 1
    with pytest.raises(UsageError, match="metric raised ZeroDivisionError"):
        within("int4", metric=lambda *_: 1 / 0, max_error=1)


def test_classes_are_a_budget_too():
    class Classifier(Branches):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    module, samples = Classifier().requires_grad_(False), branches()[2]
    program = at(Policy("int4", samples=samples, budget=Budget(min_cosine=0.97)), export(module, samples[0]))
    assert torch.cat([simulated(program, *one) == module(*one) for one in samples]).float().mean() >= 0.97


@pytest.mark.parametrize(("rules", "least"), [([Rule("int4", module="layers.2")], 0.9999), ([], 1.0)])
def test_a_budget_that_cannot_be_met_gives_the_best_reached(rules, least):
    with pytest.raises(
        ConversionError, match=r"cannot be met in int4: the best reached is cosine [01]\.\d+ \(at least"
    ):
        within("int4", rules, min_cosine=least)


@pytest.mark.parametrize(
    "policy",
    [
        lambda: Policy("int8-static", samples=[tokens(2, 30)], budget=Budget(min_cosine=0.9999)),
        lambda: Policy("bf16", [Rule("fp16", module="norm", force=True), Rule("int4", module="up")], block_size=16),
    ],
)
def test_a_saved_plan_gives_the_same_bytes_without_samples(policy, tmp_path):
    program, path = at(policy()), tmp_path / "plan.json"
    program.precision_plan.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    program.save_asset(tmp_path / "first.tmk")
    at(Plan.load(path)).save_asset(tmp_path / "second.tmk")
    assert (tmp_path / "first.tmk").read_bytes() == (tmp_path / "second.tmk").read_bytes()


def edited(tmp_path, change):
    at("int8").precision_plan.save(tmp_path / "plan.json")
    stored = json.loads((tmp_path / "plan.json").read_text())
    change(stored)
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    return Plan.load(tmp_path / "plan.json")


def test_a_plan_can_be_edited(tmp_path):
    at(edited(tmp_path, lambda plan: plan["ops"]["main/up/linear#0"].update(precision="int4"))).save_asset(
        tmp_path / "m.tmk"
    )
    assert precisions(tmp_path / "m.tmk", "MatMulNBits")["up"] == "int4"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda plan: plan.update(format_version=3), ArtifactError, r"plan\.json has format version 3"),
        (lambda plan: plan.update(blok_size=2), ArtifactError, "'blok_size' is unknown"),
        (lambda plan: plan.clear(), ArtifactError, "not a precision plan"),
        (lambda plan: plan["ops"]["main/up/linear#0"].update(precision="int3"), ArtifactError, "up/linear#0.*'int3'"),
        (lambda plan: plan["ops"]["main/up/linear#0"].update(precision="int8-static"), UsageError, "needs ranges"),
        (lambda plan: plan["ops"]["main/norm/rms_norm#0"].update(precision="int8"), UsageError, "cannot take int8"),
        (lambda plan: plan["ops"].pop("main/up/linear#0"), UsageError, "another model: it lacks main/up/linear#0"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(change, error, message, tmp_path):
    with pytest.raises(error, match=message):
        at(edited(tmp_path, change), language()[1])
