"""The ways from an exported program to a running model that are compared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnx_ir
import torch
from onnxscript.rewriter.ort_fusions import optimize_for_ort

from benchmarks.harness import THREADS, convert, onnx_session, save_with_peer
from benchmarks.racing import session_runner
from tests.helpers.onnx_engines import import_openvino
from tracemark.runtime import Model

openvino = import_openvino()


@dataclass(frozen=True)
class Toolchain:
    name: str
    file: str
    save: Callable
    """Takes the program and the path."""
    load: Callable
    runner: Callable
    """Takes what was loaded and the input arrays, and gives a function that returns the outputs in order."""
    follows: "Toolchain | None" = None
    """The one whose file it starts from."""


def _optimize_peer(program, path):
    model = onnx_ir.load(path.with_name(PEER.file))
    optimize_for_ort(model)
    onnx_ir.save(model, path, external_data=f"{path.name}.data")


def _save_with_openvino(program, path):
    with torch.no_grad():
        openvino.save_model(openvino.convert_model(program), path, compress_to_fp16=False)


def _compile_with_openvino(path):
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


TRACEMARK = Toolchain(
    "Tracemark",
    "ours.tmk",
    lambda program, path: convert(program).save_asset(path),
    partial(Model.open, threads=THREADS),
    lambda model, arrays: lambda: list(model.run(*arrays).values()),
)
PEER = Toolchain("`torch.onnx`", "peer.onnx", save_with_peer, onnx_session, session_runner)
OPTIMIZED_PEER = Toolchain("+ `optimize_for_ort`", "optimized.onnx", _optimize_peer, onnx_session, session_runner, PEER)
OPENVINO = Toolchain(
    "OpenVINO",
    "openvino.xml",
    _save_with_openvino,
    _compile_with_openvino,
    lambda request, arrays: lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple(),
)
TOOLCHAINS = (TRACEMARK, PEER, OPTIMIZED_PEER, OPENVINO)
