"""Builds each pretrained model whole, with dynamic shapes, in each precision: `python -m benchmarks.tensorrt_models`.

No engine is run. The cosine is between eager's first output and what ONNX Runtime gives for the graph that TensorRT
was handed, at sizes other than the example's. ONNX Runtime has no bfloat16 kernels, so bf16 has none. The inputs
are random, and a decoder whose cache is noise magnifies any rounding, so they understate quantised models.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import convert, onnx_session, print_header, seconds, workloads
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


def cosine(program, workload, path):
    program.save_onnx(path, target="tensorrt", opset=ATTENTION_OPSET)
    inputs = workload.inputs(*workload.others[-1])
    with torch.no_grad():
        want = workload.module(*inputs)
    got = torch.from_numpy(run_onnx(onnx_session(path), input_arrays(inputs))[0])
    return torch.cosine_similarity(got, want[0] if isinstance(want, tuple) else want, dim=-1).mean().item()


def row(name, workload, exported, precision, folder):
    program = convert(exported, None if precision == "fp32" else precision)
    settings = Settings(compute_capabilities=[89], strict=True, precision=precision)
    taken = seconds(partial(program.save_tensorrt, profiles=PROFILES[name], settings=settings), folder / "engines")
    size = read_manifest(folder / "engines").total_bytes / 2**20
    similarity = "" if precision == "bf16" else f"{cosine(program, workload, folder / 'model.onnx'):.5f}"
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
