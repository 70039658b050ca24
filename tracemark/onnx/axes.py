"""Reads `dynamic_axes`, and writes its names onto the inputs and outputs of a file.

A *label* is the name that the user gave an axis. The converter's own sizes are expressions such as `2 * height`, so the
labels are put in their place only as the file is written.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx
import torch

from tracemark.backends.build import all_nodes
from tracemark.converter.capture.dynamic_shapes import OptionalName
from tracemark.errors import UsageError, warn
from tracemark.signatures.signature import Signature

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int] | None]
AxisLabels: TypeAlias = Mapping[str, Mapping[int, str]]
"""The label of each axis, under the name of its input or output."""


def read_labels(dynamic_axes: DynamicAxes | None) -> AxisLabels:
    """Bring `dynamic_axes` into one form. Axes that come as a list get the labels that PyTorch gives them."""
    form = "dynamic_axes takes a dict such as {'input': {0: 'batch'}} or {'input': [0]}"
    if not isinstance(dynamic_axes, Mapping | None):
        raise UsageError(f"{form}, not {dynamic_axes!r}")
    labels = {}
    for name, axes in (dynamic_axes or {}).items():
        if isinstance(axes, list | tuple):
            axes = {axis: f"{name}_dynamic_axes_{number}" for number, axis in enumerate(axes, 1)}
        pairs = axes.items() if isinstance(axes, Mapping) else ()
        if not isinstance(axes, Mapping | None) or not all(type(k) is int and isinstance(v, str) for k, v in pairs):
            raise UsageError(f"{form}, but has {axes!r} for {name!r}")
        labels[name] = dict(pairs)
    return labels


def input_specs(inputs: Mapping[str, Any], labels: AxisLabels, may_be_fixed: bool) -> dict[str, dict[int, str]]:
    """Return the labels of the examples' axes, as `dynamic_shapes` takes them.

    Scripts often give one label to axes that differ, which ONNX takes to be equal. Each other size gets a suffix.
    """
    sizes_by_label: dict[str, list[int]] = {}
    specs: dict[str, dict[int, str]] = {}
    for name, example in inputs.items():
        for axis, label in labels.get(name, {}).items():
            if not isinstance(example, torch.Tensor) or not -example.ndim <= axis < example.ndim:
                shape = tuple(getattr(example, "shape", ()))
                raise UsageError(f"dynamic_axes names the axis {axis} of {name!r}, whose shape is {shape}")
            if (size := example.shape[axis]) not in (sizes := sizes_by_label.setdefault(label, [])):
                sizes.append(size)
            if number := sizes.index(size):
                label = f"{label}_{number}"
            specs.setdefault(name, {})[axis] = OptionalName(label) if may_be_fixed else label
    return specs


def check_labels(signature: Signature, labels: AxisLabels, was_exported: bool) -> None:
    """Warn of labels that free nothing: those of no input or output, and those of an exported program's fixed axes."""
    known = [one.name for one in (*signature.inputs, *signature.outputs)]
    if unknown := [name for name in labels if name not in known]:
        warn(f"dynamic_axes names {', '.join(map(repr, unknown))}, but the inputs and outputs are {', '.join(known)}")
    for spec in signature.inputs if was_exported else ():
        for axis, size in enumerate(spec.shape):
            if isinstance(size, int) and labels.get(spec.name, {}).keys() & {axis, axis - len(spec.shape)}:
                warn(f"dynamic_axes names axis {axis} of {spec.name!r}, but the export has fixed it at {size}")


def write_labels(model: onnx.ModelProto, labels: AxisLabels) -> None:
    """Put the labels on the dynamic axes of the inputs, and on the axes of the outputs."""
    graph, sizes = model.graph, {}
    for value in graph.input:
        for dim, label in _labelled_dims(value, labels):
            if dim.dim_param:
                sizes[label], dim.dim_param = dim.dim_param, label
    read = {name for node in all_nodes(model) for name in node.input}
    for value in graph.output:
        for dim, label in _labelled_dims(value, labels):
            # A label may claim an equality that does not hold, which a runtime could rely on for the nodes that follow.
            if value.name not in read or sizes.setdefault(label, dim.dim_param) == dim.dim_param:
                dim.dim_param = label


def _labelled_dims(value: onnx.ValueInfoProto, labels: AxisLabels) -> list[tuple[Any, str]]:
    dims = value.type.tensor_type.shape.dim
    return [(dims[axis], label) for axis, label in labels.get(value.name, {}).items() if -len(dims) <= axis < len(dims)]
