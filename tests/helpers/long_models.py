"""A model of any length, with room for a fault in one of its layers."""

import torch
from torch import nn


class Layer(nn.Module):
    """It is five ops."""

    def __init__(self, width, fault=None):
        super().__init__()
        self.linear, self.norm, self.fault = nn.Linear(width, width), nn.LayerNorm(width), fault

    def forward(self, x, rows):
        h = self.linear(x)
        if self.fault:
            h = self.fault(h, rows)
        return self.norm(x + 0.1 * h.sin())


class Chain(nn.Module):
    def __init__(self, layers, fault=None, at=None, width=64):
        super().__init__()
        at = layers * 2 // 3 if at is None else at
        self.layers = nn.ModuleList(Layer(width, fault if index == at else None) for index in range(layers))

    def forward(self, x, rows):
        for layer in self.layers:
            x = layer(x, rows)
        return x


def chain_inputs(width=64):
    return torch.randn(8, width), torch.tensor([0, 3, 3, 1, 7, 2, 2, 5])


def root_of_negatives(h, rows):
    return h.sqrt()


def beyond_the_last_row(h, rows):
    return h[rows * 2]


def negative_indices(h, rows):
    """OpenCV gets them wrong."""
    return h + 9 * h[rows, -1 - rows][:, None]


def cancelled_sum(h, rows):
    """OpenVINO drops both ops, and their rounding, unless the tensor between them is observed."""
    return (h + 1e8) - 1e8


def summed_rows(h, rows):
    """TensorRT refuses the node."""
    return h.index_add(0, rows, h)
