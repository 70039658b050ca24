import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracemark as tm
from examples import tiny_decoder
from tests.helpers import pretrained
from tests.helpers.parity import Function
from tests.helpers.planting import line_at, saved
from tracemark.debugging import Comparison, Verdict, check_finite, compare, strip
from tracemark.debugging.probing.probe import Probe
from tracemark.errors import ArtifactError, InputError, UsageError
from tracemark.partitioning import ByCut
from tracemark.precision import Policy

aten = torch.ops.aten
BATCH = ({0: torch.export.Dim.DYNAMIC},)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 80), nn.Linear(80, 8)
        self.decay = nn.Parameter(torch.rand(80))
        self.register_buffer("seen", torch.zeros(4, 8))

    def forward(self, x):
        x = x.abs()
        h = F.gelu(self.up(x))
        rate = self.decay.exp()
        h = h * rate
        with torch.no_grad():
            gate = h.cos()
        h = (h - gate).relu()
        h[:, :5].tanh_()
        y = self.down(h)
        self.seen[1] += y.sum(0)
        return torch.cond(y.sum() > -1e9, lambda y: y.sin().clone(), lambda y: y.cos(), (y,)) + self.seen[1]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    torch.manual_seed(0)
    path, module = tmp_path_factory.mktemp("net") / "good.tmk", Net().eval()
    program = tm.export(module, (torch.randn(2, 8),), dynamic_shapes=BATCH)
    tm.Converter().add_exported_program(program).convert().save_asset(path)
    return module, program, path, torch.randn(5, 8)


def with_lowering(program, path, op, function):
    converted = tm.Converter().add_exported_program(program).register_lowering(op, function).convert()
    (converted.save_onnx if path.suffix == ".onnx" else converted.save_asset)(path)
    return path


def test_a_sound_artifact_matches_and_nothing_is_changed(net):
    module, program, path, x = net
    before, given, generator = copy.deepcopy(module.state_dict()), x.clone(), torch.get_rng_state()
    for model in (program, module, path):
        result = compare(model, path, (given,))
        assert (result.diverged, result.first, result.notes) == (False, None, ()), result
        assert [one.name for one in result.outputs] == ["output", "seen_updated"]
        assert len(result.checks) >= 12
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    assert torch.equal(given, x) and torch.equal(generator, torch.get_rng_state())


WRONG_LOWERINGS = {
    "nearly right": (aten.gelu, lambda x, **_: x * torch.sigmoid(1.702 * x), "h = F.gelu(self.up(x))"),
    "folded into a weight": (aten.exp, lambda x: x + 1, "rate = self.decay.exp()"),
    "under no_grad": (aten.cos, lambda x: (x + 0.01).sin(), "gate = h.cos()"),
    "left out": (aten.relu, lambda x: x, "h = (h - gate).relu()"),
    "left out on an input": (aten.abs, lambda x: x, "x = x.abs()"),
    "in place through a view": (aten.tanh, lambda x: x.clamp(-1, 1), "h[:, :5].tanh_()"),
    "in a branch": (aten.sin, lambda x: x, "return torch.cond("),
}


@pytest.mark.parametrize("suffix", [".tmk", ".onnx"])
@pytest.mark.parametrize("name", WRONG_LOWERINGS)
def test_a_wrong_lowering_is_found_at_its_line(net, tmp_path, name, suffix):
    (_, program, good, x), (op, function, line) = net, WRONG_LOWERINGS[name]
    path = with_lowering(program, tmp_path / f"bad{suffix}", op, function)
    result = compare(program, path, (x,))
    (fault,) = result.faults
    assert line_at(fault.origin, __file__).startswith(line), result
    assert result.checks[-1].verdict is Verdict.PASSES_ON
    assert result.errors[fault.part, fault.op_id] == fault.local_error > fault.tolerance
    against_artifact = compare(good, path, (x,)).first
    suspects = [line_at(one, __file__) for one in (against_artifact.origin, *against_artifact.covers)]
    assert name == "folded into a weight" or any(one.startswith(line) for one in suspects)


