"""Assets for the CUDA provider, as far as a CPU can tell: their nodes, their results, and how they load."""

import warnings

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracemark
from tests.cuda import cases
from tests.helpers import decoders
from tests.helpers.huggingface import save_tiny
from tests.helpers.needs import swept_except
from tests.helpers.parity import convert
from tracemark import debugging
from tracemark.formats.opening import open_artifact
from tracemark.formats.providers import CPU, CUDA
from tracemark.partitioning import ByCut
from tracemark.runtime import Model
from tracemark.tensorrt import Settings

AZURE = "AzureExecutionProvider"
"""A provider that the CPU's package has, and that takes no ordinary node."""
QUICK = ("fp16", "int4")

pytestmark = pytest.mark.filterwarnings("ignore:.*which are computed in fp32 here")
without_cuda = pytest.mark.skipif(CUDA in ort.get_available_providers(), reason="the CUDA provider is installed")


def operations(path):
    return [op for record in debugging.read_debug_infos(path) for op in record.operations]


def kinds(path):
    return {op.kind for op in operations(path)}


def saved(program, folder, provider="cuda", **options):
    program.save_asset(folder / "m.tmk", provider=provider, **options)
    return folder / "m.tmk"


@pytest.fixture(scope="module")
def pooling():
    return convert(nn.Sequential(nn.Conv2d(2, 2, 1), nn.MaxPool2d(2)).eval(), (torch.randn(1, 2, 4, 4),))


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=() if precision in QUICK or name == "perceptron" else pytest.mark.sweep)
        for name, precision in cases.LAYERS_AT_EACH_PRECISION
    ],
)
def test_layers_match_eager_on_the_cpu(name, precision, tmp_path):
    empty = [] if name == "convolutional" else [(0, 3)]  # Eager's instance norm refuses an empty batch.
    cases.assert_matches(cases.LAYERS[name], precision, ["cpu"], tmp_path, [cases.OTHER, (1, 1), *empty])
    assert all(op.source_locations for op in operations(tmp_path / "m.tmk"))


@pytest.mark.parametrize("precision", swept_except(["fp32", "fp16", "bf16"], ["fp32"]))
@pytest.mark.parametrize("name", cases.FUNCTIONS)
def test_functions_match_eager_on_the_cpu(name, precision, tmp_path):
    cases.assert_matches(cases.FUNCTIONS[name], precision, ["cpu"], tmp_path, [cases.OTHER, (1, 1)])


def test_a_fill_beyond_float16_keeps_its_meaning(tmp_path):
    cases.assert_matches(cases.FUNCTIONS["finite_mask"], "fp16", ["cpu"], tmp_path, [cases.OTHER])
    assert "MultiHeadAttention" in kinds(tmp_path / "m.tmk")


@pytest.fixture(scope="module")
def llama():
    step = decoders.causal_model("llama", num_hidden_layers=1)
    return step, decoders.with_cache_as_state(step)


@pytest.mark.parametrize(("precision", "cache"), [("fp32", "float32"), ("fp16", "float16"), ("bf16", "bfloat16")])
def test_a_decoder_appends_to_its_cache_in_place_only_in_16_bits(llama, precision, cache, tmp_path):
    step, source = llama
    program = cases.converted(source, precision)
    path = saved(program, tmp_path)
    assert program.check_result.passed and "simulated" not in str(program.check_result)
    assert ("GroupQueryAttention" in kinds(path)) == (precision != "fp32")
    assert {state.dtype for state in debugging.inspect(path).states} == {cache}
    assert open_artifact(path).oldest_onnxruntime == ("1.24" if precision == "fp32" else "1.29")
    cases.assert_decodes(Model.open(path, providers=["cpu"]), step, cases.LIMITS[precision])


def test_a_cache_that_is_also_read_whole_keeps_its_dtype(tmp_path):
    class Step(nn.Module):
        def forward(self, x, past):
            keys = torch.cat([past, x], 2)
            return F.scaled_dot_product_attention(x, keys, keys) + keys.mean(2, keepdim=True), keys

    example = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 3, 8)
    source = tracemark.Converter().add_pytorch_module(
        Step(), example, dynamic_shapes=(None, {2: "past"}), state_pairs={"past": "output_1"}
    )
    path = saved(source.convert(precision="fp16"), tmp_path)
    assert [state.dtype for state in debugging.inspect(path).states] == ["float32"]


