import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import decoders, faulty_engine, long_models, pretrained
from tests.helpers.gpu import needs_cuda_provider, needs_rtx_gpu
from tests.helpers.long_models import Chain, chain_inputs
from tests.helpers.parity import Function
from tests.helpers.planting import line_at, saved
from tracemark import Converter, ExecutionError, UsageError
from tracemark.debugging import Comparison, compare
from tracemark.partitioning import ByCut

TESTS = Path(__file__).parents[2]
FAULTY = faulty_engine.__file__


def chain(tmp_path, fault=None, name="m.onnx"):
    inputs = chain_inputs()
    return saved(tmp_path / name, Chain(4, fault), *inputs), tmp_path / name, inputs


def test_opencv_is_wrong_at_negative_indices(tmp_path):
    result = compare(*chain(tmp_path, long_models.negative_indices), engine="opencv")
    assert [(one.origin.torch_op, one.origin.module_path) for one in result.faults] == [
        ("aten.index.Tensor", "layers.2")
    ]
    assert line_at(result.first.origin, long_models.__file__) == "return h + 9 * h[rows, -1 - rows][:, None]"
    assert result.outputs[0].diverged and result.notes[0].startswith("the artifact ran on opencv 5.")


def test_a_rewrite_of_openvino_that_observation_prevents_is_bisected(tmp_path):
    result = compare(*chain(tmp_path, long_models.cancelled_sum), engine="openvino", source_roots=[TESTS])
    (fault,), (output,) = result.faults, result.outputs
    assert output.stepwise_error < output.tolerance < output.error
    assert [one.torch_op for one in (*fault.covers, fault.origin)] == ["aten.add.Tensor", "aten.sub.Tensor"]
    assert line_at(fault.origin, long_models.__file__) == "return (h + 1e8) - 1e8"
    assert "given 2 ops together: Add, Sub" in str(result) and "return (h + 1e8) - 1e8" in str(result)
    assert Comparison.from_json(json.loads(json.dumps(result.to_json()))) == result


@pytest.mark.parametrize(
    "engine",
    [
        "onnxruntime:CPUExecutionProvider",
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("openvino", "opencv")),
        pytest.param("onnxruntime:cuda", marks=needs_cuda_provider.marks),
        pytest.param("tensorrt", marks=needs_rtx_gpu.marks),
    ],
)
def test_a_right_engine_has_no_fault(engine, tmp_path):
    shapes = {0: torch.export.Dim.DYNAMIC}, None
    converter = saved(tmp_path / "m.onnx", Chain(3), *chain_inputs(), dynamic_shapes=shapes)
    result = compare(converter, tmp_path / "m.onnx", (torch.randn(3, 64), chain_inputs()[1]), engine=engine)
    assert (result.diverged, len(result.checks), len(result.notes)) == (False, 15, 1)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Sequential(nn.Softplus(), nn.Linear(4, 4))
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        y = self.second(self.first(x).exp().cos())
        self.total += y.sum(0).exp().sin()
        return y


def test_a_fault_in_the_state_of_a_later_part(tmp_path):
    converter = Converter().add_pytorch_module(Remembering().eval(), (x := torch.randn(2, 4),))
    converter.convert().partition(ByCut("first")).save_asset(tmp_path / "m.tmk")
    result = compare(converter, tmp_path / "m.tmk", (x,), engine=f"{FAULTY}:negate,Exp,Sin")
    assert line_at(result.first.origin, __file__) == "self.total += y.sum(0).exp().sin()"
    assert result.first.part != result.checks[0].part
    assert [one.diverged for one in result.outputs] == [False, True]


def test_a_harmless_difference_is_passed_over(tmp_path):
    def model(x):
        harmless = x.exp().sin().abs()
        return harmless.exp().sin()

    saved(tmp_path / "m.onnx", Function(model), x := torch.randn(5))
    result = compare(tmp_path / "m.onnx", tmp_path / "m.onnx", (x,), engine=f"{FAULTY}:negate,Exp,Sin")
    assert line_at(result.first.origin, __file__) == "return harmless.exp().sin()"


