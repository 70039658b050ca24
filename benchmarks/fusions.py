"""Fusions that pay only on a few rows, beside the ops that they would replace.

Each case is a chain of layers on two threads, whose weights outgrow the processor's cache when there is one row. The
figure is the fused form's time over the plain form's.
"""

from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from benchmarks.harness import THREADS, print_header
from benchmarks.racing import race

WIDTH = 384
LAYERS_BY_ROWS = {512: 12, 1: 150}
MICROSOFT = "com.microsoft"


def node(kind, inputs, outputs, domain="", **attributes):
    return helper.make_node(kind, inputs.split(), outputs.split(), domain=domain, **attributes)


def product(weight, output):
    return node("FusedMatMul", f"x {weight}", output, MICROSOFT, transB=1)


CASES = {
    "Skip and bias layer norm": (
        [product("q", "a"), node("Add", "a v1", "b"), node("Add", "b x", "c"), node("LayerNormalization", "c v1", "y")],
        [product("q", "a"), node("SkipLayerNormalization", "a x v1 v1 v1", "y", MICROSOFT)],
    ),
    "Skip RMS norm": (
        [product("q", "a"), node("Add", "a x", "b"), node("RMSNormalization", "b v1", "y")],
        [product("q", "a"), node("SkipSimplifiedLayerNormalization", "a x v1", "y", MICROSOFT)],
    ),
    "Bias and GELU": (
        [product("qkv", "a"), node("Add", "a v3", "b"), node("Gelu", "b", "c"), node("MatMul", "c qkv", "y")],
        [product("qkv", "a"), node("BiasGelu", "a v3", "c", MICROSOFT), node("MatMul", "c qkv", "y")],
    ),
    "Packed projections": (
        [product("q", "a"), product("k", "b"), product("v", "c"), node("Sum", "a b c", "y")],
        [product("qkv", "p"), node("Split", "p", "a b c", axis=1, num_outputs=3), node("Sum", "a b c", "y")],
    ),
}
SHAPES = {"v1": (WIDTH,), "v3": (3 * WIDTH,), "qkv": (3 * WIDTH, WIDTH), **dict.fromkeys("qkv", (WIDTH, WIDTH))}


def runner(layer, rows):
    random, nodes, weights = np.random.default_rng(0), [], {}
    layers = LAYERS_BY_ROWS[rows]
    for index in range(layers):
        for one in layer:
            nodes.append(twin := onnx.NodeProto.FromString(one.SerializeToString()))
            for names in (twin.input, twin.output):
                weights |= {f"{name}{index}": SHAPES[name] for name in names if name in SHAPES}
                names[:] = [f"x{index + 1}" if name == "y" else f"{name}{index}" for name in names]
    ends = [helper.make_tensor_value_info(f"x{index}", onnx.TensorProto.FLOAT, (rows, WIDTH)) for index in (0, layers)]
    arrays = {name: random.standard_normal(shape, np.float32) * 0.03 for name, shape in weights.items()}
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:], tensors)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = THREADS, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(
        helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString(), options
    )
    return partial(session.run, None, {"x0": random.standard_normal((rows, WIDTH), np.float32)})


def main():
    print_header("Fusion", "On 512 rows", "On one row")
    for name, (plain, fused) in CASES.items():
        times = [race({"plain": runner(plain, rows), "fused": runner(fused, rows)}) for rows in LAYERS_BY_ROWS]
        print(f"| {name} | " + " | ".join(f"{one['fused'] / one['plain']:.2f}x" for one in times) + " |", flush=True)


if __name__ == "__main__":
    main()
