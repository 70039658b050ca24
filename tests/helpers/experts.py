"""Mixtures of experts that run every expert on every token, in the ways that people write them."""

import torch
from torch import nn
from torch.nn import functional as F


class Mixture(nn.Module):
    """`form` names the method that mixes the experts. Those that take stacked weights have no biases."""

    def __init__(self, form, count=4, width=64, hidden=512):
        super().__init__()
        self.form, self.count, self.router = form, count, nn.Linear(width, count)
        if form in LISTED:
            layers = ((nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(count))
            self.experts = nn.ModuleList(nn.Sequential(*one) for one in layers)
        else:
            self.up = nn.Parameter(torch.randn(count, width, hidden) / width**0.5)
            self.down = nn.Parameter(torch.randn(count, hidden, width) / hidden**0.5)
        self.eval().requires_grad_(False)

    def forward(self, x):
        scores = self.router(x)
        best, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1))
        return getattr(self, self.form)(x, gates, chosen)

    def summed(self, x, gates, _):
        return sum(gates[..., number, None] * expert(x) for number, expert in enumerate(self.experts))

    def masked(self, x, _, chosen):
        masks = ((chosen == number).any(-1, keepdim=True) for number in range(self.count))
        return sum(torch.where(mask, expert(x), 0) for mask, expert in zip(masks, self.experts, strict=True))

    def stacked(self, x, gates, _):
        return (torch.stack([expert(x) for expert in self.experts], 2) * gates[..., None]).sum(2)

    def stacked_last(self, x, gates, _):
        return (torch.stack([expert(x) for expert in self.experts], -1) * gates[..., None, :]).sum(-1)

    def stacked_product(self, x, gates, _):
        return (gates[..., None, :] @ torch.stack([expert(x) for expert in self.experts], 2)).squeeze(2)

    def batched(self, x, gates, _):
        results = F.silu(x.flatten(0, 1) @ self.up) @ self.down
        return (results * gates.flatten(0, 1).T[..., None]).sum(0).view(x.shape)

    def gated_first(self, x, gates, _):
        inputs = x.flatten(0, 1).repeat(self.count, 1) * gates.flatten(0, 1).T.reshape(-1, 1)
        hidden = torch.bmm(inputs.view(self.count, -1, x.shape[-1]), self.up)
        return torch.bmm(F.silu(hidden), self.down).sum(0).view(x.shape)

    def einsum(self, x, gates, _):
        hidden = torch.einsum("bld,edh->bleh", x, self.up).relu()
        return torch.einsum("ble,bled->bld", gates, torch.einsum("bleh,ehd->bled", hidden, self.down))


LISTED = ("summed", "masked", "stacked", "stacked_last", "stacked_product")
FORMS = (*LISTED, "batched", "gated_first", "einsum")
