import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorrt_rtx
import torch
from torch.export import Dim

import tracemark
from tests.helpers.engines import settings
from tests.helpers.interruptions import files_limited_to, snapshot
from tracemark import ArtifactError, UsageError
from tracemark.backends.tensorrt import pipeline
from tracemark.backends.tensorrt.components import read_source
from tracemark.bundles import verify
from tracemark.debugging import read_debug_infos
from tracemark.formats.bundle.manifest import read_manifest
from tracemark.formats.opening import open_artifact
from tracemark.partitioning import ByCut
from tracemark.tensorrt import PipelineError, build_engines

GRAPHS = {
    "fp32": "g (float[2,4] x) => (float[2,4] y) { y = Relu(x) }",
    "other": "g (float[2,4] x) => (float[2,4] y) { y = Exp(x) }",
    "bf16": "g (float[2,4] x) => (float[2,4] y) { h = Cast<to=16>(x) s = Mul(h, h) y = Cast<to=1>(s) }",
    "dynamic": "g (float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }",
    "refused": "g (float[2,4] x) => (int64[2,n] y) { y = NonZero(x) }",
}


def model_of(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


def write(path, graph, **metadata):
    model = model_of(GRAPHS[graph])
    onnx.helper.set_model_props(model, metadata)
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)


def configure(folder, **components):
    listed = {name: {"files": files} for name, files in components.items()}
    (folder / "engines.json").write_text(json.dumps({"components": listed}))


def build(source, output, profiles=None, **choices):
    results = build_engines(source, output, profiles=profiles, settings=settings(**choices))
    assert verify(output).format == "tensorrt"
    return {result.name: result.status for result in results}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def source(tmp_path):
    (tmp_path / "onnx").mkdir()
    return tmp_path / "onnx"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(40, 40), torch.nn.Linear(40, 40)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        rows = self.second(self.first(x.flatten(0, 1)).relu()) * self.calls
        return rows.view(x.shape[0], -1).sum(1)


@pytest.fixture(scope="module")
def converter():
    shapes = ({0: Dim("batch", max=8), 1: Dim("length")},)
    return tracemark.Converter().add_pytorch_module(Counting(), (torch.randn(2, 3, 40),), dynamic_shapes=shapes)


def test_every_component_is_tried_and_one_error_counts_the_rest(source, out, tracemark):
    for name, graph in {"bad": "refused", "wrong_fp16": "fp32", "vit_fp32": "fp32", "vit_bf16": "bf16"}.items():
        write(source / f"{name}.onnx", graph)
    write(source / "head.onnx", "bf16")
    (source / "torn.onnx").write_bytes((source / "head.onnx").read_bytes()[:30])
    write(source / "bad.onnx", "refused", precision="fp32")
    lists = {name: [f"{name}.onnx"] for name in ("bad", "gone", "torn", "head")}
    configure(
        source, **lists, wrong=["wrong_fp16.onnx"], vit=["vit_fp32.onnx", "vit_bf16.onnx"], no=["a.onnx", "b.onnx"]
    )
    command = "engines", source, "-o", "out", "--precision", "bf16", "--compute-capability", "8.9"

    status, printed = tracemark(*command)
    assert status == 1 and "Traceback" not in printed
    assert "out is incomplete: 3/7 failed (bad, torn, wrong), 2/7 had no ONNX input (gone, no)" in printed
    assert "NonZero" in printed and "has no a.onnx or b.onnx" in printed
    assert "wrong: the precision fp16 cannot be honoured: wrong_fp16.onnx holds fp32" in printed
    assert "vit_fp32.onnx, fp32 by its file name" in printed and "head.onnx, bf16 by default" in printed
    assert names_in(out) == [".unfinished", "head.engine", "vit.engine"]
    assert tracemark("verify", "out")[0] == 1

    configure(source, head=["head.onnx"], vit=["absent.onnx", "vit_bf16.onnx"])
    status, printed = tracemark(*command, "--json")
    report = json.loads(printed)
    assert status == 0 and report["complete"]
    assert [(one["status"], one["precision"]) for one in report["components"]] == [
        ("unchanged", "bf16"),
        ("built", "bf16"),
    ]
    assert names_in(out) == ["head.engine", "manifest.json", "manifest.sha256", "vit.engine"]
    assert tracemark("verify", "out")[0] == 0


