"""A driver for ONNX Runtime with a fault planted in it, which its device names as WHAT,KIND[,KIND].

The fault strikes at a node of the first kind, or with two kinds at a node of the second that reads one of the first.
As in a fusion, the tensor between those must then be no output.
"""

import os
import runpy
import sys
import tempfile
import threading
from pathlib import Path

import onnx
from onnx import helper

import tracemark

REAL = runpy.run_path(str(Path(tracemark.__file__).parent / "debugging/engines/drivers/onnxruntime.py"))["build"]
VERSION = "0.1"


def victims(graph, kinds):
    """Each node that the fault strikes at, with its graph."""
    inner = {name for node in graph.node if node.op_type == kinds[0] for name in node.output}
    inner -= {one.name for one in graph.output}
    for node in graph.node:
        if node.op_type == kinds[-1] and (len(kinds) == 1 or inner.intersection(node.input)):
            yield graph, node
        for attribute in node.attribute:
            yield from victims(attribute.g, kinds)


def negate(graph, node):
    result, node.output[0] = node.output[0], f"{node.output[0]}_right"
    graph.node.insert(list(graph.node).index(node) + 1, helper.make_node("Neg", node.output[:1], [result]))


def abort():
    print("the kernel is broken", file=sys.stderr, flush=True)
    os._exit(3) if os.name == "nt" else os.kill(os.getpid(), 9)


def build(path, inputs, outputs, device, threads):
    (what, *kinds), model = device.split(","), onnx.load(path, load_external_data=False)
    struck = list(victims(model.graph, kinds))
    if what == "shy" and len(outputs) > 2:
        raise RuntimeError("too many outputs")
    if struck and what == "refuse":
        raise RuntimeError(f"no kernel for {struck[0][1].name}")
    if struck and what in ("crash", "hang"):
        return abort if what == "crash" else threading.Event().wait
    for graph, node in struck:
        negate(graph, node)
    with tempfile.NamedTemporaryFile(dir=Path(path).parent) as file:
        onnx.save(model, file.name)
        return REAL(file.name, inputs, outputs, "", threads)
