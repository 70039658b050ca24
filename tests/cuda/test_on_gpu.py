"""Assets for the CUDA provider, run on a real GPU beside eager PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

import tracemark
from tests.architectures import transformers_zoo
from tests.cuda import cases
from tests.helpers import decoders
from tests.helpers.gpu import needs_cuda_provider
from tests.helpers.parity import convert
from tracemark.runtime import Model

pytestmark = [*needs_cuda_provider.marks, pytest.mark.filterwarnings("error:.*cannot run, so each call")]


@pytest.mark.parametrize(("name", "precision"), cases.LAYERS_AT_EACH_PRECISION)
def test_layers_match_eager(name, precision, tmp_path):
    cases.assert_matches(cases.LAYERS[name], precision, None, tmp_path, [cases.OTHER, (1, 1), (2, 300)])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", cases.FUNCTIONS)
def test_functions_match_eager(name, precision, tmp_path):
    cases.assert_matches(cases.FUNCTIONS[name], precision, None, tmp_path, [cases.OTHER, (1, 1)])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", ["bert", "t5", "vit", "resnet"])
def test_architectures_match_eager(name, precision, tmp_path):
    cases.assert_matches(transformers_zoo.ARCHITECTURES[name], precision, None, tmp_path, [cases.OTHER])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int4 in fp16"])
def test_a_decoder_matches_eager_from_call_to_call(precision, tmp_path):
    step = decoders.causal_model("llama")
    cases.converted(decoders.with_cache_as_state(step), precision).save_asset(tmp_path / "m.tmk", provider="cuda")
    cases.assert_decodes(Model.open(tmp_path / "m.tmk"), step, cases.LIMITS[precision])


@pytest.mark.parametrize("index", [-1, 40])
def test_an_index_out_of_range_fails_the_call(index, tmp_path):
    convert(nn.Sequential(nn.Embedding(40, 8)), (torch.tensor([1, 2]),)).save_asset(tmp_path / "m.tmk", provider="cuda")
    with pytest.raises(tracemark.ExecutionError, match="expected indices from 0 to 39"):
        Model.open(tmp_path / "m.tmk").run(np.array([1, index]))
