"""What a bundle costs to save, verify and load, beside saving the same program as ONNX and hashing that file.

The files are in the page cache. The load includes verifying; it and its longest stall are the worst of five.
"""

import asyncio
import gc
import time

from benchmarks.harness import THREADS, convert, print_header, seconds, workloads
from benchmarks.loading import watch
from tracemark.bundles import verify
from tracemark.runtime import Model
from tracemark.support.files import file_sha256

LOADS = 5


async def load_times(bundle):
    """The seconds that a load takes, and its longest stall."""

    async def load():
        return await Model.load(bundle, threads=THREADS)

    start = time.perf_counter()
    model, stall = await watch(load())
    with model:
        return time.perf_counter() - start, stall


def main():
    print_header("Model", "MB", "Save, ms", "As ONNX, ms", "Verify, ms", "SHA-256 alone, ms", "Load, ms", "Stall, ms")
    for name, workload, folder in workloads(__doc__):
        program, bundle, plain = convert(workload.export()), folder / "release", folder / "plain.onnx"
        jobs = (program.save_bundle, bundle), (program.save_onnx, plain), (verify, bundle), (file_sha256, plain)
        # An app has no torch, whose millions of objects would make each collection a stall of its own.
        gc.freeze()
        taken = [seconds(*job) for job in jobs]
        taken += map(max, *(asyncio.run(load_times(bundle)) for _ in range(LOADS)))
        gc.unfreeze()
        times = " | ".join(f"{one * 1000:.0f}" for one in taken)
        print(f"| {name} | {verify(bundle).total_bytes / 1e6:.0f} | {times} |", flush=True)


if __name__ == "__main__":
    main()
