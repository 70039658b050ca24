import importlib
import sys

import numpy as np
import pytest
import torch

import tracemark
from tracemark import ArtifactError, TracemarkWarning, UsageError
from tracemark.debugging import parse_debug_infos, read_debug_infos
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.sources import Availability, Sources
from tracemark.runtime import Model

SOURCE = """import torch

UNRELATED = "never traced"


class Secret(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hush = torch.nn.Linear(64, 64)

    def forward(self, x):
        return self.hush(x[:2]).tanh()
"""
SAVES = {"m.onnx": tracemark.Program.save_onnx, "m.tmk": tracemark.Program.save_asset}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "covert.py").write_text(SOURCE)
    yield tmp_path / "covert.py"
    del sys.modules["covert"]


def export(exporter=tracemark.export):
    module = importlib.import_module("covert").Secret()
    return module, exporter(module, (torch.ones(4, 64),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def save(exported, path, **options):
    SAVES[path.name](tracemark.Converter().add_exported_program(exported).convert(), path, **options)
    return path


def source_of(path):
    return Sources(read_artifact(path).table)["covert.py"]


@pytest.mark.parametrize("name", SAVES)
def test_without_records_no_name_is_left(file, name):
    module, exported = export()
    path = save(exported, file.with_name(name), debug="none")
    assert not [word for word in (b"covert", b"Secret", b"hush", b"forward") if word in path.read_bytes()]
    model, x = Model.open(path), torch.randn(5, 64)
    np.testing.assert_allclose(model.run(x)["output"], module(x).detach(), atol=1e-5)
    assert parse_debug_infos(model.debug_infos) == []
    with pytest.raises(ArtifactError, match="saved without debug records"):
        read_debug_infos(path)


@pytest.mark.parametrize("exporter", [tracemark.export, torch.export.export])
def test_a_file_is_shown_only_while_it_matches(file, exporter):
    path = save(export(exporter)[1], file.with_name("m.tmk"))
    file.write_bytes(SOURCE.replace("\n", "\r\n").encode())
    assert (source_of(path).availability, source_of(path).lines[1]) == (Availability.MATCHING, "import torch")
    file.write_text(SOURCE.replace("tanh", "relu"))
    assert (source_of(path).availability, source_of(path).lines) == (Availability.CHANGED, {})
    file.unlink()
    assert source_of(path).availability == Availability.MISSING


@pytest.mark.parametrize("name", SAVES)
def test_the_exported_lines_are_embedded_and_no_others(file, name):
    exported = export()[1]
    file.write_text("# edited between the export and the conversion\n" + SOURCE)
    source = source_of(save(exported, file.with_name(name), debug="source"))
    assert (source.availability, source.lines) == (Availability.EMBEDDED, {12: SOURCE.splitlines()[11]})


def test_a_file_that_no_longer_fits_its_traces_is_not_vouched_for(file):
    exported = export(torch.export.export)[1]
    file.write_text("# edited between the export and the conversion\n" + SOURCE)
    assert source_of(save(exported, file.with_name("m.tmk"))).availability == Availability.UNVERIFIED
    source = source_of(save(exported, file.with_name("m.tmk"), debug="source"))
    assert (source.availability, source.lines) == (Availability.EMBEDDED, {12: SOURCE.splitlines()[11].strip()})


def test_a_text_that_is_not_at_hand_is_a_warning(file):
    exported = export(torch.export.export)[1]
    for node in exported.graph.nodes:
        node.meta["stack_trace"] = f'File "{file}", line 12, in forward'
    with pytest.warns(TracemarkWarning, match=r"not embedded, for covert\.py"):
        save(exported, file.with_name("m.tmk"), debug="source")


def test_an_unknown_level_lists_the_others(file):
    with pytest.raises(UsageError, match="none, locations, source"):
        save(export()[1], file.with_name("m.onnx"), debug="full")
