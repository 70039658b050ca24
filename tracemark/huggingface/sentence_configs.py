"""Reads the modules that follow the transformer of a sentence-transformers model, from its files in any release.

The names of classes in those files are only looked up in the tables here, and never imported. A setting that is not
known here could change the embeddings, so it is refused.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor, nn

from tracemark.checkpoints import open_checkpoint
from tracemark.errors import ConversionError
from tracemark.huggingface.repository import MODULES, SENTENCE_CONFIG, Repository
from tracemark.huggingface.sentence_layers import POOLING_MODES, Dense, LayerNorm, Normalize, Pooling, SentenceHead
from tracemark.ir.module import claim_unique_name

EMBEDDING, TOKENS = "sentence_embedding", "last_hidden_state"

_CONFIG_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    one.__name__: one
    for one in (
        *(nn.Identity, nn.Tanh, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish),
        *(nn.ELU, nn.SELU, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh),
    )
}
_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": TOKENS}},
    "module_input_name": EMBEDDING,
    "module_output_name": EMBEDDING,
}
"""The settings that are converted only with these values."""


def is_sentence_model(repository: Repository) -> bool:
    """Return whether the model has modules for one dense vector a text, unlike a cross-encoder or a sparse encoder."""
    if not repository.file(MODULES):
        return False
    return bool(repository.settings(SENTENCE_CONFIG).get("model_type", "SentenceTransformer") == "SentenceTransformer")


def transformer_config(repository: Repository) -> str:
    """Return the name of the file with the transformer's settings, which early releases named after its type."""
    names = [f"sentence_{kind}_config.json" for kind in _CONFIG_KINDS]
    return next(filter(repository.file, names), names[0])


def read_head(repository: Repository) -> SentenceHead:
    """Build what follows the transformer, or raise an error that says what cannot be converted."""
    modules = [_Module(repository, one) for one in repository.parsed(MODULES)]
    modules = [one for one in modules if one.kind != "Dropout"]
    if unknown := [one for one in modules if one.kind not in ("Transformer", "Pooling", *_LAYERS)]:
        raise ConversionError(f"its module {unknown[0].type!r} is not converted")
    kinds = [one.kind for one in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _LAYERS.keys() or modules[0].folder.parts:
        raise ConversionError("its modules are not its own transformer, a pooling, and layers for the pooled vector")
    transformer, settings = repository.settings(transformer_config(repository)), repository.settings(SENTENCE_CONFIG)
    known = ("max_seq_length", "do_lower_case", "unpad_inputs", "backend")
    _check_settings("Transformer", transformer, known, _USUAL | {"module_output_name": "token_embeddings"})
    head = SentenceHead(_pooling(modules[1], settings.get("prompts") or {}), settings.get("truncate_dim"))
    names: set[str] = set()
    for module in modules[2:]:
        name, build = _LAYERS[module.kind]
        head.add_module(claim_unique_name(name, names), build(module))
    return head.eval()


class _Module:
    """One entry of the list of modules, with the files in its folder."""

    def __init__(self, repository: Repository, listed: Mapping[str, Any]) -> None:
        self._repository, self.type, self.folder = repository, listed["type"], PurePosixPath(listed["path"])
        self.kind: str = self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else ""
        if self.folder.is_absolute() or ".." in self.folder.parts or set(listed["path"]) & set("\\:"):
            raise ConversionError(f"its module in {listed['path']!r} is outside the model's folder")

    def settings(self, *known: str) -> dict[str, Any]:
        settings = self._repository.settings(str(self.folder / "config.json"))
        _check_settings(self.kind, settings, known, _USUAL)
        return settings

    def weights(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        files = (self._repository.file(str(self.folder / name)) for name in ("model.safetensors", "pytorch_model.bin"))
        path = next(filter(None, files), None)
        weights = {key: tensor.float() for key, tensor in open_checkpoint(path).items()} if path else {}
        if {key: tuple(tensor.shape) for key, tensor in weights.items()} != shapes:
            raise ConversionError(f"{self.folder} lacks weights that fit its config")
        return weights


def _check_settings(kind: str, settings: Mapping[str, Any], known: Collection[str], usual: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key not in known and value not in (None, {}, usual.get(key)):
            raise ConversionError(f"its {kind} module has {key}={value!r}, which is not converted")


def _pooling(module: _Module, prompts: Mapping[str, str]) -> Pooling:
    known = ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_OLD_POOLING_KEYS)
    settings = module.settings(*known)
    if not settings:
        raise ConversionError(f"{module.folder} has no config")
    if not settings.get("include_prompt", True) and any(prompts.values()):
        raise ConversionError("its pooling leaves out the prompt, whose length is not among the inputs")
    modes = settings.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if settings.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
        raise ConversionError(f"its pooling mode {unknown[0]!r} is not converted")
    return Pooling(modes)


def _dense(module: _Module) -> Dense:
    settings = module.settings("in_features", "out_features", "bias", "activation_function", "use_residual")
    named = settings.get("activation_function", "torch.nn.Tanh")
    if not named.startswith("torch.nn.") or not (activation := _ACTIVATIONS.get(named.rpartition(".")[2])):
        raise ConversionError(f"its activation {named!r} is not converted")
    outputs, inputs, adds_input = settings["out_features"], settings["in_features"], settings.get("use_residual", False)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    shapes |= {"linear.bias": (outputs,)} if settings.get("bias", True) else {}
    shapes |= {"residual.weight": (outputs, inputs)} if adds_input and outputs != inputs else {}
    weights = module.weights(shapes)
    bias, residual = weights.get("linear.bias"), weights.get("residual.weight")
    return Dense(weights["linear.weight"], bias, activation(), adds_input, residual)


def _layer_norm(module: _Module) -> LayerNorm:
    shape = (module.settings("dimension")["dimension"],)
    weights = module.weights({"norm.weight": shape, "norm.bias": shape})
    return LayerNorm(weights["norm.weight"], weights["norm.bias"])


def _normalize(module: _Module) -> Normalize:
    module.settings()
    return Normalize()


_LAYERS: dict[str, tuple[str, Callable[[_Module], nn.Module]]] = {
    "Dense": ("dense", _dense),
    "LayerNorm": ("layer_norm", _layer_norm),
    "Normalize": ("normalize", _normalize),
}
"""By the name of a class in the library: the name of its layer here, and the function that reads it."""
