"""Loads and exports a model for a hub folder, and saves the converted program as one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tracemark.backends.build import Build
from tracemark.backends.targets.onnx import file_target
from tracemark.backends.writers.hub import write_hub
from tracemark.backends.writers.onnx import fits_one_file, with_records
from tracemark.converter.program import Program
from tracemark.converter.weights import Weights
from tracemark.huggingface.companions import load_tokenizer
from tracemark.huggingface.entry_points import SinglePass, Task, Tensors
from tracemark.huggingface.hub import settings
from tracemark.huggingface.hub.genai import GENAI_CONFIG, genai_config
from tracemark.huggingface.hub.tasks import HubCausal, HubEncoderDecoder, free_head_size, hub_task
from tracemark.huggingface.pretrained import Pretrained
from tracemark.huggingface.repository import CONFIG, MODULES, quiet
from tracemark.huggingface.sentence_configs import transformer_config
from tracemark.huggingface.text_samples import text_samples
from tracemark.passes.precision.plan import Plan
from tracemark.support.files import PathLike
from tracemark.support.gc_tuning import collecting_young_only

_STEMS = {"main": "model", "encode": "encoder_model", "decode": "decoder_model_merged"}
_DTYPES = {
    "int4": ("q4", "_q4"),
    "int8": ("q8", "_quantized"),
    "fp16": ("fp16", "_fp16"),
}
"""By the start of a precision's name, coarsest first: the dtype that transformers.js calls it, and its suffix."""


class HubModel(Pretrained):
    """A model whose `converter` has the entry points of a hub folder."""

    def __init__(self, name: str, weights: Weights | None = None) -> None:
        super().__init__(name, weights)
        if isinstance(task := self._tasks[0], HubCausal | HubEncoderDecoder):
            self.converter._encode_texts = partial(self._text_samples, task)

    @collecting_young_only()
    def save(
        self,
        program: Program,
        folder: PathLike,
        *,
        target: str | None = None,
        opset: int | None = None,
        external_data: bool = False,
        debug: str = "locations",
    ) -> None:
        """Write a program that `converter` made. The folder appears, whole, once that has passed its check."""
        module, (dtype, suffix) = program._module, _dtype_and_suffix(program.precision_plan)
        # Every reader runs ONNX Runtime, whose own kernels are several times as fast on integer weights.
        target = target or ("onnxruntime" if dtype.startswith("q") else "standard")
        # An error does not say which file its node is in.
        build = program._compile(module, replace(file_target(target, opset, module), numbers_across_parts=True), debug)
        for part in build.parts.values():
            free_head_size(part.proto.graph, self._model.config)
        external_data = external_data or not all(fits_one_file(with_records(build, name)) for name in build.parts)
        graphs = {name: f"onnx/{_STEMS[name]}{suffix}.onnx" for name in build.parts}
        with quiet():
            files = self._files_for(build, graphs, {"dtype": dtype, "use_external_data_format": external_data})
        roles = {role: CONFIG if role == "config" else path.name for role, path in self.files().items()}
        write_hub(build, folder, graphs, files, roles, external_data=external_data, approve=program._approve)

    def _main_task(self) -> Task:
        self._modules = settings.module_files(self._repository)
        return hub_task(self._model, self._repository)

    def _embedding(self) -> None:
        return None

    def _text_samples(
        self, task: HubCausal | HubEncoderDecoder, texts: Sequence[PathLike], _: object
    ) -> list[tuple[str, Tensors]]:
        batches = text_samples(self.files, self._model.config, texts, {"": task.text_inputs})
        with self._running():
            return [sample for _, batch in batches for sample in task.samples(batch)]

    def _files_for(
        self, build: Build, graphs: Mapping[str, str], for_javascript: settings.Json
    ) -> dict[str, Path | bytes]:
        """Return by path the files other than the graphs, each as a file to copy or as its content."""
        model, own, (task,) = self._model, self.files(), self._tasks
        graph, tokenizer = next(iter(graphs.values())), load_tokenizer(own, model.config)
        files: dict[str, Any] = {path.name: path for role, path in own.items() if role != "config"}
        files[CONFIG] = settings.model_config(model, self._repository) | {"transformers.js_config": for_javascript}
        if self._modules:
            files |= self._modules | {MODULES: settings.module_list(self._repository)}
            files[transformer_config(self._repository)] = settings.transformer_settings(self._repository, graph)
        if tokenizer is not None:
            files["tokenizer_config.json"] = settings.tokenizer_config(own, tokenizer)
        if not isinstance(task, SinglePass):
            files.setdefault("generation_config.json", settings.generation_config(model))
        if isinstance(task, HubCausal) and (
            config := genai_config(model, tokenizer, build.parts["main"].signature, graph)
        ):
            files[GENAI_CONFIG] = config
        return {path: one if isinstance(one, Path) else _encoded(one) for path, one in files.items()}


def _dtype_and_suffix(plan: Plan | None) -> tuple[str, str]:
    chosen = {one.choice.precision.partition("-")[0] for one in plan._contents.decisions.values()} if plan else set()
    return next((names for precision, names in _DTYPES.items() if precision in chosen), ("fp32", ""))


def _encoded(content: object) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
