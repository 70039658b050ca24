"""A converted program, ready to be saved for any target."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tracemark.backends.build import Build
from tracemark.backends.compile import compile_for
from tracemark.backends.targets.onnx import asset_target, file_target, named_target
from tracemark.backends.writers.asset import write_asset
from tracemark.backends.writers.bundle import write_bundle
from tracemark.backends.writers.onnx import write_onnx
from tracemark.backends.writers.triton.repository import write_triton
from tracemark.backends.writers.user_files import find_user_files, packed_files
from tracemark.converter.checking.check import Check
from tracemark.converter.checking.verdicts import CheckResult
from tracemark.converter.weight_checksums import WeightChecksums
from tracemark.errors import ConversionError, UsageError
from tracemark.ir import Module
from tracemark.ir.text import print_module
from tracemark.passes.heads import with_heads_as_parts, with_heads_inlined
from tracemark.passes.manager import PassManager
from tracemark.passes.partitioning.by_capability import ByCapability, as_fallback
from tracemark.passes.partitioning.driver import partition_pass
from tracemark.passes.partitioning.report import PartitionReport, partition_report
from tracemark.passes.partitioning.tags import Strategy
from tracemark.passes.precision.plan import Plan, decode_plan
from tracemark.passes.rows.proof import PROVE_ROWS
from tracemark.passes.target import Target
from tracemark.support.files import PathLike, path_text
from tracemark.support.gc_tuning import collecting_young_only
from tracemark.support.input_files import keeping_inputs

if TYPE_CHECKING:
    from tracemark.backends.tensorrt.settings import Profiles, Settings


class Program:
    """A converted model, ready to be saved for any target, any number of times. `Converter.convert` makes one.

    A program refers to the model's weights without copying them, and refuses to save if they have changed. A save that
    fails its check against eager PyTorch raises `ConversionError`, and leaves what was at the path as it was.
    """

    def __init__(
        self,
        module: Module,
        manager: PassManager,
        checksums: WeightChecksums | None = None,
        check: Check | CheckResult | None = None,
        own_files: Callable[[], Mapping[str, PathLike]] = dict,
        /,
    ) -> None:
        """Internal: programs come from `Converter.convert`."""
        self._module = module
        self._manager = manager
        self._checksums = checksums or WeightChecksums(module)
        self._check = check
        self._own_files = own_files
        self._check_result = check if isinstance(check, CheckResult) else None

    @property
    def entrypoint_names(self) -> tuple[str, ...]:
        """The names of the entry points, in the order they were added. Partitioning does not change them."""
        return (*(self._module.routes or self._module.entry_points), *self._module.heads)

    @property
    def pass_timings(self) -> tuple[tuple[str, float], ...]:
        """The name and seconds of each compiler pass run so far, those of saves included. The names may change."""
        return tuple(self._manager.timings)

    @property
    def precision_plan(self) -> Plan | None:
        """The precision of every op, to print, save or apply again. It is `None` if `convert` got no `precision`."""
        text = self._module.precision_plan
        return Plan(decode_plan(text, "the plan")) if text else None

    @property
    def check_result(self) -> CheckResult | None:
        """How the latest save compared with eager PyTorch, or why it did not. It is `None` while a check is to come."""
        return self._check_result

    def partition(self, *strategies: Strategy | ByCapability, names: Mapping[str, str] | None = None) -> "Program":
        """Return a new program whose entry points each run as a series of smaller graphs, called parts.

        `strategies` come from `tracemark.partitioning`, and say where to split, as `ByCut("encoder")` does. `names`
        renames parts and the tensors between them, from the names that `partition_report` shows.
        """
        if not isinstance(names, Mapping | None):
            raise UsageError(f"names takes a mapping from present names to new ones, not {names!r}")
        if not (strategies or names) or not all(isinstance(one, Strategy | ByCapability) for one in strategies):
            raise UsageError("partition takes strategies from tracemark.partitioning, such as ByCut('encoder')")
        self._checksums.check()
        module, manager = self._module.clone(), replace(self._manager, timings=list(self._manager.timings))
        manager.run(module, [partition_pass([self._with_target(one) for one in strategies], names)])
        return Program(module, manager, self._checksums, self._check, self._own_files)

    def _with_target(self, strategy: Strategy | ByCapability) -> Strategy:
        if isinstance(strategy, ByCapability):
            return as_fallback(strategy, named_target(strategy.target, None, self._module))
        return strategy

    def partition_report(self) -> PartitionReport:
        """Describe each part's inputs, outputs and weights, and which ops fell back and why. Nothing is written."""
        return partition_report(with_heads_as_parts(self._module))

    def save_onnx(
        self,
        path: PathLike,
        *,
        entrypoint_name: str | None = None,
        target: str = "standard",
        opset: int | None = None,
        external_data: bool | None = None,
        debug: str = "locations",
    ) -> None:
        """Write one entry point, or one part of a partitioned program, as an ONNX file at `path`.

        `entrypoint_name` says which, if not the only one or `"main"`. The `target` `"standard"` uses standard operators
        only, `"onnxruntime"` also uses that runtime's own, and `"tensorrt"` keeps to what TensorRT builds. `opset`
        is 17 to 28; by default the file gets the lowest that its nodes need. With `external_data`, the weights go to
        `path` with `.data` added, as they do by default when the model nears 2 GiB.

        `debug` says what the file records of each op's origin: `"none"`, its source `"locations"`, or those and the
        text of the `"source"` lines.
        """
        self._write_onnx(*self._compile_onnx(entrypoint_name, target, opset, debug), path, external_data)

    @collecting_young_only()
    def _compile_onnx(
        self,
        entrypoint_name: str | None = None,
        target: str = "standard",
        opset: int | None = None,
        debug: str = "locations",
    ) -> tuple[Build, str]:
        own, module = tuple(self._module.entry_points), self._module
        default = own[0] if len(own) == 1 else None if module.routes else "main"
        name = default if entrypoint_name is None else entrypoint_name
        if name not in own:
            module = with_heads_as_parts(module) if module.routes else with_heads_inlined(module)
        names = tuple(module.entry_points)
        if name is None or name not in names:
            held = "part of a partitioned program" if self._module.routes else "entry point"
            choice = f"set entrypoint_name (--entrypoint) to one of: {', '.join(names)}"
            raise UsageError(f"an ONNX file holds one {held}; {choice}")
        alone = replace(module, entry_points={name: module.entry_points[name]}, routes={}, heads={})
        return self._compile(alone, file_target(target, opset, alone), debug), name

    @collecting_young_only()
    def _write_onnx(self, build: Build, name: str, path: PathLike, external_data: bool | None) -> None:
        # A part cannot be run without the others.
        approve = (lambda staged: self._approve(None)) if self._module.routes else self._approve
        with keeping_inputs(self._checksums.files):
            write_onnx(build, name, path, external_data, approve)

    @collecting_young_only()
    def save_asset(
        self,
        path: PathLike,
        *,
        files: Mapping[str, PathLike] | None = None,
        provider: str = "cpu",
        tensorrt: "Settings | None" = None,
        profiles: "Profiles | None" = None,
        onnx_fallback: bool = False,
        debug: str = "locations",
    ) -> None:
        """Write every entry point to one `.tmk` file at `path`, for `tracemark.runtime.Model` to load.

        The file runs in ONNX Runtime, and is compiled for the kernels of one execution `provider`: `"cpu"`, or `"cuda"`
        for an NVIDIA GPU. ONNX Runtime's own names, such as `"CUDAExecutionProvider"`, do as well. Saving needs no GPU.

        If `tensorrt` is a `tracemark.tensorrt.Settings`, the file holds instead the engines that `save_tensorrt` would
        build with those settings and `profiles`. `onnx_fallback` then adds the program as ONNX too, compiled for
        `provider`, for machines that cannot run them.

        `files` is as for `save_bundle`, and the asset holds them itself. `debug` is as for `save_onnx`.
        """
        target = asset_target(provider)
        with keeping_inputs(self._checksums.files) as inputs:
            packed = packed_files(self._with_own(files), path)
        emit = partial(self._compile, target=target, debug=debug)
        if tensorrt is None:
            if profiles is not None or onnx_fallback:
                raise UsageError("profiles and onnx_fallback go with engines; ask for those with tensorrt=Settings()")
            with keeping_inputs(inputs):
                write_asset(replace(emit(self._module), files=packed), path, approve=self._approve)
            return
        if target.provider and not onnx_fallback:
            raise UsageError("engines have no provider; beside them it is that of the ONNX that onnx_fallback adds")
        from tracemark.backends.tensorrt.containers import write_engine_asset
        from tracemark.backends.tensorrt.saving import write_engines

        self._checksums.check()
        self._approve(None)
        container = partial(write_engine_asset, path_text(path), emit if onnx_fallback else None, packed, self._approve)
        with keeping_inputs(inputs):
            write_engines(self._module, self._manager, container, profiles, tensorrt, debug)

    @collecting_young_only()
    def save_bundle(
        self,
        folder: PathLike,
        *,
        files: Mapping[str, PathLike] | None = None,
        target: str = "standard",
        opset: int | None = None,
        size_limit: int | None = None,
        debug: str = "locations",
    ) -> None:
        """Write a release folder: every entry point or part as ONNX, the wiring between them, and a manifest.

        `folder` must be new or empty, and appears whole or not at all. A bundle of more than `size_limit` bytes is
        refused. `target`, `opset` and `debug` are as for `save_onnx`.

        `files` adds your own files under role names, as in `{"tokenizer": "tokenizer.json"}`. A folder among them is
        copied without its hidden files and its links to elsewhere, which a warning lists. A Hugging Face model brings
        its own tokenizer and settings, and a role in `files` replaces one of those.
        """
        build = self._compile(self._module, file_target(target, opset, self._module), debug)
        write_bundle(build, folder, self._with_own(files), size_limit, screened=True, approve=self._approve)

    @collecting_young_only()
    def save_triton(
        self,
        folder: PathLike,
        *,
        name: str | None = None,
        max_batch_size: int | None = None,
        target: str = "standard",
        opset: int | None = None,
        debug: str = "locations",
    ) -> None:
        """Write a model repository for NVIDIA's Triton Inference Server, with a model for each entry point.

        `folder` must be new or empty, and appears whole or not at all. Triton knows the model as `name`, which by
        default is that of the folder, and each further entry point as `NAME.ENTRYPOINT`.

        Requests are batched only where their rows are proved independent. `max_batch_size` is then the most rows in a
        batch, and also in a request. It is 64 unless the example had more, and 0 turns batching off. `target`, `opset`
        and `debug` are as for `save_onnx`.
        """
        module = with_heads_as_parts(self._module)
        if module.routes:
            # Triton batches each part by itself, which a proof about the whole entry point does not cover.
            self._manager.run(module := module.clone(), [PROVE_ROWS])
        build = self._compile(module, file_target(target, opset, module), debug)
        write_triton(build, folder, name, max_batch_size, self._approve)

    @collecting_young_only()
    def save_tensorrt(
        self,
        folder: PathLike,
        *,
        profiles: "Profiles | None" = None,
        settings: "Settings | None" = None,
        debug: str = "locations",
    ) -> None:
        """Build a TensorRT engine for each entry point or part, and write them to `folder` with a manifest.

        `profiles` gives the smallest, usual and largest value of each dynamic size: three shapes under an input's name,
        or three numbers under a size's name, as in `{"batch": (1, 4, 8)}`. `settings` is a
        `tracemark.tensorrt.Settings` with the options of the build, and `debug` is as for `save_onnx`.
        """
        from tracemark.backends.tensorrt.containers import write_engine_folder
        from tracemark.backends.tensorrt.saving import write_engines

        self._checksums.check()
        self._approve(None)
        container = partial(write_engine_folder, folder, find_user_files(self._own_files(), folder, ()))
        write_engines(self._module, self._manager, container, profiles, settings, debug)

    def _with_own(self, files: Mapping[str, PathLike] | None) -> Mapping[str, PathLike]:
        if not isinstance(files, Mapping | None):
            raise UsageError(f"files takes paths by role, such as {{'tokenizer': path}}, not a {type(files).__name__}")
        return {**self._own_files(), **(files or {})}

    def _approve(self, staged: Path | None) -> None:
        """Raise unless the staged artifact matches eager PyTorch. Without an artifact, the IR is checked."""
        if isinstance(self._check, Check):
            self._check_result, cause = self._check.run(staged)
            if self._check_result.passed is False:
                advice = "Nothing was written. To save it all the same, convert with check=False (--no-check)"
                if self._check_result.verdict:
                    advice = f"Try a higher precision, or give real samples (--inputs) to judge it by.\n{advice}"
                raise ConversionError("\n".join(filter(None, [f"the model {self._check_result}", cause, advice])))

    def _compile(self, module: Module, target: Target, debug: str) -> Build:
        self._checksums.check()
        return compile_for(with_heads_as_parts(module), target, debug, self._manager)

    def __str__(self) -> str:
        return print_module(with_heads_as_parts(self._module))
