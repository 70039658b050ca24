"""`Converter`, which takes models through every stage from their export to a `Program`."""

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
from tracemark.converter.capture.subclass_weights import with_plain_weights
from tracemark.converter.capture.torchscript import as_plain_module
from tracemark.converter.checking.blame import Blame
from tracemark.converter.checking.check import Check
from tracemark.converter.checking.trials import EagerEntry, MakeTrials, SourceModule, make_trials
from tracemark.converter.checking.verdicts import CheckResult
from tracemark.converter.fx.torch_private import tree_leaves
from tracemark.converter.heads import HeadSource, add_heads, covered_by, with_head_trials, with_samples_for_bases
from tracemark.converter.importer.entry_point import Request, import_program
from tracemark.converter.importer.lowering import Lowering
from tracemark.converter.importer.states import StatePairs, checked_pairs, declare_states, pair_states
from tracemark.converter.lowerings import LOWERINGS
from tracemark.converter.lowerings.extensions import user_lowerings
from tracemark.converter.optimization import EncodeTexts, Precision, optimize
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
from tracemark.passes.heads import with_heads_as_parts, with_heads_inlined
from tracemark.passes.manager import PassManager
from tracemark.passes.precision.plan import Plan
from tracemark.passes.rows.proof import PROVE_ROWS
from tracemark.support.files import PathLike, replacing
from tracemark.support.gc_tuning import collecting_young_only
from tracemark.support.input_files import keeping_inputs


