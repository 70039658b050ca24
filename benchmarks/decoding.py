"""One token of a decoder whose cache is long: as state that is appended to in place, beside the peer's graph."""

import numpy as np
import torch

from benchmarks.harness import THREADS
from benchmarks.racing import assert_close, onnx_runner, race
from tracemark import Converter
from tracemark.runtime import Model

CACHED = 2048
GREEDY_TOKENS = 32


class Conversation:
    def __init__(self, path):
        self.model, self.length = Model.open(path, threads=THREADS), 0

    def logits(self, ids):
        positions = np.arange(self.length, self.length + ids.shape[1])[None]
        self.length += ids.shape[1]
        return self.model.run(ids, np.ones((1, self.length), np.int64), positions)["output_0"]


def greedy(logits, next_logits):
    tokens = []
    for _ in range(GREEDY_TOKENS):
        tokens.append(int(logits.argmax()))
        logits = next_logits(np.array([tokens[-1:]]))
    return tokens


def eager_logits(module, past, ids):
    """Replaces `past` with the longer cache."""
    seen, total = past[0].shape[2], past[0].shape[2] + ids.shape[1]
    with torch.no_grad():
        logits, *past[:] = module(torch.tensor(ids), torch.ones(1, total).long(), torch.arange(seen, total)[None], past)
    return logits.numpy()


def decoding_rows(workload, program, peers, folder):
    """Our cache grows by a token a call, to some 70 more than the peer's, which is given the same one each time."""
    prompt, _, _, past = workload.inputs(1, CACHED, 0)
    prompt, token = prompt.numpy(), prompt.numpy()[:, :1]
    want = eager_logits(workload.module, past, prompt)
    arrays = [token, np.ones((1, CACHED + 1), np.int64), np.array([[CACHED]]), *(one.numpy() for one in past)]
    runners = {name: onnx_runner(path, arrays) for name, path in peers.items()}
    pairs = {f"past_{index}": f"output_{index + 1}" for index in range(len(past))}
    for precision in (None, "int8"):
        path = folder / f"{precision}.tmk"
        Converter().add_exported_program(program, state_pairs=pairs).convert(precision=precision).save_asset(path)
        conversation = Conversation(path)
        got = conversation.logits(prompt)
        if precision is None:
            assert_close([got], [want])
            assert greedy(got, conversation.logits) == greedy(
                want, lambda ids: eager_logits(workload.module, past, ids)
            )
        runners[f"Tracemark, {precision or 'fp32'}"] = lambda conversation=conversation: conversation.logits(token)
    times = race(runners)
    best = min(times[name] for name in peers)
    return [f"| {name} | {time * 1000:.1f} | {best / time:.2f}x |" for name, time in times.items()]
