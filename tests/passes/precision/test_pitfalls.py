"""Models on which a plain conversion to low precision goes silently wrong, or does not load."""

import pytest
import torch
from torch import nn

from tests.helpers.precision import at, on_runtime, precisions, relative_error, simulated
from tracemark import ConversionError, Converter, UsageError, export
from tracemark.debugging import read_debug_infos
from tracemark.precision import Budget, Policy, Rule
from tracemark.runtime import Model

pytestmark = pytest.mark.filterwarnings("ignore::tracemark.TracemarkWarning")

FREQUENCIES = torch.exp(-torch.arange(64) / 4)
POSITIONS = torch.arange(64)
BIASES = (-(POSITIONS[:, None] - POSITIONS).abs() / 2).masked_fill(POSITIONS[:, None] < POSITIONS, -1e9)


class Layers(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(64, 64), nn.Linear(64, 64, bias=False), function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.requires_grad_(False)

    def forward(self, x):
        return self.function(self, x)


def assert_close_everywhere(module, x, precision, folder, most_error):
    program = at(precision, export(module, (x,)))
    program.save_onnx(folder / "m.onnx")
    program.save_asset(folder / "m.tmk")
    paths = ["m.tmk", "m.onnx"]
    for got in (simulated(program, x), *(on_runtime(folder / path, x) for path in paths)):
        assert relative_error(got, module(x)) < most_error
    return program


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize(
    ("function", "buffers", "x"),
    [
        (lambda m, t: m.a((t[:, None] @ m.table[None]).sin()), FREQUENCIES, torch.tensor([3.3, 871.7])),
        (lambda m, at: m.a(m.table[at].cos()), torch.arange(4096.0)[:, None] * FREQUENCIES, torch.tensor([5, 4001])),
        (lambda m, at: m.a(m.table[at].softmax(-1) * 50), BIASES, torch.tensor([10, 63])),
        (
            lambda m, at: m.a(m.table[at].softmax(-1) * 50),
            BIASES * torch.inf ** (BIASES < -1e8),
            torch.tensor([10, 63]),
        ),
    ],
)
def test_angles_and_tables_of_masks_keep_their_digits(function, buffers, x, precision, tmp_path):
    assert_close_everywhere(Layers(function, table=buffers), x, precision, tmp_path, 0.01)


def test_a_layer_that_the_model_casts_is_not_quantised():
    module = Layers(lambda m, x: nn.functional.linear(m.a(x).float(), m.b.weight.float()))
    assert "linear: the model casts to float32 for it" in str(
        at("int4", export(module, (torch.ones(2, 64),))).precision_plan
    )


@pytest.mark.parametrize("name", ["fp16", "int8-static"])
def test_samples_show_values_that_would_vanish(name, tmp_path):
    module, x = Layers(lambda m, x: m.b(m.a(x) * 1e-4 * 1e-4) * 1e4 * 1e4), torch.randn(4, 64)
    assert_close_everywhere(module, x, Policy(name, samples=[(x,)]), tmp_path, 0.03)


def test_a_huge_value_is_followed_out_of_a_branch(tmp_path):
    module = Layers(lambda m, x: m.b(torch.cond(x.sum() > -1e3, lambda x: x * 1e6, torch.clone, (x,))) / 1e6)
    assert_close_everywhere(module, torch.randn(4, 64), "fp16", tmp_path, 1e-3)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_layers_inside_branches_load(precision, tmp_path):
    module = Layers(lambda m, x: torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.b(x), (x,)))
    assert_close_everywhere(module, torch.randn(4, 64), precision, tmp_path, 0.1)


@pytest.mark.parametrize("floats", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["int8-static", "fp8-static"])
def test_a_dead_channel_keeps_its_bias(name, floats, tmp_path):
    layers = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 64)
    module, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(2, 16, 8, 8)
    module[1].weight[:3], module[1].bias[:3] = 1e-6, 1
    module[4].weight[:8], module[4].bias[:8] = 0, 1
    policy = Policy(floats, [Rule(name, kind="conv"), Rule(name, kind="linear")], samples=[(x,)])
    assert_close_everywhere(module, x, policy, tmp_path, 0.05)


def test_a_static_layer_of_fixed_shape_loads(tmp_path):
    x = torch.randn(2, 5, 64)
    assert_close_everywhere(Layers(lambda m, x: m.a(x)), x, Policy("int8-static", samples=[(x,)]), tmp_path, 0.03)


