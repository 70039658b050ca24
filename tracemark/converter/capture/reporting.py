"""Tells the user why a trace failed, and what one that succeeded had to leave out, each with the model's line."""

import inspect
import linecache
import re
import traceback
from collections.abc import Sequence
from itertools import starmap

import sympy
import torch
from torch.export import ExportedProgram

from tracemark.converter.capture.control_flow.regions import Mismatch
from tracemark.converter.capture.examples import Examples
from tracemark.converter.capture.source_files import Line, is_machinery, is_users_file, portable_name
from tracemark.converter.capture.tracing.example_values import NoExampleValue
from tracemark.converter.capture.tracing.graphs import OutOfReach
from tracemark.converter.capture.tracing.numbers import settled
from tracemark.converter.capture.tracing.tracer import Guard, Tracer
from tracemark.converter.fx.torch_private import UNKNOWN_RESULT_ERRORS, guards_of, is_on_inputs
from tracemark.converter.shapes.conditions import GUARD_PLACES_KEY
from tracemark.converter.shapes.narrowing import FIXED_KEY, ONE_SIDED_KEY
from tracemark.errors import ConversionError

_BY_MESSAGE = {
    r"unhashable type: .*Sym": (
        "it uses a dynamic size, or a number read from a tensor, as the key of a dict, a set or a cache. Compute the "
        "value in each call instead, as in `mask = make_mask(n)`, or leave that axis out of dynamic_shapes"
    ),
    r"data pointer|data_ptr|not supported for tensor subclasses": (
        "it hands a tensor's memory to code outside torch, which tracing cannot follow. Write that step with torch, as "
        "in `torch.log1p(x)` for `np.log1p(x.numpy())`, or move it out of forward"
    ),
    r"no fake impl|no fake/meta|Meta tensors, but there was no": (
        "its operator does not say what shapes it gives. Register a function that does, as in "
        "`op.register_fake(lambda x: torch.empty_like(x))`"
    ),
    r"\bSym(Int|Float|Bool)\b|symbolic sizes": (
        "it gives a dynamic size, or a number read from a tensor, to code that takes only constants ({error}). Compute "
        "the same with tensors, as in `torch.arange(n)` for `list(range(n))`, or leave that axis out of dynamic_shapes"
    ),
}
_OTHERWISE = (
    "it raises {error}. Check that `module(*args)` runs on the example. If it does, this line needs real data, so "
    "compute it outside the model and pass the result in, as in `forward(self, x, result)`"
)
_FIXING_ADVICE = (
    "To keep it dynamic, compute with the size itself, as in `x.reshape(x.shape[0], -1)` for `x.reshape(2, -1)`"
)
_LOOP_ADVICE = (
    "To keep the loop, let every step append one tensor to a list that the same function has made, or write into a "
    "tensor from before the loop, as in `out[step] = y`. Filter afterwards, as in `out[keep]`"
)
_BRANCH_ADVICE = (
    "To keep every case, compute a tensor on each path and choose between them, as in `y = torch.where(test, a, b)`"
)
_OR_FIX = "To accept only this size, leave the axis out of dynamic_shapes or mark it with Dim.AUTO"


def tracing_error(module: torch.nn.Module, error: Exception) -> ConversionError:
    """Build the error for an exception that ended a trace."""
    running = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))
    lines = [one for one in running if not is_machinery(portable_name(one[0]))][::-1]
    if not lines and (code := getattr(inspect.unwrap(module.forward), "__code__", None)):
        lines = [(code.co_filename, code.co_firstlineno)]
    return ConversionError(f"{type(module).__name__} cannot be traced, because {_reason(error)}:{_quoted(lines)}")