class Converter:
    """Compiles one or more PyTorch modules into a `Program`, which can be saved for any target.

    Each module or exported program that you add becomes an *entry point*, a function that the saved model offers by
    name. The methods that add something return the converter, so calls can be chained.

    ```python
    converter = tracemark.Converter().add_pytorch_module(module.eval(), (tokens,))
    program = converter.convert(precision="int8")
    program.save_onnx("model.onnx")
    ```
    """

    def __init__(self) -> None:
        self._requests: dict[str, Request] = {}
        self._weights: dict[str, Weights] = {}
        self._state_pairs: dict[str, StatePairs] = {}
        self._lowerings: dict[object, Lowering] = {}
        self._sources: dict[str, SourceModule] = {}
        self._heads: dict[str, HeadSource] = {}
        self._extras: set[str] = set()
        """The entry points that come with a model unasked. One is left out if the precision is only for the others."""
        self._own_trials: MakeTrials | None = None
        self._encode_texts: EncodeTexts | None = None
        self._own_files: Callable[[], Mapping[str, PathLike]] = dict
        """Finds the files that come with the model, such as its tokenizer, by role."""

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
        """Add a `torch.export.ExportedProgram` as the entry point named `entrypoint_name`.

        The program and its weights are read when needed, and never changed. It comes without its module, so saves
        cannot check this entry point against eager PyTorch.

        `input_names` and `output_names` name the flattened inputs and outputs, in order. By default they are named
        after the arguments of `forward` and the keys of its result.

        A buffer that the model writes to becomes *state*, which the runtime keeps between calls. `state_names` renames
        those buffers, as a list in order or a mapping from their names in the module. `state_pairs` makes state of
        inputs too, such as a key-value cache. It maps an input's name to the output that is its next value, or to
        `None` if this entry point only reads it. Entry points that give a state the same name share it.

        `weights` is as for `convert`, but for this entry point alone.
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
        program = with_plain_weights(program)
        self._requests[entrypoint_name] = Request(program, entrypoint_name, input_names, output_names, state_names)
        return self

    def add_pytorch_module(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...] | list[Any] | torch.Tensor,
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
        """Export `module` with `tracemark.export`, and add it as an entry point.

        `args` and `kwargs` are example arguments of `forward`, on which each save is also checked against the module.
        `dynamic_shapes` says which sizes may vary: `({0: "batch"},)` frees the first axis of the first input. It takes
        all that `torch.export.export` does, and may leave out the arguments that are fixed. The other arguments are
        those of `add_exported_program`. A module that cannot be traced raises `ConversionError`.
        """
        module = as_plain_module(module)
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
            self._sources[entrypoint_name] = SourceModule.of(module)
        return self

    def register_lowering(self, op: object, function: Callable[..., Any], *, builder: bool = False) -> Self:
        """Teach this converter how to convert an operator, or replace the way in which it converts a built-in one.

        `op` is a `torch.library.custom_op`, or anything under `torch.ops`. `function` takes the operator's arguments
        and computes its results with other torch operators. With `builder=True` it takes a graph builder first, and
        calls that instead, as in `b.mul(x, b.sigmoid(x))`. Its ops get the source location of the call they replace.
        """
        self._lowerings |= user_lowerings(op, function, builder)
        return self

    def check(
        self, *, target: str = "standard", opset: int | None = None, weights: Weights | None = None
    ) -> tuple[Refusal, ...]:
        """List the ops that cannot be converted, each with its source line and the reason. Nothing is written.

        `target` and `opset` are as for `Program.save_onnx`, and `target` may also be `"asset"`. `weights` is as for
        `convert`. An empty result means that every op converts; the model is not compared with eager PyTorch.
        """
        try:
            module = self.convert(weights=weights, check=False)._module
            compile_for(with_heads_as_parts(module), named_target(target, opset, module))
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
        """Convert and optimise every entry point, and return a `Program` to save.

        `precision` is a name such as `"fp16"`, `"int8"` or `"int4"`, or a `Policy` or `Plan` from
        `tracemark.precision`. Without it, the model keeps its own dtypes.

        `weights` is a checkpoint's path or a mapping from names to tensors. It replaces the parameters and persistent
        buffers of the entry points that have no weights of their own, and is read when the program is saved.

        With `check`, each save runs what it has written beside the module, and fails if the two differ. `dump_ir` is a
        folder that gets the compiler's intermediate representation as text after each pass.

        If some ops cannot be converted, one `ConversionError` lists them all with their source lines.
        """
        if not self._requests:
            raise UsageError("there is nothing to convert; call add_exported_program or add_pytorch_module first")
        manager, start = PassManager(None if dump_ir is None else ir_dumper(dump_ir)), time.perf_counter()
        requests = {name: self._requests[name] for name in covered_by(precision, self._requests, self._extras)}
        programs = {name: request.program for name, request in requests.items()}
        heads = {name: head for name, head in self._heads.items() if name not in requests}
        with keeping_inputs() as files:
            bound, table = bind_weights(programs, self._weights, checked_weights(weights)), LOWERINGS | self._lowerings
        imported = [import_program(request, table, bound[name]) for name, request in requests.items()]
        if refusals := [refusal for one in imported for refusal in one.refusals]:
            raise refusal_error(refusals)
        sources = merged_sources(one.sources for one in imported)
        module = Module({one.entry.name: one.entry for one in imported}, declare_states(imported), sources)
        module.states |= pair_states([one.entry for one in imported], self._state_pairs, module.states)
        if empty := [name for name, entry in module.entry_points.items() if not entry.outputs]:
            raise ConversionError(f"the entry point {empty[0]!r} returns no tensor and writes to none")
        verify(module)
        manager.record("import", module, start)
        samples = optimize(module, programs, with_samples_for_bases(precision, heads), manager, self._encode_texts)
        add_heads(module, heads, table)
        manager.run(module, [PROVE_ROWS])
        unwritten = (lifted.constant for one in imported for lifted in one.lifted if not lifted.state)
        checksums = WeightChecksums(module, files, unwritten)
        if reason := _reason_not_to_check(check, bool(self._sources), any(bound.values()), precision):
            return Program(module, manager, checksums, CheckResult(None, reason), self._own_files)
        sourced = (one for one in imported if one.entry.name in self._sources)
        entries = {one.entry.name: EagerEntry(self._sources[one.entry.name], one, module.states) for one in sourced}
        whole = with_heads_inlined(module)
        blame = Blame(whole, self, entries, Program(module, PassManager(), checksums).save_asset)
        trials = partial(with_head_trials, partial(make_trials, entries, samples, self._own_trials), heads, whole)
        return Program(module, manager, checksums, Check(whole, trials, blame), self._own_files)


def ir_dumper(folder: PathLike) -> Callable[[str, Module], None]:
    """Return a callback that writes the IR after each pass to a numbered file in the folder."""
    numbers = count()

    def dump(pass_name: str, module: Module) -> None:
        with replacing(Path(folder) / f"{next(numbers):02}-{pass_name}.ir") as file:
            file.write(print_module(module).encode(errors="backslashreplace"))

    return dump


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
