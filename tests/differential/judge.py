"""Converts one program, makes its calls on an asset and on an ONNX file, and holds each result against eager's."""

import gc
import io
import logging
import re
import signal
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tracemark
from tests.helpers.parity import arrays, onnx_session, run_rows_alone
from tracemark.errors import ExecutionError, InputError, IRError, TracemarkError
from tracemark.runtime import Model

SECONDS_A_PROGRAM = 120
TOLERANCE = 1e-4
"""Any result may be off by this share of its tensor's largest element, or of 0.1 if that is more."""
LEEWAY = 16
"""Beyond that, by this many times the error of eager, or of a run in float64 with rounding errors of eager's size."""
NOISY_RUNS = 6

_FAILED_CHECK = re.compile(r"expected|assertion|^Reshape failed at \S+ \(aten\.index\.Tensor")
"""A check says what it expected. Where the export has fixed the size of `x[mask]`, the reshape to it may fail first."""
_NORMS = [getattr(torch.ops.aten, f"native_{kind}_norm").default for kind in ("batch", "group", "layer")]


@dataclass
class Verdict:
    counts: Counter = field(default_factory=Counter)
    fault: str = ""
    """Its kind, in words that do not change as the program shrinks. Empty if there is none."""
    detail: str = ""


class Fault(Exception):
    """Takes the kind and the detail."""


class _Unused(Exception):
    """An op's indices are checked only if its values are used. Takes a program that does use them, to judge instead."""


def prepare_process():
    torch.set_num_threads(1)
    gc.freeze()  # Collections would otherwise walk all that torch has imported.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")


def judge(source):
    """Call it in a process of its own, which it ends if the program hangs."""
    verdict = Verdict()
    signal.alarm(SECONDS_A_PROGRAM)
    try:
        # torch prints its partial graph when an export fails.
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()), torch.no_grad():
            _judge(source, Path(folder), verdict.counts)
    except _Unused as unused:
        return judge(*unused.args)
    except Fault as fault:
        verdict.fault, verdict.detail = fault.args
    except Exception as error:
        verdict.fault = f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}"
        verdict.detail = "".join(traceback.format_exception(error, limit=-4))
    signal.alarm(0)
    return verdict


class _Script:
    """A program's source, run. It gives the same weights and inputs each time, in new tensors."""

    def __init__(self, source, path):
        self.source, self.names = source, {"__name__": "generated"}
        exec(compile(source, path, "exec"), self.names)

    def module(self):
        torch.default_generator.manual_seed(0)
        return self.names["Net"]().eval()

    def calls(self, is_plain):
        torch.default_generator.manual_seed(1)
        calls = list(self.names["calls"]())
        return [[x.clone(memory_format=torch.contiguous_format) for x in call] for call in calls] if is_plain else calls


def _judge(source, folder, counts):
    (path := folder / "net.py").write_text(source)
    script = _Script(source, path)
    try:
        module, example, shapes = script.module(), script.names["example"](), script.names["dynamic_shapes"]
        converter = tracemark.Converter().add_pytorch_module(module, example, dynamic_shapes=shapes)
        # The check would turn the compiler's faults into refusals.
        program = converter.convert(check=False)
        program.save_asset(folder / "net.tmk")
        program.save_onnx(folder / "net.onnx")
    except TracemarkError as error:
        if isinstance(error, IRError) or any(one.is_bug for one in getattr(error, "refusals", ())):
            raise Fault("conversion fails on a bug", str(error)) from error
        return
    counts["converted"] += 1
    with Model.open(folder / "net.tmk", threads=1) as model:
        file = _OnnxFile(folder / "net.onnx", model)
        counts["with independent rows"] += run_rows_alone(model)
        accepted = _make_calls(script, "the asset", lambda call: _run_asset(model, call), counts)
    _make_calls(script, "the ONNX file", file.run, counts, accepted)


def _run_asset(model, call):
    """The outputs, and then the inputs as the call left them."""
    given = [x.numpy() for x in call]
    return [*model.run(*given).values(), *given]


class _OnnxFile:
    """Runs in plain ONNX Runtime, and feeds each state's update back as an app would."""

    def __init__(self, path, model):
        self._session, self._state = onnx_session(path), model.state
        self._inputs, self._outputs = ([one.name for one in side] for side in (model.inputs, model.outputs))

    def run(self, call):
        given = self._state | {name: x.numpy() for name, x in zip(self._inputs, call, strict=True)}
        feed = {one.name: given[one.name] for one in self._session.get_inputs()}
        try:
            values = self._session.run(None, feed)
        except Exception as error:
            raise ExecutionError(str(error)) from error
        results = {one.name: value for one, value in zip(self._session.get_outputs(), values, strict=True)}
        after = {name: results.get(f"{name}_updated", value) for name, value in given.items()}
        self._state = {name: after[name] for name in self._state}
        return [*(results[name] for name in self._outputs), *(after[name] for name in self._inputs)]


