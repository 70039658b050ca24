import hashlib
import warnings

import pytest
import torch
from torch.export import Dim

import tracemark
from tests.helpers import pretrained
from tests.helpers.engines import save, settings
from tests.helpers.parity import arrays, assert_same, convert, input_arrays, onnx_session, run_onnx
from tracemark import ArtifactError, ConversionError, TracemarkWarning, UsageError
from tracemark.debuginfo.node_names import build_id_in, op_ids_in
from tracemark.formats.bundle.manifest import read_manifest
from tracemark.formats.debug_table import decode_debug_table
from tracemark.partitioning import ByCut


class Secretive(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.secret_first, self.secret_second = torch.nn.Linear(40, 40), torch.nn.Linear(40, 40)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return self.secret_second(self.secret_first(x.flatten(0, 1)).relu()) * self.calls


def selecting(x):
    kept = x.exp()[x > 0]
    return kept.sin() * 2


def line_of(function, offset):
    return f"test_saving.py:{function.__code__.co_firstlineno + offset}:"


def kinds(parts):
    return ["engine" if "engine" in part.files else "onnx" for part in parts.values()]


def shapes(part):
    return list(part.config["profile"]["shapes"].values())


@pytest.fixture(scope="module")
def program():
    converter, model = tracemark.Converter(), Secretive()
    batch, length = Dim("batch", max=8), Dim("length")
    converter.add_pytorch_module(model, (torch.randn(2, 3, 40),), dynamic_shapes=({0: batch, 1: length},))
    converter.add_pytorch_module(model, (torch.randn(2, 1, 40),), dynamic_shapes=({0: batch},), entrypoint_name="step")
    return converter.convert()


def test_an_engine_for_each_entry_point_tied_to_its_records(program, tmp_path, tracemark):
    parts = save(program, tmp_path / "out", {"length": (1, 3, 9), "step:batch": (2, 2, 4)})
    assert shapes(parts["main"]) == [[[1, 1, 40], [2, 3, 40], [8, 9, 40]]]
    assert shapes(parts["step"]) == [[[2, 1, 40], [2, 1, 40], [4, 1, 40]]]
    assert [state.tensor.name for state in read_manifest(tmp_path / "out").states] == ["calls"]
    for name, part in parts.items():
        plan = (tmp_path / "out" / f"{name}.engine").read_bytes()
        table = decode_debug_table((tmp_path / "out" / f"{name}.symbols").read_bytes())
        assert table.plan_sha256 == hashlib.sha256(plan).hexdigest()
        assert table.build_id == build_id_in(plan) == part.config["build_id"]
        (record,) = table.records
        labelled = {record.operations[op_id].origins[-1].module_path for op_id in op_ids_in(plan.decode("latin-1"))}
        assert {"secret_first", "secret_second"} <= labelled
    assert tracemark("verify", "out")[0] == 0
    (tmp_path / "out" / "step.engine").write_bytes(plan[:-1] + bytes([plan[-1] ^ 1]))
    assert tracemark("verify", "out")[0] == 1


def test_without_debug_records_nothing_names_the_model(program, tmp_path):
    parts = save(program, tmp_path, {"length": (1, 3, 9)}, debug="none")
    assert all(list(part.files) == ["engine"] for part in parts.values())
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_profiles_of_parts_follow_from_the_entry_points(program, tmp_path):
    parts = save(program.partition(ByCut("secret_second")), tmp_path, {"length": (2, 3, 9)})
    last = read_manifest(tmp_path).entry_points[0].steps[-1].part
    # The entry point `step` runs the same engine, on as little as one row.
    assert [[1, 40], [6, 40], [72, 40]] in shapes(parts[last])


def test_a_failure_leaves_nothing(program, tmp_path):
    with pytest.raises(UsageError, match="none for length"):
        save(program, tmp_path / "out")
    with pytest.raises(ConversionError, match="bf16 cannot be honoured: the model holds fp32"):
        save(program, tmp_path / "out", {"length": (1, 3, 9)}, precision="bf16")
    with pytest.raises(UsageError, match=r"must be a tracemark\.tensorrt\.Settings"):
        program.save_tensorrt(tmp_path / "out", settings={"tf32": True})
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.txt").write_text("kept")
    with pytest.raises(ArtifactError, match="must be new or empty"):
        save(program, tmp_path, {"length": (1, 3, 9)})


def test_an_assets_path_is_checked_before_any_engine_is_built(program, tmp_path, monkeypatch):
    monkeypatch.setattr("tracemark.backends.tensorrt.saving.build_engine", lambda *_: pytest.fail("it was built"))
    with pytest.raises(ArtifactError, match="it names a folder"):
        program.save_asset(tmp_path, tensorrt=settings(), profiles={"length": (1, 3, 9)})


def test_a_refused_op_falls_back_or_fails_at_its_line(tmp_path, tracemark):
    program, profiles = convert(selecting, (torch.randn(3, 4),), [(0,)]), {"args_0_dim0": (1, 3, 10)}
    with pytest.raises(ConversionError, match=line_of(selecting, 1)):
        save(program, tmp_path / "out", profiles, strict=True)
    with pytest.warns(TracemarkWarning, match=f"run on ONNX Runtime.*{line_of(selecting, 1)}"):
        parts = save(program, tmp_path / "out", profiles)
    assert kinds(parts) == ["engine", "onnx", "engine"]
    _, fallback, last = parts.values()
    assert shapes(last) == [[[0], [12], [40]]]
    x = torch.randn(5, 4)
    given = [x > 0 if spec.dtype == "bool" else x for spec in fallback.signature.inputs]
    assert_same(run_onnx(onnx_session(tmp_path / "out" / fallback.files["onnx"]), arrays(given)), arrays(x[x > 0]))
    assert tracemark("verify", "out")[0] == 0


def test_a_size_from_the_data_stays_in_an_engine_once_it_has_a_profile(tmp_path):
    def model(x):
        return torch.arange(x.exp().sum().long().item()).float().sin()

    program = convert(model, (torch.randn(4),))
    with pytest.warns(TracemarkWarning, match=r"needs a profile for \w+") as caught:
        assert kinds(save(program, tmp_path / "without")) == ["engine", "onnx"]
    size = str(caught[0].message).partition("needs a profile for ")[2].partition(",")[0]
    with pytest.warns(TracemarkWarning):
        *_, last = save(program, tmp_path / "with", {size: (0, 5, 50)}).values()
    assert list(last.config["profile"]["values"].values()) == [[0, 5, 50]]


def test_what_only_the_builder_refuses_is_located_too(tmp_path):
    def model(x, kernel):
        return torch.nn.functional.conv1d(x.exp(), kernel).cos()

    program = convert(model, (torch.randn(1, 2, 9), torch.randn(3, 2, 4)), [(), (2,)])
    profiles = {"args_1_dim2": (2, 4, 5)}
    with pytest.raises(ConversionError, match="TensorRT refuses its Conv") as failure:
        save(program, tmp_path, profiles, strict=True)
    assert line_of(model, 1) in str(failure.value)
    with pytest.warns(TracemarkWarning, match="TensorRT refuses its"):
        assert kinds(save(program, tmp_path, profiles)) == ["engine", "onnx", "engine"]


def test_float64_is_narrowed_only_on_request(tmp_path):
    program = convert(torch.nn.Linear(40, 40).double(), (torch.randn(2, 40).double(),))
    with pytest.raises(ConversionError, match="no float64"):
        save(program, tmp_path)
    (part,) = save(program, tmp_path, narrow_float64=True).values()
    assert {spec.dtype for spec in (*part.signature.inputs, *part.signature.outputs)} == {"float32"}
    assert (part.config["narrow_float64"], part.config["precisions"]) == (True, ["fp32"])
    with pytest.raises(ConversionError, match="no float64"):
        save(program, tmp_path / "again")


def test_inner_float64_keeps_its_width_on_onnx_runtime(tmp_path):
    program = convert(lambda x: x.exp().double().cumsum(0).float().sin(), (torch.randn(4),))
    with pytest.warns(TracemarkWarning, match="no float64"):
        assert kinds(save(program, tmp_path)) == ["engine", "onnx", "engine"]


def test_the_profile_decides_whether_a_rewrite_is_affordable(tmp_path):
    program = convert(lambda x: torch.fft.rfft(x.exp()).abs(), (torch.randn(2, 8),), [(1,)])
    assert kinds(save(program, tmp_path / "short", {"args_0_dim1": (4, 8, 100)})) == ["engine"]
    with pytest.warns(TracemarkWarning, match="too long"):
        assert "onnx" in kinds(save(program, tmp_path / "long", {"args_0_dim1": (4, 8, 100_000)}))


@pytest.mark.pretrained
@pytest.mark.sweep
def test_minilm(tmp_path):
    program, workload = pretrained.converted("minilm"), pretrained.workload("minilm")
    with warnings.catch_warnings(action="error", category=TracemarkWarning):
        parts = save(program, tmp_path / "out", {"input_ids": [(1, 1), (4, 128), (8, 512)]}, strict=True)
    assert list(parts) == ["main", "main_input_checks"]
    assert shapes(parts["main"]) == [[[1, 1], [4, 128], [8, 512]]] * 2
    program.save_onnx(tmp_path / "model.onnx", target="tensorrt")
    inputs = workload.inputs(3, 37)
    got = run_onnx(onnx_session(tmp_path / "model.onnx"), input_arrays(inputs))
    assert_same(got, arrays(workload.module(*inputs)), atol=1e-4)
