"""The time from a module to an ONNX file, beside torch.onnx.export. Both sides use their default settings.

Each time includes the export. Ours also includes the check against eager PyTorch and the wait for the disk, neither of
which the peer has.
"""

import statistics

import torch

import tracemark
from benchmarks.harness import print_header, seconds, workloads


def with_tracemark(module, example, shapes, path):
    tracemark.Converter().add_pytorch_module(module, example, dynamic_shapes=shapes).convert().save_onnx(path)


def with_peer(module, example, shapes, path):
    torch.onnx.export(module, example, path, dynamic_shapes=shapes, dynamo=True, verbose=False)


def main():
    print_header("Model", "Tracemark, s", "`torch.onnx.export`, s", "Speed-up")
    ratios = []
    for name, workload, folder in workloads(__doc__):
        job = workload.module.eval(), workload.inputs(*workload.example), workload.dynamic_shapes
        with torch.no_grad():
            for tool in () if ratios else (with_tracemark, with_peer):  # each pays for its imports before any timing
                tool(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), None, folder / "first.onnx")
            ours = seconds(with_tracemark, *job, folder / "ours.onnx")
            peer = seconds(with_peer, *job, folder / "peer.onnx")
        ratios.append(peer / ours)
        print(f"| {name} | {ours:.1f} | {peer:.1f} | {ratios[-1]:.1f}x |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.1f}x |")


if __name__ == "__main__":
    main()