def note_limits(program: ExportedProgram, tracer: Tracer, examples: Examples) -> None:
    """Record in the program the lines behind its limits, or raise if an axis that has to be dynamic became fixed."""
    fixed = []
    for axis, size in zip(examples.axes, examples.traced_sizes(program), strict=True):
        if isinstance(value := settled(size), int):
            symbols = size.node._expr.free_symbols if isinstance(size, torch.SymInt) else set()
            guard = next((one for one in tracer.guards if symbols <= one.fixed), Guard(None, [], "", set()))
            why = f", because {guard.reason}" if guard.reason else ""
            if not axis.is_optional:
                fault = f"{axis.label} is marked as dynamic, but the model fixes it at {value}{why}"
                is_loop = guard.reason or re.search(r"\b(for|while)\b", _quoted(guard.lines[:1]))
                advice = _LOOP_ADVICE if is_loop else _FIXING_ADVICE
                raise ConversionError(f"{fault}. {advice}. {_OR_FIX}:{_quoted(guard.lines)}")
            fixed.append(f"{axis.label} is fixed at {value}, because {_place(guard.lines)} relies on it")
    found = {one.expression: one for one in reversed(tracer.guards)}
    listed = [found.get(one.expr) for one in tracer.assumptions.guards if is_on_inputs(tracer.assumptions, one.expr)]
    guards = dict(zip(guards_of(program), listed, strict=False))
    guards_of(program)[:] = [code for code in guards_of(program) if not _is_about_strides(guards[code], tracer)]
    program.graph_module.meta["custom"] |= {
        GUARD_PLACES_KEY: {code: _place(one.lines) for code, one in guards.items() if one and one.lines},
        FIXED_KEY: fixed,
        ONE_SIDED_KEY: list(dict.fromkeys(starmap(_one_sided, tracer.left_out.items()))),
    }


def _is_about_strides(guard: Guard | None, tracer: Tracer) -> bool:
    """Return whether torch only took a computed axis not to be 1, as it does every input's. Lowerings do not."""
    if guard is None or not guard.is_torchs_own or not isinstance(guard.expression, sympy.Ne):
        return False
    return guard.expression.rhs == 1 and guard.expression.lhs in tracer.builder.region.axes


def _one_sided(lines: Sequence[Line], reason: str) -> str:
    why = reason or "Python needs the value itself there"
    return (
        f"{_place(lines)} depends on the data, and is converted only as it ran on the example, because {why}. A call "
        f"that would run it otherwise is refused. {_BRANCH_ADVICE}:{_quoted(lines)}"
    )


def _reason(error: Exception) -> str:
    text = " ".join(str(error).strip().partition("\n")[0].split())
    if isinstance(error, NoExampleValue):
        advice = "Keep the value in a tensor, as in `torch.where(x > limit, a, b)` or `x * scale` without `.item()`"
        return f"it needs a Python value that depends on the data, and {text}. {advice}"
    if isinstance(error, OutOfReach):
        return f"{text}. Return that value from where it is computed, as in `y = f(x)`, and do not store it on the side"
    if isinstance(error, Mismatch):
        return f"a result is {text}. Give it one dtype and one number of axes on every path, as in `y.to(x.dtype)`"
    if isinstance(error, UNKNOWN_RESULT_ERRORS):
        return (
            f"the shape of what {error.func} gives cannot be worked out without data. Rewrite it with other operators"
        )
    if isinstance(error, NotImplementedError) and text.startswith("it "):
        return text
    template = next((one for pattern, one in _BY_MESSAGE.items() if re.search(pattern, text)), _OTHERWISE)
    return template.replace("{error}", f"{type(error).__name__}: {text.rstrip('.')}" if text else type(error).__name__)


def _shown(lines: Sequence[Line]) -> list[Line]:
    """Choose the innermost line outside torch, and the user's own line that led there."""
    outside = [one for one in lines if not portable_name(one[0]).startswith("torch/")]
    return list(dict.fromkeys([*(outside or lines)[:1], *[one for one in outside if is_users_file(one[0])][:1]]))


def _place(lines: Sequence[Line]) -> str:
    return next((f"{portable_name(path)}:{line}" for path, line in _shown(lines)), "the export")


def _quoted(lines: Sequence[Line]) -> str:
    return "".join(
        f"\n  {portable_name(path)}:{line}\n    {linecache.getline(path, line).strip()}" for path, line in _shown(lines)
    )
