"""An ONNX node that a user's lowering asks for by name."""

from typing import Any, NoReturn

from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.types import TensorType, check


@define("onnx_node", opaque=True)
class OnnxNode:
    """A node of which the compiler knows only the result `types`. `settings` are its ONNX attributes, as pairs.

    The domain of a standard operator is "". `omitted` has the positions of the optional inputs that are left out.
    """

    @staticmethod
    def infer(
        *operands: TensorType,
        op_type: str,
        domain: str,
        version: int,
        types: tuple[TensorType, ...],
        settings: tuple[tuple[str, Any], ...],
        omitted: tuple[int, ...],
        binds: tuple[Dim, ...],
    ) -> tuple[TensorType, ...]:
        check(bool(types) and all(isinstance(one, TensorType) for one in types), "it needs the types of its results")
        return types

    @staticmethod
    def evaluate(*operands: Any, op_type: str, **attributes: Any) -> NoReturn:
        raise RuntimeError(f"only a runtime that has the kernel can run {op_type}")
