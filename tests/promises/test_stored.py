"""What a release stored opens, whole, for ever. The files under stored/ are never changed, only added to."""

import numpy as np
import pytest
import torch

from tests.helpers.parity import onnx_session
from tests.promises.store import IDS, STORED
from tests.promises.stored_model import Scorer, Talker, scoring
from tracemark.bundles import verify
from tracemark.debugging import Capture, read_debug_infos, report
from tracemark.precision import Plan
from tracemark.runtime import Model

TANH = ("tests/promises/stored_model.py", 32, 26, 48)


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def folder(request):
    return request.param


def scores():
    return Scorer(Talker())(torch.tensor(IDS)).detach()


def tanh_location(path, **options):
    (op,) = (op for record in read_debug_infos(path, **options) for op in record.operations if op.kind == "Tanh")
    (place,) = op.source_locations
    return place.file_name, place.line, place.column, place.end_column


@pytest.mark.parametrize("name", ["asset.tmk", "stripped.tmk", "bundle"])
def test_every_entry_point_and_state_works(folder, name):
    assert verify(folder / name).total_bytes
    model, eager, caches = Model.open(folder / name), Talker(), [torch.zeros(1, 1, 0, 8)] * 2
    np.testing.assert_allclose(model.run(IDS)["output"], scores(), atol=1e-5)
    for ids in torch.tensor(IDS).split(1):
        want, *caches = eager(ids, *caches)
        np.testing.assert_allclose(model["talk"].run(ids)["output_0"], want.detach(), atol=1e-5)
    assert (model.state["calls"].tolist(), model.state["keys"].shape) == ([3], (1, 1, 12, 8))
    assert [str(spec) for spec in model.inputs] == ["ids: int64[batch, length]"]


@pytest.mark.parametrize("name", ["inline.onnx", "external.onnx"])
def test_onnx_runs_here_and_elsewhere(folder, name):
    np.testing.assert_allclose(Model.open(folder / name).run(IDS)["output"], scores(), atol=1e-5)
    np.testing.assert_allclose(onnx_session(folder / name).run(None, {"ids": IDS})[0], scores(), atol=1e-5)


@pytest.mark.parametrize("name", ["asset.tmk", "bundle", "inline.onnx", "external.onnx"])
def test_records_lead_to_the_expression(folder, name):
    assert tanh_location(folder / name) == TANH


def test_the_symbol_file_restores_all_the_records(folder):
    symbols = folder / "stripped.tmk.symbols"
    assert tanh_location(folder / "stripped.tmk", symbols=symbols) == TANH
    whole, restored = read_debug_infos(folder / "asset.tmk"), read_debug_infos(folder / "stripped.tmk", symbols=symbols)
    origins = [[op.origins for record in records for op in record.operations] for records in (whole, restored)]
    assert origins[0] == origins[1]


def test_a_bundle_keeps_its_files(folder):
    assert Model.open(folder / "bundle").files["notes"].read_text() == "a file of the app's own\n"


def test_the_plan_applies(folder):
    plan = Plan.load(folder / "plan.json")
    program = scoring(Talker()).convert(precision=plan)
    assert str(program.precision_plan) == str(plan)
    assert "float32[130, 8]" in str(program) and "float16[8, 8]" in str(program)


def test_what_the_debugger_saved_opens(folder, tmp_path):
    want = Talker().mix(Talker().table(torch.tensor(IDS)).tanh()).detach()
    np.testing.assert_allclose(Capture.load(folder / "capture.npz")["head"], want, atol=1e-5)
    saved = {name: folder / f"{name}.json" for name in ("profile", "comparison")}
    report(folder / "inline.onnx", tmp_path / "report.html", **saved)
    assert "stored_model.py" in (tmp_path / "report.html").read_text()
