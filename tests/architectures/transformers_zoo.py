"""Tiny `transformers` architectures. Each maker gives a module, its inputs by size, and its dynamic axes."""

import torch
import transformers

VOCABULARY = 120
WIDTH = 32


def _named(value, names):
    return dict.fromkeys(names.split(), value)


TINY = {
    **_named(WIDTH, "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size pooler_hidden_size"),
    **_named(WIDTH, "word_embed_proj_dim projection_dim output_hidden_size"),
    **_named(48, "intermediate_size d_ff n_inner d_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim dff"),
    **_named(24, "moe_intermediate_size shared_expert_intermediate_size"),
    **_named(2, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"),
    **_named(4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    **_named(2, "num_key_value_heads num_experts_per_tok"),
    **_named(8, "head_dim d_kv d_head"),
    **_named(4, "num_local_experts num_experts n_routed_experts rotary_dim"),
    **_named(1, "pad_token_id decoder_start_token_id"),
    **_named(2, "bos_token_id eos_token_id"),
    "vocab_size": VOCABULARY,
    "image_size": 32,
    "patch_size": 8,
    "use_cache": False,
}


def tiny_config(model_type, **overrides):
    kind = transformers.CONFIG_MAPPING[model_type] if isinstance(model_type, str) else model_type
    default = kind()
    settings = {
        name: TINY[name]
        for name, value in vars(default).items()
        if name in TINY and not isinstance(value, list | tuple)
    }
    for name in getattr(kind, "sub_configs", {}):
        if name not in overrides and isinstance(inner := getattr(default, name), transformers.PreTrainedConfig):
            settings[name] = tiny_config(type(inner))
    return kind(**settings | overrides)


class Wrapped(torch.nn.Module):
    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[self.output]


def maker(model_type, inputs, dynamic, head="AutoModel", output=0, **overrides):
    def make():
        transformers.logging.set_verbosity_error()
        settings = {name: value() if callable(value) else value for name, value in overrides.items()}
        model = getattr(transformers, head).from_config(tiny_config(model_type, **settings), dtype=torch.float32)
        return Wrapped(model.eval(), list(inputs(2, 5)), output), lambda *sizes: tuple(inputs(*sizes).values()), dynamic

    return make


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length * 3 // 4 + 1 :] = 0
    return {"input_ids": torch.randint(5, VOCABULARY - 5, (batch, length)), "attention_mask": mask}


def several_chunks(batch, length):
    """The export holds for lengths that, like its example's, need more than one chunk of 4 and some padding."""
    return tokens(batch, 2 * length + 5)


def pair(batch, length):
    return tokens(batch, length) | {"decoder_input_ids": tokens(batch, length // 2 + 1)["input_ids"]}


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def images_of_any_size(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 64 + 8 * length, 96 + 4 * length)}


def waves(batch, length):
    return {"input_values": torch.randn(batch, 200 + 23 * length)}


def encoder(model_type, **overrides):
    return maker(model_type, tokens, [(0, 1)] * 2, **overrides)


def decoder(model_type, **overrides):
    return maker(model_type, tokens, [(0, 1)] * 2, "AutoModelForCausalLM", **overrides)


def unrolled_decoder(model_type, **overrides):
    """Its scan is a Python loop, so torch.export fixes the length."""
    return maker(model_type, lambda batch, length: tokens(batch, 5), [(0,)] * 2, "AutoModelForCausalLM", **overrides)


def translator(model_type, **overrides):
    return maker(model_type, pair, [(0, 1)] * 3, "AutoModelForSeq2SeqLM", **overrides)


def vision(model_type, **overrides):
    return maker(model_type, images, [(0,)], **overrides)


def convolutional(model_type, **overrides):
    return maker(model_type, images_of_any_size, [(0, 2, 3)], **overrides)


def listener(model_type, **overrides):
    front = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 2}
    return maker(model_type, waves, [(0, 1)], **front, num_conv_pos_embeddings=8, **overrides)


def small_resnet(**more):
    return tiny_config("resnet", hidden_sizes=[8, 16, 16, 32], depths=[1, 1, 1, 1], **more)


def detector(model_type, stages=("stage4",), **overrides):
    backbone = {"backbone_config": lambda: small_resnet(out_features=list(stages)), "num_queries": 6}
    return maker(
        model_type,
        images_of_any_size,
        [(0, 2, 3)],
        "AutoModelForObjectDetection",
        "pred_boxes",
        **backbone,
        **overrides,
    )


def captions(batch, length):
    return tokens(batch, length) | images(batch, length)


def prompts_with_an_image(batch, length):
    """torch.export fixes the number of images."""
    given = captions(2, length + 16)
    given["input_ids"][:, 1:17] = VOCABULARY - 1
    return given


def speech(batch, length):
    return {"input_features": torch.randn(batch, 80, 40), "decoder_input_ids": tokens(batch, length)["input_ids"]}


STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}

ENCODERS = (
    "bert roberta distilbert albert electra deberta deberta-v2 mpnet xlm-roberta ernie convbert roformer modernbert"
)
DECODERS = (
    "gpt2 gptj gpt_neox gpt_bigcode opt bloom falcon llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 "
    "stablelm starcoder2 olmo2 cohere granite mpt"
)
EXPERTS = "mixtral qwen2_moe qwen3_moe olmoe granitemoe"
TRANSLATORS = "t5 mt5 bart mbart marian pegasus m2m_100 blenderbot"

ARCHITECTURES = {
    **{name: encoder(name) for name in ENCODERS.split()},
    **{name: decoder(name) for name in (*DECODERS.split(), *EXPERTS.split())},
    "deepseek_v3": decoder(
        "deepseek_v3", **LATENT, n_group=2, topk_group=1, first_k_dense_replace=1, num_key_value_heads=4
    ),
    **{name: translator(name) for name in TRANSLATORS.split()},
    "mamba": unrolled_decoder("mamba", state_size=4),
    "falcon_mamba": unrolled_decoder("falcon_mamba", state_size=4),
    "mamba2": maker(
        "mamba2",
        several_chunks,
        [(0, 1)] * 2,
        "AutoModelForCausalLM",
        state_size=4,
        num_heads=8,
        n_groups=1,
        chunk_size=4,
    ),
    **{name: vision(name) for name in ("vit", "deit", "beit", "dinov2")},
    "swin": vision("swin", patch_size=2, depths=[2, 2], num_heads=[2, 4], window_size=4),
    "resnet": convolutional("resnet", **STAGES),
    "convnext": convolutional("convnext", **STAGES, patch_size=4),
    "mobilenet_v2": vision("mobilenet_v2", depth_multiplier=0.25),
    "segformer": convolutional("segformer", **STAGES, num_attention_heads=[1, 2, 2, 4]),
    "detr": detector("detr"),
    "conditional_detr": detector("conditional_detr"),
    "yolos": maker("yolos", images, [(0,)], "AutoModelForObjectDetection", "pred_boxes", image_size=[48, 48]),
    **{name: listener(name) for name in ("wav2vec2", "hubert", "wavlm", "wav2vec2-conformer")},
    "whisper": maker("whisper", speech, [(0,), (0, 1)], max_source_positions=20),
    "clip": maker("clip", captions, [(0, 1), (0, 1), (0,)], output="logits_per_image"),
    "siglip": maker("siglip", captions, [(0, 1), (0, 1), (0,)], output="logits_per_image"),
    "llava": maker("llava", prompts_with_an_image, [(1,), (1,), ()], image_token_index=VOCABULARY - 1),
}
