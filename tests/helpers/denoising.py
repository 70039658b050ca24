"""A model that calls one submodule in a Python loop, as a diffusion model calls its denoiser."""

import torch
from torch import nn
from torch.export import Dim

from tracemark import Converter

WIDTH = 64
TIMESTEPS = (900, 600, 300, 0)
BATCH = {0: Dim("batch", max=8)}


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.context = nn.Linear(1, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, timestep, text):
        hidden = self.down(x) + self.time(torch.tensor([[timestep / 1000]]))
        return self.up((hidden + self.context(text)).relu())


class Sampler(nn.Module):
    """`between` is applied after each step."""

    def __init__(self, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.text, self.unet, self.decoder = nn.Linear(WIDTH, WIDTH), Denoiser(), nn.Linear(WIDTH, 4)
        self.between = between

    def forward(self, x, text):
        text = self.text(text)
        for number, timestep in enumerate(TIMESTEPS, 1):
            x = self.between(x - 0.1 * number * self.unet(x, timestep, text))
        return self.decoder(x)


def in_float64(x):
    """Something that TensorRT lacks."""
    return x.double().tanh().float()


def noise(batch):
    return torch.randn(batch, WIDTH), torch.randn(batch, WIDTH)


def converter(model):
    return Converter().add_pytorch_module(model.eval(), noise(2), dynamic_shapes=(BATCH, BATCH))
