"""Lets a state that grows, such as a key-value cache, start empty in Triton.

Triton starts every dynamic axis of a state at length 1, whatever the configuration says. So such a part gets one more
state, which is false only in the first call of a sequence. In that call the graph ignores what Triton gives it, and
makes the empty tensors itself, with the sizes that they share with the inputs, as Tracemark's runtime would.
That runtime needs no such help, so the value that the manifest gives the new state is true.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracemark.backends.build import Build, Part, all_nodes, nodes_in, rename_tensors
from tracemark.backends.renaming import tensor_names
from tracemark.debuginfo.locations import derived_from
from tracemark.debuginfo.records import DebugInfoRecord, OperationRecord
from tracemark.formats.artifact import State
from tracemark.ir.module import claim_unique_name
from tracemark.signatures.signature import Route, Step, TensorSpec


def with_empty_start(build: Build, name: str, updates: Mapping[TensorSpec, TensorSpec]) -> Build:
    """Make a part start each of the states in `updates` empty. That gives the output for each state's input."""
    part = build.parts[name]
    taken = {*tensor_names(part), *(state.spec.name for state in build.states)}
    for route in build.routes:
        taken.update((spec.name for spec in route.signature.inputs), *(step.outputs for step in route.steps))
    started = TensorSpec(claim_unique_name("started", taken), "bool", (1,))
    update = replace(started, name=claim_unique_name("started_updated", taken), updates=started.name)
    taken.update(node.name for node in all_nodes(part.proto))
    proto, added = _Start(part, taken).model(updates, started, update)

    def extended(route: Route) -> Route:
        if all(step.part != name for step in route.steps):
            return route
        steps = (
            Step(name, (*step.inputs, started.name), (*step.outputs, update.name)) if step.part == name else step
            for step in route.steps
        )
        old = route.signature
        return Route(replace(old, inputs=(*old.inputs, started), outputs=(*old.outputs, update)), tuple(steps))

    signature = extended(Route.whole(part.signature)).signature
    written = {spec.name for spec in updates.values()}
    records = (_with_records(one, added, written) if one.identifier == name else one for one in build.table.records)
    return replace(
        build,
        routes=tuple(map(extended, build.routes)),
        parts={**build.parts, name: Part(signature, proto, part.weights)},
        states=(*build.states, State(started, lambda: memoryview(b"\1"))),
        table=replace(build.table, records=tuple(records)),
    )


class _Start:
    """Writes the nodes that go before a part's own, under names that are not `taken`."""

    def __init__(self, part: Part, taken: set[str]) -> None:
        self._signature, self._taken = part.signature, taken
        self._proto = onnx.ModelProto()
        self._proto.CopyFrom(part.proto)

    def model(
        self, updates: Mapping[TensorSpec, TensorSpec], started: TensorSpec, update: TensorSpec
    ) -> tuple[onnx.ModelProto, list[onnx.NodeProto]]:
        """Return the new model, and the nodes that it has gained."""
        graph, inner = self._proto.graph, {spec.name: self._name(spec.name) for spec in updates}
        rename_tensors(self._proto, inner)
        infos = {info.name: info for info in graph.input}
        dtypes = {spec: infos[inner[spec.name]].type.tensor_type.elem_type for spec in updates}
        for spec, dtype in dtypes.items():
            graph.value_info.append(info := infos[inner[spec.name]])
            # What Triton gives first does not have the sizes that the names stand for.
            shape = [size if isinstance(size, int) else None for size in spec.shape]
            info.CopyFrom(helper.make_tensor_value_info(spec.name, dtype, shape))
        graph.input.append(helper.make_tensor_value_info(started.name, onnx.TensorProto.BOOL, started.shape))
        graph.output.append(helper.make_tensor_value_info(update.name, onnx.TensorProto.BOOL, update.shape))

        given = [spec for spec in self._signature.inputs if spec not in updates]
        kept = [[self._node("Identity", old.name)] for old in updates]
        empty = [self._empty(old, new, dtypes[old], given) for old, new in updates.items()]
        later, first = self._branch(kept, dtypes), self._branch(empty, dtypes)
        added = [
            helper.make_node(
                "If", [started.name], list(inner.values()), self._name("If_start"), then_branch=later, else_branch=first
            ),
            helper.make_node("Constant", [], [update.name], self._name("Constant_start"), value=_tensor([True])),
        ]
        nodes = [*added, *graph.node]
        graph.ClearField("node")
        graph.node.extend(nodes)
        return self._proto, added

    def _empty(self, old: TensorSpec, new: TensorSpec, dtype: int, given: Sequence[TensorSpec]) -> list[onnx.NodeProto]:
        """Return the nodes of a state's first value. An axis that the part changes, or that no input has, is empty."""
        sizes = []
        for before, after in zip(old.shape, new.shape, strict=True):
            source = next((spec for spec in given if before in spec.shape), None)
            if isinstance(before, str) and before == after and source:
                axis = source.shape.index(before)
                sizes.append(self._node("Shape", source.name, start=axis, end=axis + 1))
            else:
                sizes.append(self._node("Constant", value=_tensor([before if isinstance(before, int) else 0])))
        shape = self._node("Concat", *(size.output[0] for size in sizes), axis=0)
        zeros = self._node("ConstantOfShape", *shape.output)
        return [*sizes, shape, zeros, self._node("Cast", *zeros.output, to=dtype)]

    def _branch(self, states: Sequence[list[onnx.NodeProto]], dtypes: Mapping[TensorSpec, int]) -> onnx.GraphProto:
        outputs = [
            helper.make_tensor_value_info(nodes[-1].output[0], dtype, [None] * len(spec.shape))
            for nodes, (spec, dtype) in zip(states, dtypes.items(), strict=True)
        ]
        return helper.make_graph([node for nodes in states for node in nodes], self._name("start"), [], outputs)

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(kind, inputs, [self._name("start")], self._name(f"{kind}_start"), **attributes)

    def _name(self, wanted: str) -> str:
        return claim_unique_name(wanted, self._taken)


def _tensor(values: Sequence[int]) -> onnx.TensorProto:
    return numpy_helper.from_array(np.array(values))


def _with_records(
    record: DebugInfoRecord, added: Sequence[onnx.NodeProto], updates: Collection[str]
) -> DebugInfoRecord:
    """Give the new nodes records, with the source line that first writes one of the states."""
    origin = next(op.origins[-1] for op in record.operations if any(name in updates for name in op.outputs))
    new = [
        OperationRecord(0, node.name, node.op_type, tuple(node.output), (derived_from(origin),), ())
        for outer in added
        for node in nodes_in(outer)
    ]
    operations = (replace(op, op_id=position) for position, op in enumerate((*new, *record.operations)))
    return replace(record, operations=tuple(operations))