def test_a_rerun_builds_only_what_changed(source, out, monkeypatch):
    write(source / "a.onnx", "fp32")
    write(source / "b.onnx", "dynamic")
    profiles = {"batch": (1, 2, 4)}
    assert build(source, out, profiles) == {"a": "built", "b": "built"}
    before = verify(out).digest, (out / "a.engine").stat().st_mtime_ns

    write(source / "a.onnx", "fp32")
    assert build(source, out, profiles) == {"a": "unchanged", "b": "unchanged"}
    assert (verify(out).digest, (out / "a.engine").stat().st_mtime_ns) == before
    assert build(source, out, {"b:x": [(1, 4), (2, 4), (5, 4)]}) == {"a": "unchanged", "b": "built"}
    assert read_manifest(out).parts[1].config["profile"]["shapes"] == {"x": [[1, 4], [2, 4], [5, 4]]}

    (source / "b.onnx").unlink()
    write(source / "a.onnx", "other")
    assert build(source, out) == {"a": "built"} and not (out / "b.engine").exists()
    (out / "a.engine").write_bytes((out / "a.engine").read_bytes()[:-1])
    assert build(source, out) == {"a": "built"}
    assert build(source, out, tf32=True) == {"a": "built"}
    monkeypatch.setattr(tensorrt_rtx, "__version__", "1.99.0")
    assert build(source, out, tf32=True) == {"a": "built"}


def test_external_weights_count_by_content_even_inside_attributes(source, out):
    def save(weight, constant):
        model = model_of(
            "g (float[4] x) => (float[4] y) { c = Constant<value=float {0}>() s = Mul(x, w) y = Add(s, c) }"
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, weight, np.float32), "w"))
        model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.full(4, constant, np.float32)))
        (source / "data").unlink(missing_ok=True)
        choices = {"location": "data", "size_threshold": 0, "convert_attribute": True}
        onnx.save(model, source / "a.onnx", save_as_external_data=True, **choices)
        return build(source, out)["a"]

    assert [save(2, 3), save(2, 3), save(5, 3), save(5, 7)] == ["built", "unchanged", "built", "built"]


def test_a_failed_rerun_leaves_no_manifest_and_no_stale_engine_but_loses_no_work(source, out):
    write(source / "a.onnx", "fp32")
    build(source, out)
    for choices, cause in (({"precision": "fp16"}, "cannot be honoured"), ({"compute_capabilities": [90]}, "90")):
        with pytest.raises(PipelineError, match=rf"(?s)1/1 failed \(a\)\n.*{cause}") as caught:
            build(source, out, **choices)
        assert names_in(out) == [".unfinished"]
    assert pickle.loads(pickle.dumps(caught.value)).components == caught.value.components
    assert build(source, out) == {"a": "unchanged"}


def test_a_full_disk_during_a_rerun_leaves_the_finished_folder(source, out):
    write(source / "a.onnx", "fp32")
    build(source, out)
    before = snapshot(out)
    write(source / "a.onnx", "other")
    with pytest.raises(ArtifactError, match="File too large"), files_limited_to(len(before["a.engine"]) // 2):
        build(source, out)
    assert snapshot(out) == before


def test_an_interrupted_run_is_unmarked_and_keeps_its_engines(source, out, monkeypatch):
    def interrupted(part, *arguments):
        if part.signature.name == "b":
            raise KeyboardInterrupt
        return real(part, *arguments)

    write(source / "a.onnx", "fp32")
    write(source / "b.onnx", "other")
    real = pipeline.build_engine
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "build_engine", interrupted)
        build(source, out)
    assert names_in(out) == [".unfinished", "a.engine"]
    assert build(source, out) == {"a": "unchanged", "b": "built"}


@pytest.mark.parametrize(
    ("file", "metadata", "default", "expected"),
    [
        ("vit_fp16.onnx", {"precision": "BFloat16"}, "fp32", ("bf16", "metadata")),
        ("vit_fp16.onnx", {}, "fp32", ("fp16", "file name")),
        ("vit.FP8.onnx", {}, None, ("fp8", "file name")),
        ("fp16_vit.onnx", {}, "bf16", ("bf16", "default")),
        ("print8.onnx", {}, None, (None, None)),
    ],
)
def test_the_order_in_which_a_precision_is_found(source, file, metadata, default, expected):
    write(source / file, "bf16", **metadata)
    found = read_source(source / file, "vit", default, "")
    assert (found.precision, found.precision_source) == expected


@pytest.mark.parametrize(("precision", "expected"), [("fp16", "fp16"), ("int8", "int8"), ("fp32", "fp32")])
@pytest.mark.parametrize("debug", ["locations", "none"])
def test_our_files_state_their_precision(converter, source, precision, expected, debug):
    converter.convert(precision=precision).save_onnx(source / "m.onnx", target="tensorrt", debug=debug)
    found = read_source(source / "m.onnx", "m", "bf16", "")
    is_stated = precision == "fp16" or debug != "none"
    assert (found.precision, found.precision_source) == ((expected, "metadata") if is_stated else ("bf16", "default"))


def test_an_unknown_precision_is_its_own_error(source, out, tracemark):
    write(source / "a.onnx", "fp32", precision="fp12")
    with pytest.raises(PipelineError, match="a: the precision 'fp12' is unknown"):
        build(source, out)
    assert not out.exists() or names_in(out) == []
    status, printed = tracemark("engines", source, "-o", out, "--precision", "half")
    assert status == 1 and "the precision 'half' is unknown" in printed


