"""What debug records and the check cost, and how near a conversion comes to just writing its weights.

Each time is the least of a few, with the things compared taking turns.
"""

import gc
import os
import time
from functools import partial

import onnx
import torch

import tracemark
from benchmarks.harness import convert, print_header, workloads
from tracemark.backends import compile
from tracemark.backends.onnx.model import emit_part
from tracemark.backends.targets.onnx import named_target
from tracemark.formats.debug_table import encode_debug_table
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import lowering_passes
from tracemark.support.gc_tuning import collecting_young_only

ROUNDS = 3


def timed(work):
    gc.collect()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def write_weights(program, path):
    tensors = {tensor.data_ptr(): tensor for tensor in (*program.state_dict.values(), *program.constants.values())}
    with path.open("wb") as file:
        for tensor in tensors.values():
            file.write(tensor.detach().contiguous().numpy().data)
        file.flush()
        os.fsync(file.fileno())


def saving_times(program, folder):
    jobs = {
        "weights": partial(write_weights, program),
        "onnx": lambda path: convert(program).save_onnx(path),
        "asset": lambda path: convert(program).save_asset(path),
    }
    times = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            times[name].append(timed(partial(job, folder / name))[0])
            (folder / name).unlink()
    return [min(measured) for measured in times.values()]


def check_time(workload, folder):
    """What the check adds to converting a module and saving it as an asset."""
    example, shapes = workload.inputs(*workload.example), workload.dynamic_shapes
    with torch.no_grad():
        converter = tracemark.Converter().add_pytorch_module(workload.module, example, dynamic_shapes=shapes)

    def save(check):
        converter.convert(check=check).save_asset(folder / "checked.tmk")

    turns = [[timed(partial(save, check))[0] for check in (True, False)] for _ in range(ROUNDS)]
    checked, unchecked = map(min, zip(*turns, strict=True))
    return checked - unchecked


def record_time(converted):
    """The making and encoding of records, timed alone: debug="none" skips them, but spends time on hiding names."""
    target, module = named_target("standard", None, converted._module), converted._module.clone()
    PassManager().run(module, lowering_passes(target))
    entries = module.entry_points.values()
    makers = [emit_part(entry, target, module.sources)[1] for entry in entries]
    with collecting_young_only():
        return min(
            timed(lambda: encode_debug_table(compile._debug_table(module, makers, embed=False)))[0]
            for _ in range(ROUNDS)
        )


def runs_the_same_nodes(converted, folder):
    """Whether the file has the same work for a runtime with records as without. Only the weights' names may differ."""

    def nodes(debug):
        converted.save_onnx(folder / "model.onnx", debug=debug, external_data=True)
        graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        weights = {tensor.name: f"weight {index}" for index, tensor in enumerate(graph.initializer)}
        for node in graph.node:
            node.input[:] = [weights.get(name, name) for name in node.input]
        return list(graph.node)

    return nodes("locations") == nodes("none")


def main():
    overheads = ["| Model | Records add to conversion | Records change the nodes |", "|---" * 3 + "|"]
    saving = "To ONNX, s", "Multiple", "To an asset, s", "Multiple"
    print_header("Model", "Writing the weights, s", *saving, "The check adds, s")
    for name, workload, folder in workloads(__doc__):
        program = workload.export(tracemark.export)
        weights, *saves = saving_times(program, folder)
        cells = " | ".join(f"{elapsed:.2f} | {elapsed / weights:.1f}x" for elapsed in saves)
        print(f"| {name} | {weights:.3f} | {cells} | {check_time(workload, folder):.2f} |", flush=True)
        converted = convert(program)
        records, changed = record_time(converted), "no" if runs_the_same_nodes(converted, folder) else "yes"
        overheads.append(f"| {name} | {records / (saves[0] - records):+.1%} | {changed} |")
    print("", *overheads, sep="\n")


if __name__ == "__main__":
    main()
