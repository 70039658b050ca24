"""The examples that run a model, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers.huggingface import save_tiny, save_tokenizer
from tracemark.huggingface import from_pretrained

ROOT = Path(__file__).parents[2]
RUNNER = """
import runpy, sys
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert not sys.modules.keys() & {"torch", "transformers", "onnx"}
"""


def command(example, *arguments):
    return [sys.executable, "-c", RUNNER, f"examples/{example}", *map(str, arguments)]


def generated(*arguments):
    done = subprocess.run(command("generate.py", *arguments), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def words(tokens):
    return [f"w{token}" for token in tokens.tolist()]


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal")
    eager = save_tiny(folder, "llama", "AutoModelForCausalLM", num_hidden_layers=1, eos_token_id=None)
    save_tokenizer(folder)
    from_pretrained(folder).convert().save_asset(folder / "m.tmk")
    return folder, eager


def test_generating_from_an_asset(causal):
    folder, eager = causal
    want = eager.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=10, do_sample=False)[0, 3:]
    assert generated(folder / "m.tmk", "w7 w8 w9", "--tokens", 10) == words(want)
