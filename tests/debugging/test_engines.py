import json
import re

import numpy as np
import pytest
import torch

import tracemark
from tests.helpers.engines import save, settings
from tracemark.debugging.inspecting.engines import InspectedEngine, as_accepted
from tracemark.debuginfo.node_names import op_ids_in
from tracemark.formats.artifact import Artifact, EngineProfile, StoredPart
from tracemark.formats.bundle.engine_files import region_metadata
from tracemark.formats.opening import open_artifact
from tracemark.runtime.onnxruntime.executor import Executor
from tracemark.signatures.signature import Route, Signature, SizeRange, Step, TensorSpec


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(40, 40), torch.nn.Linear(40, 40)

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.second(hidden).softmax(-1) > 0.02


FIRST, SECOND = (f"test_engines.py:{Block.forward.__code__.co_firstlineno + offset}" for offset in (1, 2))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    program = tracemark.Converter().add_pytorch_module(Block(), (torch.randn(2, 40),)).convert()
    save(program, folder / "engines")
    program.save_asset(folder / "model.tmk", tensorrt=settings())
    return folder


@pytest.fixture(params=["engines", "engines/main.engine", "model.tmk"])
def artifact(built, request):
    return built / request.param


@pytest.fixture
def in_plan(built):
    """Finds a name that TensorRT itself made up."""
    plan = (built / "engines" / "main.engine").read_bytes().decode("latin-1")
    return lambda pattern: re.search(pattern, plan)[0]


def test_inspect_and_report_list_the_ops(artifact, tracemark, tmp_path):
    status, printed = tracemark("inspect", artifact)
    assert status == 0 and "input   x: float32[2, 40]" in printed and f"{FIRST}  Gemm, Relu" in printed
    assert re.search(r"engine  tensorrt_rtx [\d.]+, for compute capability 89\n", printed)
    (part,) = json.loads(tracemark("inspect", artifact, "--json")[1])["parts"]
    assert (part["engine"]["library"], part["engine"]["compute_capabilities"]) == ("tensorrt_rtx", [89])
    status, printed = tracemark("report", artifact, "-o", "page.html")
    assert status == 0 and "(5 ops)" in printed and (tmp_path / "page.html").is_file()


@pytest.mark.parametrize(("least", "most", "conditions"), [(4, 16, []), (6, 12, ["6 <= 2 * n <= 12"])])
def test_profiles_are_shown_in_the_sizes_of_the_entry_point(least, most, conditions):
    def signature(name, given, result):
        ends = ((TensorSpec(tensor, "float32", (axis,)),) for tensor, axis in (("x", given), ("y", result)))
        return Signature(name, *ends, (SizeRange(given, 0, None, 4),), ())

    def engine(*span):
        return InspectedEngine("tensorrt", "10", (), EngineProfile({"x": tuple((one,) for one in span)}, {}))

    parts = {one.name: StoredPart(one, None) for one in (signature("a", "k", "2*k"), signature("b", "n", "n"))}
    route = Route(signature("main", "n", "2*n"), (Step("a", ("x",), ("t",)), Step("b", ("t",), ("y",))))
    engines = {"a": engine(2, 4, 8), "b": engine(least, 8, most)}
    shown = as_accepted(Artifact("m", "engines", (route,), parts, (), b""), route, engines).signature
    assert (str(*shown.sizes), [one.expression for one in shown.conditions]) == ("from 2 to 8", conditions)


def test_explain_takes_the_names_of_layers(artifact, tracemark, in_plan):
    status, printed = tracemark("explain", artifact, in_plan(r"Relu_\w+"))
    assert status == 0 and FIRST in printed and SECOND not in printed
    status, printed = tracemark("explain", artifact, in_plan(r"\{ForeignNode\[.*?\]\}"))
    assert status == 0 and FIRST in printed and SECOND in printed


def test_a_plan_tells_all_the_ops_of_a_fused_region(artifact, in_plan):
    part = open_artifact(artifact).parts["main"]
    assert sorted(op_ids_in(region_metadata(part, in_plan(r"\{ForeignNode\[.*?\]\}")))) == [0, 1, 2, 3, 4]
    assert region_metadata(part, "{ForeignNode[a...b]}") == ""


def test_profile_reads_what_trtexec_records(artifact, tracemark, in_plan, tmp_path):
    kernels = {"__myl_FcAddRelu_myl0_0": "Relu", "__myl_MaxSubExp_myl0_1": "Softmax"}
    times = [{"name": name, "averageMs": time} for name, time in zip(kernels, (3.0, 1.0), strict=True)]
    layers = [{"Name": name, "Metadata": in_plan(rf"\[ONNX Layer: {kind}\w+\]\w+")} for name, kind in kernels.items()]
    (tmp_path / "times.json").write_text(json.dumps([{"count": 5}, *times]))
    (tmp_path / "layers.json").write_text(json.dumps({"Layers": layers}))
    status, printed = tracemark("profile", artifact, "--from", "times.json", "--layer-info", "layers.json")
    assert status == 0 and re.search(rf"75.0%  \S*{FIRST}.*\n.*25.0%  \S*{SECOND}", printed)


def test_diff_finds_an_engine_the_same_in_any_container(built, artifact, tracemark):
    status, printed = tracemark("diff", built / "engines" / "main.engine", artifact)
    assert status == 0 and "an engine keeps no graph" in printed


def test_a_fallback_is_checked_with_the_dtypes_that_it_was_saved_with(tmp_path, monkeypatch):
    program = tracemark.Converter().add_pytorch_module(torch.nn.Tanh(), (torch.randn(3).double(),)).convert()
    options = {"tensorrt": settings(narrow_float64=True), "onnx_fallback": True}
    program.save_asset(tmp_path / "good.tmk", **options)
    assert program.check_result.passed and "the ONNX fallback was run" in program.check_result.detail
    monkeypatch.setattr(Executor, "run", lambda self, inputs, control: [np.zeros(3, np.float32)])
    with pytest.raises(tracemark.ConversionError, match="failed the check"):
        program.save_asset(tmp_path / "bad.tmk", **options)
    assert not (tmp_path / "bad.tmk").exists()


def test_what_needs_a_graph_says_so(built, artifact, tracemark, tmp_path):
    np.savez(built / "inputs.npz", x=np.ones((2, 40), np.float32))
    status, printed = tracemark("profile", artifact, "--inputs", built / "inputs.npz")
    assert status == 1 and "holds main as a TensorRT engine, which keeps no graph" in printed
    status, printed = tracemark("strip", artifact, "-o", "stripped")
    assert status == 1 and re.search("keeps no graph|needs no stripping", printed)
    assert not list(tmp_path.iterdir())