def test_a_changed_weight_is_named(net, tmp_path):
    module, _, good, x = net
    changed = copy.deepcopy(module)
    changed.down.weight.data[3] += 0.01
    changed.up.bias.data[7] += 0.5
    saved(tmp_path / "changed.tmk", changed, torch.ones(2, 8), dynamic_shapes=BATCH)
    for result in (compare(changed, good, (x,)), compare(tmp_path / "changed.tmk", good, (x,))):
        assert [one.origin.module_path for one in result.faults] == ["up", "down"]
        assert [one.details[1] for one in result.faults] == [
            "the weight 'up.bias' differs",
            "the weight 'down.weight' differs",
        ]


@pytest.mark.filterwarnings("ignore:.*computed in fp32 here")
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4", "fp8"])
def test_tolerances_follow_the_precision(tmp_path, precision):
    module, x, path = (
        nn.Sequential(nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 128)),
        torch.randn(9, 128),
        tmp_path / "m.tmk",
    )
    converter = tm.Converter().add_pytorch_module(module, (x,))
    converter.convert(precision=precision).save_asset(path)
    assert not compare(converter, path, (x,)).diverged
    assert compare(converter, path, (x,), tolerance=1e-5).first.origin.module_path == "0"
    module[2].weight.data[:64] *= -1
    assert [one.origin.module_path for one in compare(converter, path, (x,)).faults] == ["2"]


def statically_quantized(path, *after, bias=-50.0):
    """Half the channels of the first layer lie far below the rest."""
    module, x = nn.Sequential(nn.Conv2d(16, 16, 3), *after).eval(), torch.randn(2, 16, 8, 8)
    module[0].bias.data[:8] = bias
    converter = tm.Converter().add_pytorch_module(module, (x,))
    converter.convert(check=False).save_asset(path.with_name("exact.tmk"))
    converter.convert(precision=Policy("int8-static", samples=[(x,)]), check=False).save_asset(path)
    return converter, x


@pytest.mark.parametrize("between", [[nn.ReLU()], [nn.ReLU(inplace=True)], [nn.Dropout(), nn.ReLU(), nn.MaxPool2d(2)]])
def test_clipping_that_a_relu_drops_is_not_blamed(tmp_path, between):
    converter, x = statically_quantized(path := tmp_path / "m.tmk", *between, nn.Conv2d(16, 16, 3))
    for model, simulate in ((converter, False), (converter, True), (tmp_path / "exact.tmk", False)):
        result = compare(model, path, (x,), simulate=simulate)
        assert not result.diverged and max(result.errors.values()) < 0.1, result


@pytest.mark.parametrize(
    ("after", "matters"),
    [
        ([], True),
        ([nn.ReLU(), nn.Flatten()], True),
        ([nn.ReLU(), nn.Conv2d(16, 16, 3)], True),
        ([nn.ReLU6()], False),
        ([nn.MaxPool2d(2), nn.Hardtanh()], False),
        ([nn.Sigmoid()], False),
    ],
)
def test_clipping_is_blamed_only_where_it_shows(tmp_path, after, matters):
    """The layer is calibrated on results up to 8, and then gives twelve times as much."""
    module, x = nn.Sequential(nn.Conv2d(16, 16, 3), *after).eval(), torch.ones(1, 16, 6, 6)
    module[0].weight.data.uniform_(0.6, 0.8)
    sample = torch.eye(16)[:, :, None, None].expand(16, 16, 6, 6)
    converter = tm.Converter().add_pytorch_module(module, (sample,), dynamic_shapes=BATCH)
    converter.convert(precision=Policy("int8-static", samples=[(sample,)]), check=False).save_asset(tmp_path / "m.tmk")
    result = compare(converter, tmp_path / "m.tmk", (torch.cat([x, sample[:3]]),))
    assert [one.origin.module_path for one in result.faults] == ["0"] * matters, result
    assert result.diverged == matters


def test_a_fault_is_found_across_parts_and_through_symbols(net, tmp_path):
    _, program, good, x = net
    whole = tm.Converter().add_exported_program(program).register_lowering(aten.relu, torch.abs).convert()
    whole.partition(ByCut(modules=["up"])).save_asset(tmp_path / "parts.tmk")
    strip(tmp_path / "parts.tmk", tmp_path / "bare.tmk", symbols=tmp_path / "m.sym")
    for model in (program, good):
        result = compare(model, tmp_path / "bare.tmk", (x,), symbols=tmp_path / "m.sym")
        (fault,) = result.faults
        assert line_at(fault.origin, __file__) == "h = (h - gate).relu()"
        assert result.checks[0].part != fault.part
    assert check_finite(tmp_path / "parts.tmk", (x * math.inf,)).harm.source.cause == "input"


