"""Engines are built for real. Each test of running them has a `gpu` twin, which alone runs NVIDIA's code."""

import asyncio
import re
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from torch.export import Dim

import tracemark
from tests.helpers import simulated_gpu
from tests.helpers.engines import settings
from tests.helpers.gpu import needs_rtx_gpu, without_gpu
from tests.helpers.interruptions import in_child
from tests.helpers.parity import Function, arrays, assert_same, convert
from tests.helpers.servers import AS_OPERATOR, serving
from tracemark import ArtifactError, ExecutionError, InputError, TracemarkWarning, UsageError
from tracemark.bundles import verify
from tracemark.debugging import parse_debug_infos, read_debug_infos
from tracemark.formats.asset.container import open_asset
from tracemark.formats.asset.index import SegmentKind
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model
from tracemark.runtime.gpu.memory import find_gpu
from tracemark.tensorrt import build_engines

PROFILES = {"batch": (1, 2, 6)}
FOR_ANY_GPU = settings(compute_capabilities=[])


class Selecting(torch.nn.Module):
    """An engine with state, ONNX Runtime for the selection, and an engine over what was selected."""

    def __init__(self):
        super().__init__()
        self.secret_layer = torch.nn.Linear(40, 40)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        hidden = self.secret_layer(x).relu() * self.calls
        return hidden, hidden[x > 0].sin()


def counting_up(x, n: int):
    return x + torch.arange(n).sum()


def fresh():
    torch.manual_seed(1)
    return Selecting()


@pytest.fixture(scope="module", autouse=True)
def remembering():
    with pytest.MonkeyPatch.context() as patch:
        simulated_gpu.remember_graphs(patch)
        yield


@pytest.fixture(scope="module")
def program():
    shapes = ({0: Dim("batch", max=64)},)
    return tracemark.Converter().add_pytorch_module(fresh(), (torch.randn(2, 40),), dynamic_shapes=shapes).convert()


@pytest.fixture(scope="module")
def built(program, remembering, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with pytest.warns(TracemarkWarning, match="run on ONNX Runtime"):
        program.save_asset(folder / "model.tmk", tensorrt=FOR_ANY_GPU, profiles=PROFILES, onnx_fallback=True)
        program.save_tensorrt(folder / "engines", settings=FOR_ANY_GPU, profiles=PROFILES)
    return folder


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_rtx_gpu.marks)])
def gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated")


def test_an_engine_refuses_to_run_in_a_forked_child(built, simulated):
    def in_the_child():
        with pytest.raises(UsageError, match="forked process"):
            model.run(torch.randn(2, 40))
        model.close()

    model = Model.open(built / "model.tmk")
    assert in_child(in_the_child) == 0
    assert_matches_eager(model, torch.randn(2, 40))


def assert_matches_eager(model, *inputs):
    eager = fresh()
    for x in inputs:
        assert_same(list(model.run(x).values()), arrays(eager(x)))


def test_an_asset_holds_plans_graphs_and_the_records_of_both(built):
    kinds = [segment.kind for segment in open_asset(built / "model.tmk").index.segments]
    assert (kinds.count(SegmentKind.PLAN), kinds.count(SegmentKind.GRAPH)) == (2, 2)
    asset, folder = open_artifact(built / "model.tmk"), open_artifact(built / "engines")
    assert asset.routes == folder.routes and list(asset.records()) == list(folder.records())
    for name in (name for name, part in folder.parts.items() if part.engine):
        assert asset.parts[name].engine.settings == folder.parts[name].engine.settings
        assert asset.records()[name] == folder.records()[name]
    assert verify(built / "model.tmk").format == "asset"


@without_gpu
def test_without_a_gpu_loading_says_so(built, tracemark):
    for path in (built / "model.tmk", built / "engines", next((built / "engines").glob("*.engine"))):
        with pytest.raises(ArtifactError, match="needs an NVIDIA GPU for its TensorRT engines, but") as caught:
            Model.open(path)
        assert ("onnx_fallback=True" in str(caught.value)) == (path.suffix == ".tmk")
    with pytest.raises(ArtifactError, match="has no ONNX fallback"):
        Model.open(built / "engines", onnx_fallback=True)


@without_gpu
async def test_without_a_gpu_the_onnx_fallback_runs_when_asked_to(built):
    with pytest.warns(TracemarkWarning, match="needs an NVIDIA GPU.*runs on ONNX Runtime instead"):
        model = await Model.load(built / "model.tmk", onnx_fallback=True, threads=1)
    assert model.providers == ["CPUExecutionProvider"]
    assert [record.identifier for record in parse_debug_infos(model.debug_infos)] == ["main"]
    assert_matches_eager(model, torch.randn(3, 40), torch.randn(50, 40))


