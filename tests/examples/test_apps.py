"""The examples that run a model, each in a process of its own."""

import http.client
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.huggingface import save_tiny, save_tokenizer
from tracemark.huggingface import from_pretrained

ROOT = Path(__file__).parents[2]
RUNNER = """
import runpy, sys
{}
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert not sys.modules.keys() & {{"torch", "transformers", "onnx"}}
"""
# Each load waits for a line of input, so that the test decides how long it takes.
GATED_LOADING = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it as ignored
from tracemark.runtime import Model
opening = Model.open
Model.open = lambda *args, **kwargs: sys.stdin.readline() and opening(*args, **kwargs)
"""


def command(example, *arguments, setup=""):
    return [sys.executable, "-c", RUNNER.format(setup), f"examples/{example}", *map(str, arguments)]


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


class Client:
    def __init__(self, service):
        self.service, self.port = service, int(service.stdout.readline().rpartition(":")[2])

    def ask(self, method, target, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, json.dumps(body))
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def finish_loading(self):
        print(file=self.service.stdin, flush=True)
        while (health := self.ask("GET", "/health")[1])["loading"]:
            time.sleep(0.02)
        return health


def test_the_service_answers_while_it_loads(causal, tmp_path):
    folder, eager = causal
    path = Path(shutil.copy(folder / "m.tmk", tmp_path))
    given = {"input_ids": [[7, 8]], "attention_mask": [[1, 1]]}
    arguments = command("serve.py", path, "--port", 0, setup=GATED_LOADING)
    with subprocess.Popen(arguments, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as service:
        try:
            client = Client(service)
            assert client.ask("GET", "/health") == (200, {"ready": False, "loading": True, "error": None})
            assert client.ask("POST", "/run", given)[0] == 503
            assert client.finish_loading()["ready"]
            status, outputs = client.ask("POST", "/run", given)
            np.testing.assert_allclose(
                outputs["logits"], eager(torch.tensor([[7, 8]])).logits[:, -1].detach(), atol=1e-4
            )

            path.unlink()
            assert client.ask("POST", "/reload") == (202, {"ready": True, "loading": True, "error": None})
            assert client.ask("POST", "/run", given) == (200, outputs)
            assert "m.tmk" in client.finish_loading()["error"]
            assert client.ask("POST", "/run", given) == (200, outputs)

            status, reply = client.ask("POST", "/run", {"input_ids": [[7]]})
            assert (status, "'attention_mask' is missing" in reply["error"]) == (400, True)
            assert (client.ask("POST", "/run", [1])[0], client.ask("GET", "/other")[0]) == (400, 404)
        finally:
            service.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                service.communicate(timeout=60)
            service.kill()
    assert service.returncode == 0
