"""Work that is done several times gets one engine."""

import pytest
import torch
from torch.export import Dim

from tests.helpers import simulated_gpu
from tests.helpers.denoising import TIMESTEPS, WIDTH, Sampler, converter, in_float64, noise
from tests.helpers.engines import save, settings
from tests.helpers.parity import arrays, assert_same
from tracemark import Converter, ExecutionError, TracemarkWarning
from tracemark.debugging import read_debug_infos
from tracemark.formats.bundle.manifest import read_manifest
from tracemark.formats.opening import open_artifact
from tracemark.partitioning import ByCut
from tracemark.runtime import Model
from tracemark.tensorrt import build_engines


@pytest.fixture
def simulated(monkeypatch):
    simulated_gpu.remember_graphs(monkeypatch)
    return simulated_gpu.Device(monkeypatch)


def modules_by_part(path):
    records = read_debug_infos(path)
    return {one.identifier: {origin.module_path for op in one.operations for origin in op.origins} for one in records}


def test_a_loop_around_a_refused_op_has_one_engine_for_its_denoiser(simulated, tmp_path):
    model, path = Sampler(in_float64), tmp_path / "m.tmk"
    with pytest.warns(TracemarkWarning, match="no float64"):
        converter(model).convert().save_asset(path, tensorrt=settings())
    artifact = open_artifact(path)
    (denoiser,) = (name for name, modules in modules_by_part(path).items() if "unet.up" in modules)
    assert [step.part for step in artifact.routes[0].steps].count(denoiser) == len(TIMESTEPS)
    engines = [name for name, part in artifact.parts.items() if part.engine]
    assert (len(engines), engines[1]) == (3, denoiser)
    with Model.open(path) as opened:
        assert_same(list(opened.run(*(inputs := noise(5))).values()), arrays(model(*inputs)))


class TwoTexts(torch.nn.Module):
    """The first text shifts the ids of the second, so the two lookups cannot be made in one step."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, WIDTH)

    def forward(self, query, passage):
        return self.table(passage + (self.table(query).sum() > -1e9))


def test_a_profile_covers_every_step_and_each_step_is_checked(simulated, tmp_path):
    model, shapes = TwoTexts(), ({0: Dim("short", max=10)}, {0: Dim("long", min=3, max=40)})
    both = Converter().add_pytorch_module(model, (torch.arange(4), torch.arange(5)), dynamic_shapes=shapes)
    parts = save(both.convert().partition(ByCut("table")), tmp_path)
    assert list(parts["table"].config["profile"]["shapes"].values()) == [[[1], [4], [40]]]
    with Model.open(tmp_path) as opened:
        assert_same(list(opened.run(*(ids := (torch.arange(1), torch.arange(40)))).values()), arrays(model(*ids)))
        with pytest.raises(ExecutionError, match="indices from 0 to 49"):
            opened.run(torch.arange(2), torch.arange(47, 50))


def test_entry_points_with_one_module_have_one_engine(simulated, tmp_path):
    model, both = torch.nn.Linear(WIDTH, WIDTH), Converter()
    for name, size in (("few", Dim("rows", max=4)), ("many", Dim("batch", min=3, max=64))):
        both.add_pytorch_module(model, (torch.randn(3, WIDTH),), dynamic_shapes=({0: size},), entrypoint_name=name)
    program = both.convert()
    (part,) = save(program, tmp_path / "engines", {"batch": (3, 8, 32)}).values()
    assert list(part.config["profile"]["shapes"].values()) == [[[1, WIDTH], [3, WIDTH], [32, WIDTH]]]
    with Model.open(tmp_path / "engines") as opened:
        for name, x in (("few", torch.randn(1, WIDTH)), ("many", torch.randn(32, WIDTH))):
            assert_same(list(opened[name].run(x).values()), arrays(model(x)))


@pytest.mark.sweep
def test_the_engines_of_a_bundle_repeat_as_its_parts_do(simulated, tmp_path):
    model = Sampler()
    converter(model).convert().partition(ByCut("unet")).save_bundle(tmp_path / "bundle", target="tensorrt")
    build_engines(tmp_path / "bundle", tmp_path / "engines", settings=settings())
    assert [step.part for step in read_manifest(tmp_path / "engines").entry_points[0].steps].count("unet") == 4
    with Model.open(tmp_path / "engines") as opened:
        assert_same(list(opened.run(*(inputs := noise(5))).values()), arrays(model(*inputs)))
