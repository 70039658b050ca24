"""The debugger names the layer at fault, though an asset packs products, joins norms with sums and guards attention."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import tracemark
from tests.helpers.decoders import causal_model, with_cache_as_state
from tracemark.debugging import Cause, capture, check_finite, compare, explain, inspect

IDS = torch.arange(1, 11).reshape(2, 5)
TOKENS = IDS, torch.ones_like(IDS)
LAYER = "model.model.layers.0"
X = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def decoder():
    step = causal_model("llama", num_hidden_layers=1)
    return step, with_cache_as_state(step)


def saved_with(decoder, folder, changes):
    step, converter = decoder
    weights = {name: one.clone() for name, one in step.state_dict().items()}
    for name, value in changes.items():
        weight = weights[f"{LAYER}.{name}.weight"]
        (weight.diagonal() if weight.ndim == 2 else weight).fill_(value)
    converter.convert(weights=weights).save_asset(folder / "m.tmk")
    return folder / "m.tmk"


@pytest.fixture(scope="module")
def asset(decoder, tmp_path_factory):
    return saved_with(decoder, tmp_path_factory.mktemp("decoder"), {})


@pytest.mark.filterwarnings("error::tracemark.errors.TracemarkWarning")
def test_each_layer_of_a_fusion_gives_its_own_result(decoder, asset):
    step, expected = decoder[0], {}
    names = ["self_attn.q_proj", "self_attn.k_proj", "mlp.gate_proj", "post_attention_layernorm"]
    paths = [LAYER, "model.model.norm", *(f"{LAYER}.{name}" for name in names)]
    hooks = [
        step.get_submodule(path).register_forward_hook(lambda _, args, out, path=path: expected.update({path: out}))
        for path in paths
    ]
    with torch.no_grad():
        step(*TOKENS, step.past(2, 0))
    for hook in hooks:
        hook.remove()
    tensors = capture(asset, TOKENS, paths)
    assert {"Slice", "SkipSimplifiedLayerNormalization"} <= {one.operation.kind for one in tensors}
    for path in paths:
        torch.testing.assert_close(torch.tensor(tensors[path]), expected[path], msg=path)


def test_a_packed_product_is_listed_as_the_layer_that_was_asked_for(asset):
    (row,) = (line for line in str(explain(asset, "*.k_proj")).splitlines() if "MatMul" in line)
    assert row.endswith("self_attn.k_proj")


def test_a_packed_weight_is_named_after_all_its_layers(asset):
    name = f"{LAYER}.mlp.{{gate_proj,up_proj}}.weight"
    assert name in [weight.name for weight in inspect(asset).parts["main"].weights]
    assert [op.kind for op in explain(asset, name).operations] == ["FusedMatMul"]


@pytest.mark.parametrize(
    ("changed", "value", "cause", "blamed", "torch_op"),
    [
        ("self_attn.k_proj", torch.nan, Cause.WEIGHT, "self_attn.k_proj", "linear"),
        ("mlp.up_proj", 3e38, Cause.OVERFLOW, "mlp.up_proj", "linear"),
        ("post_attention_layernorm", torch.nan, Cause.WEIGHT, "post_attention_layernorm", "mul"),
        ("post_attention_layernorm", 3e38, Cause.OVERFLOW, "post_attention_layernorm", "mul"),
        ("self_attn.o_proj", 1e25, Cause.OVERFLOW, "post_attention_layernorm", "pow"),
    ],
)
def test_harm_is_traced_to_its_own_layer(decoder, tmp_path, changed, value, cause, blamed, torch_op):
    source = check_finite(saved_with(decoder, tmp_path, {changed: value}), TOKENS).harm.source
    found = source.cause, source.origin.module_path, source.origin.torch_op.split(".")[1]
    assert found == (cause, f"{LAYER}.{blamed}", torch_op)


class Attend(nn.Module):
    def forward(self, x):
        q, k, v = ((x * factor).unflatten(-1, (2, 8)).transpose(1, 2) for factor in (2, 3, 4))
        weights = (q @ k.transpose(2, 3) * 0.25).softmax(-1)
        return (weights @ v).transpose(1, 2).flatten(2).tanh()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    path = tmp_path_factory.mktemp("attention") / "m.tmk"
    converter = tracemark.Converter().add_pytorch_module(Attend(), (X,), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    converter.convert().save_asset(path)
    return converter, path


def test_the_guard_of_an_attention_is_named_for_the_attention(guarded):
    converter, path = guarded
    (check,) = (one for one in compare(converter, path, (X,)).checks if one.name.startswith("If"))
    assert check.origin.torch_op == "aten.matmul.default"
    assert f"{check.name}: If around Attention -> " in str(explain(path, check.name))
    found = check_finite(path, (X * 1e25,))
    assert f"{check.name} around Attention in main" in str(found)
    assert (found.harm.source.origin, len(found.harm.source.operands)) == (check.origin, 3)
