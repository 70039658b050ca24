"""Accuracy, size and speed in low precision, beside ONNX Runtime's own tools applied to the peer's graph.

The text is Python's language reference, which ships with the interpreter. Samples and tests take different paragraphs.
"""

import copy
from functools import partial
from pydoc_data.topics import topics

import onnx
import torch
import transformers
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from benchmarks.harness import THREADS, convert, onnx_session, print_header, save_with_peer, scratch_folders, seconds
from benchmarks.racing import race
from tests.helpers.models import MODELS, text_workload
from tracemark.precision import Budget, Policy, Rule
from tracemark.runtime import Model

PARAGRAPHS = sorted(
    {" ".join(one.split()) for text in topics.values() for one in text.split("\n\n") if one[:1].isalpha()}
)
PROSE = [paragraph for paragraph in PARAGRAPHS if len(paragraph) > 450]
SAMPLE_TEXT, TEST_TEXT = PROSE[0::2], PROSE[1::2]


def batches(workload, texts, count, rows, length):
    """Token ids and masks, padded as the tokenizer pads them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.module.model.name_or_path)
    options = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
    encoded = (tokenizer(texts[start::count][:rows], **options) for start in range(count))
    return [(one.input_ids, one.attention_mask) for one in encoded]


def megabytes(path):
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6


def runner(path):
    """A function from token ids and a mask to the first output."""
    if path.suffix == ".tmk":
        model = Model.open(path, threads=THREADS)
        return lambda *inputs: next(iter(model.run(*inputs).values()))
    return partial(_run_session, onnx_session(path))


def _run_session(session, ids, mask):
    return session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})[0]


def token_cosine(run, workload, tests):
    with torch.no_grad():
        pairs = [(torch.tensor(run(*one)).float(), workload.module(*one), one[1].bool()) for one in tests]
    cosines = [torch.cosine_similarity(got, want, dim=-1)[real] for got, want, real in pairs]
    return float(torch.cat(cosines).nan_to_num(0).mean())


def t5_in_fp16(folder):
    workload = MODELS["t5-encoder"]()
    program, tests = workload.export(), batches(workload, TEST_TEXT, 1, 2, 48)
    convert(program).save_onnx(folder / "fp32.onnx")
    convert(program, "fp16").save_onnx(folder / "ours.onnx")
    save_with_peer(program, folder / "peer.onnx")
    onnx.save(convert_float_to_float16(onnx.load(folder / "peer.onnx"), keep_io_types=True), folder / "theirs.onnx")
    print_header("t5-encoder", "MB", "Cosine in true fp16")
    for label, name in (("fp32", "fp32"), ("`fp16`", "ours"), ("ONNX Runtime's fp16 converter", "theirs")):
        path = folder / f"{name}.onnx"
        model = onnx.load(path)
        OnnxModel.graph_topological_sort(model.graph)
        cosine = token_cosine(partial(_run_session, ReferenceEvaluator(model)), workload, tests)
        print(f"| {label} | {megabytes(path):.0f} | {cosine:.6f} |", flush=True)


def minilm_in_int8(folder):
    workload = MODELS["minilm"]()
    program, tests = workload.export(), batches(workload, TEST_TEXT, 6, 4, 128)
    policy = Policy(
        "int8-dynamic-tensor", samples=batches(workload, SAMPLE_TEXT, 4, 4, 128), budget=Budget(min_cosine=0.9955)
    )
    paths, searched = {}, {}
    ours = {"fp32": None, "`int8-dynamic`": "int8-dynamic", "`int8-dynamic-tensor`, budget 0.9955": policy}
    for number, (label, precision) in enumerate(ours.items()):
        paths[label] = folder / f"{number}.tmk"
        searched[label] = seconds(lambda: convert(program, precision).save_asset(paths[label]))  # noqa: B023
    save_with_peer(program, folder / "peer.onnx")
    peer = onnx.load(folder / "peer.onnx")
    del peer.graph.value_info[:]
    theirs = {
        "ONNX Runtime, default": {},
        "ONNX Runtime, per channel, reduced range": {"per_channel": True, "reduce_range": True},
    }
    for number, (label, options) in enumerate(theirs.items()):
        paths[label] = folder / f"theirs{number}.onnx"
        quantize_dynamic(copy.deepcopy(peer), paths[label], weight_type=QuantType.QInt8, **options)
    runners = {label: runner(path) for label, path in paths.items()}
    times = race({label: partial(run, *tests[0]) for label, run in runners.items()})
    print_header("minilm", "MB", "Mean token cosine", "Speed beside fp32", "Conversion, s")
    for label, run in runners.items():
        figures = f"{token_cosine(run, workload, tests):.4f} | {times['fp32'] / times[label]:.2f}x"
        took = f"{searched[label]:.1f}" if label in searched else ""
        print(f"| {label} | {megabytes(paths[label]):.0f} | {figures} | {took} |", flush=True)


def perplexity(run, tests):
    losses = []
    for ids, mask in tests:
        logits, real = torch.from_numpy(run(ids, mask))[:, :-1], mask[:, 1:].bool()
        losses.append(torch.nn.functional.cross_entropy(logits[real], ids[:, 1:][real], reduction="none"))
    return float(torch.cat(losses).mean().exp())


def divergence(outputs, expected):
    got, want = (logits[0].flatten(0, 1).log_softmax(-1) for logits in (outputs, expected))
    return torch.nn.functional.kl_div(got, want, log_target=True, reduction="batchmean")


def smollm2_weights(folder):
    workload = text_workload(MODELS["smollm2"]().module.model, (1, 96), use_cache=False)
    program, tests = workload.export(), batches(workload, TEST_TEXT, 24, 1, 96)
    budget = Budget(metric=divergence, max_error=0.1)
    ours = {
        "fp32": None,
        "`int8`": "int8",
        "`int4`": "int4",
        "`int4`, with samples": Policy("int4", samples=batches(workload, SAMPLE_TEXT, 30, 1, 96)),
        "`int4`, with a rule for every weight": Policy("int4", [Rule("int4", kind="linear")]),
        "`int4`, budget 0.1 KL": Policy("int4", samples=batches(workload, SAMPLE_TEXT, 3, 1, 96), budget=budget),
    }
    print_header("smollm2", "MB", "Perplexity", "Conversion, s")
    for label, precision in ours.items():
        path = folder / "ours.tmk"
        took = seconds(lambda: convert(program, precision).save_asset(path))  # noqa: B023
        print(f"| {label} | {megabytes(path):.1f} | {perplexity(runner(path), tests):.2f} | {took:.0f} |", flush=True)
    save_with_peer(program, folder / "peer.onnx")
    quantizer = MatMulNBitsQuantizer(onnx.load(folder / "peer.onnx"))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := folder / "theirs.onnx"))
    print(f"| ONNX Runtime's default int4 | {megabytes(path):.1f} | {perplexity(runner(path), tests):.2f} | |")


def main():
    jobs = {"t5-encoder": t5_in_fp16, "minilm": minilm_in_int8, "smollm2": smollm2_weights}
    for name, folder in scratch_folders(__doc__, jobs):
        jobs[name](folder)
        print()


if __name__ == "__main__":
    main()