def test_a_fault_in_a_fused_op_lists_what_the_op_covers(tmp_path):
    module, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()), torch.randn(1, 2, 6, 6)
    saved(tmp_path / "m.tmk", module, x)
    module[1].running_mean += 1
    (fault,) = compare(module, tmp_path / "m.tmk", (x,)).faults
    assert [one.torch_op for one in (fault.origin, *fault.covers)] == ["aten.batch_norm.default", "aten.conv2d.default"]
    assert "'1.running_mean'" in fault.details[1]


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = (x @ x.T).sigmoid()
    return y.float() + 1


def test_ops_under_autocast_are_compared_at_their_precision(tmp_path):
    x = torch.randn(5, 8)
    program = tm.export(Function(under_autocast), (x,))
    assert not compare(program, with_lowering(program, tmp_path / "m.tmk", aten.sin, torch.cos), (x,)).diverged
    (fault,) = compare(program, with_lowering(program, tmp_path / "m.tmk", aten.sigmoid, torch.tanh), (x,)).faults
    assert (line_at(fault.origin, __file__), fault.tolerance) == ("y = (x @ x.T).sigmoid()", 0.05)


def reuses_names(x):
    y = torch.cond(x.sum() > 0, lambda z: z.clone() + 1, lambda z: z - 1, (x.exp(),))
    step = torch.while_loop(lambda i, y: i * 2 < 6, lambda i, y: (i + 1, y * 2), ((x > -9).sum() * 0, y))
    return step[1].sin().clone() * 2


NOT_FAULTS = {
    "random": lambda x: F.dropout(x, 0.5, training=True).exp() + torch.rand_like(x),
    "ties": lambda x: x.round().repeat(1, 9).topk(20, sorted=False),
    "cancellation": lambda x: (x.repeat(40, 40) - x.mean()).sum(),
    "masked rows": lambda x: (x @ x.T + (x[:, :1] > 0) * torch.finfo().min).softmax(-1),
    "uninitialised": lambda x: torch.empty_like(x).copy_(x) + 1,
    "a result that nothing reads": lambda x: torch.linalg.cholesky_ex(x[:, :5]).info,
    "complex": lambda x: torch.fft.rfft(x) * 2,
    "float16": lambda x: F.layer_norm(x.half() @ x.half().T, (5,)).softmax(-1),
    "input written to": lambda x: x.T.mul_(2).sum(0),
    "data-dependent shape": lambda x: (x[x > 0].cumsum(0), x.shape[0]),
    "names reused in control flow": reuses_names,
}


@pytest.mark.filterwarnings("ignore::tracemark.errors.TracemarkWarning")
@pytest.mark.parametrize("name", NOT_FAULTS)
def test_no_false_alarm(tmp_path, name):
    x = torch.randn(5, 8)
    converter, before = saved(tmp_path / "m.tmk", Function(NOT_FAULTS[name]), x.clone()), x.clone()
    for model in (converter, tmp_path / "m.tmk"):
        result = compare(model, tmp_path / "m.tmk", (x,))
        assert not result.diverged, result
    assert torch.equal(x, before)


def test_a_fault_is_found_past_chance_and_beside_a_mask(tmp_path):
    x = torch.randn(5, 8)
    module = Function(lambda x: (x + torch.rand_like(x)).masked_fill(x > 0, -1e9).minimum(x))
    converter = saved(tmp_path / "m.tmk", module, x, lowerings=[(aten.minimum, lambda a, b: a.clamp(max=b + 0.01))])
    assert [one.origin.torch_op for one in compare(converter, tmp_path / "m.tmk", (x,)).faults] == [
        "aten.minimum.default"
    ]


def test_a_wrong_step_is_not_taken_for_rounding(tmp_path):
    x = torch.tensor([0.5, 1.2, 2.5])
    converter = saved(
        tmp_path / "m.tmk", Function(torch.round), x, lowerings=[(aten.round, lambda x: (x + 0.5).floor())]
    )
    assert compare(converter, tmp_path / "m.tmk", (x,)).first.details == ("at [0] it gives 1, where 0 is expected",)


