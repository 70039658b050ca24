"""An entry point's signature, split into what the caller sees and what the session keeps."""

from collections.abc import Mapping
from dataclasses import dataclass

from tracemark.runtime.inputs import Array, InputChecker
from tracemark.signatures.signature import Signature, TensorSpec


@dataclass(frozen=True, slots=True)
class Interface:
    signature: Signature
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[str, ...]
    uses_state: bool
    checker: InputChecker
    plain_outputs: tuple[str, ...] | None
    """The outputs' names, if the call has no effect but to give them."""

    @staticmethod
    def of(signature: Signature, states: Mapping[str, Array], has_engines: bool = False) -> "Interface":
        inputs = tuple(spec for spec in signature.inputs if spec.name not in states)
        outputs = tuple(spec for spec in signature.outputs if spec.updates is None)
        used = tuple(spec.name for spec in signature.inputs if spec.name in states)
        uses_state = bool(used) or any(spec.updates in states for spec in signature.outputs)
        is_plain = not uses_state and len(outputs) == len(signature.outputs)
        plain_outputs = tuple(spec.name for spec in outputs) if is_plain else None
        checker = InputChecker(signature, inputs, has_engines)
        return Interface(signature, inputs, outputs, used, uses_state, checker, plain_outputs)
