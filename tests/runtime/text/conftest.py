import json

import pytest

from tests.helpers.huggingface import save_tiny, save_tokenizer
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model

TEMPLATE = """
{% for message in messages %}
    {% if message.role not in ('system', 'user', 'assistant') %}{{ raise_exception('no such role') }}{% endif %}
    {{ bos_token }} {% generation %}{{ message.content }}{% endgeneration %} w4
{% endfor %}
{% if add_generation_prompt %}w5{% endif %}
"""


def converted(folder, eager, kind="asset"):
    save_tokenizer(folder)
    getattr(from_pretrained(folder).convert(), f"save_{kind}")(folder / "m.tmk")
    return Model.open(folder / "m.tmk", threads=1), eager, folder


@pytest.fixture(scope="package")
def causal(tmp_path_factory):
    """A loaded asset, the model that it was made from, and their folder."""
    folder = tmp_path_factory.mktemp("causal")
    eager = save_tiny(folder, "llama", "AutoModelForCausalLM", num_hidden_layers=1, max_position_embeddings=96)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    start = {"__type": "AddedToken", "content": "w3", "single_word": True}  # or it would be found in w30
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": start}))
    return converted(folder, eager)


@pytest.fixture(scope="package")
def translator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    settings = {"encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 40}
    return converted(folder, save_tiny(folder, "bart", "AutoModelForSeq2SeqLM", **settings), "bundle")
