"""Decides which ops stay in engines, and which are left to ONNX Runtime."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tracemark.backends.targets.tensorrt import NO_SHAPES_FROM_DATA, shapes_by_data
from tracemark.backends.targets.tensorrt_rules import is_dynamic_int8
from tracemark.backends.tensorrt.profiles import Span
from tracemark.debuginfo.locations import Origin, Refusal
from tracemark.ir import EntryPoint, Module, Op
from tracemark.ir.attributes import symbols_in
from tracemark.passes.manager import PassManager
from tracemark.passes.partitioning.by_capability import Fallback, fallback_reasons
from tracemark.passes.partitioning.driver import partition_pass
from tracemark.passes.partitioning.repeats import gives_only_constants
from tracemark.passes.target import Target


@dataclass(frozen=True, slots=True)
class Placement:
    """A module, with copies of its parts for TensorRT and of those for ONNX Runtime, which are free to be lowered."""

    whole: Module
    engines: Module
    fallbacks: Module

    @staticmethod
    def of(module: Module) -> "Placement":

        def half(falls_back: bool) -> Module:
            parts = module.entry_points.items()
            chosen = {name: part for name, part in parts if _stays_onnx(part) == falls_back}
            return replace(module, entry_points=chosen, routes={}).clone()

        return Placement(module, half(False), half(True))


class Refusals:
    """The calls that TensorRT has refused so far. One refusal stands for the same call in every layer of the model."""

    def __init__(self) -> None:
        self._reasons: dict[Hashable, str] = {}

    def learn(self, refusals: Iterable[Refusal]) -> bool:
        """Add these refusals, and return whether any of them is new."""
        before = len(self._reasons)
        self._reasons = {_call(one.origin): one.reason for one in refusals} | self._reasons
        return len(self._reasons) > before

    def place(self, module: Module, target: Target, manager: PassManager) -> Module:
        """Return the module with the refused ops in parts of their own."""
        if self._reasons:
            module = module.clone()
            manager.run(module, [partition_pass([Fallback(target, self._objection)])])
        return module

    def _objection(self, op: Op) -> str | None:
        # Once it is the input of a part, a number may decide shapes.
        users = (user for result in op.results for user in result.users if isinstance(user, Op))
        if any(user.kind == "bind_size" and shapes_by_data(user) for user in users):
            return NO_SHAPES_FROM_DATA
        return self._reasons.get(_call(op.origins[-1]))


def can_fall_back(module: Module) -> bool:
    """Return False if the whole model's precision is at fault, which would leave next to nothing for an engine."""
    signatures = (route.signature for route in module.all_routes().values())
    is_double = any(spec.dtype == "float64" for one in signatures for spec in (*one.inputs, *one.outputs))
    return not is_double and not any(is_dynamic_int8(op) for op in module.walk())


def unbounded_ops(part: EntryPoint, spans: Mapping[str, Span]) -> Iterator[Refusal]:
    """Yield a refusal for each op that uses a size which comes from an earlier part and has no span."""
    unbounded = {size for size in part.input_sizes() if size.name not in spans}
    for op in part.graph.walk() if unbounded else ():
        if used := unbounded & {*op.needed_sizes(), *symbols_in(tuple(one.type for one in op.operands))}:
            reason = f"an engine needs a profile for {min(map(str, used))}, which depends on the data"
            yield Refusal(op.origins[-1], reason)


def _stays_onnx(part: EntryPoint) -> bool:
    return bool(fallback_reasons(part)) or gives_only_constants(part)


def _call(origin: Origin) -> Hashable:
    return origin.torch_op, origin.source_location or origin.fx_node
