"""Where the CUDA provider of onnxruntime-gpu puts each node. `make placement` runs these tests with no GPU."""

import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

import tracemark
from tests.architectures import diffusers_zoo, transformers_zoo
from tests.cuda import cases
from tests.helpers import decoders
from tests.helpers.parity import input_arrays, onnx_nodes
from tracemark.debuginfo.node_names import Names
from tracemark.formats.opening import open_artifact
from tracemark.formats.providers import CUDA
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.executor import EngineOptions, start_session
from tracemark.runtime.onnxruntime.placement import nodes_on_cpu, record_placement

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(CUDA not in ort.get_available_providers(), reason="`make placement` runs this"),
    pytest.mark.filterwarnings("error:.*cannot run, so each call"),
    pytest.mark.filterwarnings("ignore:.*copies its tensors to the host"),
]

ARCHITECTURES = transformers_zoo.ARCHITECTURES | diffusers_zoo.ARCHITECTURES
NEEDING_CUDNN = ("convolutional", "recurrent")


def arithmetic_on_sizes(graph):
    """Returns the names of the nodes that depend on no tensor's contents."""
    known, names = {"", *(one.name for one in graph.initializer)}, set()
    for node in onnx_nodes(graph):
        if node.op_type in ("Shape", "Size") or (node.op_type not in ("If", "Loop") and known.issuperset(node.input)):
            known.update(node.output)
            names.add(node.name)
    return names


def strays(path):
    """Returns the nodes on the CPU that are not arithmetic on sizes."""
    (part,) = open_artifact(path).parts.values()
    stored, settings = part.graph(), ort.SessionOptions()
    record_placement(settings)
    on_cpu = nodes_on_cpu(start_session(stored, EngineOptions(1, [CUDA]), settings))
    allowed = Names(arithmetic_on_sizes(onnx.load_from_string(bytes(stored.model)).graph))
    # ONNX Runtime adds a node named "Gather" to reorder the result of a Shape when it moves a transpose past that.
    return [node for node in on_cpu if node.name != "Gather" and not allowed.stem(node.name)]


def loaded_on_gpu(program, path):
    program.save_asset(path, provider="cuda")
    assert not strays(path)
    model = Model.open(path)
    assert model.providers[0] == CUDA
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_stays_on_the_gpu(name, tmp_path):
    *_, source = cases.converter(ARCHITECTURES[name])
    for precision in ("fp32", "fp16", "bf16", "int8", "int4"):
        loaded_on_gpu(cases.converted(source, precision, check=False), tmp_path / f"{precision}.tmk")


@pytest.mark.parametrize(("name", "precision"), cases.LAYERS_AT_EACH_PRECISION)
def test_layers_stay_on_the_gpu_and_its_kernels_take_their_inputs(name, precision, tmp_path):
    module, inputs, source = cases.converter(cases.LAYERS[name])
    program = cases.converted(source, precision, [inputs(*cases.EXAMPLE)], check=False)
    model = loaded_on_gpu(program, tmp_path / "m.tmk")
    # cuDNN plans these two before it runs them, which the stand-in cannot do.
    for sizes in () if name in NEEDING_CUDNN else (cases.OTHER, (1, 1)):
        given = inputs(*sizes)
        (result,) = model.run(*input_arrays(given)).values()
        assert result.shape == module(*given).shape


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", cases.FUNCTIONS)
def test_functions_stay_on_the_gpu(name, precision, tmp_path):
    module, inputs, source = cases.converter(cases.FUNCTIONS[name])
    model = loaded_on_gpu(cases.converted(source, precision, check=False), tmp_path / "m.tmk")
    given = inputs(*cases.OTHER)
    (result,) = model.run(*input_arrays(given)).values()
    assert result.shape == module(*given).shape


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int4 in fp16", "int8"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "phi"])
def test_a_decoder_stays_on_the_gpu_and_its_kernels_take_each_call(name, precision, tmp_path):
    source = decoders.with_cache_as_state(decoders.causal_model(name))
    model = loaded_on_gpu(cases.converted(source, precision, check=False), tmp_path / "m.tmk")
    for batch in (1, 3):
        session, total = model.new_session(), 0
        for length in (5, 1, 3):
            total += length
            outputs = session.run(np.ones((batch, length), np.int64), np.ones((batch, total), np.int64))
            assert outputs["output_0"].shape[:2] == (batch, length)


def test_an_asset_for_the_cpu_names_what_falls_back(tmp_path):
    *_, source = cases.converter(cases.LAYERS["convolutional"])
    source.convert().save_asset(tmp_path / "m.tmk")
    with pytest.warns(tracemark.TracemarkWarning, match='provider="cuda"') as caught:
        Model.open(tmp_path / "m.tmk", providers=["cuda"])
    (message,) = (str(one.message) for one in caught)
    assert re.findall(r"  \d+ (\w+) at \S+\.py:\d+", message) == ["Elu", "InstanceNormalization", "MaxPool"]


def test_a_decoder_for_the_cpu_names_its_attention(tmp_path):
    decoders.with_cache_as_state(decoders.causal_model("llama")).convert().save_asset(tmp_path / "m.tmk")
    with pytest.warns(tracemark.TracemarkWarning, match=r"\d GroupQueryAttention at \S*sdpa_attention.py:\d+"):
        Model.open(tmp_path / "m.tmk", providers=["cuda"])


def test_a_random_draw_is_no_heavy_op(tmp_path):
    *_, source = cases.converter(cases.function(lambda x: x + torch.rand_like(x)))
    source.convert().save_asset(tmp_path / "m.tmk", provider="cuda")
    assert Model.open(tmp_path / "m.tmk").providers[0] == CUDA
