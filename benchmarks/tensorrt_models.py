"""Builds each pretrained model whole, with dynamic shapes, in each precision: `python -m benchmarks.tensorrt_models`.

No engine is run. The cosine is between eager's first output and what ONNX Runtime gives for the graph that TensorRT
was handed, at sizes other than the example's. ONNX Runtime has no bfloat16 kernels, so bf16 has none. The decoder gets
real text, and the cache that eager makes from it, since a cache of noise magnifies any rounding beyond recognition.
The other models get random inputs.
"""

import tempfile
from functools import partial
from pathlib import Path

import onnxruntime as ort
import torch

from benchmarks.harness import THREADS, convert, print_header, seconds, workloads
from benchmarks.precision import TEST_TEXT, batches
from tests.helpers.parity import input_arrays, run_onnx
from tracemark import TracemarkError
from tracemark.formats.bundle.manifest import read_manifest
from tracemark.tensorrt import Settings

TEXT = {"input_ids": [(1, 1), (4, 128), (8, 512)]}
SIGNAL = {"x_dim0": (1, 2, 8)}
PROFILES = {
    "minilm": TEXT,
    "t5-encoder": TEXT,
    "distilgpt2": TEXT,
    "resnet50": SIGNAL,
    "dinov2": SIGNAL,
    "whisper-encoder": SIGNAL,
    "smollm2": {"input_ids": [(1, 1), (1, 1), (4, 256)], "past_0_dim2": (0, 512, 2048)},
}
ATTENTION_OPSET = 23


def precisions(name):
    return ("fp32", "fp16") if name == "resnet50" else ("fp32", "fp16", "bf16", "fp8", "int4")


def step_through_text(workload, rows=16, new=2, old=64):
    """The inputs of a decoder that has read the first tokens of some paragraphs, and goes on with them."""
    ((ids, mask),) = batches(workload, TEST_TEXT, 1, rows, old + new)
    positions, empty = torch.arange(old + new).repeat(rows, 1), workload.inputs(rows, old, 0)[-1]
    with torch.no_grad():
        _, *cache = workload.module(ids[:, :old], mask[:, :old], positions[:, :old], empty)
    return ids[:, old:], mask, positions[:, old:], cache


def session_as_written(path):
    """ONNX Runtime would otherwise fuse a quantised weight into a kernel that rounds the activations too."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def cosine(program, name, workload, path):
    program.save_onnx(path, target="tensorrt", opset=ATTENTION_OPSET)
    inputs = step_through_text(workload) if name == "smollm2" else workload.inputs(*workload.others[-1])
    with torch.no_grad():
        want = workload.module(*inputs)
    got = torch.from_numpy(run_onnx(session_as_written(path), input_arrays(inputs))[0])
    return torch.cosine_similarity(got, want[0] if isinstance(want, tuple) else want, dim=-1).mean().item()


def row(name, workload, exported, precision, folder):
    program = convert(exported, None if precision == "fp32" else precision)
    settings = Settings(compute_capabilities=[89], strict=True, precision=precision)
    taken = seconds(partial(program.save_tensorrt, profiles=PROFILES[name], settings=settings), folder / "engines")
    size = read_manifest(folder / "engines").total_bytes / 2**20
    similarity = "" if precision == "bf16" else f"{cosine(program, name, workload, folder / 'model.onnx'):.5f}"
    return f"{taken:.1f} | {size:.0f} | {similarity}"


def main():
    print_header("Model", "Precision", "Build, s", "Engine, MiB", "Cosine")
    for name, workload, scratch in workloads(__doc__):
        exported = workload.export()
        for precision in precisions(name):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                try:
                    cells = row(name, workload, exported, precision, Path(folder))
                except TracemarkError as error:
                    cells = f"failed: {' '.join(str(error).split())[:600]} | |"
            print(f"| {name} | {precision} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
