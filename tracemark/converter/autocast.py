"""The casts that an enabled `torch.autocast` region makes, which the exported graph does not show."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate

from tracemark.converter.fx import schemas
from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.ir import Value


def autocast_arguments(b: LoweringBuilder, node: Node, args: Any) -> Any:
    """Whatever its policy for an op, autocast casts the arguments to the dtype of the result."""
    op, result = node.target, node.meta.get("val")
    if not isinstance(op, OpOverload) or not isinstance(result, torch.Tensor) or not result.is_floating_point():
        return args
    key = "AutocastCPU" if result.device.type == "cpu" else "AutocastCUDA"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) and not schemas.is_composite(op):
        return args

    def cast(one: Any) -> Any:
        is_eligible = isinstance(one, Value) and one.dtype.is_floating_point and one.dtype != torch.float64
        return b.cast(one, result.dtype) if is_eligible else one

    return map_aggregate(args, cast)
