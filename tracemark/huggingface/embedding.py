"""The entry point `embed` of a sentence-transformers model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch.export import ExportedProgram

from tracemark.converter.checking.trials import Call
from tracemark.converter.heads import HeadSource
from tracemark.errors import ConversionError
from tracemark.huggingface.entry_points import Entry, SinglePass, Sizes, Tensors, export_entry
from tracemark.huggingface.repository import Model, Repository
from tracemark.huggingface.sentence_configs import EMBEDDING, TOKENS, read_head

EMBED = "embed"
_MASK = "attention_mask"
_RUN_WITHOUT_DECODER = ("t5", "mt5", "umt5", "longt5")


class Embedding:
    """The task of embedding texts: the model without any head of its own, and then the sentence layers."""

    def __init__(self, model: Model, repository: Repository) -> None:
        self._model, self._head = model, read_head(repository)
        transformer = transformer_of(model)
        self.continues_main = transformer is model
        """Whether `main` gives the embeddings of the tokens, so that `embed` can go on from there."""
        self._transformer = SinglePass(transformer, repository)
        self.inputs = self._transformer.inputs
        if self.inputs.shapes.keys() - {"token_type_ids"} != {"input_ids", _MASK}:
            raise ConversionError("its transformer does not take text alone")
        self._examples = self.inputs.values(self.inputs.example_sizes)
        self._tokens = self._transformer.run(self._examples)[TOKENS]
        # Layers that do not fit each other fail here.
        self._pool({**self._examples, TOKENS: self._tokens})

    def entries(self) -> list[Entry]:
        return [Entry(EMBED, self._run, self._examples, self.inputs.axes, layers={EMBED: self._head})]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        given = self.inputs.values(sizes)
        yield Call(EMBED, given, self._run(given))

    def as_head(self) -> HeadSource:
        """Export the sentence layers alone, to follow `main`."""
        (whole,) = self.entries()
        examples = {TOKENS: self._tokens, _MASK: self._examples[_MASK]}
        alone = replace(whole, run=self._pool, examples=examples, axes=dict.fromkeys(examples, whole.axes[_MASK]))
        program, module = export_entry(torch.nn.Module().eval(), alone)
        _name_apart(program, with_inputs=True)

        @cache
        def export_whole() -> ExportedProgram:
            with torch.no_grad():
                _name_apart(program := export_entry(self._model, whole)[0], with_inputs=False)
            return program

        return HeadSource("main", module, program, list(examples), export_whole)

    def _run(self, given: Tensors) -> Tensors:
        return self._pool(given | self._transformer.run(given))

    def _pool(self, given: Tensors) -> Tensors:
        return {EMBEDDING: self._head(given[TOKENS], given[_MASK])}


def transformer_of(model: Model) -> Model:
    """Return the part of a model that sentence-transformers runs."""
    if not (model.config.is_encoder_decoder and model.can_generate()):
        return model.base_model
    if model.config.model_type not in _RUN_WITHOUT_DECODER:
        raise ConversionError("its embeddings may come from its decoder, which is not converted")
    return model.get_encoder()


def _name_apart(program: ExportedProgram, with_inputs: bool) -> None:
    """Give the nodes of the sentence layers names that are the same in any export, and that no node of `main` has."""

    def is_in_head(node: torch.fx.Node) -> bool:
        return any(path == EMBED for path, _ in node.meta.get("nn_module_stack", {}).values())

    signature = program.graph_signature
    tensors = (node for node in program.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor))
    own = (node for node in tensors if node.op == "call_function" and is_in_head(node))
    names = {node: f"{EMBED}_{number}" for number, node in enumerate(own)}
    inputs = (node for node in program.graph.nodes if with_inputs and node.name in signature.user_inputs)
    for node, name in (names | {node: f"{EMBED}_{node.name}" for node in inputs}).items():
        signature.replace_all_uses(node.name, name)
        node.name = name
