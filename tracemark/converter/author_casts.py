"""Finds what the author asked to have in float32. In a float32 model those casts do nothing, and leave no op."""

from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from tracemark.converter.exported_graphs import placeholders
from tracemark.converter.importer.origins import target_name
from tracemark.passes.precision.hazards import is_product

_CASTS_BACK = ("aten.type_as.default", "aten.to.other")


def nodes_cast_to_float32(program: ExportedProgram) -> set[str]:
    """The FX nodes that would be float32 if the model were halved: from a cast up to the next layer or `type_as`."""
    # Buffers are left out: a cast of position arithmetic is to the model's dtype, whichever that is.
    kinds = (InputKind.USER_INPUT, InputKind.PARAMETER)
    data = {node for node, spec in placeholders(program).items() if spec.kind in kinds and _is_float(node)}
    return {node.name for node in _walk(program.graph_module, data, set(), everything=False)}


def _walk(module: GraphModule, data: set[Node], wide: set[Node], everything: bool) -> set[Node]:
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        name, inputs = target_name(node.target), node.all_input_nodes
        if any(one in data for one in inputs):
            data.add(node)
        if bodies := [getattr(module, str(one.target)) for one in inputs if one.op == "get_attr"]:
            _enter(node, [body for body in bodies if isinstance(body, GraphModule)], data, wide, everything)
        elif is_product(name):
            factors = [one for one in inputs if _is_float(one)][-2:] if "addmm" in name else inputs[:2]
            wide.update([node] if everything or all(one in wide for one in factors) else [])
        elif _is_float(node) and name not in _CASTS_BACK:
            asks = node in data and torch.float32 in _dtypes((*node.args, *node.kwargs.values())) and _converts(name)
            wide.update([node] if everything or asks or any(one in wide for one in inputs) else [])
    return wide


def _enter(call: Node, bodies: list[GraphModule], data: set[Node], wide: set[Node], everything: bool) -> None:
    """A region that turns autocast off is there to be computed in float32."""
    everything |= target_name(call.target).endswith("wrap_with_autocast") and not call.args[2]
    for body in bodies:
        operands = [one for one in call.all_input_nodes if one.op != "get_attr"]
        for argument, operand in zip(
            body.graph.find_nodes(op="placeholder", sort=False)[::-1], operands[::-1], strict=False
        ):
            for marked in (data, wide):
                marked.update([argument] if operand in marked else [])
        _walk(body, data, wide, everything)


def _converts(name: str) -> bool:
    """Unlike `to(device)`, `zeros_like` and their kin, which name a dtype without being asked to convert."""
    return name != "aten.to.dtype_layout" and "_like" not in name and ".new_" not in name


def _dtypes(arguments: Iterable[object]) -> list[torch.dtype]:
    return [argument for argument in arguments if isinstance(argument, torch.dtype)]


def _is_float(node: Node) -> bool:
    example = node.meta.get("val")
    examples = example if isinstance(example, list | tuple) else [example]
    return any(isinstance(one, torch.Tensor) and one.is_floating_point() for one in examples)
