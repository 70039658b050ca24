import copy
import hashlib
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tracemark
from tests.helpers.bundles import WIDTH, contents, converted, manifest_of, save_release
from tracemark import ArtifactError, Converter, UsageError
from tracemark.backends.build import read_build
from tracemark.backends.stripping import split_symbols
from tracemark.backends.writers.bundle import write_bundle
from tracemark.bundles import verify
from tracemark.debugging import parse_debug_infos, read_debug_infos
from tracemark.formats.opening import open_artifact
from tracemark.partitioning import ByCut, BySharing
from tracemark.runtime import Model

X = np.linspace(-1, 1, 5 * WIDTH, dtype=np.float32).reshape(5, WIDTH)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return save_release(tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def build(release):
    return read_build(open_artifact(release))


def eager_tallies(count):
    model = copy.deepcopy(converted()[0])
    return [model(torch.from_numpy(X)).numpy() for _ in range(count)]


def test_the_manifest_describes_every_file(release):
    manifest, stored = manifest_of(release), contents(release)
    digest = hashlib.sha256(stored.pop("manifest.json")).hexdigest()
    assert stored.pop("manifest.sha256").decode() == f"{digest}  manifest.json\n"
    assert {one["path"]: (one["bytes"], one["sha256"]) for one in manifest["files"]} == {
        path: (len(content), hashlib.sha256(content).hexdigest()) for path, content in stored.items()
    }
    assert {one["path"]: one["role"] for one in manifest["files"]} == {
        "encode.onnx": "onnx",
        "encode.onnx.data": "onnx_data",
        "tally.onnx": "onnx",
        "tally.onnx.data": "onnx_data",
        "states/total.bin": "initial_state",
        "labels.json": "labels",
        "tokenizer/vocab.txt": "tokenizer",
        "tokenizer/extra/café.txt": "tokenizer",
    }
    assert manifest["total_bytes"] == sum(map(len, stored.values()))
    assert manifest["versions"]["tracemark"] == tracemark.__version__
    assert manifest["versions"].keys() == {"tracemark", "torch", "onnx"}
    assert str(release.parent) not in json.dumps(manifest)


def test_shared_weights_are_stored_once(release):
    assert [(release / f"{name}.onnx.data").stat().st_size for name in ("encode", "tally")] == [
        WIDTH * WIDTH * 4,
        WIDTH * 32 * 4,
    ]


@pytest.mark.parametrize("name", ["encode", "tally"])
def test_each_part_is_valid_alone_with_its_own_records(release, name):
    onnx.checker.check_model(release / f"{name}.onnx", full_check=True)
    assert read_debug_infos(release / f"{name}.onnx") == [
        record for record in read_debug_infos(release) if record.identifier == name
    ]


@pytest.mark.parametrize("inside", ["", "manifest.json"])
async def test_the_runtime_runs_it_as_one_model(release, inside):
    async with Model.load(release / inside) as model:
        for expected in eager_tallies(2):
            np.testing.assert_allclose(model["tally"].run(X)["output"], expected, atol=1e-5)
        assert [record.identifier for record in parse_debug_infos(model.debug_infos)] == ["encode", "tally"]


def run_without_tracemark(folder, name, scratch):
    """Calls an entry point twice with the code that the manual gives."""
    manual = (Path(__file__).parents[3] / "docs/reference/bundles.md").read_text()
    code = next(block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "onnxruntime" in block)
    np.save(scratch / "x.npy", X)
    script = (
        f"import sys\nsys.modules['tracemark'] = None\n{code}\n"
        "bundle = Bundle(sys.argv[1])\n"
        "np.save('y.npy', [bundle.run(sys.argv[2], x=np.load('x.npy'))['output'] for _ in range(2)])"
    )
    subprocess.run([sys.executable, "-I", "-c", script, folder, name], cwd=scratch, check=True)
    return np.load(scratch / "y.npy")


def test_plain_onnx_runtime_runs_it_from_the_manifest(release, tmp_path):
    np.testing.assert_allclose(run_without_tracemark(release, "tally", tmp_path), eager_tallies(2), atol=1e-5)


@pytest.mark.parametrize("strategy", [BySharing(), ByCut("head")], ids=["shared", "cut"])
def test_a_partitioned_program_keeps_its_wiring(strategy, tmp_path):
    folder = tmp_path / "out"
    converted()[1].partition(strategy).save_bundle(folder)
    manifest, model = manifest_of(folder), Model.open(folder)
    assert len(manifest["entry_points"][1]["steps"]) > 1
    assert sum(one["bytes"] for one in manifest["files"] if one["role"] == "onnx_data") == WIDTH * (WIDTH + 32) * 4
    assert [record.identifier for record in read_debug_infos(folder)] == [part["name"] for part in manifest["parts"]]
    np.testing.assert_allclose([model["tally"].run(X)["output"] for _ in range(2)], eager_tallies(2), atol=1e-5)
    np.testing.assert_allclose(run_without_tracemark(folder, "tally", tmp_path), eager_tallies(2), atol=1e-5)


def test_weights_inside_different_files_are_told_apart(tmp_path):
    weights = []
    for name in ("a.onnx", "b.onnx"):
        Converter().add_pytorch_module(nn.Linear(64, 64), (torch.ones(2, 64),)).convert().save_onnx(tmp_path / name)
        weights += read_build(open_artifact(tmp_path / name)).parts["main"].weights.values()
    assert len(set(weights)) == 2


def test_equal_inputs_give_equal_bytes(release, tmp_path):
    assert contents(save_release(tmp_path)) == contents(release)


def test_a_bundle_that_is_read_and_written_again_is_the_same(release, build, tmp_path):
    write_bundle(build, tmp_path, open_artifact(release).user_files, None)
    assert contents(tmp_path) == contents(release)


def test_a_stripped_bundle_takes_its_symbols_back(build, tmp_path):
    bare, symbols = split_symbols(build)
    write_bundle(bare, tmp_path, {}, None)
    assert open_artifact(tmp_path).table.build_id == symbols.build_id
    with pytest.raises(ArtifactError, match="is stripped"):
        read_debug_infos(tmp_path)


def test_the_precision_plan_is_stored_once_as_a_file(build, tmp_path):
    table = replace(build.table, precision_plan='{"default": "fp16", "note": "é"}')
    write_bundle(replace(build, table=table), tmp_path, {}, None)
    assert (tmp_path / manifest_of(tmp_path)["precision_plan"]).read_bytes() == table.precision_plan.encode()
    assert open_artifact(tmp_path / "tally.onnx").table.precision_plan == ""
    assert open_artifact(tmp_path).table == table


def test_the_size_limit_bounds_the_total(release, build, tmp_path):
    total, files = manifest_of(release)["total_bytes"], open_artifact(release).user_files
    for limit in (0, total - 1):
        with pytest.raises(ArtifactError, match=f"over the size limit of {limit:,}"):
            write_bundle(build, tmp_path / "out", files, limit)
        assert not list(tmp_path.iterdir())
    write_bundle(build, tmp_path / "out", files, total)
    assert verify(tmp_path / "out").total_bytes == total


@pytest.mark.parametrize("limit", ["1GB", -1, 1.5, True])
def test_a_size_limit_is_a_count_of_bytes(build, tmp_path, limit):
    with pytest.raises(UsageError, match="size_limit"):
        write_bundle(build, tmp_path, {}, limit)


class OddStates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("half_width", torch.full((2,), 1.5, dtype=torch.bfloat16))
        self.register_buffer("nothing", torch.zeros(0))
        self.register_buffer("calls", torch.tensor(7))

    def forward(self, x):
        return x + self.half_width.mul_(2).float() + self.calls.add_(1) + self.nothing.add_(1).sum()


def test_names_that_are_no_file_names_and_states_of_every_shape(tmp_path):
    converter, exported = Converter(), tracemark.export(OddStates(), (torch.ones(2),))
    for name in ("Run", "run", "aux", "größe"):
        converter.add_exported_program(exported, entrypoint_name=name)
    converter.convert().save_bundle(tmp_path)
    assert {path.name for path in tmp_path.glob("*.onnx")} == {"Run.onnx", "run-2.onnx", "_aux.onnx", "gr__e.onnx"}
    model = Model.open(tmp_path)
    assert [model[name].run(np.zeros(2, np.float32))["output"][0] for name in ("run", "größe")] == [11, 15]
