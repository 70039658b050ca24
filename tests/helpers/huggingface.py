"""Folders like those of the Hugging Face Hub, with tiny random models."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.architectures.transformers_zoo import VOCABULARY, tiny_config


def save_tiny(folder, model_type, head="AutoModel", **overrides):
    """Gives the model that it saved."""
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(tiny_config(model_type, **overrides), dtype=torch.float32).eval()
    with torch.no_grad():
        # Fresh weights are so small that they would hide a wrong result.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder):
    """Token 7 is the word w7."""
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
