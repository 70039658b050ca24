"""Converts a Llama with random float32 weights from sharded safetensors, beside copying those files.

Each conversion runs in a process of its own, whose peak resident memory is reported. Each timed step starts with the
checkpoint evicted from the page cache and ends once its output is synced to disk. "Saving" is the part that moves the
weights; "in all" adds starting Python, importing torch and transformers, exporting and converting. Each artifact is
then run at a size other than the example's, and matched against eager. It needs Linux, and twice the size on disk.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import shutil
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

GB = 1e9
VOCABULARY = 32000
SHARD_BYTES = 1e9
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(1, 11))
TOLERANCE = 1e-4
"""Of the largest logit."""


def in_child(work, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",)) as child:
        return child.submit(work, *args).result()


def write_checkpoint(folder, size):
    """As many layers of Llama 2 7B, or of TinyLlama for a small size, as make up the size."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    width, inner = (4096, 11008) if size >= 3 * GB else (2048, 5632)
    layers = max(1, math.ceil((size / 4 - 2 * VOCABULARY * width) / (4 * width**2 + 3 * width * inner)))
    config = LlamaConfig(hidden_size=width, intermediate_size=inner, num_hidden_layers=layers, use_cache=False)
    config.save_pretrained(folder)
    with torch.device("meta"):
        empty = LlamaForCausalLM(config).state_dict()
    weight_map, total = {}, 0
    for key, tensor in empty.items():
        weight_map[key] = f"model-{int(total // SHARD_BYTES):05}.safetensors"
        total += tensor.nbytes
    # Drawing billions of numbers would take longer than all the rest, so each tensor is another stretch of one pool.
    torch.manual_seed(0)
    largest = max(tensor.numel() for tensor in empty.values())
    pool = torch.rand(largest + 1009 * len(empty)).sub_(0.5).mul_(2 / math.sqrt(width))
    starts = {key: 1009 * number for number, key in enumerate(empty)}
    for shard in dict.fromkeys(weight_map.values()):
        shapes = {key: empty[key].shape for key in empty if weight_map[key] == shard}
        stretches = {key: pool[starts[key] :][: shape.numel()].view(shape) for key, shape in shapes.items()}
        save_file({key: one + (one.ndim == 1) for key, one in stretches.items()}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return layers, total, 4 * largest


def run_eager(folder):
    import torch
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    with torch.no_grad():
        return LlamaForCausalLM.from_pretrained(folder).eval()(torch.from_numpy(IDS)).logits.numpy()


def convert(folder, path, precision):
    """The seconds that saving took, and the peak memory."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from tracemark import Converter
    from tracemark.checkpoints import weightless

    with weightless():
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder)).eval()
    example, sizes = (torch.zeros(1, 8, dtype=torch.int64),), ({1: torch.export.Dim.DYNAMIC},)
    converter = Converter().add_pytorch_module(model, example, dynamic_shapes=sizes)
    program = converter.convert(weights=folder, precision=precision)
    start = time.perf_counter()
    (program.save_asset if path.suffix == ".tmk" else program.save_onnx)(path)
    sync(path.parent)
    # Unlike getrusage, this does not count what the parent held when it forked.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return time.perf_counter() - start, peak


def run_artifact(path):
    if path.suffix == ".tmk":
        from tracemark.runtime import Model

        return Model.open(path).run(IDS)["logits"]
    import onnxruntime as ort

    options = ort.SessionOptions()
    # Prepacking would copy every weight.
    options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, {"input_ids": IDS})[0]


def sync(folder, evict=False):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if evict:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy(folder, target):
    shutil.copytree(folder, target)
    sync(target)


def from_cold(folder, work, *args):
    sync(folder, evict=True)
    start = time.perf_counter()
    result = work(*args)
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", type=float, default=8, help="the least size of the checkpoint, in GB")
    parser.add_argument("--folder", help="where to work, if not in the temporary folder")
    parser.add_argument("--precision", help="convert to this precision; the error is then reported, and not judged")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder, output = Path(scratch, "checkpoint"), Path(scratch, "output")
        layers, size, largest = in_child(write_checkpoint, folder, options.size * GB)
        expected = in_child(run_eager, folder)
        copying, _ = from_cold(folder, copy, folder, output)
        shutil.rmtree(output)
        print(f"{layers} layers, {size / GB:.2f} GB, copied in {copying:.1f} s")
        print(f"The bound on memory, 1.5 GB and twice the largest tensor, is {1.5 + 2 * largest / GB:.2f} GB\n")
        print("| Artifact | Peak memory, GB | Saving, s | Speed of copying | In all, s | Speed of copying | Error |")
        print("|---" * 7 + "|")
        for name, path in {"ONNX": output / "model.onnx", "Asset": output / "model.tmk"}.items():
            in_all, (saving, peak) = from_cold(folder, in_child, convert, folder, path, options.precision)
            error = np.abs(in_child(run_artifact, path) - expected).max() / np.abs(expected).max()
            shutil.rmtree(output)
            speeds = " | ".join(f"{seconds:.1f} | {copying / seconds:.2f}x" for seconds in (saving, in_all))
            print(f"| {name} | {peak / GB:.2f} | {speeds} | {error:.1e} |", flush=True)
            if not (options.precision or error < TOLERANCE):
                raise SystemExit(f"{name} does not match eager")


if __name__ == "__main__":
    main()
