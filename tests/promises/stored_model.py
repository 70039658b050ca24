"""The model behind the stored artifacts. Their records name its lines, so it must never change."""

import torch
from torch import nn
from torch.export import Dim

import tracemark


class Talker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(130, 8), nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(1))
        for index, parameter in enumerate(self.parameters()):
            parameter.data = (torch.arange(parameter.numel()) * (index + 0.7)).sin().view_as(parameter)

    def forward(self, ids, keys, values):
        self.calls += 1
        x = self.table(ids)[:, None]
        keys, values = torch.cat([keys, x], 2), torch.cat([values, self.mix(x)], 2)
        mixed = nn.functional.scaled_dot_product_attention(x, keys, values)
        return mixed.sum(1) * self.calls, keys, values


class Scorer(nn.Module):
    def __init__(self, talker):
        super().__init__()
        self.table, self.head = talker.table, talker.mix

    def forward(self, ids):
        return self.head(self.table(ids).tanh()).mean(1)


def scoring(talker):
    shapes = ({0: Dim("batch"), 1: Dim("length", max=16)},)
    example = (torch.ones(2, 3, dtype=torch.long),)
    return tracemark.Converter().add_pytorch_module(Scorer(talker), example, dynamic_shapes=shapes)


def both(talker):
    example = torch.ones(1, 3, dtype=torch.long), torch.ones(1, 1, 5, 8), torch.ones(1, 1, 5, 8)
    shapes = {1: Dim("new")}, {2: Dim("past")}, {2: Dim("past")}
    pairs = {"keys": "output_1", "values": "output_2"}
    return scoring(talker).add_pytorch_module(
        talker, example, dynamic_shapes=shapes, entrypoint_name="talk", state_pairs=pairs
    )