def _make_calls(script, where, run, counts, accepted_by_asset=None):
    """Gives the numbers of the calls that were accepted. Eager skips the others, as a refusal changes no state."""
    # An ONNX file is given values: it knows nothing of layouts, or of memory that inputs share.
    is_file = accepted_by_asset is not None
    twin, accepted = script.module(), []
    for number, (ours, theirs) in enumerate(zip(script.calls(is_file), script.calls(is_file), strict=True)):
        place = f"call {number + 1} of {where}"
        try:
            got = run(ours)
        except (InputError, ExecutionError) as error:
            counts["refused"] += 1
            # Any failure of the engine but a check's must be one that eager has too.
            is_check = isinstance(error, InputError) or _FAILED_CHECK.search(str(error))
            is_suspect = number in accepted_by_asset if is_file else not is_check
            if is_suspect and _eager_accepts(script, [*accepted, number], is_file):
                raise Fault("the engine fails", f"{place}: {error}") from error
            continue
        accepted.append(number)
        try:
            want = arrays((twin(*theirs), theirs))
        except Exception as error:
            if "view size is not compatible" in str(error) and not all(x.is_contiguous() for x in theirs):
                break  # An artifact takes any layout where that changes no value. The twin's state is spoiled.
            if (using := _returning_the_failed(script.source, error)) != script.source:
                raise _Unused(using) from error
            raise Fault("a call that eager rejects is accepted", f"{place}: {error}") from error
        _compare(got, want, place, lambda: _exact_and_noisy(script, accepted, is_file))
        counts["compared"] += 1
    return accepted


def _returning_the_failed(source, error):
    """The program, changed so that it also returns the tensor whose statement failed in eager."""
    number = next(one.lineno for one in traceback.extract_tb(error.__traceback__) if one.filename.endswith("net.py"))
    tensor = re.match(r" *(v\d+)", source.splitlines()[number - 1])
    if not tensor or re.search(rf"return .*\b{tensor[1]}\b", source):
        return source
    return source.replace("        return ", f"        return {tensor[1]}, ")


def _eager_accepts(script, numbers, is_plain):
    twin, calls = script.module(), script.calls(is_plain)
    try:
        for number in numbers:
            twin(*calls[number])
    except Exception:
        return False
    return True


def _compare(got, want, place, references):
    types = [[f"{one.dtype}{list(one.shape)}" for one in side] for side in (got, want)]
    if [one.dtype for one in got] != [one.dtype for one in want]:
        raise Fault("a dtype is wrong", f"{place} gives {types[0]}, and eager {types[1]}")
    runs = None
    for index, (ours, eager) in enumerate(zip(got, want, strict=True)):
        allowed = TOLERANCE * np.abs(eager[np.isfinite(eager)]).max(initial=0.1) if eager.dtype.kind == "f" else 0
        if _distance(ours, eager) <= allowed:
            continue
        runs = runs or references()
        exact, *noisy = (run[index] for run in runs)
        allowed += LEEWAY * max(_distance(other, exact) for other in (eager, *noisy))
        if (error := _distance(ours, exact)) > allowed:
            kind = "a value is wrong" if types[0] == types[1] else "a shape is wrong"
            heading = f"{place}: result {index} is off by {error:.3g}, where {allowed:.3g} is allowed"
            raise Fault(kind, f"{heading}\n{ours.ravel()[:8]} {types[0][index]}\n{eager.ravel()[:8]} {types[1][index]}")


def _distance(a, b):
    """The largest difference. It is infinite if the shapes differ, or where a NaN or an infinity does."""
    if a.shape != b.shape:
        return np.inf
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    gaps = np.abs(a[differ].astype(np.float64) - b[differ])
    return np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)


def _exact_and_noisy(script, numbers, is_plain):
    """The last of these calls' results in float64, and then again with noise, which shows what rounding can change."""
    epsilon = torch.finfo(torch.float16 if "float16" in script.source else torch.float32).eps
    wide = _Script(re.sub(r"\.to\(torch\.float(16|32)\)", ".to(torch.float64)", script.source), "wide.py")
    runs = []
    for seed in range(1 + NOISY_RUNS):
        twin, calls, noise = wide.module().double(), script.calls(is_plain), _Noise(epsilon, seed)
        for name, member in vars(twin).items():
            if isinstance(member, torch.Tensor):
                setattr(twin, name, member.double())
        torch.set_default_dtype(torch.float64)
        try:
            for number in numbers:
                call = _widened(calls[number])
                # Eager's two attention kernels disagree on NaN scores, so neither is the only right one.
                with noise if seed else nullcontext(), sdpa_kernel(SDPBackend.MATH):
                    results = twin(*(x.mul_(1) if x.is_floating_point() else x for x in call)), call
        finally:
            torch.set_default_dtype(torch.float32)
        runs.append(arrays(results))
    return runs


def _widened(call):
    """In float64, with the same layouts and the same sharing of memory."""
    bases = [x if x._base is None else x._base for x in call]
    wide = {base: base.double() if base.is_floating_point() else base for base in bases}
    return [wide[base].as_strided(x.shape, x.stride(), x.storage_offset()) for x, base in zip(call, bases, strict=True)]


class _Noise(TorchDispatchMode):
    """Disturbs each op's results, except for short numbers such as 2.25, which simple arithmetic gives exactly."""

    def __init__(self, epsilon, seed):
        super().__init__()
        self._epsilon, self._generator = epsilon, torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in _NORMS:
            # A norm rounds its mean as well, which shifts all of its results the same way.
            with self:
                return decomposition_table[op](*args, **kwargs or {})
        if op is torch.ops.aten._safe_softmax.default and self._generator.initial_seed() % 2:
            op = torch.ops.aten.softmax.int  # Attention as torch documents it, which gives NaN for scores of all -inf.
        results = op(*args, **kwargs or {})
        is_statistic = re.search("mean|var|std|norm|softmax|pool|attention", op.name())
        for result in () if op.is_view else tree_leaves(results):
            if isinstance(result, torch.Tensor) and result.is_floating_point() and 0 not in result.stride():
                noise = torch.randn(result.shape, generator=self._generator) * self._epsilon
                result.mul_(1 + noise * (bool(is_statistic) | (result != result.half())))
        return results
