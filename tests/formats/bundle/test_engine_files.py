import shutil
import subprocess
import sys

import pytest
import torch

from tests.helpers.bundles import sign
from tests.helpers.damage import Outcomes, mutated_json, rounds
from tests.helpers.engines import save
from tests.helpers.parity import convert
from tracemark import ArtifactError, TracemarkWarning
from tracemark.debugging import diff, inspect, read_debug_infos
from tracemark.formats.opening import open_artifact


def selecting(x):
    kept = x.exp()[x > 0]
    return kept.sin() * 2


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    with pytest.warns(TracemarkWarning, match="run on ONNX Runtime"):
        parts = save(convert(selecting, (torch.randn(6),)), folder)
    return folder, [name for name, part in parts.items() if "engine" in part.files]


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "engines")


@pytest.fixture
def engines(built, folder):
    return [folder / f"{name}.engine" for name in built[1]]


def test_a_folder_has_its_engines_its_onnx_parts_and_their_wiring(built):
    artifact = open_artifact(built[0])
    steps = [step.part for step in artifact.route().steps]
    assert [name for name in steps if artifact.parts[name].engine] == built[1] and len(built[1]) == 2
    assert list(artifact.records()) == steps
    (between,) = set(steps) - set(built[1])
    assert artifact.parts[between].graph().model
    assert "NonZero" in {op.kind for op in artifact.records()[between].operations}
    with pytest.raises(ArtifactError, match="TensorRT engine, which keeps no graph"):
        artifact.parts[built[1][0]].graph()


def test_an_engine_finds_its_symbols_and_its_signature_beside_it(folder, engines):
    whole, alone = open_artifact(folder), open_artifact(engines[1])
    assert alone.route().signature == whole.parts[engines[1].stem].signature
    (record,) = read_debug_infos(engines[1])
    (sine,) = (op for op in record.operations if op.kind == "Sin")
    assert sine.source_locations[0].line == selecting.__code__.co_firstlineno + 2


def test_an_engine_that_was_moved_needs_its_own_symbols(engines, tmp_path):
    moved, symbols = shutil.copy(engines[0], tmp_path / "model.plan"), engines[0].with_suffix(".symbols")
    assert read_debug_infos(moved, symbols=symbols) == read_debug_infos(engines[0])
    with pytest.raises(ArtifactError, match="give the symbol file"):
        read_debug_infos(moved)
    with pytest.raises(ArtifactError, match="is from another build"):
        read_debug_infos(moved, symbols=engines[1].with_suffix(".symbols"))
    with pytest.raises(ArtifactError, match="cannot be read as a symbol file"):
        read_debug_infos(moved, symbols=engines[1])


def test_a_changed_plan_is_refused(folder, engines):
    plan = engines[0].read_bytes()
    engines[0].write_bytes(plan[:-1] + bytes([plan[-1] ^ 1]))
    with pytest.raises(ArtifactError, match="is damaged, or is not the plan"):
        open_artifact(engines[0])
    with pytest.raises(ArtifactError, match="has changed"):
        open_artifact(folder)
    shutil.copy(engines[1], engines[0])
    with pytest.raises(ArtifactError, match="is from another build"):
        open_artifact(folder, verify=False)


def test_another_tools_engine_has_no_records(engines, tmp_path):
    (tmp_path / "theirs.trt").write_bytes(engines[0].read_bytes().replace(b"tracemark_build", b"unnamed_network"))
    with pytest.raises(ArtifactError, match="not an engine that Tracemark built"):
        read_debug_infos(tmp_path / "theirs.trt")


def test_an_engine_without_records_says_so(tmp_path):
    save(convert(torch.sin, (torch.randn(6),)), tmp_path, debug="none")
    for path in (tmp_path, tmp_path / "main.engine"):
        with pytest.raises(ArtifactError, match="saved without debug records"):
            read_debug_infos(path)


def test_reading_needs_neither_tensorrt_nor_torch_nor_onnx(folder, engines):
    script = (
        "import sys; from tracemark.debugging import read_debug_infos\n"
        "assert all(map(read_debug_infos, sys.argv[1:]))\n"
        "assert not {'tensorrt', 'tensorrt_rtx', 'torch', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder, engines[0]], check=True)


def test_any_change_to_the_manifest_is_read_or_refused(built, folder, engines):
    outcomes, text = Outcomes(), (folder / "manifest.json").read_bytes()
    for chance in rounds(25):
        sign(folder, mutated_json(chance, text))
        for path in (folder, engines[0]):
            with outcomes.of():
                str(inspect(path))
                str(diff(built[0], path))
    assert outcomes.read and outcomes.refused