def test_small_errors_that_grow_are_told_from_faults(tmp_path):
    x, module = torch.rand(50) + 1, Function(lambda x: (x.exp() * 300).sin())
    converter = saved(tmp_path / "m.tmk", module, x, lowerings=[(aten.exp, lambda x: 1.00005 * math.e**x)])
    result = compare(converter, tmp_path / "m.tmk", (x,))
    assert (result.diverged, result.faults, result.first.origin.torch_op) == (True, (), "aten.sin.default")
    assert compare(converter, tmp_path / "m.tmk", (x,), tolerance=1e-5).first.origin.torch_op == "aten.exp.default"
    assert not compare(converter, tmp_path / "m.tmk", (x,), output_tolerance=0.5).diverged
    assert not compare(converter, tmp_path / "m.tmk", (x,), atol=0.5).diverged


def test_a_fault_is_reported_although_a_later_op_fails(tmp_path):
    x, module = torch.randn(4), Function(lambda x: x[x.argmax()[None]])
    converter = saved(tmp_path / "m.tmk", module, x, lowerings=[(aten.argmax, lambda x, *_: x.argmin() + 9)])
    result = compare(converter, tmp_path / "m.tmk", (x,))
    assert (result.first.origin.torch_op, "stopped early" in result.notes[0]) == ("aten.argmax.default", True)


def test_a_fault_of_the_optimised_run_alone_is_told_apart(net, monkeypatch):
    real = Probe.outputs
    monkeypatch.setattr(Probe, "outputs", lambda self: {name: one + 1 for name, one in real(self).items()})
    result = compare(net[1], net[2], (net[3],))
    assert (result.diverged, result.first, "only the fully optimised run" in str(result)) == (True, None, True)


class Branching(nn.Module):
    def forward(self, x, scale, *, shift):
        return x * scale + (shift[0] if torch.compiler.is_exporting() else shift[1])


def test_a_module_is_compared_with_its_own_export_too(tmp_path):
    x, same = torch.randn(3), [torch.ones(3), torch.ones(3)]
    tm.Converter().add_pytorch_module(Branching(), (x, 2.0), {"shift": same}).convert().save_asset(tmp_path / "m.tmk")
    assert not compare(Branching(), tmp_path / "m.tmk", {"x": x, "scale": 2.0, "shift": same}).diverged
    result = compare(Branching(), tmp_path / "m.tmk", {"x": x, "scale": 2.0, "shift": [x, -x]})
    assert (result.diverged, "the exported program differs from the module" in str(result)) == (True, True)


def test_renamed_state_starts_from_the_artifacts_value(tmp_path):
    module, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    with pytest.warns(tm.errors.TracemarkWarning):
        converter = tm.Converter().add_pytorch_module(module, (x,), state_names=["a", "b", "c"])
        converter.convert().save_asset(tmp_path / "m.tmk")
    module(x)
    mean = module.running_mean.clone()
    result = compare(converter, tmp_path / "m.tmk", (x,))
    assert (result.diverged, len(result.outputs), "another value of a, b, c" in result.notes[0]) == (False, 4, True)
    assert torch.equal(module.running_mean, mean)


def test_weights_from_a_checkpoint_stand_in_for_the_models(tmp_path):
    module, x, weights = nn.Linear(3, 4), torch.randn(2, 3), nn.Linear(3, 4).state_dict()
    converter = saved(tmp_path / "m.tmk", module, x, weights=weights)
    assert not compare(converter, tmp_path / "m.tmk", (x,)).diverged
    assert not compare(module, tmp_path / "m.tmk", (x,), weights=weights).diverged
    assert compare(module, tmp_path / "m.tmk", (x,)).first.details[1] == "the weight 'weight' differs"


def test_an_onnx_file_gets_its_state_from_the_model_or_the_inputs(net, tmp_path):
    _, program, _, x = net
    path = with_lowering(program, tmp_path / "m.onnx", aten.erf, torch.erf)
    assert not compare(program, path, (x,)).diverged
    assert not compare(program, path, {"x": x, "seen": torch.ones(4, 8)}).diverged


def test_another_model_is_refused(net):
    _, program, path, x = net
    with pytest.raises(UsageError, match="not the one that the artifact came from"):
        compare(tm.export(nn.Linear(8, 8), (x,)), path, (x,))
    with pytest.raises(UsageError, match="not list"):
        compare([], path, (x,))
    with pytest.raises(UsageError, match="a tolerance is a finite number"):
        compare(program, path, (x,), tolerance=math.nan)


