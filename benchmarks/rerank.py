"""A cross-encoder that scores 128 passages of real text for one question, beside the fastest other tools.

The passages are paragraphs of Python's own help, in batches of 32 that are cut at 256 tokens. The peers get the graph
from `torch.onnx.export`. Each tool runs on two threads, in turn, and gets its median. The full batch has no padding.
In the row of equal work, the model also returns its last hidden state, so no tool can skip any position.

A second table has the lower precisions, with their scores' largest error and rank correlation beside eager's.
"""

import statistics
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from benchmarks.harness import THREADS, onnx_session, print_header, scratch_folders, seconds
from benchmarks.racing import assert_close, session_runner
from benchmarks.toolchains import openvino
from tracemark import Converter
from tracemark.runtime import Model

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "How are exceptions handled in a with statement?"
PASSAGES, BATCH, LONGEST, ROUNDS = 128, 32, 256, 3
SHAPES = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},) * 3


class Scorer(torch.nn.Module):
    def __init__(self, model, with_hidden_state=False):
        super().__init__()
        self.model, self.with_hidden_state = model, with_hidden_state

    def forward(self, input_ids, attention_mask, token_type_ids):
        hidden, pooled = self.model.bert(input_ids, attention_mask, token_type_ids)[:2]
        return (self.model.classifier(pooled), hidden)[: 1 + self.with_hidden_state]


def batches(tokenizer, passages, **options):
    options = {"padding": True, "truncation": True, "max_length": LONGEST, "return_tensors": "np"} | options
    encoded = (
        tokenizer([QUESTION] * BATCH, passages[at : at + BATCH], **options) for at in range(0, len(passages), BATCH)
    )
    return [[one[name] for name in ("input_ids", "attention_mask", "token_type_ids")] for one in encoded]


def tracemark_tool(module, example, path, precision=None):
    Converter().add_pytorch_module(module, example, dynamic_shapes=SHAPES).convert(precision=precision).save_asset(path)
    model = Model.open(path, threads=THREADS)
    return lambda batch: next(iter(model.run(*batch).values()))


def openvino_tool(path, precision="f32"):
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": THREADS}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0].copy()


def tools(module, example, stem):
    """Each takes a batch, and gives its scores."""
    torch.onnx.export(module, example, peer := stem.with_suffix(".onnx"), dynamic_shapes=SHAPES, verbose=False)
    session = onnx_session(peer)
    return {
        "Tracemark": tracemark_tool(module, example, stem.with_suffix(".tmk")),
        "OpenVINO": openvino_tool(peer),
        "ONNX Runtime": lambda batch: session_runner(session, batch)()[0],
        "eager": lambda batch: module(*map(torch.from_numpy, batch))[0].numpy(),
    }


def scores(tool, data):
    return np.concatenate([tool(batch) for batch in data]).ravel()


def timed(racing, data):
    """Returns each tool's scores, from a first run that is not timed, and its seconds."""
    found, times = {name: scores(tool, data) for name, tool in racing.items()}, {name: [] for name in racing}
    for name, tool in list(racing.items()) * ROUNDS:
        time.sleep(0.1)  # lets the last tool's threads stop spinning
        times[name].append(seconds(partial(scores, tool, data)))
    return found, {name: statistics.median(measured) for name, measured in times.items()}


def print_race(job, racing, data):
    found, times = timed(racing, data)
    assert_close(found.values(), [found["eager"]] * len(found))
    real = sum(batch[1].sum() for batch in data) / sum(batch[1].size for batch in data)
    ours, *peers = times.values()
    print(f"| {job} | {real:.0%} | {' | '.join(f'{one:.2f}' for one in times.values())} | {min(peers) / ours:.2f}x |")
    return found["eager"]


def print_precisions(racing, data, want):
    found, times = timed(racing, data)
    print()
    print_header("As they arrive", "Seconds", "Largest error", "Rank correlation")
    for name, got in found.items():
        agreement = statistics.correlation(*(one.argsort().argsort().tolist() for one in (got, want)))
        print(f"| {name} | {times[name]:.2f} | {np.abs(got - want).max():.3f} | {agreement:.4f} |")


@torch.no_grad()
def main():
    for _, folder in scratch_folders(__doc__, [NAME]):
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
        paragraphs = [
            " ".join(one.split()) for topic in topics.values() for one in topic.split("\n\n") if len(one) > 60
        ]
        arriving = batches(tokenizer, paragraphs[:PASSAGES])
        full = batches(tokenizer, sorted(set(paragraphs), key=len)[-BATCH:], max_length=128)
        example, scorer = tuple(torch.from_numpy(one[:3, :40].copy()) for one in arriving[0]), Scorer(model).eval()
        racing, whole = (
            tools(scorer, example, folder / "scores"),
            tools(Scorer(model, True).eval(), example, folder / "all"),
        )

        print_header("Batches", "Real tokens", *(f"{name}, s" for name in racing), "Speed-up")
        want = print_race("As they arrive", racing, arriving)
        print_race("Sorted by length", racing, batches(tokenizer, sorted(paragraphs[:PASSAGES], key=len)))
        print_race("One full batch", racing, full)
        print_race("One full batch, equal work", whole, full)
        lower = {"Tracemark, `int8-dynamic`": tracemark_tool(scorer, example, folder / "int8.tmk", "int8-dynamic")}
        if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            lower["OpenVINO, bf16"] = openvino_tool(folder / "scores.onnx", "bf16")
        print_precisions({"Tracemark, fp32": racing["Tracemark"], **lower}, arriving, want)


if __name__ == "__main__":
    main()
