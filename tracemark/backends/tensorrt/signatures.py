"""The signature of an ONNX graph that Tracemark did not write, so that it can be given a profile."""

import onnx

from tracemark.backends.tensorrt.spans import names_in
from tracemark.errors import ArtifactError
from tracemark.signatures.signature import Signature, SizeRange, TensorSpec


def onnx_signature(model: onnx.ModelProto, name: str) -> Signature:
    """Its sizes have no bounds and no examples. One without a name is called after its axis, as in "x_dim0"."""
    weights = {tensor.name for tensor in model.graph.initializer}
    given = [info for info in model.graph.input if info.name not in weights]
    if odd := [info.name for info in given if not info.type.tensor_type.HasField("shape")]:
        raise ArtifactError(f"the input {odd[0]!r} of {name} is not a tensor of known rank, which TensorRT needs")
    inputs = tuple(map(_spec, given))
    axes = dict.fromkeys(axis for spec in inputs for axis in spec.shape if isinstance(axis, str))
    # "past + new" is no size of its own where both terms are.
    free = [axis for axis in axes if not (names_in(axis) and names_in(axis) <= axes.keys() - {axis})]
    sizes = tuple(SizeRange(axis, 0, None, None) for axis in free)
    return Signature(name, inputs, tuple(map(_spec, model.graph.output)), sizes, ())


def _spec(info: onnx.ValueInfoProto) -> TensorSpec:
    tensor = info.type.tensor_type
    shape = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or f"{info.name}_dim{axis}"
        for axis, size in enumerate(tensor.shape.dim)
    )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "unknown"
    return TensorSpec(info.name, dtype, shape)