class Sizes(nn.Module):
    def forward(self, x):
        y = x.repeat(2, 1)[: x.shape[0] + 1]
        return (y + 1).erf() + 2


def test_different_exports_pair_by_origin(tmp_path):
    x, wrong = torch.randn(3, 4), [(aten.erf, torch.tanh)]
    static = saved(tmp_path / "static.tmk", Sizes(), x)
    saved(tmp_path / "dynamic.tmk", Sizes(), x, dynamic_shapes=BATCH, lowerings=wrong)
    for model in (static, tmp_path / "static.tmk"):
        result = compare(model, tmp_path / "dynamic.tmk", (x,))
        assert [one.origin.torch_op for one in result.faults] == ["aten.erf.default"]
        assert "paired by origin" in result.notes[0]


def test_the_command(tracemark, tmp_path):
    factory = f"{tiny_decoder.__file__}:build"
    np.savez("x.npz", torch.randint(256, (1, 7)))
    assert tracemark("convert", factory, "-o", "good.onnx")[0] == 0
    code, printed = tracemark("compare", factory, "good.onnx", "--inputs", "x.npz")
    assert (code, printed.startswith("no divergence")) == (0, True)

    module, args, shapes = tiny_decoder.build()
    saved(tmp_path / "bad.tmk", module, *args, dynamic_shapes=shapes, lowerings=[(aten.erf, torch.tanh)])
    code, printed = tracemark("compare", "good.onnx", "bad.tmk", "--inputs", "x.npz")
    assert (code, "torch.erf(" in printed, "only pass an error on" in printed) == (1, True, True)
    stored = json.loads(tracemark("compare", "good.onnx", "bad.tmk", "--inputs", "x.npz", "--json")[1])
    assert (f"{Comparison.from_json(stored)}\n", "tiny_decoder.py:" in stored["first"]["location"]) == (printed, True)
    with pytest.raises(ArtifactError, match="not the output of `tracemark compare --json`"):
        Comparison.from_json({"outputs": [1]})
    for arguments, message in [("absent.tmk bad.tmk", "cannot read"), ("good.onnx bad.tmk", "'tokens' is missing")]:
        code, printed = tracemark("compare", *arguments.split())
        assert (code, message in printed) == (1, True)


@pytest.mark.pretrained
def test_faults_in_a_pretrained_model(tmp_path):
    program, inputs = pretrained.exported("minilm"), pretrained.workload("minilm").inputs(2, 9)
    sloppy = with_lowering(program, tmp_path / "m.tmk", aten.gelu, lambda x, **_: x * torch.sigmoid(1.702 * x))
    result = compare(program, sloppy, inputs)
    layers = [f"model.encoder.layer.{index}.intermediate.intermediate_act_fn" for index in range(6)]
    assert [one.origin.module_path for one in result.faults] == layers
    assert result.first.origin.source_location.file_name == "transformers/activations.py"
    assert check_finite(sloppy, inputs).passed

    with_lowering(program, sloppy, aten.gelu, lambda x, **_: x.sqrt())
    assert check_finite(sloppy, inputs).harm.source.origin.module_path == layers[0]
    assert compare(program, sloppy, inputs).first.local_error == math.inf


def test_inputs_that_do_not_fit_the_module_are_named(tmp_path):
    module = torch.nn.Linear(4, 4)
    saved(tmp_path / "m.tmk", module, torch.ones(2, 4))
    with pytest.raises(InputError, match=r"do not fit Linear\.forward: missing a required argument"):
        compare(module, tmp_path / "m.tmk")


class Idling(nn.Module):
    def __init__(self, idles):
        super().__init__()
        self.idles = idles

    def forward(self, x, y):
        y = nn.functional.dropout(y, training=False) if self.idles else y
        return nn.functional.dropout(x.exp(), training=False) + y.sum()


def test_a_node_that_does_nothing_is_not_taken_for_its_namesake_in_another_export(tmp_path):
    inputs = torch.randn(3), torch.randn(5)
    tm.Converter().add_pytorch_module(Idling(False), inputs).convert().save_asset(tmp_path / "m.tmk")
    comparison = compare(Idling(True), tmp_path / "m.tmk", inputs)
    assert comparison.checks and not comparison.faults