def assert_serves(path, **options):
    x = torch.randn(3, 40)
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]}
    body["parameters"] = {"sequence_id": 1, "sequence_start": True}
    with serving(path, **options) as server:
        outputs = server.ask("/v2/models/model/infer", body).json["outputs"]
        assert b"as a TensorRT engine" in server.ask("/profile", headers=AS_OPERATOR).body
    assert_same([torch.tensor(one["data"]).reshape(one["shape"]).numpy() for one in outputs], arrays(fresh()(x)))


def test_engines_are_served(built, gpu):
    assert_serves(built / "model.tmk")


@without_gpu
@pytest.mark.filterwarnings("ignore:.*runs on ONNX Runtime instead")
def test_without_a_gpu_the_onnx_fallback_is_served_when_asked_to(built):
    assert_serves(built / "model.tmk", onnx_fallback=True)


@pytest.mark.parametrize("package", ["cuda.bindings.driver", "tensorrt_rtx"])
def test_a_missing_package_is_named(built, simulated, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ArtifactError, match=r"(cuda-bindings|tensorrt_rtx).* is not installed"):
        Model.open(built / "engines")


@without_gpu
def test_the_fallback_of_a_bfloat16_asset_without_names_runs_on_the_cpu(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(40, 40)), torch.randn(2, 40)
    program = tracemark.Converter().add_pytorch_module(model, (x,)).convert(precision="bf16")
    program.save_asset(tmp_path / "m.tmk", tensorrt=settings(precision="bf16"), onnx_fallback=True, debug="none")
    assert b"0.weight" not in (tmp_path / "m.tmk").read_bytes()
    with pytest.raises(ArtifactError, match="saved without debug records"):
        read_debug_infos(tmp_path / "m.tmk")
    with pytest.warns(TracemarkWarning), Model.open(tmp_path / "m.tmk", onnx_fallback=True) as loaded:
        assert_same(list(loaded.run(x).values()), arrays(model(x)), rtol=2e-2, atol=2e-2)


def test_the_options_for_engines_need_tensorrt(program, tmp_path):
    for options in ({"profiles": PROFILES}, {"onnx_fallback": True}, {"tensorrt": True}):
        with pytest.raises(UsageError, match="Settings"):
            program.save_asset(tmp_path / "m.tmk", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.tmk", "engines"])
def test_state_dynamic_shapes_and_outputs_that_may_be_empty(built, gpu, name):
    with Model.open(built / name, threads=1) as model:
        assert model.providers == ["tensorrt_rtx", "CPUExecutionProvider"]
        assert_matches_eager(model, torch.randn(1, 40), torch.randn(6, 40), -torch.rand(3, 40), torch.randn(2, 40))
        with pytest.raises(InputError, match=r"^input 'x' has size 7 on axis 0, but .*built for batch at most 6$"):
            model.run(torch.randn(7, 40))
        assert model.state["calls"] == 4
        assert_matches_eager(model.new_session(), torch.randn(40, 5).T)


def test_sessions_on_several_threads(built, gpu):
    def check(rows):
        session, x = model.new_session(), torch.full((rows, 40), float(rows))
        hidden = layer(x).relu().detach().numpy()
        for calls in range(1, 6):
            assert_same([next(iter(session.run(x).values()))], [hidden * calls])

    layer = fresh().secret_layer
    with Model.open(built / "model.tmk", threads=1) as model, ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1, 7)))
        assert len(asyncio.run(model.run_async(torch.randn(2, 40)))) == 2


def test_an_input_whose_value_is_a_size(gpu, tmp_path):
    exported = tracemark.export(Function(counting_up), (torch.ones(2), 4), dynamic_shapes=((None, Dim.DYNAMIC),))
    program = tracemark.Converter().add_exported_program(exported, input_names=["x", "n"]).convert()
    program.save_tensorrt(tmp_path, settings=FOR_ANY_GPU, profiles={"n": (3, 4, 9)})
    with Model.open(tmp_path / "main.engine") as model:
        assert [next(iter(model.run([1, 1], n).values()))[0] for n in (3, 9, 5)] == [4, 37, 11]
        with pytest.raises(
            InputError, match=r"^input 'n' has the value 2, but the engine 'main' was built for 3 to 9$"
        ):
            model.run([1, 1], 2)


