"""Gives plain tensors to an exported program whose weights are tensor subclasses, as torchao's are.

`torch.export.export` keeps such a weight whole, and with it operators whose meaning only the subclass's Python knows.
"""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram

from tracemark.converter.fx.torch_private import TRACING
from tracemark.errors import ConversionError
from tracemark.ir.refusals import error_summary


def with_plain_weights(program: ExportedProgram) -> ExportedProgram:
    """Trace the program again on the tensors inside its subclass weights, named like `layer.weight.scale`, if any."""
    wrapped = {name: one for name, one in {**program.constants, **program.state_dict}.items() if _is_wrapper(one)}
    if not wrapped:
        return program
    try:
        with TRACING, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            plain: ExportedProgram = program.run_decompositions({})
    except Exception as error:
        raise _refusal(wrapped, f"torch cannot trace it ({error_summary(error)})") from error
    if left := {name: one for name, one in {**plain.constants, **plain.state_dict}.items() if _is_wrapper(one)}:
        raise _refusal(left, "torch does not take it apart")
    names = dict(pair for name, one in wrapped.items() for pair in _inner_names(name, name, one))
    for spec in plain.graph_signature.input_specs:
        if spec.target in names and spec.target in plain.state_dict:
            plain.state_dict[names[spec.target]] = plain.state_dict.pop(spec.target)
            spec.target = names[spec.target]
    return plain


def _is_wrapper(tensor: object) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _inner_names(torchs: str, ours: str, tensor: Any) -> Iterator[tuple[str, str]]:
    """Yield the name that torch gives each plain tensor inside a weight, with its path of attributes."""
    if not _is_wrapper(tensor):
        yield torchs, ours
        return
    owner, dot, own = torchs.rpartition(".")
    for index, attribute in enumerate(tensor.__tensor_flatten__()[0]):
        inner = f"{owner}{dot}parametrizations.{own}.original{index}"
        yield from _inner_names(inner, f"{ours}.{attribute}", getattr(tensor, attribute))


def _refusal(wrapped: dict[str, Any], reason: str) -> ConversionError:
    name, tensor = next(iter(wrapped.items()))
    return ConversionError(
        f"the weight {name!r} is a tensor subclass, {type(tensor).__name__}, and {reason}; "
        "pass the module itself to add_pytorch_module, or export it with tracemark.export"
    )
