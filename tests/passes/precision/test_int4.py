"""What makes int4 accurate: fitted scales, int8 for sensitive weights, and rounding that is compensated on samples."""

import pytest
import torch
from torch import nn

from tests.helpers.parity import export
from tests.helpers.precision import at, on_runtime, relative_error, simulated
from tracemark import ArtifactError, ConversionError, Converter, UsageError
from tracemark.precision import Budget, Plan, Policy, Rule

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH), nn.Linear(WIDTH, WIDTH * 4)

    def forward(self, x):
        return nn.functional.layer_norm(x + self.b(self.a(x).relu() * self.c(x)), (WIDTH,))


class Stack(nn.Module):
    """Its last layer is as large as the others, so only the graph sets it apart."""

    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.last.weight = self.table.weight

    def forward(self, ids):
        return self.last(self.blocks(self.table(ids)))


@pytest.fixture(scope="module")
def stack():
    torch.manual_seed(0)
    return export(Stack().requires_grad_(False), (torch.randint(256, (2, 5)),), [(0, 1)])


def in_int8(program):
    decisions = program.precision_plan._contents.decisions
    return {key.split("/")[1] for key, one in decisions.items() if one.choice.precision == "int8"}


def stored_weight(program, width):
    """Of one layer without a bias."""
    return simulated(program, torch.eye(width)).T


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    return export(layer, (torch.ones(2, weight.shape[1]),), [(0,)])


def correlated(rows, width=128):
    """Rows from one distribution, in which a few directions hold most of the power."""
    directions = torch.randn(width, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, width) / torch.arange(1, width + 1) @ directions


def edited(plan, path, old, new):
    plan.save(path)
    path.write_text(path.read_text().replace(old, new))
    return Plan.load(path)


def test_the_layer_that_nothing_dilutes_gets_int8_with_its_table(stack):
    program = at("int4", stack)
    assert in_int8(program) == {"table", "last"}
    assert "linear: int4 would harm it most for its size: few other layers dilute its error (last)" in str(
        program.precision_plan
    )


def test_of_equal_branches_the_small_one_and_the_one_with_outliers_get_int8():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(128, rows) for rows in (128, 128, 128, 128, 16))

        def forward(self, x):
            return torch.cat([layer(x) for layer in self.layers], -1)

    module = Branches().requires_grad_(False)
    module.layers[1].weight[:, ::32] = 10
    program = at("int4", export(module, (torch.ones(2, 128),)))
    assert in_int8(program) == {"layers.1", "layers.4"}
    assert "its weight has outliers (layers.1)" in str(program.precision_plan)
    assert "it is small, so int8 costs little (layers.4)" in str(program.precision_plan)