@pytest.mark.filterwarnings("ignore:.*computed in fp32 here")
def test_bfloat16_crosses_between_engines_and_onnx_runtime(gpu, tmp_path):
    def largest(x):
        return x.T.flatten().sort().values[-3:]

    x = torch.randn(2, 2000).bfloat16()
    with pytest.warns(TracemarkWarning, match="run on ONNX Runtime"):
        convert(largest, (x,)).save_asset(tmp_path / "m.tmk", tensorrt=FOR_ANY_GPU)
    with Model.open(tmp_path / "m.tmk") as model:
        (result,) = model.run(x).values()
    assert result.dtype == ml_dtypes.bfloat16 and np.array_equal(result.astype(np.float32), largest(x).float())


def test_a_pipeline_of_foreign_onnx_runs_within_its_profile(gpu, tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "negate.onnx")
    build_engines(tmp_path, tmp_path / "out", profiles={"n": (0, 2, 3)}, settings=FOR_ANY_GPU)
    with Model.open(tmp_path / "out") as model:
        assert model["negate"].run([[1, 2]])["y"].tolist() == [[-1, -2]]
        assert model.run(np.ones((0, 2), np.float32))["y"].shape == (0, 2)
        with pytest.raises(InputError, match="size 4 on axis 0, but the engine 'negate' was built for 0 to 3"):
            model.run(np.ones((4, 2), np.float32))


def test_closing_releases_device_memory(built, simulated):
    model = Model.open(built / "model.tmk")
    for rows in (1, 6, 2):
        model.run(torch.ones(rows, 40))
    assert len(simulated.memory) > 1 and len(simulated.streams) == 3
    model.close()
    assert len(simulated.memory) == len(simulated.streams) == 1 and model.state["calls"] == 3
    del model
    assert not simulated.memory and not simulated.streams


@needs_rtx_gpu
def test_loading_again_and_again_takes_no_more_of_a_real_gpu(built):
    def free_after_a_run():
        with Model.open(built / "model.tmk") as model:
            model.run(torch.ones(6, 40))
        with (context := find_gpu().context).current():
            return context.call("cuMemGetInfo")

    first, *_, last = (free_after_a_run() for _ in range(10))
    assert last >= first


def test_a_failure_leads_to_the_source_and_changes_no_state(built, simulated):
    first = open_artifact(built / "model.tmk").route().steps[0].part
    plan = (built / "engines" / f"{first}.engine").read_bytes().decode("latin-1")
    line = f"test_engines.py:{Selecting.forward.__code__.co_firstlineno + 2}:"
    with Model.open(built / "model.tmk") as model:
        for layer, subject in ((r"\[ONNX Layer: Relu_\d+\]\w+", "Relu"), (r"\{ForeignNode\[.*?\]\}", "fused ops")):
            simulated.failure = f"Error Code 1: {re.search(layer, plan)[0]} went wrong"
            with pytest.raises(ExecutionError, match=rf"^{subject} failed at .*{line}.* went wrong\n.*\[2, 40\]"):
                model.run(torch.ones(2, 40))
        simulated.failure, simulated.limit = None, 500
        with pytest.raises(ExecutionError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            model.run(torch.ones(6, 40))
        simulated.limit = 1 << 20
        assert_matches_eager(model, torch.randn(6, 40))


def test_a_plan_that_this_gpu_refuses_gives_way_to_the_fallback_only_when_asked(built, simulated):
    with warnings.catch_warnings(action="error"), Model.open(built / "model.tmk", onnx_fallback=True) as model:
        assert "tensorrt_rtx" in model.providers
    simulated.failure = "The engine plan file is not compatible"
    with pytest.raises(ArtifactError, match=r"cannot load the engine .* built: The engine plan file is not"):
        Model.open(built / "model.tmk")
    with pytest.warns(TracemarkWarning, match="not compatible"):
        assert Model.open(built / "model.tmk", onnx_fallback=True).providers == ["CPUExecutionProvider"]


def test_a_damaged_plan_is_an_error_and_no_reason_to_fall_back(built, simulated, tmp_path):
    asset, stored = open_asset(built / "model.tmk"), bytearray((built / "model.tmk").read_bytes())
    plan = next(one for one in asset.index.segments if one.kind == SegmentKind.PLAN)
    stored[len(stored) - len(asset.data) + plan.end - 1] ^= 1
    (tmp_path / "m.tmk").write_bytes(stored)
    with pytest.raises(ArtifactError, match="does not match its digest"):
        Model.open(tmp_path / "m.tmk", onnx_fallback=True)
    with pytest.raises(ArtifactError, match="load the folder it was built in"):
        Model.open(shutil.copy(next((built / "engines").glob("*.engine")), tmp_path))
