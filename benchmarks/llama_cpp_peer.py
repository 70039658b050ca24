"""llama.cpp as a peer: writes a Llama model in its format, quantises that, and runs it on token ids.

It needs `gguf` and `llama-cpp-python`, which pip compiles for the CPU at hand. A build without AVX is no fair peer.
"""

import ctypes

import gguf
import llama_cpp as cpp
import numpy as np

from benchmarks.harness import THREADS

_SILENCE = cpp.llama_log_callback(lambda *_: None)
cpp.llama_log_set(_SILENCE, None)


def write_gguf(model, path):
    """Writes a `LlamaForCausalLM` in float32. It has no tokenizer, and computes the same logits from token ids."""
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("no_vocab")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, and transformers the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        file.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def quantize(source, kind):
    """Writes a file beside the source, in a kind such as "Q8_0" or "Q4_0"."""
    settings, path = cpp.llama_model_quantize_default_params(), source.with_name(f"{kind}.gguf")
    settings.ftype = getattr(cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)) == 0
    return path


class Context:
    """One conversation, with room for `capacity` tokens. `cache` is the kind of its keys and values."""

    def __init__(self, path, capacity, flash=False, cache="F16"):
        self._model = cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params())
        options = cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = capacity
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type = int(flash)
        options.type_k = options.type_v = getattr(cpp, f"GGML_TYPE_{cache}")
        self._context = cpp.llama_init_from_model(self._model, options)
        assert self._context
        self._vocabulary = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(self._model))

    def run(self, ids, scored=1):
        """Appends the tokens, and gives a row of logits for each of the last `scored`, valid until the next call."""
        tokens = (cpp.llama_token * len(ids))(*map(int, ids))
        batch = cpp.llama_batch_get_one(tokens, len(ids))
        batch.logits = (ctypes.c_int8 * len(ids))(*[0] * (len(ids) - scored), *[1] * scored)
        assert cpp.llama_decode(self._context, batch) == 0
        return np.ctypeslib.as_array(cpp.llama_get_logits(self._context), (scored, self._vocabulary))

    def rewind(self, length):
        assert cpp.llama_memory_seq_rm(cpp.llama_get_memory(self._context), 0, length, -1)

    def close(self):
        cpp.llama_free(self._context)
        cpp.llama_model_free(self._model)
