"""What a bundle costs to save, verify and load, beside saving the same program as ONNX and hashing that file.

The files are in the page cache. The load includes verifying; it and its longest stall are the worst of five.
"""

import gc
from functools import partial

from benchmarks.harness import THREADS, convert, seconds, workloads
from benchmarks.loading import measure
from tracemark.bundles import verify
from tracemark.formats.files import file_sha256
from tracemark.runtime import Model


def main():
    columns = ["Model", "MB", "Save, ms", "As ONNX, ms", "Verify, ms", "SHA-256 alone, ms", "Load, ms", "Stall, ms"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for name, workload, folder in workloads(__doc__):
        program, bundle, plain = convert(workload.export()), folder / "release", folder / "plain.onnx"
        jobs = (program.save_bundle, bundle), (program.save_onnx, plain), (verify, bundle), (file_sha256, plain)
        # An app has no torch, whose millions of objects would make each collection a stall of its own.
        gc.freeze()
        times = " | ".join(f"{seconds(*job) * 1000:.0f}" for job in jobs)
        load = measure(partial(Model.load, bundle, threads=THREADS))
        gc.unfreeze()
        print(f"| {name} | {verify(bundle).total_bytes / 1e6:.0f} | {times} | {load} |", flush=True)


if __name__ == "__main__":
    main()
