"""Conversion, loading and inference beside torch.onnx.export, that with optimize_for_ort, OpenVINO and eager.

Conversion goes from one ExportedProgram to files on disk, and its memory is the peak that it adds to the process. A
load is the median of five, and inference is float32 on two threads. A result that differs from eager's is left out.
For smollm2, a second table times a token with a long cache. It needs `pip install openvino`.
"""

import re
import statistics
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.decoding import CACHED, decoding_rows
from benchmarks.harness import THREADS, resident_bytes, seconds, start_memory_peak, workloads
from benchmarks.racing import assert_close, race
from benchmarks.toolchains import OPTIMIZED_PEER, PEER, TOOLCHAINS, TRACEMARK
from tracemark.debugging import profile

LOADS = 5
EAGER = "eager"
KERNELS = {"products and convolutions": "MatMul|Gemm|Conv", "attention kernels": "Attention", "concatenation": "Concat"}


def conversion_costs(toolchain, program, folder, earlier):
    before = start_memory_peak()
    time = seconds(toolchain.save, program, folder / toolchain.file)
    first_time, first_memory = earlier[toolchain.follows] if toolchain.follows else (0, 0)
    return first_time + time, max(first_memory, resident_bytes("VmHWM") - before)


def load_times(toolchains, folder):
    rounds = [[seconds(one.load, folder / one.file) for one in toolchains] for _ in range(LOADS)]
    return dict(zip(toolchains, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def shares_of_time(path, arrays):
    """Of our kernels' time, by `tracemark profile`."""
    kinds = dict(profile(path, arrays, threads=THREADS, runs=5).seconds_by_kind)
    return [
        sum(time for kind, time in kinds.items() if re.search(words, kind)) / sum(kinds.values())
        for words in KERNELS.values()
    ]


def measure(name, workload, program, folder):
    """Prints a model's rows. Gives our speed-ups over the peer, and the toolchains that worked."""
    inputs = workload.inputs(*workload.timed)
    arrays = [tensor.numpy() for tensor in tree_leaves(inputs)]
    runners, costs = {EAGER: torch.no_grad()(partial(workload.module, *inputs))}, {}
    want = [tensor.numpy() for tensor in tree_leaves(runners[EAGER]())]
    for toolchain in TOOLCHAINS:
        try:
            costs[toolchain] = conversion_costs(toolchain, program, folder, costs)
            run = toolchain.runner(toolchain.load(folder / toolchain.file), arrays)
            assert_close(run(), want)
            runners[toolchain] = run
        except Exception as error:
            if toolchain is TRACEMARK:
                raise
            print(f"<!-- {toolchain.name} is left out: {' '.join(str(error).split())[:150]} -->")
    working = [one for one in TOOLCHAINS if one in runners]
    times, loads = race(runners), load_times(working, folder)
    for one in working:
        conversion = f"{costs[one][0]:.2f} | {costs[one][1] / 1e6:.0f} | {loads[one] * 1000:.0f}"
        print(f"| {name * (one is TRACEMARK)} | {one.name} | {conversion} | {times[one] * 1000:.1f} |")
    print(f"| | {EAGER} | | | | {times[EAGER] * 1000:.1f} |", flush=True)
    best = min(times[one] for one in (PEER, OPTIMIZED_PEER, EAGER) if one in times)
    return (costs[PEER][0] / costs[TRACEMARK][0], best / times[TRACEMARK]), working


def main():
    print("| Model | Tool | Conversion, s | Memory, MB | Load, ms | Inference, ms |\n" + "|---" * 6 + "|")
    ratios, shares, decoding = {}, [], []
    for name, workload, folder in workloads(__doc__):
        for toolchain in () if ratios else TOOLCHAINS:  # each pays for its imports before any timing
            toolchain.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2, 2),)), folder / toolchain.file)
        program = workload.export()
        ratios[name], working = measure(name, workload, program, folder)
        shares.append(shares_of_time(folder / TRACEMARK.file, tree_leaves(workload.inputs(*workload.timed))))
        if name == "smollm2":
            peers = {one.name: folder / one.file for one in (PEER, OPTIMIZED_PEER) if one in working}
            decoding = decoding_rows(workload, program, peers, folder)
    ratios["geometric mean"] = tuple(map(statistics.geometric_mean, zip(*ratios.values(), strict=True)))
    print(f"\n| Beside the peer's best | {' | '.join(ratios)} |\n" + "|---" * (len(ratios) + 1) + "|")
    print(f"| Conversion | {' | '.join(f'{conversion:.0f}x' for conversion, _ in ratios.values())} |")
    print(f"| Inference | {' | '.join(f'{inference:.2f}x' for _, inference in ratios.values())} |")
    for kernels, row in zip(KERNELS, zip(*shares, strict=True), strict=True):
        print(f"| Our time in {kernels} | {' | '.join(f'{share:.0%}' for share in row)} | |")
    if decoding:
        print(f"\n| With {CACHED:,} tokens cached | A token, ms | Speed |\n|---|---|---|", *decoding, sep="\n")


if __name__ == "__main__":
    main()
