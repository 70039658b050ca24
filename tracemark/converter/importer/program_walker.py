"""Walks the user's own graph: every node gets its origin, is checked against the export, and may be refused."""

from collections import ChainMap
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from tracemark.converter.fx.schemas import written_parameters
from tracemark.converter.fx.torch_private import OpOverload, statically_known_true
from tracemark.converter.importer.aliasing import Reference
from tracemark.converter.importer.layouts import Layouts
from tracemark.converter.importer.lowering import LOWERINGS, LoweringBuilder
from tracemark.converter.importer.origins import OriginReader
from tracemark.converter.importer.overlaps import check_write
from tracemark.converter.importer.promotion import RuntimeNumber
from tracemark.converter.importer.walker import Walker
from tracemark.converter.shapes.input_sizes import DimReader, example_size
from tracemark.debuginfo.locations import Origin, Refusal
from tracemark.ir import Dim, TensorType, Value, dims
from tracemark.ir.dims import Call
from tracemark.ir.refusals import Unsupported, error_summary


class _WrongResult(Unsupported):
    """A lowering's result does not have the type that the export recorded."""


class ProgramWalker(Walker):
    def __init__(self, origins: OriginReader, sizes: DimReader, waived: Container[Node]) -> None:
        super().__init__()
        self._origins = origins
        self._sizes = sizes
        self._waived = waived
        self._depth = 0
        self.refusals: list[Refusal] = []

    def run(self, b: LoweringBuilder, module: GraphModule, inputs: Sequence[Any]) -> Any:
        if self._depth:
            return super().run(b, module, inputs)
        placeholders = module.graph.find_nodes(op="placeholder", sort=False)
        self._layouts = Layouts(b, self._sizes, dict(zip(placeholders, inputs, strict=True)))
        self._given = {one.memory.family for one in inputs if isinstance(one, Reference)}
        results = super().run(b, module, inputs)
        self.refusals += self._layouts.settle(results)
        return results

    def visit(self, b: LoweringBuilder, node: Node, environment: Mapping[Node, Any]) -> Any:
        if node in self._waived:
            return None
        origin = self._origins(node, b.origins[-1] if self._depth else None)
        b.origins = (origin,)
        self._depth += 1
        try:
            if isinstance(node.target, OpOverload) and written_parameters(node.target):
                resized = check_write(b, self._sizes, node, environment, self._given)
                environment = ChainMap(resized, environment)  # type: ignore[arg-type]
            result = super().visit(b, node, environment)
            self._layouts.note(node, result)
            return result
        except _WrongResult as error:
            self._note_failure(b, node, origin, str(error))
        except Unsupported as error:
            self.refusals.append(Refusal(origin, str(error)))
        except Exception as error:
            # The line is more use to the user than a traceback through the compiler.
            self._note_failure(b, node, origin, f"its lowering failed on these arguments ({error_summary(error)})")
        finally:
            self._depth -= 1
        return map_aggregate(node.meta.get("val"), lambda expected: self._stand_in(b, expected))

    def _note_failure(self, b: LoweringBuilder, node: Node, origin: Origin, reason: str) -> None:
        """Refuse a node whose lowering went wrong, which is a bug unless the lowering is the user's."""
        is_bug = b.context.lowerings.get(node.target) is LOWERINGS.get(node.target)
        self.refusals.append(Refusal(origin, reason + ", which is a bug in Tracemark" * is_bug, is_bug=is_bug))

    def label(self, node: Node, results: Any) -> None:
        # A body of control flow reuses the names of the graph around it, and can hand back a value from there.
        if self.enclosing_bodies:
            return
        if isinstance(results, Value):
            results.holds.append(node.name)
        for index, value in enumerate(results) if isinstance(results, list | tuple) else ():
            if isinstance(value, Value):
                value.holds.append(f"{node.name}:{index}")

    def _stand_in(self, b: LoweringBuilder, expected: Any) -> Any:
        """Make a value of the expected type, so that the walk can go on past a refusal and find the others."""

        def size(one: Any) -> Dim:
            known = self._sizes.size(one)
            return b.new_size(example=example_size(one)) if known is None else known

        if isinstance(expected, torch.Tensor):
            return Reference(Value(TensorType(expected.dtype, tuple(map(size, expected.shape)))))
        if isinstance(expected, torch.SymFloat | torch.SymBool):
            dtype = torch.bool if isinstance(expected, torch.SymBool) else torch.float64
            return RuntimeNumber(Value(TensorType(dtype, ())))
        return size(expected) if isinstance(expected, torch.SymInt) else expected

    def checked(self, b: LoweringBuilder, node: Node, results: Any) -> Any:
        expected = node.meta.get("val")
        if isinstance(results, list | tuple) and isinstance(expected, list | tuple):
            if len(results) != len(expected):
                raise _WrongResult(f"its lowering gives {len(results)} results where the export has {len(expected)}")
            # A lowering may give None for a result that it cannot compute, as long as nothing reads that.
            return [
                None if value is None and not b.is_read(index) else self._reconcile(b, value, expected[index])
                for index, value in enumerate(results)
            ]
        return self._reconcile(b, results, expected)

    def _reconcile(self, b: LoweringBuilder, value: Any, expected: Any) -> Any:
        if not isinstance(expected, torch.Tensor):
            return value
        if expected.layout != torch.strided:
            raise Unsupported("it gives a sparse or nested tensor")
        theirs = [1 if _is_guarded_to_one(size) else self._sizes.size(size) for size in expected.shape]
        if isinstance(value, Value) and value.dtype == expected.dtype and list(value.shape) == theirs:
            return value
        if (
            not isinstance(value, Value)
            or value.dtype != expected.dtype
            or not _may_match(value, expected, not self.enclosing_bodies)
        ):
            found = value.type if isinstance(value, Value) else type(value).__name__
            raise _WrongResult(f"its lowering gives {found} where the export has {TensorType.of(expected)}")
        shape = list(value.shape)
        for axis, (ours, known) in enumerate(zip(value.shape, theirs, strict=True)):
            if known is None or known == ours:
                continue
            # The export may know more, from its guards, and has then built the rest of the graph on that.
            if isinstance(known, int) or (_clamps(ours) and not _clamps(known)):
                b.assume(ours, "==", known)
                shape[axis] = known
        return b.reshape(value, shape)


def _is_guarded_to_one(size: int | torch.SymInt) -> bool:
    """Return whether the export holds a symbolic size to 1. The IR broadcasts only a literal 1."""
    return isinstance(size, torch.SymInt) and example_size(size) == 1 and statically_known_true(size == 1)


def _may_match(value: Value, expected: torch.Tensor, runs_on_example: bool) -> bool:
    def agrees(ours: Dim, size: Any) -> bool:
        example = example_size(size)
        return example is None or not runs_on_example or dims.example(ours) in (None, example)

    return value.rank == expected.ndim and all(map(agrees, value.shape, expected.shape))


def _clamps(dim: Dim) -> bool:
    atoms = (atom for monomial, _ in dims.terms_of(dim) for atom in monomial)
    return any(isinstance(atom, Call) and atom.function in ("min", "max") for atom in atoms)
