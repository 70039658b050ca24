"""Pretrained models from huggingface.co, wrapped to take and return flat tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch.export import Dim

DYNAMIC = Dim.DYNAMIC


@dataclass
class Workload:
    """`inputs` makes arguments from a few sizes. The export sees only the `example` sizes."""

    module: torch.nn.Module
    inputs: Callable[..., tuple]
    dynamic_shapes: object
    example: tuple[int, ...]
    timed: tuple[int, ...]
    others: list[tuple[int, ...]]

    def export(self, exporter=torch.export.export):
        with torch.no_grad():
            return exporter(self.module.eval(), self.inputs(*self.example), dynamic_shapes=self.dynamic_shapes)


class Text(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **self.options)[0]


class Signal(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


class Step(torch.nn.Module):
    """Prefill and decode in one graph: `past` is [k0, v0, k1, ...] and may have length 0."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        result = self.model(**given, cache=cache, use_cache=True, logits_to_keep=1)
        return result.logits, *[tensor for layer in result.cache.layers for tensor in (layer.keys, layer.values)]


def _load(kind, name):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def text_workload(model, timed, **options):
    def tokens(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[1:, length * 3 // 4 :] = 0
        return torch.randint(1000, 20000, (batch, length)), mask

    shapes = ({0: DYNAMIC, 1: DYNAMIC},) * 2
    return Workload(Text(model, **options), tokens, shapes, (2, 16), timed, [(1, 1), (3, 1), (1, 9), (3, 37)])


def _signal(model, *shape):
    return Workload(
        Signal(model), lambda batch: (torch.randn(batch, *shape),), ({0: DYNAMIC},), (2,), (1,), [(1,), (3,)]
    )


def decoder_step(model):
    config = model.config
    tensors = 2 * config.num_hidden_layers

    def step(batch, new, old):
        past = [torch.randn(batch, config.num_key_value_heads, old, config.head_dim) for _ in range(tensors)]
        mask = torch.ones(batch, old + new, dtype=torch.long)
        mask[1:, : (old + new) // 2] = 0
        return torch.randint(config.vocab_size, (batch, new)), mask, torch.arange(old, old + new).repeat(batch, 1), past

    shapes = ({0: DYNAMIC, 1: DYNAMIC},) * 3 + ([{0: DYNAMIC, 2: DYNAMIC}] * tensors,)
    return Workload(Step(model), step, shapes, (2, 3, 5), (1, 1, 1024), [(1, 1, 0), (1, 7, 0), (1, 1, 1), (3, 2, 9)])


MODELS = {
    "minilm": lambda: text_workload(_load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"), (4, 128)),
    "t5-encoder": lambda: text_workload(_load("T5EncoderModel", "google-t5/t5-small"), (4, 128)),
    "distilgpt2": lambda: text_workload(
        _load("AutoModelForCausalLM", "distilbert/distilgpt2"), (1, 64), use_cache=False
    ),
    "resnet50": lambda: _signal(_load("AutoModelForImageClassification", "microsoft/resnet-50"), 3, 224, 224),
    "dinov2": lambda: _signal(_load("AutoModel", "facebook/dinov2-small"), 3, 224, 224),
    "whisper-encoder": lambda: _signal(_load("WhisperModel", "openai/whisper-tiny").encoder, 80, 3000),
    "smollm2": lambda: decoder_step(_load("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")),
}
