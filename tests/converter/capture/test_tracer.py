"""The tracer gives what `torch.export` would, and a line for whatever it cannot trace."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tracemark
from tests.helpers.parity import Function, assert_matches, export
from tracemark import ConversionError
from tracemark.converter.capture.tracing.shape_rules import NEW_TENSORS, VIEWS
from tracemark.converter.importer.overlaps import example_layout


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.batch_norm, self.layer = nn.LayerNorm(4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.scale = torch.tensor(2.0)

    def forward(self, x):
        y = F.dropout(F.gelu(self.layer(self.norm(x))), training=False).softmax(-1)
        y = self.batch_norm(y.view(-1, 4)).relu().tanh().reshape(x.shape[0], -1, 2, 2)
        y = F.silu(y.transpose(1, 2)).sigmoid().transpose(1, 2).reshape(x.shape)
        y = F.scaled_dot_product_attention(y, y, y)
        return y.add_(self.shift) * self.scale


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        y = self.blocks(x).view(x.shape[0], -1, 2, 2)
        return F.grid_sample(y.transpose(1, 2), y, "nearest", align_corners=False)


def test_the_graph_is_torchs_own_in_every_shape_and_stride():
    model, x = Blocks().eval(), torch.randn(3, 5, 4)
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    ours, theirs = (tool(model, (x,), dynamic_shapes=shapes) for tool in (tracemark.export, torch.export.export))

    def described(program):
        nodes = [one for one in program.graph.nodes if isinstance(one.meta.get("val"), torch.Tensor)]
        values = [one.meta["val"] for one in nodes]
        # Releases of torch differ on whether a dropout that does nothing copies. The importer does not ask them.
        storages = [one.meta["val"].untyped_storage()._cdata * ("dropout" not in one.name) for one in nodes]
        paths = [[path for path, _ in one.meta.get("nn_module_stack", {}).values()] for one in nodes]
        layouts = [(one.dtype, str(one.shape), example_layout(one)) for one in values]
        return list(zip([one.target for one in nodes], layouts, map(storages.index, storages), paths, strict=True))

    assert described(ours) == described(theirs)
    assert ours.graph_signature.input_specs == theirs.graph_signature.input_specs
    assert (ours.state_dict.keys(), ours.constants.keys()) == (theirs.state_dict.keys(), theirs.constants.keys())
    assert {*NEW_TENSORS, *VIEWS} <= {one.target for one in ours.graph.nodes}
    other = torch.randn(2, 7, 4)
    for module in (ours.module(), ours.run_decompositions().module(), torch.export.unflatten(ours)):
        torch.testing.assert_close(module(other), model(other))


def test_two_masks_of_one_shape_give_sizes_of_their_own():
    def model(x):
        mask = x > 0
        first, second = x[mask], x[x < -1]
        mask[0] = False
        return x.new_ones(first.shape[0]), x.new_ones(second.shape[0]), x.new_ones(x[mask].shape[0])

    assert_matches(model, *[(torch.tensor(one),) for one in ([1.0, 2, -3, 4], [-5.0, -6], [1.0])], dynamic=[(0,)])


def test_a_mask_of_no_axes():
    def model(x):
        total = x.sum()
        total[total > 1] = 0
        return total, x[x.sum() > 0]

    assert_matches(model, *[(torch.tensor(one),) for one in ([1.0, 2], [-5.0, -6, 1], [0.5])], dynamic=[(0,)])


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.LayerNorm(8), nn.Linear(8, 1))

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.net(x).square().sum(), x, create_graph=True)
            (curve,) = torch.autograd.grad(slope[:, 0].sum(), x)
        return slope, curve


@pytest.mark.parametrize(
    "model",
    [
        Potential(),
        lambda x: torch.func.vmap(torch.func.grad(lambda row: (row.sin() * row.flip(0)).sum()))(x),
        lambda x: torch.func.jvp(lambda y: y.exp() @ y.T, (x,), (x.cos(),)),
        lambda x: torch.func.vmap(torch.func.jacrev(lambda row: row.softmax(0)))(x),
    ],
)
def test_derivatives_convert(model):
    assert_matches(model, *[(torch.randn(n, 3),) for n in (4, 2, 7)], dynamic=[(0,)], atol=1e-4)


class Recurrent(nn.Module):
    def __init__(self, layer, transform):
        super().__init__()
        self.layer, self.transform = layer(3, 4), transform

    def forward(self, x):
        return self.transform(lambda x: self.layer(x)[0], x)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_beside_a_transform_keeps_its_length_dynamic(layer):
    model = Recurrent(layer, lambda run, x: torch.vmap(torch.sin)(run(x)))
    assert_matches(model, *[(torch.randn(n, 2, 3),) for n in (4, 2, 7)], dynamic=[(0,)])


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_can_be_differentiated(layer):
    @torch.enable_grad()
    def slope(run, x):
        y = run(x := x.detach().requires_grad_())
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    assert_matches(Recurrent(layer, slope), *[(torch.randn(2, 2, 3),) for _ in range(2)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.einsum("ij,kj->ik", x, x),
        lambda x: torch.einsum("ij,jk->ik", x @ x.T, x),
        lambda x: F.pad(x.bfloat16(), (1, 1), mode="reflect"),
        lambda x: x.softmax(0),
    ],
)
def test_autocast_reaches_inside_an_operator_that_stays_whole(function):
    model = Function(lambda x: torch.autocast("cpu")(function)(x))
    program, x = export(model, (torch.randn(4, 3),), [(0,)]), torch.randn(5, 3)
    torch.testing.assert_close(program.module()(x), model(x))


def test_a_new_tensor_is_one_node():
    program = export(lambda x: x + torch.ones(3).detach(), (torch.ones(3),))
    assert [one.name for one in program.graph.nodes][1:-1] == ["ones", "detach", "add"]


def test_a_module_that_counts_on_gradients_being_on_is_still_checked(tmp_path):
    model = Function(lambda x: torch.autograd.grad(x.sin().sum(), x)[0])
    program = tracemark.Converter().add_pytorch_module(model, torch.rand(3, requires_grad=True)).convert()
    program.save_onnx(tmp_path / "m.onnx")
    assert program.check_result.passed


@dataclasses.dataclass
class Result:
    value: torch.Tensor


@torch.library.custom_op("tests::without_shapes", mutates_args=())
def without_shapes(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x @ x, "raises RuntimeError: .*Check that"),
        (lambda x: x * {4: 1.0}[x.shape[0]], "key of a dict.*make_mask"),
        (lambda x: x + x.data_ptr(), "memory to code outside torch"),
        (lambda x: x.requires_grad_().sum().backward(), r"backward\(\).*torch.autograd.grad"),
        (lambda x: without_shapes(x), "register_fake"),
        (lambda x: F.leaky_relu_(x, f"{x.sum()}"), "raises TypeError"),
        (lambda x: x.reshape(2, 6), "fixes it at 4.*x.reshape"),
    ],
)
def test_a_refusal_has_the_line_the_cause_and_a_rewrite(function, reason):
    line = function.__code__.co_firstlineno
    with pytest.raises(ConversionError, match=rf"(?s){reason}.*test_tracer.py:{line}\n +\(lambda x") as caught:
        export(function, (torch.ones(4, 3),), [(0,)])
    assert "TORCH_LOGS" not in str(caught.value)


def test_an_object_that_is_returned_is_refused_at_forward():
    line = Function.forward.__code__.co_firstlineno
    with pytest.raises(ConversionError, match=rf"(?s)returns a Result.*register_dataclass.*parity.py:{line}"):
        export(Result, (torch.ones(4),))


def test_differences_along_an_axis_whose_length_depends_on_the_data():
    def model(x):
        kept = x[x > 0]
        return kept.diff(prepend=x[:1]), kept.diff(n=2), (kept > 1).diff()

    assert_matches(model, *[(torch.tensor(one),) for one in ([1.0, 5, -3, 4], [5.0, -6, 0.5])], dynamic=[(0,)])
