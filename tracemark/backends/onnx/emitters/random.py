import random

import torch

from tracemark.backends.onnx.dtypes import onnx_dtype
from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.types import Shape

_SEEDS = range(1, 1 << 24)
"""A seed is stored as a float32."""


@emits("random_uniform")
def random_uniform(w: NodeWriter, op: Op, *, shape: Shape, dtype: torch.dtype) -> str:
    """The sum of two streams, modulo 1.

    ONNX Runtime gives unseeded nodes consecutive seeds of a linear generator, so that any three are linearly dependent.
    Scattered seeds make the nodes independent, and the unseeded stream still makes each process draw other numbers.
    """
    template = w.node("Expand", w.scalar(0.0, dtype), w.ints(shape))
    seed = random.Random(next(w.namespace.node_numbers)).choice(_SEEDS)
    scattered = w.node("RandomUniformLike", template, dtype=onnx_dtype(dtype), seed=float(seed))
    total = w.node("Add", scattered, w.node("RandomUniformLike", scattered, dtype=onnx_dtype(dtype)))
    return w.node("Sub", total, w.node("Floor", total))
