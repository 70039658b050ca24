"""Two small models that were trained with one encoder, for the recipe that builds them from a checkpoint."""

import torch
from torch import nn
from torch.export import Dim

WIDTH = 32
EXAMPLE = torch.zeros(2, 8, dtype=torch.int64), torch.ones(2, 8, dtype=torch.bool)
SIZES = ({0: Dim("batch"), 1: Dim("length")},) * 2


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, mask):
        return self.mix(self.embedding(ids)).tanh() * mask[..., None]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.labels = Encoder(), nn.Linear(WIDTH, 3)

    def forward(self, ids, mask):
        return {"labels": self.labels(self.encoder(ids, mask)[:, 0])}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.tags = Encoder(), nn.Linear(WIDTH, 5)

    def forward(self, ids, mask):
        return {"tags": self.tags(self.encoder(ids, mask))}
