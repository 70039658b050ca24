import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tracemark import Converter
from tracemark.partitioning import ByCapability, ByCut, BySharing, BySize
from tracemark.runtime import Model


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, memory):
        grown = torch.cat([memory, self.first(x)], 1)
        return {"grown": grown, "y": self.second(grown).sum(1) + memory.sum(1)}


class Namesake(Growing):
    """One output has the name of the state, and is not it."""

    def forward(self, x):
        total = self.first(x).sum(1)
        return {"memory": total, "y": self.second(total)}


@pytest.fixture(scope="module")
def whole():
    growing, namesake, x = Growing().eval(), Namesake().eval(), torch.randn(2, 3, 4)
    namesake.first = growing.first
    batch = Dim("batch")
    new, past = {0: batch, 1: Dim("new")}, {0: batch, 1: Dim("past")}
    converter = Converter().add_pytorch_module(namesake, (x,), dynamic_shapes=(new,), entrypoint_name="namesake")
    arguments = x, torch.randn(2, 5, 4)
    converter.add_pytorch_module(growing, arguments, dynamic_shapes=(new, past), state_pairs={"memory": "grown"})
    return converter.convert()


def results(program, path):
    program.save_asset(path)
    model = Model.open(path, threads=1)
    calls = (("main", 2), ("namesake", 1), ("main", 1), ("main", 4))
    return [model[name].run(np.full((3, length, 4), length, np.float32)) for name, length in calls], dict(model.state)


@pytest.mark.parametrize(
    "strategy", [ByCut(["first", "second"]), BySharing(), BySize(90), ByCapability(unsupported=["concat"])], ids=str
)
def test_a_state_grows_across_parts_as_in_the_whole(whole, strategy, tmp_path):
    split = whole.partition(strategy)
    assert len(split.partition_report().entry_points["main"]) > 1
    torch.testing.assert_close(results(split, tmp_path / "split.tmk"), results(whole, tmp_path / "whole.tmk"))
