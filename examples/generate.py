"""Prints a language model's tokens as they come. It needs the runtime and `tokenizers`, and never imports torch.

tracemark convert hf:distilbert/distilgpt2 -o gpt2 --to bundle
python examples/generate.py gpt2 "The compiler"
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from tracemark import TracemarkError
from tracemark.runtime import Model, Session


def continuation(session: Session, prompt: list[int]) -> Iterator[int]:
    """Greedy tokens from a causal model. The session keeps the cache, so each call takes only what is new."""
    new, total = prompt, len(prompt)
    while True:
        logits = session.run(input_ids=[new], attention_mask=np.ones((1, total), np.int64))["logits"]
        new, total = [int(logits[0].argmax())], total + 1
        yield new[0]


def answer(session: Session, prompt: list[int], token: int) -> Iterator[int]:
    """Greedy tokens from an encoder-decoder, whose decoder starts from `token`."""
    session["encode"].run(input_ids=[prompt], attention_mask=np.ones((1, len(prompt)), np.int64))
    while True:
        token = int(session["decode"].run(decoder_input_ids=[[token]])["logits"][0].argmax())
        yield token


def read_settings(files: dict[str, Path]) -> dict:
    """Older models have their special tokens in the config alone."""
    settings = {}
    for role in ("config", "generation_config"):
        if role in files and files[role].is_file():
            settings |= json.loads(files[role].read_bytes())
    return settings


def generate(model: Model, files: dict[str, Path], text: str, most_tokens: int) -> Iterator[str]:
    tokenizer, settings = Tokenizer.from_file(str(files["tokenizer"])), read_settings(files)
    tokenizer.no_padding()
    if not (prompt := tokenizer.encode(text).ids):
        sys.exit("error: the prompt has no tokens")
    if "encode" in model.entrypoint_names:
        tokens, before = answer(model.new_session(), prompt, settings["decoder_start_token_id"]), []
    else:
        tokens, before = continuation(model.new_session(), prompt), prompt
    stops = np.atleast_1d(settings.get("eos_token_id", []))
    # A token can be part of a character, and its spacing depends on those before it.
    stream = DecodeStream(before, skip_special_tokens=True)
    for token in takewhile(lambda token: token not in stops, islice(tokens, most_tokens)):
        yield stream.step(tokenizer, token) or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a bundle or an asset, from `tracemark convert hf:NAME`")
    parser.add_argument("prompt")
    parser.add_argument("--files", type=Path, help="for an asset: a folder with tokenizer.json and config.json")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    options = parser.parse_args()
    with Model.open(options.model) as model:
        roles = ("tokenizer", "config", "generation_config")
        files = {role: options.files / f"{role}.json" for role in roles} if options.files else model.files
        if not all(role in files and files[role].is_file() for role in ("tokenizer", "config")):
            parser.error("give --files a folder with the model's tokenizer.json and config.json")
        for piece in generate(model, files, options.prompt, options.tokens):
            print("".join(one for one in piece if one.isprintable() or one in "\n\t"), end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main()
    except TracemarkError as error:
        sys.exit(f"error: {error}")
