"""A mixture that runs every expert on every token is compiled to run each on its own tokens."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.experts import FORMS, Mixture
from tracemark import Converter
from tracemark.backends.targets.onnx import asset_target
from tracemark.ir import interpreter
from tracemark.ir.matching import PRODUCTS
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import lowering_passes
from tracemark.runtime import Model


def converted(module, precision=None):
    sizes = ({0: "batch", 1: "length"},)
    converter = Converter().add_pytorch_module(module, (torch.randn(2, 3, 64),), dynamic_shapes=sizes)
    return converter.convert(precision=precision, check=False)


def lowered(program):
    PassManager().run(module := program._module.clone(), lowering_passes(asset_target()))
    return module


def products(module, x):
    """Counts the multiplications by the experts' weights, for each token."""
    counts = []

    def hook(op, operands, compute):
        results = compute(*operands)
        if op.kind in PRODUCTS and operands[1].numel() >= 64 * 512:
            counts.append(results[0].numel() * operands[0].shape[-1])
        return results

    interpreter.run(module.graphs()[0], [x], hook)
    return sum(counts) / (x.numel() * 512)


@pytest.mark.parametrize("form", FORMS)
def test_only_the_chosen_experts_run(form, tmp_path):
    program = converted(module := Mixture(form))
    program.save_asset(tmp_path / "m.tmk")
    model, spoiled = Model.open(tmp_path / "m.tmk", threads=1), torch.randn(1, 4, 64)
    spoiled[0, 1, 5] = torch.nan
    for x in (torch.randn(3, 7, 64), torch.randn(1, 1, 64), torch.randn(0, 2, 64), spoiled):
        if len(x) or form != "gated_first":
            np.testing.assert_allclose(model.run(x)["output"], module(x), atol=2e-5)
    assert products(lowered(program), torch.randn(3, 7, 64)) == 2 * 2


def test_each_layer_of_an_expert_keeps_its_own_origin_and_precision(tmp_path):
    program = converted(module := Mixture("stacked"), "int8")
    layers = [op for op in lowered(program).walk() if op.kind == "quantized_linear"]
    paths = [{origin.module_path for origin in op.origins} for op in layers]
    assert sorted(paths, key=min) == [{f"experts.{number}.{layer}"} for number in range(4) for layer in (0, 2)]
    assert {dict(op.notes)["precision"] for op in layers} == {"int8"}
    program.save_asset(tmp_path / "m.tmk")
    x = torch.randn(1, 2, 64)
    np.testing.assert_allclose(Model.open(tmp_path / "m.tmk").run(x)["output"], module(x), atol=0.02)


class Roots(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.parametrize(
    "spoil", [lambda expert: expert[0].weight[0].fill_(torch.inf), lambda expert: expert.append(Roots())]
)
def test_an_expert_that_makes_nan_of_finite_inputs_spreads_it_as_in_eager(spoil, tmp_path):
    module, x = Mixture("summed"), torch.randn(2, 9, 64)
    spoil(module.experts[0])
    converted(module.eval()).save_asset(tmp_path / "m.tmk")
    assert module(x).isnan().any(-1).all()
    np.testing.assert_allclose(Model.open(tmp_path / "m.tmk").run(x)["output"], module(x), atol=2e-5)


def test_a_gate_that_is_not_a_choice_is_left_alone():
    module = Mixture("stacked")
    module.forward = lambda x: module.stacked(x, module.router(x).softmax(-1), None) * x.topk(1).values
    assert all(op.kind != "nonzero" for op in lowered(converted(module)).walk())


class ScaledWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.weight = nn.Linear(64, 2), nn.Parameter(torch.randn(2 * 1024, 64) / 8)

    def forward(self, x):
        scores, factors = self.router(x), x.mean((0, 1)).repeat(32)
        gate = torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)
        results = nn.functional.linear(x, self.weight * factors[:, None]).unflatten(-1, (2, 1024))
        return (results * gate[..., None]).sum(-2)


@pytest.mark.sweep
def test_experts_whose_weight_is_scaled_in_each_call(tmp_path):
    module, x = ScaledWeight().eval().requires_grad_(False), torch.randn(2, 5, 64)
    converted(module).save_asset(tmp_path / "m.tmk")
    np.testing.assert_allclose(Model.open(tmp_path / "m.tmk").run(x)["output"], module(x), atol=2e-5)
