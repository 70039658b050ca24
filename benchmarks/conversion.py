"""The time from a module to an ONNX file, beside both modes of torch.onnx.export, and that of the trace alone.

Every tool has its default settings. Our time includes the check against eager PyTorch and the wait for the disk,
neither of which the peers have. Each time is the first call on that model, as a user's is. Last comes a whole
`tracemark convert` command, from the start of Python.
"""

import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

import tracemark
from benchmarks.harness import print_header, seconds, workloads

COMMAND_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def with_tracemark(module, example, shapes, path):
    tracemark.Converter().add_pytorch_module(module, example, dynamic_shapes=shapes).convert().save_onnx(path)


def with_peer(module, example, shapes, path):
    torch.onnx.export(module, example, path, dynamic_shapes=shapes, dynamo=True, verbose=False)


def with_legacy_peer(module, example, shapes, path):
    names = [f"input_{index}" for index in range(len(example))]
    axes = {name: list(one) for name, one in zip(names, shapes or (), strict=False)}
    torch.onnx.export(module, example, path, input_names=names, dynamic_axes=axes, dynamo=False)


def times_of(module, example, shapes, folder):
    """Those of the three converters, the last of which may fail, and of the two tracers."""
    job, legacy = (module, example, shapes, folder / "model.onnx"), float("inf")
    ours, peer = seconds(with_tracemark, *job), seconds(with_peer, *job)
    with suppress(Exception):
        legacy = seconds(with_legacy_peer, *job)
    tracers = (partial(tool, dynamic_shapes=shapes) for tool in (tracemark.export, torch.export.export))
    return ours, peer, legacy, *(seconds(tracer, module, example) for tracer in tracers)


def main():
    converting = "Tracemark, s", "`dynamo=True`, s", "`dynamo=False`, s", "Speed-up over the faster"
    print_header("Model", *converting, "`tracemark.export`, s", "`torch.export`, s", "Speed-up")
    ratios = []
    for name, workload, folder in workloads(__doc__):
        with torch.no_grad():
            if not ratios:  # each pays for its imports before any timing
                times_of(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), None, folder)
            job = workload.module.eval(), workload.inputs(*workload.example), workload.dynamic_shapes
            ours, peer, legacy, trace, export = times_of(*job, folder)
        ratios.append((min(peer, legacy) / ours, export / trace))
        converted = f"{ours:.1f} | {peer:.1f} | {legacy:.1f} | {ratios[-1][0]:.2f}x".replace("inf", "fails")
        print(f"| {name} | {converted} | {trace:.2f} | {export:.2f} | {ratios[-1][1]:.1f}x |", flush=True)
    whole, tracing = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| geometric mean | | | | {whole:.2f}x | | | {tracing:.1f}x |\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = "convert", COMMAND_MODEL, "-o", Path(folder, "model.tmk"), "--timings"
        subprocess.run([sys.executable, "-m", "tracemark.cli", *command], check=True)


if __name__ == "__main__":
    main()
