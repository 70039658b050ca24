"""Real models and their real tokenizers give the text that transformers does."""

import numpy as np
import pytest
import torch
import transformers

from tests.helpers.needs import swept_except, unavailable
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model

pytestmark = pytest.mark.pretrained

TEXTS = ["translate English to German: The house is wonderful.", "Crème brûlée 🍮 is"]
KINDS = {
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}


def loaded(name, kind, folder):
    try:
        eager = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        unavailable(f"{name} cannot be downloaded from huggingface.co: {str(error)[:80]}")
    from_pretrained(name).convert(check=False).save_asset(folder / "m.tmk")
    return Model.open(folder / "m.tmk", threads=1), eager


@pytest.mark.parametrize("name", swept_except(KINDS, []))
def test_text_and_chat(name, tmp_path):
    (model, eager), tokenizer = loaded(name, KINDS[name], tmp_path), transformers.AutoTokenizer.from_pretrained(name)

    def answer(inputs):
        tokens = eager.generate(**inputs, max_new_tokens=16)[0]
        start = 1 if eager.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return tokenizer.decode(tokens[start:], skip_special_tokens=True)

    assert model.generate(TEXTS, 16) == [answer(tokenizer(text, return_tensors="pt")) for text in TEXTS]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "Name three fruits."}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        assert model.generate(chat, 16) == answer(inputs)


@pytest.mark.sweep
def test_whisper(tmp_path):
    model, eager = loaded(name := "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", tmp_path)
    processor, time = transformers.AutoProcessor.from_pretrained(name), np.arange(40_000) / 16_000
    clip = (np.sin(900 * time + 40 * np.sin(9 * time)) * np.sin(7 * time) ** 2 / 3).astype(np.float32)
    features = processor(clip, sampling_rate=16_000, return_tensors="pt").input_features
    for task in ({}, {"language": "fr"}):
        wanted = processor.decode(eager.generate(features, max_new_tokens=12, **task)[0], skip_special_tokens=True)
        assert model.generate(clip, 12, **task) == wanted
