"""`Converter`, the entry to the compiler."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from torch.export import ExportedProgram

from tracemark.backends.compile import compile_for
from tracemark.backends.targets.onnx import named_target
from tracemark.converter.capture.export import export
from tracemark.converter.capture.saved_programs import describe_wrong_object
from tracemark.converter.checking.blame import Blame
from tracemark.converter.checking.check import Check
from tracemark.converter.checking.trials import EagerEntry, MakeTrials, Source, make_trials
from tracemark.converter.checking.verdicts import CheckResult
from tracemark.converter.fx.torch_private import tree_leaves
from tracemark.converter.gc_tuning import collecting_young_only
from tracemark.converter.importer.entry_point import Request, import_program
from tracemark.converter.importer.lowering import Lowering
from tracemark.converter.importer.states import StatePairs, checked_pairs, declare_states, pair_states
from tracemark.converter.lowerings import LOWERINGS
from tracemark.converter.lowerings.extensions import user_lowerings
from tracemark.converter.optimization import Precision, optimize
from tracemark.converter.program import Program
from tracemark.converter.weight_checksums import WeightChecksums
from tracemark.converter.weights import Weights, bind_weights, checked_weights
from tracemark.debuginfo.locations import Refusal
from tracemark.debuginfo.source_files import merged_sources
from tracemark.errors import ConversionError, TracemarkError, UsageError
from tracemark.ir import Module
from tracemark.ir.constants import holds_data
from tracemark.ir.refusals import refusal_error
from tracemark.ir.text import print_module
from tracemark.ir.verifier import verify
from tracemark.passes.manager import PassManager
from tracemark.passes.precision.plan import Plan
from tracemark.support.files import PathLike, replacing
from tracemark.support.input_files import keeping_inputs

# MERGED Writes the IR after each pass into a folder.


def ir_dumper(folder: PathLike) -> Callable[[str, Module], None]:
    numbers = count()

    def dump(pass_name: str, module: Module) -> None:
        with replacing(Path(folder) / f"{next(numbers):02}-{pass_name}.ir") as file:
            file.write(print_module(module).encode(errors="backslashreplace"))

    return dump


# MERGED The entry to the compiler.


class Converter:
    """Collects entry points and compiles them into one `Program`."""

    def __init__(self) -> None:
        self._requests: dict[str, Request] = {}
        self._weights: dict[str, Weights] = {}
        self._state_pairs: dict[str, StatePairs] = {}
        self._lowerings: dict[object, Lowering] = {}
        self._sources: dict[str, Source] = {}
        self._own_trials: MakeTrials | None = None

    def add_exported_program(
        self,
        program: ExportedProgram,
        *,
        entrypoint_name: str = "main",
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        state_names: Sequence[str] | Mapping[str, str] | None = None,
        state_pairs: StatePairs | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Add an entry point. The program and its weights are read when needed, and never changed.

        `state_names` names the buffers that the program writes to, in order or by their names in the module.
        `state_pairs` makes a state of each input that it names, whose next value is the output it gives for it.
        `weights` are as for `convert`, for this entry point alone.
        """
        if not isinstance(program, ExportedProgram):
            advice = describe_wrong_object(program)
            raise UsageError(f"expected a torch.export.ExportedProgram, not {type(program).__name__}{advice}")
        if not isinstance(entrypoint_name, str) or not re.fullmatch(r"\w[\w.-]*", entrypoint_name):
            raise UsageError(
                f"an entry point's name is made of letters, digits, '_', '-' and '.', unlike {entrypoint_name!r}"
            )
        if entrypoint_name in self._requests:
            raise UsageError(f"there is already an entry point named {entrypoint_name!r}; pass another entrypoint_name")
        for names in (input_names, output_names, None if isinstance(state_names, Mapping) else state_names):
            if isinstance(names, str) or not isinstance(names, Sequence | None):
                raise UsageError(f"input_names, output_names and state_names take a list of names, not {names!r}")
        pairs = checked_pairs(state_pairs)
        if (given := checked_weights(weights)) is not None:
            self._weights[entrypoint_name] = given
        self._state_pairs[entrypoint_name] = pairs
        self._requests[entrypoint_name] = Request(program, entrypoint_name, input_names, output_names, state_names)
        return self

    def add_pytorch_module(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        entrypoint_name: str = "main",
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        state_names: Sequence[str] | Mapping[str, str] | None = None,
        state_pairs: StatePairs | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Export a module with `tracemark.export` and add it as an entry point."""
        if not isinstance(args, tuple):
            raise UsageError(f"args must be a tuple of example inputs, not {type(args).__name__}")
        try:
            program = export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        except TracemarkError:
            raise
        except Exception as error:
            raise ConversionError(f"torch.export cannot trace {type(module).__name__}: {error}") from error
        self.add_exported_program(
            program,
            entrypoint_name=entrypoint_name,
            input_names=input_names,
            output_names=output_names,
            state_names=state_names,
            state_pairs=state_pairs,
            weights=weights,
        )
        if all(holds_data(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)):
            self._sources[entrypoint_name] = Source.of(module)
        return self

    def register_lowering(self, op: object, function: Callable[..., Any], *, builder: bool = False) -> Self:
        """Say how this converter is to lower a custom operator, or a built-in one in place of its own way.

        The function takes the operator's arguments and is written with torch, or with `builder`, takes a builder
        first and is written with that. Its ops get the location of the call they replace.
        """
        self._lowerings |= user_lowerings(op, function, builder)
        return self

    def check(
        self, *, target: str = "standard", opset: int | None = None, weights: Weights | None = None
    ) -> tuple[Refusal, ...]:
        """The ops that cannot be converted for an ONNX target or for "asset". Nothing is written."""
        try:
            module = self.convert(weights=weights, check=False)._module
            compile_for(module, named_target(target, opset, module))
        except ConversionError as error:
            if not error.refusals:
                raise
            return error.refusals
        return ()

    @collecting_young_only()
    def convert(
        self,
        *,
        precision: Precision | None = None,
        weights: Weights | None = None,
        check: bool = True,
        dump_ir: PathLike | None = None,
    ) -> Program:
        """Import and optimise every entry point. `dump_ir` is a folder that gets the IR after each pass.

        `weights` is a checkpoint's path or a mapping of tensors. It replaces the parameters and persistent buffers of
        the entry points that have no weights of their own, and is read when the program is saved.
        With `check`, each save first runs what it has written beside the module, and fails if the two differ.
        """
        if not self._requests:
            raise UsageError("there is nothing to convert; call add_exported_program or add_pytorch_module first")
        manager, start = PassManager(None if dump_ir is None else ir_dumper(dump_ir)), time.perf_counter()
        programs = {name: request.program for name, request in self._requests.items()}
        with keeping_inputs() as files:
            bound, table = bind_weights(programs, self._weights, checked_weights(weights)), LOWERINGS | self._lowerings
        imported = [import_program(request, table, bound[name]) for name, request in self._requests.items()]
        if refusals := [refusal for one in imported for refusal in one.refusals]:
            raise refusal_error(refusals)
        sources = merged_sources(one.sources for one in imported)
        module = Module({one.entry.name: one.entry for one in imported}, declare_states(imported), sources)
        module.states |= pair_states([one.entry for one in imported], self._state_pairs, module.states)
        if empty := [name for name, entry in module.entry_points.items() if not entry.outputs]:
            raise ConversionError(f"the entry point {empty[0]!r} returns no tensor and writes to none")
        verify(module)
        manager.record("import", module, start)
        samples = optimize(module, programs, precision, manager)
        unwritten = (lifted.constant for one in imported for lifted in one.lifted if not lifted.state)
        checksums = WeightChecksums(module, files, unwritten)
        if reason := _reason_not_to_check(check, bool(self._sources), any(bound.values()), precision):
            return Program(module, manager, checksums, CheckResult(None, reason))
        sourced = (one for one in imported if one.entry.name in self._sources)
        entries = {one.entry.name: EagerEntry(self._sources[one.entry.name], one, module.states) for one in sourced}
        blame = Blame(module, self, entries, Program(module, PassManager(), checksums).save_asset)
        trials = partial(make_trials, entries, samples, self._own_trials)
        return Program(module, manager, checksums, Check(module, trials, blame))


def _reason_not_to_check(check: bool, has_module: bool, has_other_weights: bool, precision: Precision | None) -> str:
    if not check:
        return "the check was turned off"
    if not has_module:
        return "an exported program comes without its module; `tracemark compare` can check it"
    if has_other_weights:
        return "that would load all of the given weights at once; `tracemark compare --weights` can check it"
    if isinstance(precision, Plan) and any(one.choice.calibration for one in precision._contents.decisions.values()):
        return "the plan was calibrated on samples, which are not at hand; `tracemark compare` can check it"
    return ""
