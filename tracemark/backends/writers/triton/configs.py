"""Makes the text of `config.pbtxt`, for a model that runs one part and for an ensemble that runs several.

The schema is `ModelConfig`, in Triton's `model_config.proto`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from google.protobuf.text_encoding import CEscape

from tracemark.backends.build import Build
from tracemark.backends.writers.triton.states import KeptState
from tracemark.errors import ConversionError
from tracemark.formats.datatypes import DATATYPES
from tracemark.signatures.signature import Route, Signature, TensorSpec

_IDLE_MICROSECONDS = 60_000_000
"""How long a sequence lasts without a request. Triton's own default is one second."""
_MOST_SEQUENCES = 64
"""How many sequences are open at once. Triton's own default is one, for a model that it does not batch."""


class _Constant(str):
    """A member of an enum, which is written without quotes."""


_Message: TypeAlias = Mapping[str, "int | str | tuple[int, ...] | _Message | Sequence[_Message]"]


def model_config(
    signature: Signature, batch: int, kept: Sequence[KeptState], files: Mapping[str, str], passed_on: Collection[int]
) -> str:
    """Return the configuration of a part, which is batched up to `batch` rows unless that is 0.

    `files` holds the name of each state's file of initial values. `passed_on` holds the positions of the outputs that
    another part reads. There is no `name`, which Triton then takes from the folder.
    """
    # The back end knows the shape to give a 0-d state only if that is an output too.
    unlisted = {one.output for one in kept if one.state.spec.shape}
    # No configuration can describe an output that is always empty, such as a cache that has been cleared.
    unlisted.update(at for at, spec in enumerate(signature.outputs) if 0 in spec.shape)
    unlisted.difference_update(passed_on)
    inputs = [spec for at, spec in enumerate(signature.inputs) if all(one.input != at for one in kept)]
    outputs = [spec for at, spec in enumerate(signature.outputs) if at not in unlisted]
    config = {"backend": "onnxruntime", **_interface(signature.name, inputs, outputs, batch)}
    if batch:
        config["dynamic_batching"] = {}
    if kept:
        config["sequence_batching"] = {
            "max_sequence_idle_microseconds": _IDLE_MICROSECONDS,
            "oldest": {"max_candidate_sequences": _MOST_SEQUENCES},
            "state": [_state(signature, one, files[one.state.spec.name]) for one in kept],
        }
    return _text(config)


def ensemble_config(route: Route, build: Build, models: Mapping[str, str], kept: Collection[str]) -> str:
    """Return the configuration of an entry point that runs parts, whose names in Triton are in `models`.

    Triton refuses a tensor that nothing reads, so none is declared. Nor are the `kept` states.
    """
    read = {name for step in route.steps for name in step.inputs if name not in kept}
    inputs = [spec for spec in route.signature.inputs if spec.name in read]
    outputs = [spec for spec in route.signature.outputs if spec.updates not in kept and 0 not in spec.shape]
    needed = read.union(spec.name for spec in outputs)

    def wiring(specs: Sequence[TensorSpec], names: Sequence[str]) -> list[_Message]:
        return [{"key": spec.name, "value": name} for spec, name in zip(specs, names, strict=True) if name in needed]

    steps: list[_Message] = [
        {
            "model_name": models[step.part],
            "model_version": -1,
            "input_map": wiring(build.parts[step.part].signature.inputs, step.inputs),
            "output_map": wiring(build.parts[step.part].signature.outputs, step.outputs),
        }
        for step in route.steps
    ]
    interface = _interface(route.signature.name, inputs, outputs, batch=0)
    return _text({"platform": "ensemble", **interface, "ensemble_scheduling": {"step": steps}})


def _interface(owner: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], batch: int) -> _Message:
    def tensor(spec: TensorSpec) -> _Message:
        fields: _Message = {
            "name": spec.name,
            "data_type": _dtype(owner, spec),
            "dims": _dims(spec.shape[bool(batch) :]),
        }
        # Triton needs an axis besides the rows, and takes it away again before the graph sees it.
        return {**fields, "reshape": {"shape": ()}} if batch and len(spec.shape) == 1 else fields

    if not inputs or not outputs:
        raise ConversionError(f"Triton cannot run {owner!r}, which has no {'outputs' if inputs else 'inputs'}")
    return {"max_batch_size": batch, "input": list(map(tensor, inputs)), "output": list(map(tensor, outputs))}


def _state(signature: Signature, kept: KeptState, file: str) -> _Message:
    old, new = signature.inputs[kept.input], signature.outputs[kept.output]
    dtype, first = _dtype(signature.name, old), tuple(max(size, 1) for size in _dims(old.shape))
    values: _Message = {"zero_data": _Constant("true")} if kept.from_zeros else {"data_file": file}
    return {
        "input_name": old.name,
        "output_name": new.name,
        "data_type": dtype,
        "dims": _dims(old.shape),
        "initial_state": {"name": old.name, "data_type": dtype, "dims": first, **values},
    }


def _dtype(owner: str, spec: TensorSpec) -> _Constant:
    if spec.dtype not in DATATYPES or 0 in spec.shape:
        lacked = "axis of length 0" if spec.dtype in DATATYPES else spec.dtype
        raise ConversionError(f"Triton cannot pass the tensor {spec} of {owner!r}, since it has no {lacked}")
    return _Constant(f"TYPE_{DATATYPES[spec.dtype]}")


def _dims(shape: Sequence[int | str]) -> tuple[int, ...]:
    """Return a shape as Triton writes it. It has no 0-d tensors, and passes one with a single axis of length 1."""
    return tuple(size if isinstance(size, int) else -1 for size in shape) or (1,)


def _text(message: _Message) -> str:
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: _Message) -> Iterator[str]:
    """Yield the lines of a message in protobuf's text format."""
    for field, value in message.items():
        if isinstance(value, int | _Constant):
            yield f"{field}: {value}"
        elif isinstance(value, str):
            yield f'{field}: "{CEscape(value.encode(), as_utf8=False)}"'
        elif isinstance(value, tuple):
            yield f"{field}: {list(value)}"
        else:
            for inner in [value] if isinstance(value, Mapping) else value:
                yield f"{field} {{"
                yield from (f"  {line}" for line in _lines(inner))
                yield "}"