def test_a_huge_table_does_not_make_the_layers_look_small():
    module = nn.Sequential(nn.Embedding(8192, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    assert not in_int8(at("int4", export(module, (torch.tensor([1, 2]),))))


@pytest.mark.parametrize("rule", [Rule("int4", module="last"), Rule("int4", kind="gather")], ids=str)
def test_a_rule_for_any_reader_of_a_weight_wins(stack, rule):
    assert not in_int8(at(Policy("int4", [rule]), stack))


def test_a_budget_alone_decides_and_its_plan_can_be_applied(stack):
    program = at(Policy("int4", samples=[(torch.randint(256, (2, 9)),)], budget=Budget(min_cosine=0.5)), stack)
    assert not in_int8(program)
    assert str(at(program.precision_plan, stack)) == str(program)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_weights_that_lie_on_the_codes_are_kept(size):
    codes = torch.randint(-7, 8, (32, 64)).float()
    codes[0::2, ::32], codes[1::2, ::32], codes[2] = 7, -8, 0
    weight = codes * (torch.rand(32, 1) + 0.5) * size
    assert relative_error(stored_weight(at("int4", layer_of(weight)), 64) / size, weight / size) < 1e-6


def test_a_saved_plan_gives_the_same_bytes(stack, tmp_path):
    (program := at("int4", stack)).precision_plan.save(tmp_path / "plan.json")
    program.save_asset(tmp_path / "first.tmk")
    at(Plan.load(tmp_path / "plan.json"), stack).save_asset(tmp_path / "again.tmk")
    assert (tmp_path / "first.tmk").read_bytes() == (tmp_path / "again.tmk").read_bytes()


@pytest.mark.parametrize(("floats", "block"), [("fp32", None), ("fp16", 64)])
def test_samples_lower_the_error_on_other_inputs(floats, block, tmp_path):
    weight, unseen = torch.randn(48, 128), correlated(100)
    errors = []
    for samples in ([], [(correlated(rows),) for rows in (300, 0, 1, 200)]):
        program = at(Policy(floats, [Rule("int4", kind="linear")], samples=samples, block_size=block), layer_of(weight))
        program.save_onnx(tmp_path / "m.onnx")
        errors.append(relative_error(on_runtime(tmp_path / "m.onnx", unseen), unseen @ weight.T))
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.parametrize(
    "sample", [torch.zeros(4, 128), torch.full((4, 128), 1e30), torch.randn(1, 128), torch.eye(128)[:3]]
)
def test_samples_that_show_little_do_little_harm(sample):
    exported = layer_of(weight := torch.randn(48, 128))
    blind, informed = (stored_weight(at(Policy("int4", samples=one), exported), 128) for one in ([], [(sample,)]))
    assert relative_error(informed, weight) < 1.1 * relative_error(blind, weight)


def test_a_compensated_plan_is_refused_until_it_is_edited(stack, tmp_path):
    plan = at(Policy("int4", samples=[(torch.randint(256, (2, 9)),)]), stack).precision_plan
    assert "rounding is compensated on the samples in 9 of the 9 in int4" in str(plan)
    with pytest.raises(UsageError, match=r"test_int4.py:\d+.*its codes were fitted to samples"):
        at(plan, stack)
    assert str(at(edited(plan, tmp_path / "plan.json", "compensated", "nearest"), stack)) == str(at("int4", stack))
    with pytest.raises(ArtifactError, match="rounding must be one of"):
        edited(plan, tmp_path / "plan.json", "compensated", "best")


def test_a_table_and_its_tied_layer_keep_the_nearest_codes(stack):
    policy = Policy("int4", [Rule("int4", kind="gather")], samples=[(torch.randint(256, (2, 9)),)])
    assert "in 9 of the 11 in int4" in str(at(policy, stack).precision_plan)


def test_a_layer_is_compensated_once_for_all_its_readers_if_any_of_them_runs():
    class Choosing(nn.Module):
        def __init__(self):
            super().__init__()
            self.taken, self.skipped = nn.Linear(128, 32), nn.Linear(128, 32)

        def forward(self, x):
            return torch.cond(x.abs().sum() > 0, self.taken, self.skipped, (x,))

    module, x = Choosing().eval().requires_grad_(False), correlated(200)
    converter = Converter().add_pytorch_module(module, (x,)).add_pytorch_module(module.taken, (x,), entrypoint_name="b")
    program = converter.convert(precision=Policy("int4", samples={"main": [(x,)]}))
    assert "in 2 of the 3 in int4" in str(program.precision_plan)
    assert relative_error(simulated(program, x), module(x)) < 0.6 * relative_error(
        simulated(converter.convert(precision="int4"), x), module(x)
    )


@pytest.mark.parametrize("samples", [[], [(torch.ones(2, 64),)]])
def test_a_weight_that_is_not_finite_is_refused(samples, tmp_path):
    weight = torch.randn(32, 64)
    weight[3, 3] = torch.nan
    with pytest.raises(ConversionError, match="weight holds an infinity or a NaN"):
        at(Policy("int4", samples=samples), layer_of(weight)).save_asset(tmp_path / "m.tmk")
