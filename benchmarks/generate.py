"""SmolLM2's prompt and decoding in int8 and int4, beside llama.cpp, with the perplexity of each.

The perplexity is that of one long text, which is read a token at a time, and so through the cache. The limit is a
graph of nothing but the asset's matrix products for one token, which no change to the rest of the graph could beat.
"""

import statistics
import time
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime as ort
import torch
import transformers
from onnx import helper, numpy_helper

from benchmarks import llama_cpp_peer
from benchmarks.harness import THREADS, print_header, scratch_folders, seconds
from benchmarks.precision import SAMPLE_TEXT, TEST_TEXT
from tracemark.formats.opening import open_artifact
from tracemark.huggingface import from_pretrained
from tracemark.precision import Policy, Rule
from tracemark.runtime import Model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
PEER_SETTINGS = {"": {}, ", flash": {"flash": True}, ", flash, Q8_0 cache": {"flash": True, "cache": "Q8_0"}}
ROUNDS, STEPS, CAPACITY, SCORED = 5, 64, 2304, 1024
BYTES_BESIDE_A_BLOCK = 8
"""On x86, `MatMulNBits` reads a scale and a product of that with the zero point, each in float32."""
JOBS = {
    "Prompt of 512": (0, 512),
    **{f"Token after {cached:,}": range(cached, cached + STEPS + 1) for cached in (16, 2048)},
}
"""For each job, the number of tokens in the cache before the first call that is timed, and after each."""


class Conversation:
    """An asset, with the methods of `llama_cpp_peer.Context`."""

    def __init__(self, path):
        self._model, self._length = Model.open(path, threads=THREADS), 0

    def run(self, ids):
        self._length += len(ids)
        return self._model.run(input_ids=ids[None], attention_mask=np.ones((1, self._length), np.int64))["logits"]

    def rewind(self, length):
        self._model.rewind(length)
        self._length = length

    def close(self):
        self._model.close()


class Products:
    """An asset's `MatMulNBits` nodes alone, on random weights, with the methods that a race calls."""

    def __init__(self, path):
        (part,) = open_artifact(path).parts.values()
        nodes = [one for one in onnx.load_from_string(part.graph().model).graph.node if one.op_type == "MatMulNBits"]
        random, weights, self._inputs, self.nbytes = np.random.default_rng(0), [], {}, 0
        for node in nodes:
            form = {one.name: one.i for one in node.attribute}
            shape = form["N"], form["K"] // form["block_size"], form["block_size"] * form["bits"] // 8
            node.input[:] = x, codes, scales = f"x{form['K']}", f"{node.name} codes", f"{node.name} scales"
            self.nbytes += shape[0] * shape[1] * (shape[2] + BYTES_BESIDE_A_BLOCK)
            self._inputs[x] = random.random((1, form["K"]), np.float32)
            weights.append(numpy_helper.from_array(random.integers(256, size=shape, dtype=np.uint8), codes))
            weights.append(numpy_helper.from_array(random.random(shape[:2], np.float32), scales))
        inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in self._inputs]
        outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "products", inputs, outputs, weights)
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = THREADS
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        self._session, self._last = ort.InferenceSession(model.SerializeToString(), settings), list(nodes[-1].output)

    def run(self, ids):
        """ONNX Runtime runs every node, whichever outputs are asked for."""
        self._session.run(self._last, self._inputs)

    def rewind(self, length):
        """There is no cache."""


def timed_calls(runner, ids, ends):
    """The mean time of a call. The runner must hold at least the tokens before the first."""
    if start := ends[0]:
        # The last of those is run again, untimed, since an asset copies its cache after a rewind.
        runner.rewind(start - 1)
        runner.run(ids[start - 1 : start])
    else:
        runner.rewind(0)
    return seconds(lambda: [runner.run(ids[begin:end]) for begin, end in pairwise(ends)]) / (len(ends) - 1)


def race(runners, ids, ends):
    """The runners take turns, so that they meet the same machine, and each gets its median."""
    times = {name: [] for name in runners}
    for runner in runners.values():
        runner.rewind(0)
        runner.run(ids[: ends[0] or ends[1]])
    for _ in range(ROUNDS):
        for name, runner in runners.items():
            time.sleep(0.1)  # lets the last runner's threads stop spinning
            times[name].append(timed_calls(runner, ids, ends))
    return {name: statistics.median(measured) for name, measured in times.items()}


def perplexity(logits, ids):
    return float(torch.nn.functional.cross_entropy(logits, torch.from_numpy(ids[1 : len(logits) + 1])).exp())


def stepwise_logits(runner, ids):
    runner.rewind(0)
    return torch.cat([torch.tensor(runner.run(ids[place : place + 1])) for place in range(SCORED)])


def runners_in(precision, eager, folder):
    """Ours and the peer's, by name."""
    converter, ours, policies = from_pretrained(MODEL), {}, {precision: precision}
    # In int4, the samples that the cache needs would also change the weights.
    if precision == "int8":
        policies["int8, int8-cache"] = Policy("int8", [Rule("int8-cache", kind="attention")], samples=SAMPLE_TEXT[:30])
    else:
        policies["int4, block_size=64"] = Policy("int4", block_size=64)
    for name, policy in policies.items():
        converter.convert(precision=policy).save_asset(path := folder / f"{len(ours)}.tmk")
        ours[f"Tracemark, {name}"] = Conversation(path)
    kind = PEER_KINDS[precision]
    path = llama_cpp_peer.quantize(llama_cpp_peer.write_gguf(eager, folder / "f32.gguf"), kind)
    settings = PEER_SETTINGS.items()
    return ours, {f"llama.cpp, {kind}{name}": llama_cpp_peer.Context(path, CAPACITY, **one) for name, one in settings}


def print_table(ours, peers, limit, ids):
    runners = ours | peers
    races = [race(runners | ({"limit": limit} if ends[0] else {}), ids, ends) for ends in JOBS.values()]
    print_header("smollm2", *(f"{job}, ms" for job in JOBS), "Perplexity")
    for name, runner in runners.items():
        leads = (f" ({min(map(times.get, peers)) / times[name]:.2f}x)" * (name in ours) for times in races)
        cells = (f"{times[name] * 1000:.3g}{lead}" for times, lead in zip(races, leads, strict=True))
        print(f"| {name} | {' | '.join(cells)} | {perplexity(stepwise_logits(runner, ids), ids):.2f} |", flush=True)
        runner.close()
    limits = (f"{times['limit'] * 1000:.3g}" if "limit" in times else "" for times in races)
    print(f"| The products alone | {' | '.join(limits)} | |")


def main():
    eager = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = np.array(transformers.AutoTokenizer.from_pretrained(MODEL)("\n\n".join(TEST_TEXT[:40])).input_ids)
    for precision, folder in scratch_folders(__doc__, PEER_KINDS):
        print_table(*runners_in(precision, eager, folder), limit := Products(folder / "0.tmk"), ids)
        theirs = (folder / f"{PEER_KINDS[precision]}.gguf").stat().st_size
        print(f"\nA token reads {limit.nbytes / 1e6:.0f} MB of weights, and {theirs / 1e6:.0f} MB in llama.cpp.\n")
    with torch.no_grad():
        print(
            f"In fp32, the perplexity is {perplexity(eager(torch.from_numpy(ids[None, :SCORED])).logits[0], ids):.2f}."
        )


if __name__ == "__main__":
    main()
