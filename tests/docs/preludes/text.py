"""The preludes of the pages on Hugging Face models that take text."""

import json
from pathlib import Path

import numpy as np
import torch

from tests.docs import cast
from tests.docs.preludes.registry import MINILM, assert_near, prelude
from tracemark.huggingface import from_pretrained

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_sentence_model():
    encoder = cast.write_hub_model(MINILM, "bert", num_hidden_layers=1)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    Path(MINILM, "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}
    for name, content in (("modules.json", modules), ("1_Pooling/config.json", pooling)):
        Path(MINILM, name).write_text(json.dumps(content))
    return encoder


def write_chat_model():
    eager = cast.write_hub_model(SMOL, "llama", "AutoModelForCausalLM", num_hidden_layers=1)
    Path(SMOL, "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} w4 {% endfor %}")
    return eager


@prelude("guides/hugging-face")
def _(names):
    write_chat_model()
    write_sentence_model()
    sizes = {"num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 1}
    cast.write_hub_model("google-t5/t5-small", "t5", "AutoModelForSeq2SeqLM", **sizes)
    yield
    assert names["answer"] == names["model"].generate(names["messages"], max_new_tokens=20)
    np.testing.assert_allclose(np.linalg.norm(names["cat"]), 1, atol=1e-4)


@prelude("reference/text")
def _(names):
    eager = write_chat_model()
    from_pretrained(SMOL).convert(check=False).save_asset("smol.tmk")
    yield
    assert_near(names["logits"], eager(torch.tensor([[5, 6, 8], [5, 6, 9]])).logits[:, -1])
