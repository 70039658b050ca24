import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

from examples.tiny_decoder import build
from tests.helpers.parity import arrays, assert_fully_traced, assert_same, onnx_session, run_onnx
from tracemark import ArtifactError, Converter, UsageError
from tracemark.backends.targets.opsets import OPSETS
from tracemark.backends.writers import onnx as file


@pytest.fixture(scope="module")
def decoder():
    module, example, sizes = build()
    return module, Converter().add_pytorch_module(module, example, dynamic_shapes=sizes).convert()


def assert_runs(path, module):
    onnx.checker.check_model(path, full_check=True)
    assert_fully_traced(path)
    for shape in ((1, 1), (3, 11)):
        tokens = torch.randint(256, shape)
        assert_same(run_onnx(onnx_session(path), [tokens.numpy()]), arrays(module(tokens)), atol=1e-4)


@pytest.mark.parametrize("target", ["standard", "onnxruntime"])
@pytest.mark.parametrize("opset", OPSETS)
def test_every_opset(decoder, tmp_path, opset, target):
    decoder[1].save_onnx(tmp_path / "m.onnx", opset=opset, target=target)
    assert_runs(tmp_path / "m.onnx", decoder[0])
    versions = {one.domain: one.version for one in onnx.load(tmp_path / "m.onnx").opset_import}
    assert versions == {"": opset} | ({"com.microsoft": 1} if target == "onnxruntime" else {})


def test_the_default_suits_older_runtimes_and_names_its_axes(decoder, tmp_path):
    decoder[1].save_onnx(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    assert (model.opset_import[0].version, model.ir_version) == (20, 8)
    axes = [axis.dim_param or axis.dim_value for axis in model.graph.output[0].type.tensor_type.shape.dim]
    assert axes == ["batch", "length", 256]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_external_data_on_request(decoder, tmp_path):
    path = tmp_path / "new folder" / "modèle.onnx"
    decoder[1].save_onnx(path, external_data=True)
    assert sorted(one.name for one in path.parent.iterdir()) == ["modèle.onnx", "modèle.onnx.data"]
    assert_runs(path, decoder[0])


def test_external_data_when_the_model_nears_the_limit(decoder, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "LARGEST_INLINE_MODEL", 40_000)
    with pytest.raises(UsageError, match="needs external data"):
        decoder[1].save_onnx(tmp_path / "m.onnx", external_data=False)
    decoder[1].save_onnx(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 40_000
    assert_runs(tmp_path / "m.onnx", decoder[0])


@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize("sharing", ["tied", "equal"])
def test_tied_or_equal_weights_are_stored_once(tmp_path, sharing, width):
    embedding, head = nn.Embedding(50, width), nn.Linear(width, 50, bias=False)
    head.weight = embedding.weight if sharing == "tied" else nn.Parameter(embedding.weight.detach().clone())
    module, ids = nn.Sequential(embedding, nn.Tanh(), head), torch.tensor([[6, 0, 3]])
    Converter().add_pytorch_module(module, (ids,)).convert().save_onnx(tmp_path / "m.onnx")
    stored = onnx.load(tmp_path / "m.onnx").graph.initializer
    assert [list(one.dims) for one in stored if len(one.dims) > 1] == [[50, width]]
    assert_same(run_onnx(onnx_session(tmp_path / "m.onnx"), [ids.numpy()]), arrays(module(ids)))


def test_equal_inputs_give_identical_files_in_another_process(tmp_path):
    script = (
        "import sys, tracemark; from examples.tiny_decoder import build; module, example, sizes = build();"
        "program = tracemark.Converter().add_pytorch_module(module, example, dynamic_shapes=sizes).convert();"
        "program.save_onnx(sys.argv[1] + '.onnx'); program.save_asset(sys.argv[1] + '.tmk')"
    )
    for name in "ab":
        subprocess.run([sys.executable, "-c", script, tmp_path / name], check=True)
    for suffix in (".onnx", ".tmk"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset": 16}, "from 17 to 28"),
        ({"opset": 29}, "from 17 to 28"),
        ({"target": "tpu"}, "standard, onnxruntime"),
        ({"entrypoint_name": "other"}, "one of: main"),
    ],
)
def test_bad_options_list_what_is_valid(decoder, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        decoder[1].save_onnx(tmp_path / "m.onnx", **options)


def test_a_path_that_cannot_be_written_leaves_nothing_behind(decoder, tmp_path):
    (tmp_path / "m.onnx").mkdir()
    with pytest.raises(ArtifactError, match=r"cannot write .*m\.onnx"):
        decoder[1].save_onnx(tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
