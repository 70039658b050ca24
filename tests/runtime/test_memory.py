import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.parity import Function
from tests.runtime.accounting import in_new_process, load_and_run, soak
from tracemark import Converter, TracemarkWarning
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.releases import is_before
from tracemark.runtime.onnxruntime.weight_mapping import FIRST_TO_MAP, weights_left_mapped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_mapping = pytest.mark.skipif(is_before(FIRST_TO_MAP), reason="this ONNX Runtime copies every weight")

WIDTH, MEBIBYTES = 2048, 32


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.second(self.first(x).relu())


class Mixed(nn.Module):
    """ONNX Runtime lays a convolution's weight out anew, and folds the transpose of a tied one."""

    def __init__(self):
        super().__init__()
        self.convolution, self.table = nn.Conv2d(WIDTH, WIDTH, 1), nn.Embedding(WIDTH, WIDTH)

    def forward(self, ids):
        return self.convolution(self.table(ids)[..., None, None]).flatten(1) @ self.table.weight.T


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    module, converter, folder = Layers(), Converter(), tmp_path_factory.mktemp("shared")
    for name, rows in (("prefill", 4), ("decode", 1), ("score", 2)):
        converter.add_pytorch_module(module, (torch.ones(rows, WIDTH),), entrypoint_name=name)
    (program := converter.convert()).save_asset(folder / "m.tmk")
    program.save_bundle(folder / "bundle")
    return module, folder


@pytest.mark.parametrize("name", ["m.tmk", "bundle"])
@needs_mapping
def test_only_entry_points_that_are_used_copy_the_weights_they_share(shared, name):
    for used in (["decode"], ["decode", "score"]):
        copies = in_new_process(load_and_run, shared[1] / name, {}, used)["private"] / MEBIBYTES
        assert len(used) - 0.1 < copies < len(used) + 0.5


def test_threads_can_make_the_first_call_of_an_entry_point_at_once(shared):
    entry, x = Model.open(shared[1] / "m.tmk")["score"], torch.randn(2, WIDTH)
    with ThreadPoolExecutor(4) as threads:
        for outputs in threads.map(entry.run, [x] * 4):
            np.testing.assert_allclose(outputs["output"], shared[0](x).detach(), atol=1e-5)


@needs_mapping
def test_the_first_copy_is_that_of_the_entry_point_with_the_fewest_rows(shared):
    artifact = open_artifact(shared[1] / "m.tmk")
    mapped = weights_left_mapped(artifact, {name: part.graph() for name, part in artifact.parts.items()}, False)
    assert {name for name, weights in mapped.items() if weights} == {"prefill", "score"}


@pytest.mark.parametrize("low_memory", [False, True])
def test_mapped_weights_give_eagers_results(shared, low_memory):
    model = Model.open(shared[1] / "m.tmk", low_memory=low_memory)
    for name in model.entrypoint_names:
        x = torch.randn(model[name].inputs[0].shape)
        np.testing.assert_allclose(model[name].run(x)["output"], shared[0](x).detach(), atol=1e-5)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.convolution = nn.Embedding(512, 256), nn.Conv1d(512, 256, 3)
        self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, ids):
        x = torch.cond(ids.sum() > 0, self.second, lambda x: x.clone(), (self.first(self.table(ids)),))
        # The kernels of a convolution differ in their last bit, which must not decide a later layer's rounding.
        return self.convolution((x @ self.table.weight.T).mT)


@pytest.mark.filterwarnings("ignore::tracemark.TracemarkWarning")
def test_weights_of_every_precision_can_stay_mapped_and_be_read_in_a_branch(tmp_path):
    torch.manual_seed(0)
    ids = torch.randint(1, 512, (2, 5))
    converter = Converter().add_pytorch_module(Branching(), (ids,))
    for precision in ("fp32", "fp16", "bf16", "fp8", "int8", "int4", "int8-dynamic", "int8-dynamic-tensor"):
        converter.convert(precision=precision).save_asset(path := tmp_path / "m.tmk")
        packed, mapped = (Model.open(path, low_memory=low).run(ids)["output"] for low in (False, True))
        # Only the packed kernel for blocks rounds its activations.
        limit = 2e-2 if precision in ("int8", "int4") else 2e-3
        assert np.linalg.norm(mapped - packed) < limit * np.linalg.norm(packed), precision