def recurrent():
    def step(m, x):
        y = m.a(x) + m.b(m.hidden)
        m.hidden.copy_(x * 5)
        return y

    return Layers(step, hidden=torch.zeros(4, 64))


def test_state_is_carried_from_sample_to_sample(tmp_path):
    module, x = recurrent(), torch.randn(4, 64)
    exported = export(module, (x,))
    with pytest.raises(ConversionError, match=r"none gives more than zeros to .*py:\d+"):
        at(Policy("int8-static", samples=[(x,)]), exported)
    at(Policy("int8-static", samples=[(x,), (x,)]), exported).save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    for _ in range(3):
        assert relative_error(torch.tensor(model.run(x)["output"]), module(x)) < 0.03


def test_a_state_that_does_not_fit_is_not_converted():
    module = recurrent()
    module.hidden.fill_(1e9)
    with pytest.raises(ConversionError, match=r"the state 'hidden' holds 1e\+09, beyond fp16"):
        at(Policy("fp16", convert_io=True), export(module, (torch.ones(4, 64),)))


@pytest.mark.parametrize(("name", "message"), [("int8-static", "measured with other weights"), ("fp16", "overflows")])
def test_a_plan_is_refused_for_weights_that_it_would_get_wrong(name, message):
    module, x = Layers(lambda m, x: m.a(x)), torch.randn(4, 64)
    exported = export(module, (x,))
    plan = at(Policy(name, samples=[(x,)]), exported).precision_plan
    module.a.weight.mul_(1e7)
    with pytest.raises(UsageError, match=message):
        at(plan, exported)


@pytest.mark.parametrize("block", [None, 0, 16, 128])
def test_the_simulation_rounds_activations_as_the_kernel_does(block, tmp_path):
    layer, x = nn.Linear(256, 64).requires_grad_(False), torch.randn(16, 256)
    x[:, 0], layer.weight[:, 0] = 100, 0
    program = at(Policy("int8", block_size=block), export(layer, (x,)))
    program.save_asset(tmp_path / "m.tmk")
    expected = simulated(program, x)
    assert relative_error(on_runtime(tmp_path / "m.tmk", x), expected) < 0.1 * relative_error(expected, layer(x))


def test_each_entry_point_has_its_own_dtype_and_needs_its_own_samples(tmp_path):
    x = torch.randn(4, 64)
    converter = Converter().add_pytorch_module(Layers(lambda m, x: m.b(m.a(x))), (x,), entrypoint_name="wide")
    converter.add_pytorch_module(nn.Linear(64, 64).half(), (x.half(),), entrypoint_name="narrow")
    converter.convert(precision="int8").save_asset(tmp_path / "m.tmk")
    assert precisions(tmp_path / "m.tmk", "MatMulNBits") == {"a": "int8", "b": "int8", "": "int8"}
    with pytest.raises(UsageError, match="'narrow' has none"):
        converter.convert(precision=Policy("int4", samples={"wide": [(x,)]}, budget=Budget(min_cosine=0.9)))


def test_records_and_the_plan_say_where_a_precision_was_not_taken(tmp_path):
    module = Layers(lambda m, x: nn.functional.scaled_dot_product_attention(m.a(x), x, x))
    at("fp16", export(module, (torch.randn(1, 2, 5, 64),))).save_onnx(tmp_path / "m.onnx")
    (softmax,) = (op for op in read_debug_infos(tmp_path / "m.onnx")[0].operations if op.kind == "Softmax")
    assert softmax.metadata("precision") == "fp32"
    plan = at("int8", export(nn.ConvTranspose1d(32, 64, 4), (torch.ones(1, 32, 9),))).precision_plan
    assert "conv_transpose: there is no quantised form for such a weight" in str(plan)


def test_a_rule_for_light_ops_alone_is_obeyed(tmp_path):
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    at(Policy("fp32", [Rule("fp16", module="1")]), export(module, (torch.ones(2, 64),))).save_onnx(tmp_path / "m.onnx")
    assert precisions(tmp_path / "m.onnx", "Relu") == {"1": "fp16"}


def test_a_budget_may_need_its_costliest_step_alone():
    module = Layers(
        lambda m, at: m.table[at] + 0.1 * m.a(at[:, None].expand(-1, 64).sin()), table=torch.randn(20000, 64)
    )
    sample = (torch.arange(8),)
    plan = at(Policy("int8", samples=[sample], budget=Budget(max_error=5e-3)), export(module, sample)).precision_plan
    assert "1 op in int8" in str(plan)
