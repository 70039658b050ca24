import zlib

import numpy as np
import pytest
import torch
from torch import nn

from tracemark import Converter
from tracemark.debugging import check_finite, compare, diff, explain, inspect, profile, read_debug_infos, strip
from tracemark.debugging.reading import read_artifact
from tracemark.partitioning import ByCut, BySharing
from tracemark.runtime import Model


class Net(nn.Module):
    """A state, a size that depends on data, and control flow that reads what another part gave."""

    def __init__(self, hush):
        super().__init__()
        self.hush, self.mum = hush, nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, tensor_0):
        y = self.hush(tensor_0)
        count = (y > 0).nonzero().shape[0]
        self.calls += 1
        z = self.mum(y)
        return torch.cond(z.sum() > 0, lambda y, z: y + z, lambda y, z: y - z, (y, z)) * count


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder, hush, converter = tmp_path_factory.mktemp("split"), nn.Linear(8, 8), Converter()
    modules = {name: Net(hush).requires_grad_(False) for name in ("main", "other")}
    for name, module in modules.items():
        sizes = ({0: torch.export.Dim("batch")},)
        converter.add_pytorch_module(
            module, (torch.ones(2, 8),), dynamic_shapes=sizes, entrypoint_name=name, state_names=[f"{name}_calls"]
        )
    program = converter.convert().partition(BySharing("hush"), ByCut(["mum"]))
    program.save_asset(folder / "named.tmk")
    program.save_asset(folder / "none.tmk", debug="none")
    program.save_bundle(folder / "bundle")
    strip(folder / "named.tmk", folder / "stripped.tmk", symbols=folder / "symbols")
    return folder, modules


def secrets_in(path):
    everything = path.read_bytes() + zlib.decompress(read_artifact(path).debug_table[8:])
    return [word for word in (b"hush", b"mum") if word in everything]


@pytest.mark.parametrize("name", ["stripped.tmk", "none.tmk"])
def test_an_asset_spells_no_module_and_still_runs(split, name):
    folder, modules = split
    assert (secrets_in(folder / "named.tmk"), secrets_in(folder / name)) == ([b"hush", b"mum"], [])
    parts = list(read_artifact(folder / name).parts)
    assert parts == [f"part_{number}" for number in range(len(parts))]
    with Model.open(folder / name) as model:
        for entry, module in modules.items():
            x = torch.randn(5, 8)
            np.testing.assert_allclose(model[entry].run(tensor_0=x)["output"], module(x), rtol=1e-4, atol=1e-4)


def test_the_symbol_file_follows_and_knows_the_old_names(split):
    named, stripped, symbols = (split[0] / name for name in ("named.tmk", "stripped.tmk", "symbols"))
    records = read_debug_infos(stripped, symbols=symbols)
    assert [one.identifier for one in records] == list(read_artifact(stripped).parts)
    assert not diff(named, stripped, symbols=symbols).differs
    first = read_artifact(named).route("main").steps[0]
    for query in (first.part, *first.outputs):
        found = explain(named, query), explain(stripped, query, symbols=symbols)
        assert [op.name for op in found[0].operations] == [op.name for op in found[1].operations]
    assert f"part part_0 ({first.part})" in str(inspect(stripped, symbols=symbols))
    inputs = (torch.randn(3, 8),)
    assert profile(stripped, inputs, runs=1, symbols=symbols).attributed == 1
    assert check_finite(stripped, inputs, symbols=symbols).passed
    assert not compare(named, stripped, inputs, symbols=symbols).diverged


def test_a_bundle_keeps_the_names_of_its_interface(split, tmp_path):
    bundle = split[0] / "bundle"
    assert read_artifact(strip(bundle, tmp_path / "out").path).routes == read_artifact(bundle).routes
