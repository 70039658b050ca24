"""`tracemark serve` on MiniLM, beside FastAPI around an ONNX Runtime session of torch.onnx.export's graph.

Each client sends one sentence of Python's manual to /v1/embeddings, and the next as soon as it has its answer. The
clients share the two cores with the server. The peer runs with two threads for each call, which is the default there,
and with one, which suits many clients better. All use uvicorn with uvloop and httptools. Every answer is checked.

The servers take turns, and a figure is the median over the rounds. What serving adds is the median difference between a
request and `Model.embed` on the same sentence. The offline rate is that of `Model.embed` on all of them at once.
"""

import argparse
import asyncio
import base64
import json
import random
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from benchmarks.harness import THREADS, print_header, save_with_peer, seconds
from benchmarks.load import connected, started
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = {1: 128, 8: 256, 64: 640}
"""For each number of clients, how many requests a round has."""


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MINILM)

    def forward(self, input_ids, attention_mask):
        hidden = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        return torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))


def prepare(folder):
    from_pretrained(MINILM).convert().save_asset(folder / "minilm.tmk")
    shutil.copy(Model.open(folder / "minilm.tmk").files["tokenizer"], folder / "tokenizer.json")
    example, free = tuple(torch.ones(2, 9, dtype=torch.long) for _ in range(2)), torch.export.Dim.DYNAMIC
    program = torch.export.export(Embedder().eval(), example, dynamic_shapes=[{0: free, 1: free}] * 2)
    save_with_peer(program, folder / "peer.onnx")


def sentences():
    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]+ [^.*=|>]{10,}\.(?= )", prose)))
    return random.Random(0).sample(found, max(TEXTS.values()))


def body_of(text):
    return json.dumps({"model": "minilm", "input": text, "encoding_format": "base64"}).encode()


async def beside_direct_calls(port, model, texts):
    """Gives the time of a direct call and of a request for each text. They alternate, to meet the same machine."""
    times = []
    async with connected(port) as post:
        for text in texts:
            direct, body, sent = seconds(model.embed, text), body_of(text), time.perf_counter()
            assert (await post("/v1/embeddings", body))[0] == 200
            times.append((direct, time.perf_counter() - sent))
    return times


async def under_load(port, clients, texts, vectors):
    """Gives each request's latency, the requests in a second, and the clients' share of the cores."""
    waiting, replies, latencies = enumerate(list(map(body_of, texts))), {}, np.empty(len(texts))

    async def client():
        async with connected(port) as post:
            for index, body in waiting:
                sent = time.perf_counter()
                _, replies[index] = await post("/v1/embeddings", body)
                latencies[index] = time.perf_counter() - sent

    start, used = time.perf_counter(), time.process_time()
    await asyncio.gather(*(client() for _ in range(clients)))
    took, used = time.perf_counter() - start, time.process_time() - used
    for index, reply in replies.items():
        got = np.frombuffer(base64.b64decode(json.loads(reply)["data"][0]["embedding"]), np.float32)
        np.testing.assert_allclose(got, vectors[index], atol=1e-5)
    return latencies, len(texts) / took, used / took / THREADS


def measure(model, ports, rounds):
    texts, figures = sentences(), defaultdict(list)
    vectors = model.embed(texts)
    for port in ports.values():
        asyncio.run(under_load(port, 8, texts[:32], vectors))
    for _ in range(rounds):
        for clients, count in TEXTS.items():
            time.sleep(0.1)  # lets the last runner's threads stop spinning
            if clients == 1:
                figures["pairs"] += asyncio.run(beside_direct_calls(ports["Tracemark"], model, texts[:count]))
            if count == len(texts):
                figures["offline"].append(count / seconds(model.embed, texts))
            for name, port in ports.items():
                time.sleep(0.1)
                figures[clients, name].append(asyncio.run(under_load(port, clients, texts[:count], vectors)))
    return figures


def report(figures, names):
    print_header("Clients", "Server", "Requests a second", "Median, ms", "99th percentile, ms", "Tracemark's speed-up")
    rates = {key: statistics.median(one[1] for one in runs) for key, runs in figures.items() if isinstance(key, tuple)}
    for clients in TEXTS:
        for name in names:
            median, tail = np.percentile([one[0] for one in figures[clients, name]], (50, 99)) * 1000
            ratio = f"{rates[clients, names[0]] / rates[clients, name]:.2f}x" * (name != names[0])
            print(f"| {clients} | {name} | {rates[clients, name]:.0f} | {median:.1f} | {tail:.1f} | {ratio} |")
    direct, served = np.transpose(figures["pairs"])
    added = np.median(served - direct) * 1000
    print(f"\nA direct call takes {np.median(direct) * 1000:.2f} ms at the median, and serving adds {added:.2f} ms.")
    most, offline = (max(TEXTS), names[0]), statistics.median(figures["offline"])
    share = statistics.median(one[2] for one in figures[most])
    reached = rates[most] / (offline * (1 - share))
    print(
        f"Offline, {offline:.0f} texts a second. The clients take {share:.1%}, and of the rest {reached:.0%} is served."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the models here, and use those that are there")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not (folder / "peer.onnx").exists():
            prepare(folder)
        peer = "benchmarks.serving_peer", folder / "peer.onnx", folder / "tokenizer.json"
        commands = {
            "Tracemark": ("tracemark.cli", "serve", folder / "minilm.tmk", "--port", 0, "--threads", THREADS),
            "FastAPI": (*peer, THREADS),
            "FastAPI, one thread a call": (*peer, 1),
        }
        ports = {name: stack.enter_context(started(*command))[0] for name, command in commands.items()}
        report(measure(Model.open(folder / "minilm.tmk", threads=THREADS), ports, options.rounds), list(ports))


if __name__ == "__main__":
    main()
