"""What the benchmarks share."""

import argparse
import ctypes
import gc
import logging
import re
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime as ort
import torch

from tests.helpers.models import MODELS
from tracemark import Converter

THREADS = 2


def scratch_folders(description, known, default=None):
    """The models named on the command line, each with a scratch folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of: {', '.join(known)}")
    names = parser.parse_args().models or default or known
    if unknown := set(names) - set(known):
        parser.error(f"unknown model {min(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(THREADS)
    for name in names:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            yield name, Path(folder)


def workloads(description, default=None):
    for name, folder in scratch_folders(description, MODELS, default):
        yield name, MODELS[name](), folder


def print_header(*columns):
    """Of a Markdown table."""
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|", flush=True)


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def resident_bytes(field):
    """The field is "VmRSS" for the present, "RssAnon" for that without mapped files, or "VmHWM" for the peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def start_memory_peak():
    """Hands free memory back to the system and starts a new peak. Gives what is resident now."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


def convert(program, precision=None):
    return Converter().add_exported_program(program).convert(precision=precision)


def save_with_peer(program, path):
    with torch.no_grad():
        torch.onnx.export(program, dynamo=True, verbose=False).save(path, external_data=True)


def onnx_session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