@pytest.mark.sweep
def test_an_engine_that_fails_when_it_is_observed(tmp_path):
    result = compare(*chain(tmp_path, lambda h, rows: h.cos()), engine=f"{FAULTY}:shy,Cos")
    assert (result.first.origin.torch_op, result.first.covers) == ("aten.cos.default", ())
    assert "observed (too many outputs), so the single ops were checked on ONNX Runtime" in result.notes[1]


@pytest.mark.sweep
def test_the_command_names_the_line_at_which_an_engine_dies(tracemark, tmp_path):
    saved(tmp_path / "m.onnx", Function(lambda x: x.exp().cos().neg()), torch.ones(2))
    np.save("x.npy", np.ones(2, np.float32))
    status, printed = tracemark("compare", "m.onnx", "m.onnx", "--inputs", "x.npy", "--engine", f"{FAULTY}:crash,Cos")
    assert status == 1
    assert "fails to run Cos at " in printed and "test_on_engine.py" in printed
    assert printed.endswith("its process was killed by SIGKILL: the kernel is broken\n")


@pytest.mark.sweep
def test_an_op_that_openvino_cannot_build(tmp_path):
    inputs = torch.randn(1, 1, 4, 4, 4), torch.randn(1, 2, 2, 2, 3)
    converter = saved(
        tmp_path / "m.onnx", Function(lambda x, at: nn.functional.grid_sample(x, at, align_corners=True)), *inputs
    )
    with pytest.raises(
        ExecutionError, match=r"fails to build GridSample at \S*test_on_engine.py.*only supported for 4D"
    ):
        compare(converter, tmp_path / "m.onnx", inputs, engine="openvino")


@pytest.mark.sweep
def test_another_exporters_file_is_bisected(tmp_path):
    module, inputs = Chain(4, long_models.negative_indices).eval(), chain_inputs()
    torch.onnx.export(module, inputs, tmp_path / "m.onnx", dynamo=True, verbose=False)
    (fault,) = compare(module, tmp_path / "m.onnx", inputs, engine="opencv").faults
    assert (fault.origin.torch_op, fault.origin.module_path) == ("aten.index.Tensor", "layers.2")


@pytest.mark.sweep
def test_a_decoder_with_a_cache(tmp_path):
    converter = decoders.with_cache_as_state(step := decoders.causal_model("llama"))
    converter.convert().save_asset(tmp_path / "m.tmk")
    inputs = torch.tensor([[3, 4]]), torch.ones(1, 6, dtype=torch.long), step.past(1, 4)
    assert not compare(converter, tmp_path / "m.tmk", inputs, engine="onnxruntime").diverged
    result = compare(converter, tmp_path / "m.tmk", inputs, engine=f"{FAULTY}:negate,Sigmoid")
    assert result.first.origin.module_path == "model.model.layers.0.mlp.act_fn"


@pytest.mark.pretrained
@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["openvino", "opencv", f"{FAULTY}:negate,Add,LayerNormalization"])
def test_a_pretrained_model(engine, tmp_path):
    pretrained.converted("minilm").save_onnx(tmp_path / "m.onnx")
    inputs = pretrained.workload("minilm").inputs(2, 9)
    result = compare(pretrained.exported("minilm"), tmp_path / "m.onnx", inputs, engine=engine)
    assert (len(result.checks) > 100, len(result.notes)) == (True, 1)
    assert [one.origin.module_path for one in result.faults] == ["model.embeddings.LayerNorm"] * (":" in engine)


@pytest.mark.parametrize("options", [{"timeout": 5}, {"engine": "opencv", "simulate": True}])
def test_options_that_do_not_go_together(options):
    with pytest.raises(UsageError, match="engine"):
        compare("a.onnx", "b.onnx", **options)