@pytest.mark.parametrize("index", [-1, 40])
def test_an_index_is_checked_by_a_node_that_can_fail_on_a_gpu(index, tmp_path):
    path = saved(convert(nn.Sequential(nn.Embedding(40, 8)), (torch.tensor([1, 2]),)), tmp_path)
    assert [op.kind for op in operations(path) if op.metadata("requirement")] == ["Reshape"] * 2
    with pytest.raises(tracemark.ExecutionError, match=r"aten\.embedding"):
        Model.open(path, providers=["cpu"]).run(np.array([1, index]))


@pytest.mark.parametrize(("divide", "checks"), [(torch.remainder, 1), (torch.fmod, 1), (lambda x, y: x % 3 + y, 0)])
def test_an_integer_divisor_that_may_be_zero_is_checked(divide, checks, tmp_path):
    path = saved(convert(divide, (torch.tensor([7, 8]), torch.tensor([2, -3]))), tmp_path)
    assert [op.metadata("requirement") for op in operations(path)].count("an integer was divided by zero") == checks


def test_a_scatter_that_reduces_needs_the_release_that_mended_it(tmp_path):
    program = convert(lambda x, index: x.index_add(0, index, x), (torch.tensor([7, 8]), torch.tensor([1, 1])))
    assert open_artifact(saved(program, tmp_path)).oldest_onnxruntime == "1.30"


@pytest.mark.parametrize(("name", "recorded"), [("cuda", CUDA), ("CUDA", CUDA), (CUDA, CUDA), ("cpu", ""), (CPU, "")])
def test_an_asset_records_its_provider(pooling, name, recorded, tmp_path):
    found = debugging.inspect(saved(pooling, tmp_path, name))
    assert found.provider == recorded
    assert (f"asset for {CUDA}" in str(found)) == bool(recorded)


@pytest.mark.parametrize("name", ["gpu", "", "ROCMExecutionProvider", None, ["cuda"]])
def test_an_unknown_provider_is_refused(pooling, name, tmp_path):
    with pytest.raises(tracemark.UsageError, match=rf"choose one of: cpu \({CPU}\), cuda \({CUDA}\)"):
        saved(pooling, tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_engines_alone_take_no_provider(pooling, tmp_path):
    with pytest.raises(tracemark.UsageError, match="onnx_fallback"):
        saved(pooling, tmp_path, tensorrt=Settings())


@without_cuda
async def test_an_asset_for_cuda_goes_to_the_cpu_only_when_asked(pooling, tmp_path):
    path = saved(pooling, tmp_path)
    with pytest.raises(tracemark.ArtifactError, match=rf"saved for the provider '{CUDA}'.*providers=\[\"cpu\"\]"):
        await Model.load(path)
    for name in ("cpu", CPU, ("cpu", {})):
        assert Model.open(path, providers=[name]).providers == [CPU]


def warnings_of_loading(path, providers):
    with warnings.catch_warnings(record=True, action="always") as caught:
        Model.open(path, providers=providers)
    return [str(one.message) for one in caught]


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        x = self.first(x)
        return x.softmax(1) + 1


def test_heavy_ops_on_the_cpu_get_one_warning_with_their_lines(tmp_path):
    program = convert(Halves(), (torch.randn(1, 2, 4, 4),)).partition(ByCut("first"))
    path, line = saved(program, tmp_path, "cpu"), Halves.forward.__code__.co_firstlineno
    (message,) = warnings_of_loading(path, [AZURE])
    heading, conv, softmax = message.splitlines()
    assert f"{AZURE} cannot run" in heading
    assert conv.startswith("  1 Conv at ") and f"test_assets.py:{line + 1}:" in conv
    assert softmax.startswith("  1 Softmax at ") and f"test_assets.py:{line + 2}:" in softmax
    assert not warnings_of_loading(path, [CPU, AZURE])


def test_without_records_the_warning_still_names_the_ops(pooling, tmp_path):
    (message,) = warnings_of_loading(saved(pooling, tmp_path, "cpu", debug="none"), [AZURE])
    assert "  1 Conv" in message.splitlines()


@pytest.mark.filterwarnings("ignore::tracemark.TracemarkWarning")
@pytest.mark.parametrize(
    ("name", "head"),
    [("bart", "AutoModelForSeq2SeqLM"), pytest.param("qwen2", "AutoModelForCausalLM", marks=pytest.mark.sweep)],
)
def test_the_command_line_converts_a_hugging_face_model_for_cuda(tracemark, name, head, tmp_path):
    save_tiny(tmp_path / "model", name, head)
    status, printed = tracemark("convert", "hf:model", "-o", "m.tmk", "--precision", "fp16", "--provider", "cuda")
    assert status == 0, printed
    assert "checked against eager PyTorch" in printed and "simulated" not in printed
    assert "GroupQueryAttention" in kinds("m.tmk")
    assert open_artifact("m.tmk").provider == CUDA
