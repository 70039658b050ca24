"""The layers that turn a transformer's token embeddings into one vector for each text, as sentence-transformers does.

This is a model's code, so unlike the rest of Tracemark it appears in source locations. The weights are buffers that no
state dict has, since a checkpoint of the transformer does not hold them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class SentenceHead(nn.Module):
    """A pooling, and the layers that are added after it. It keeps the first `width` features, or with None all."""

    def __init__(self, pooling: "Pooling", width: int | None) -> None:
        super().__init__()
        self.pooling, self.width = pooling, width

    def forward(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        pooling, *layers = self.children()
        vectors: Tensor = pooling(tokens, attention_mask)
        for layer in layers:
            vectors = layer(vectors)
        return vectors[:, : self.width] if self.width else vectors


class Pooling(nn.Module):
    """Reduces the tokens of each text in each of the `modes`, and joins the results. Padding may be on either side."""

    def __init__(self, modes: Sequence[str]) -> None:
        super().__init__()
        self.modes = modes

    def forward(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).to(tokens.dtype)
        return torch.cat([self.pool(mode, tokens, mask) for mode in self.modes], dim=-1)

    @staticmethod
    def pool(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
        if mode == "max":
            return tokens.masked_fill(mask == 0, -torch.inf).amax(1)
        weights = mask
        if mode in ("cls", "lasttoken", "weightedmean"):
            positions = mask.cumsum(1)
            wanted = mask.sum(1, keepdim=True) if mode == "lasttoken" else 1
            weights = mask * (positions if mode == "weightedmean" else positions == wanted)
        total = weights.sum(1).clamp(min=1e-9)
        return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    """A linear layer and an activation. With `adds_input`, the input is added, through `residual` if there is one."""

    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module, adds_input: bool, residual: Tensor | None
    ) -> None:
        super().__init__()
        self.activation, self.adds_input = activation, adds_input
        for name, tensor in (("weight", weight), ("bias", bias), ("residual", residual)):
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation(functional.linear(vectors, self.weight, self.bias))
        if not self.adds_input:
            return result
        return result + (vectors if self.residual is None else functional.linear(vectors, self.residual))


class LayerNorm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        return functional.layer_norm(vectors, self.weight.shape, self.weight, self.bias)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=-1)
