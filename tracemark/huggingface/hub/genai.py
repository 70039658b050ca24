"""The config from which ONNX Runtime GenAI loads a causal model."""

from contextlib import suppress
from typing import Any

from tracemark.huggingface.hub.settings import Json
from tracemark.huggingface.hub.tasks import PAST, PRESENT
from tracemark.huggingface.repository import Model
from tracemark.signatures.signature import Signature

GENAI_CONFIG = "genai_config.json"

_USUAL_CONTEXT = 2048
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams", "length_penalty")
_SEARCH_DEFAULTS = {"top_k": 50, "top_p": 1.0}
"""Where the defaults of transformers are not the library's."""
_CHAT = ({"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}, {"role": "user", "content": "a"})


def genai_config(model: Model, tokenizer: Any, signature: Signature, graph: str) -> Json | None:
    """Return the config for the graph at a path, or None unless its caches all have one shape, as the library needs."""
    shapes = [spec.shape for spec in signature.inputs if spec.name.startswith(PAST)]
    if len(set(shapes)) != 1:
        return None
    config, generation = model.config, model.generation_config
    _, heads, _, head_size = shapes[0]
    context = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
    ends = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id or []
    search = {name: value for name in _SEARCH if (value := getattr(generation, name, None)) is not None}
    decoder = {
        "filename": graph,
        "session_options": {"provider_options": []},
        "num_hidden_layers": len(shapes) // 2,
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "head_size": head_size,
        "hidden_size": config.hidden_size,
        "inputs": {"past_key_names": f"{PAST}.%d.key", "past_value_names": f"{PAST}.%d.value"},
        "outputs": {"present_key_names": f"{PRESENT}.%d.key", "present_value_names": f"{PRESENT}.%d.value"},
    }
    special = {
        "bos_token_id": generation.bos_token_id,
        "eos_token_id": ends or None,
        "pad_token_id": _padding(tokenizer, [generation.pad_token_id, *ends]),
    }
    return {
        "model": {
            # The type of any plain decoder. Some that are named after a model, such as gpt2, expect other inputs.
            "type": "decoder",
            "context_length": context,
            "vocab_size": signature.outputs[0].shape[-1],
            **{name: token for name, token in special.items() if token is not None},
            "decoder": decoder,
        },
        "search": _SEARCH_DEFAULTS | search | {"max_length": context, "past_present_share_buffer": False},
    }


def _padding(tokenizer: Any, preferred: list[int | None]) -> int | None:
    """Choose a token that prompts do not hold. The library masks it wherever it stands, as at the end of a turn."""
    known = [token for token in preferred if token is not None]
    if tokenizer is None:
        return next(iter(known), None)
    used = tokenizer.encode("a")
    # The model may have no template, or one that refuses this chat.
    with suppress(Exception):
        used += tokenizer.encode(tokenizer.apply_chat_template(list(_CHAT), add_generation_prompt=True, tokenize=False))
    return next((token for token in (*known, *tokenizer.all_special_ids) if token not in used), next(iter(known), None))
