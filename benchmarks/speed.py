"""Conversion and inference time beside torch.onnx.export, in one run.

Conversion goes from one ExportedProgram to an ONNX file on disk. Inference is float32 on two threads: the runners take
turns, and each gets its median. The peer's time is the best of its graph, that graph after optimize_for_ort, and eager.
"""

import statistics
import time
from functools import partial

import numpy as np
import onnx_ir
import torch
from onnxscript.rewriter.ort_fusions import optimize_for_ort
from torch.utils._pytree import tree_leaves

from benchmarks.harness import THREADS, convert, onnx_session, save_with_peer, seconds, workloads
from tracemark.runtime import Model

ROUNDS = 11


def race(runners):
    times = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(0.1)  # lets the last runner's threads stop spinning
            run()
            times[name] += [seconds(run) for _ in range(3)]
    return {name: statistics.median(measured) for name, measured in times.items()}


def assert_close(got, want):
    for actual, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=5e-4 * max(1, np.abs(want[0]).max()))


def onnx_runner(path, arrays):
    session = onnx_session(path)
    return partial(session.run, None, dict(zip([one.name for one in session.get_inputs()], arrays, strict=True)))


def fused(path):
    model = onnx_ir.load(path)
    optimize_for_ort(model)
    onnx_ir.save(model, path.with_name("fused.onnx"), external_data="fused.data")
    return path.with_name("fused.onnx")


def conversion_times(program, folder):
    ours = seconds(lambda: convert(program).save_onnx(folder / "ours.onnx"))
    return ours, seconds(save_with_peer, program, folder / "peer.onnx")


def inference_times(workload, program, folder):
    inputs = workload.inputs(*workload.timed)
    arrays = [tensor.numpy() for tensor in tree_leaves(inputs)]
    runners = {"eager": torch.no_grad()(partial(workload.module, *inputs))}
    want = [tensor.numpy() for tensor in tree_leaves(runners["eager"]())]
    convert(program).save_asset(folder / "ours.tmk")
    runners["ours"] = partial(Model.open(folder / "ours.tmk", threads=THREADS).run, *arrays)
    assert_close(runners["ours"]().values(), want)
    for name, prepare in (("peer", lambda path: path), ("fused", fused)):
        try:
            run = onnx_runner(prepare(folder / "peer.onnx"), arrays)
            assert_close(run(), want)
            runners[name] = run
        except Exception as error:
            print(f"<!-- the peer's {name} graph is left out: {' '.join(str(error).split())[:100]} -->")
    times = race(runners)
    return times.pop("ours"), min(times.values())


def main():
    print("| Model | Conversion, s | Peer, s | Ratio | Inference, ms | Peer's best, ms | Ratio |\n" + "|---" * 7 + "|")
    ratios = []
    for name, workload, folder in workloads(__doc__):
        if not ratios:  # both sides pay for their imports before any timing
            conversion_times(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2, 2),)), folder)
        program = workload.export()
        (ours, peer), (fast, best) = conversion_times(program, folder), inference_times(workload, program, folder)
        ratios.append((peer / ours, best / fast))
        converting = f"{ours:.2f} | {peer:.1f} | {peer / ours:.0f}x"
        print(f"| {name} | {converting} | {fast * 1000:.0f} | {best * 1000:.0f} | {best / fast:.2f}x |", flush=True)
    conversion, inference = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| geometric mean | | | {conversion:.0f}x | | | {inference:.2f}x |")


if __name__ == "__main__":
    main()
