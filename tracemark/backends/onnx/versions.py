"""Works out the lowest opset and IR version that emitted nodes need, so that the oldest engines can read them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain, repeat

from onnx import TensorProto, defs

from tracemark.backends.onnx.nodes import Node

OLDEST_OPSET = 17

_OLDEST_IR_VERSION = 8
_IR_VERSIONS: Mapping[int, int] = {TensorProto.FLOAT8E4M3FN: 9, TensorProto.FLOAT8E5M2: 9, TensorProto.INT4: 10}
"""The IR version that brought each later dtype. Tracemark's graphs use nothing else from after the oldest."""

_REDEFINED = frozenset({"Attention", "BitShift", "DFT", "GridSample", "Mod"})
"""Operators of which a later version spells or means something differently, in a way that its form does not show."""
_LATER_SETTINGS = {
    ("reduction", "max"): 18,
    ("reduction", "min"): 18,
    ("mode", "wrap"): 19,
    ("coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("ceil_mode", 1): 22,
}
"""The opset from which a value of an older attribute is allowed, or has its present meaning."""
_FIRST_IMPLEMENTED = {"DequantizeLinear": 19}
"""Operators whose earlier versions ONNX's own reference evaluator lacks."""


def lowest_ir_version(dtypes: Iterable[int]) -> int:
    return max((_IR_VERSIONS.get(dtype, _OLDEST_IR_VERSION) for dtype in set(dtypes)), default=_OLDEST_IR_VERSION)


def lowest_opset(nodes: Iterable[Node], dtypes: Mapping[str, int], opset: int) -> int:
    """Return the lowest opset at which nodes that were written for `opset` are still valid, and mean the same.

    The nodes come in the order that they run in. `dtypes` has those of the tensors that no node makes, and of any
    others that are known.
    """
    known = {name: _type_text(dtype) for name, dtype in dtypes.items()}
    lowest = OLDEST_OPSET
    for node in (one for one in nodes if not one.domain):
        versions = _versions(node.op_type, opset)
        _infer_dtypes(node, versions[0], known)
        if versions[0].since_version > lowest:
            lowest = max(lowest, _first_version(node, versions, known))
        later = (first for (name, value), first in _LATER_SETTINGS.items() if node.attributes.get(name) == value)
        lowest = max(lowest, _FIRST_IMPLEMENTED.get(node.op_type, lowest), *later)
    return min(lowest, opset)


@cache
def _versions(op_type: str, opset: int) -> list[defs.OpSchema]:
    """Return the versions of an operator from that of `opset` back to that of the oldest opset, or to its first."""
    schema = defs.get_schema(op_type, opset)
    before = schema.since_version - 1
    return [schema, *(_versions(op_type, before) if before >= OLDEST_OPSET and defs.has(op_type, before) else ())]


def _first_version(node: Node, versions: Sequence[defs.OpSchema], known: Mapping[str, str]) -> int:
    first = versions[0]
    for earlier in () if node.op_type in _REDEFINED else versions[1:]:
        if not _fits(node, earlier, first, known):
            break
        first = earlier
    return first.since_version


def _fits(node: Node, earlier: defs.OpSchema, later: defs.OpSchema, known: Mapping[str, str]) -> bool:
    """Return whether a node that is valid in the later version of its operator is so in the earlier one."""
    if len(node.inputs) > earlier.max_input or not node.attributes.keys() <= earlier.attributes.keys():
        return False
    sides = (node.inputs, earlier.inputs, later.inputs), (node.outputs, earlier.outputs, later.outputs)
    return all(
        old.types >= ({known[name]} if name in known else new.types)
        for names, olds, news in sides
        for name, old, new in zip(names, _spread(olds), _spread(news), strict=False)
        if name
    )


def _infer_dtypes(node: Node, schema: defs.OpSchema, known: dict[str, str]) -> None:
    """Note the dtypes of a node's outputs, as far as its inputs and attributes tell them."""
    if all(name in known for name in node.outputs):
        return
    given = zip(node.inputs, _spread(schema.inputs), strict=False)
    bound = {parameter.type_str: known[name] for name, parameter in given if name in known}
    for name, parameter in zip(node.outputs, _spread(schema.outputs), strict=False):
        if "to" in node.attributes:
            known.setdefault(name, _type_text(node.attributes["to"]))
        elif len(parameter.types) == 1:
            known.setdefault(name, *parameter.types)
        elif parameter.type_str in bound and parameter.is_homogeneous:
            known.setdefault(name, bound[parameter.type_str])


def _spread(parameters: Sequence[defs.OpSchema.FormalParameter]) -> Iterable[defs.OpSchema.FormalParameter]:
    """Repeat the last parameter, which may stand for any number of tensors."""
    return chain(parameters, repeat(parameters[-1])) if parameters else ()


@cache
def _type_text(dtype: int) -> str:
    return f"tensor({TensorProto.DataType.Name(dtype).lower()})"
