"""Joins a residual sum with the RMS norm after it, in models that decode a token at a time.

That saves the fixed cost of a kernel, which shows only on a few rows.
"""

from functools import partial

import torch

from tracemark.ir import Builder, Module, Op, Rewriter, Value
from tracemark.ir.matching import producer
from tracemark.passes.fusion.caches import has_cache


def fuse_skip_norms(module: Module, rewriter: Rewriter) -> None:
    for graph in module.graphs() if has_cache(module) else ():
        for norm in (op for op in graph if op.kind == "rms_norm"):
            total, weight = norm.operands
            addition = producer(total, "add")
            fits = total.dtype == torch.float32 and total.rank == 3 and weight.rank == 1 and weight.type.numel != 0
            if fits and weight.constant and addition and all(one.type == total.type for one in addition.operands):
                rewriter.fuse([addition, norm], addition, partial(_skip_norm, addition, norm))


def _skip_norm(addition: Op, norm: Op, b: Builder) -> tuple[Value, ...]:
    assert norm.operands[1].constant is not None
    # The weight's own op may come after the sum.
    weight = b.constant(norm.operands[1].constant)
    return b.build("skip_rms_norm", *addition.operands, weight, **norm.attributes).results
