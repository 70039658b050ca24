"""Tiny decoders that take and return their key-value cache."""

import torch
import transformers
from torch import nn
from torch.export import Dim

import tracemark
from tests.architectures.transformers_zoo import tiny_config


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, torch.arange(ids.shape[1]) + past[0].shape[2]]
        out = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True)
        return out.logits, *[one for layer in out.cache.layers for one in (layer.keys, layer.values)]

    def past(self, batch, length):
        config = self.model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        return [torch.randn(batch, heads, length, 8) for _ in range(2 * config.num_hidden_layers)]


def causal_model(model_type, **overrides):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return Step(model.eval())


def with_cache_as_state(step):
    example = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 8, dtype=torch.long), step.past(2, 5)
    free = Dim.DYNAMIC
    shapes = {0: free, 1: free}, {0: free, 1: free}, [{0: free, 2: free}] * len(example[2])
    pairs = {f"past_{index}": f"output_{index + 1}" for index in range(len(example[2]))}
    with torch.no_grad():
        return tracemark.Converter().add_pytorch_module(step, example, dynamic_shapes=shapes, state_pairs=pairs)