def test_our_onnx_keeps_its_records_beside_foreign_onnx(converter, source, out):
    converter.convert().save_onnx(source / "encoder.onnx", target="tensorrt")
    write(source / "head.onnx", "fp32")
    (source / "manifest.json").write_text('{"exported_by": "another tool"}')
    (source / "._encoder.onnx").write_bytes(b"litter")
    assert build(source, out, {"encoder:length": (1, 3, 9)}) == {"encoder": "built", "head": "built"}
    encoder, head = read_debug_infos(out)
    assert (encoder.identifier, head.identifier, head.operations) == ("encoder", "head", ())
    assert encoder.operations == read_debug_infos(source / "encoder.onnx")[0].operations


def test_a_bundle_keeps_its_wiring_states_and_files(converter, tmp_path, out):
    (tmp_path / "vocabulary.txt").write_text("a b")
    program, bundle = converter.convert(precision="bf16").partition(ByCut("second")), tmp_path / "bundle"
    program.save_bundle(bundle, target="tensorrt", files={"tokenizer": tmp_path / "vocabulary.txt"})
    with pytest.raises(PipelineError, match=r"(?s)3/3 failed.*none for length"):
        build(bundle, out)
    assert set(build(bundle, out, {"length": (2, 3, 9)}).values()) == {"built"}
    assert set(build(bundle, out, {"x": [(1, 2, 40), (2, 3, 40), (8, 9, 40)]}).values()) == {"unchanged"}

    before, after = open_artifact(bundle), open_artifact(out)
    assert (after.routes, after.records()) == (before.routes, before.records())
    assert after.table.precision_plan == before.table.precision_plan != ""
    assert bytes(after.states[0].initial()) == bytes(before.states[0].initial())
    assert after.user_files["tokenizer"].read_text() == "a b"
    last = read_manifest(out).parts[1]
    assert [[2, 40], [6, 40], [72, 40]] in last.config["profile"]["shapes"].values()

    with pytest.raises(UsageError, match="outside the bundle"):
        build(bundle, bundle / "engines")
    with pytest.raises(ArtifactError, match="not a bundle of ONNX parts"):
        build(out, tmp_path / "again")
    (bundle / "states" / "calls.bin").write_bytes(b"\1\0\0\0")
    with pytest.raises(ArtifactError, match="has changed"):
        build(bundle, out)
    verify(out)
    (bundle / f"{last.name}.onnx").unlink()
    with pytest.raises(PipelineError, match="1/3 had no ONNX input"):
        build(bundle, out, {"length": (2, 3, 9)})


def test_a_config_from_windows_with_profiles_and_subfolders(source, out, tmp_path):
    write(source / "unet" / "model.onnx", "dynamic")
    with pytest.raises(ArtifactError, match=r"subfolders must be named in engines\.json"):
        build(source, out)
    config = {"components": {"unet": {"files": [".\\unet\\model.onnx"], "profiles": {"batch": [1, 2, 3]}}}}
    (tmp_path / "c.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    (result,) = build_engines(source, out, config=tmp_path / "c.json", settings=settings())
    assert Path(result.engine) == out / "unet.engine"
    assert read_manifest(out).parts[0].config["profile"]["shapes"] == {"x": [[1, 4], [2, 4], [3, 4]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"componets": {}}', "'componets' is unknown"),
        ('{"components": {"a": {"files": ["a.onnx"], "profile": {}}}}', r"\.profile\" is unknown"),
        ('{"components": {"a": {"files": "a.onnx"}}}', "must be an array"),
        ('{"components": {"a": {"files": []}}}', "has no files"),
        ('{"components": {"a": {"files": ["../a.onnx"]}}}', "must be inside"),
        ('{"components": {"a": {"files": ["a.onnx"]}, "a": {"files": ["b.onnx"]}}}', "is repeated"),
        ('{"components": {}}', "has no components"),
        ('{"components": {\n"a": }}', "line 2"),
    ],
)
def test_a_bad_config_is_named_before_anything_is_written(source, out, text, message):
    (source / "engines.json").write_text(text)
    with pytest.raises(UsageError, match=rf"engines\.json .*{message}"):
        build(source, out)
    assert not out.exists()


def test_other_peoples_files_are_left_alone(source, out):
    write(source / "a.onnx", "dynamic")
    with pytest.raises(UsageError, match="'bacth' names neither"):
        build(source, out, {"bacth": (1, 2, 3)})
    with pytest.raises(ArtifactError, match="does not exist"):
        build(source / "absent", out)
    assert not out.exists()
    shutil.copytree(source, out)
    for output, message in ((out, "holds 'a.onnx'"), (source, "holds 'a.onnx'"), (out / "a.onnx", "is a file")):
        with pytest.raises(ArtifactError, match=message):
            build(source, output)
    assert names_in(out) == names_in(source) == ["a.onnx"]


def test_building_needs_no_torch():
    check = "import sys, tracemark.tensorrt; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