@pytest.mark.parametrize("precision", ["int8", "int4", "int8-dynamic"])
def test_quantised_entry_points_that_share_a_long_bias_give_what_one_does_alone(tmp_path, precision):
    layer, x, converter = nn.Linear(64, WIDTH), torch.randn(1, 3, 64), Converter()
    converter.add_pytorch_module(layer, (x,)).convert(precision=precision).save_asset(tmp_path / "alone.tmk")
    converter.add_pytorch_module(layer, (x,), entrypoint_name="other")
    converter.convert(precision=precision).save_asset(tmp_path / "both.tmk")
    expected, model = Model.open(tmp_path / "alone.tmk").run(x)["output"], Model.open(tmp_path / "both.tmk")
    for name in model.entrypoint_names:
        np.testing.assert_array_equal(model[name].run(x)["output"], expected)
    assert Model.open(tmp_path / "both.tmk", low_memory=True).run(x)["output"].shape == expected.shape


@needs_mapping
def test_an_entry_point_that_only_looks_rows_up_leaves_the_copy_to_one_that_multiplies(tmp_path):
    table, head = nn.Embedding(256, 256), nn.Linear(256, 256, bias=False)
    head.weight = table.weight
    converter = Converter().add_pytorch_module(table, (torch.tensor([1]),), entrypoint_name="embed")
    converter.add_pytorch_module(head, (torch.ones(4, 256),)).convert().save_asset(tmp_path / "m.tmk")
    artifact = open_artifact(tmp_path / "m.tmk")
    assert not weights_left_mapped(artifact, {name: one.graph() for name, one in artifact.parts.items()}, False)["main"]


@needs_mapping
def test_low_memory_copies_no_weight(shared, tmp_path, tracemark):
    module, ids, path = Mixed(), torch.tensor([5, 7]), tmp_path / "m.tmk"
    Converter().add_pytorch_module(module, (ids,)).convert().save_asset(path)
    for asset in (path, shared[1] / "m.tmk"):
        assert in_new_process(load_and_run, asset, {"low_memory": True})["private"] < MEBIBYTES / 4
    np.testing.assert_allclose(Model.open(path, low_memory=True).run(ids)["output"], module(ids).detach(), atol=1e-3)
    np.savez(tmp_path / "in.npz", ids=ids)
    tracemark("run", path, "--inputs", tmp_path / "in.npz", "--low-memory", "-o", tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), module(ids).detach(), atol=1e-3)


def test_low_memory_warns_of_an_onnx_runtime_that_cannot_leave_weights_mapped(shared, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.30.0")
    with pytest.warns(TracemarkWarning, match=r"copies the weights of .* before release 1\.31"):
        Model.open(shared[1] / "m.tmk", low_memory=True)


def test_a_repacked_weight_does_not_stay_resident_in_the_mapping(shared, tmp_path):
    Converter().add_pytorch_module(shared[0], (torch.ones(1, WIDTH),)).convert().save_asset(tmp_path / "m.tmk")
    assert in_new_process(load_and_run, tmp_path / "m.tmk", {})["resident in mappings"] < MEBIBYTES / 4


@needs_mapping
def test_low_memory_warns_of_weights_that_cannot_be_read_in_place(tmp_path):
    Converter().add_pytorch_module(nn.Linear(64, 64), (torch.ones(1, 64),)).convert().save_onnx(tmp_path / "m.onnx")
    with warnings.catch_warnings(action="error"):
        Model.open(tmp_path / "m.onnx", low_memory=True)
    edited = onnx.load(tmp_path / "m.onnx")
    edited.producer_name += "s"
    onnx.save(edited, tmp_path / "m.onnx")
    with pytest.warns(TracemarkWarning, match="external_data=True"):
        Model.open(tmp_path / "m.onnx", low_memory=True)


@pytest.mark.sweep
def test_nothing_grows_over_a_thousand_loads_and_a_hundred_thousand_runs(tmp_path):
    step = Function(lambda x, total: (x * 2, total + x.sum()))
    example, sizes = (torch.ones(3), torch.ones(1)), [({0: Dim("n")}, None)]
    converter = Converter().add_pytorch_module(
        step, example, dynamic_shapes=sizes, input_names=["x", "total"], state_pairs={"total": "output_1"}
    )
    converter.convert().save_asset(tmp_path / "m.tmk")
    grown = in_new_process(soak, tmp_path / "m.tmk", 1000, 100_000)
    assert grown.pop("private") < 3
    assert grown.pop("threads") <= 2  # One that has just ended can still be listed.
    assert grown == {"resident in mappings": 0, "mappings": 0, "descriptors": 0}
