"""Tiny diffusion blocks from `diffusers`, in the same form as the `transformers` ones."""

import torch


class Block(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return self.model(*tensors, return_dict=False)[0]


def maker(kind, inputs, dynamic, **config):
    def make():
        import diffusers  # slow, and most runs do not need it

        return Block(getattr(diffusers, kind)(**config).eval()), inputs, dynamic

    return make


def latents(batch, length):
    return torch.randn(batch, 4, 4 * length + 4, 8)


def steps(batch):
    return torch.randint(100, (batch,))


SMALL = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
LATENT_CHANNELS = {"in_channels": 4, "out_channels": 4}

ARCHITECTURES = {
    "unet": maker(
        "UNet2DModel",
        lambda batch, length: (latents(batch, length), steps(batch)),
        [(0, 2), (0,)],
        **SMALL | LATENT_CHANNELS,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "conditional_unet": maker(
        "UNet2DConditionModel",
        lambda batch, length: (latents(batch, length), steps(batch), torch.randn(batch, length, 12)),
        [(0, 2), (0,), (0, 1)],
        **SMALL | LATENT_CHANNELS,
        cross_attention_dim=12,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ),
    "autoencoder": maker(
        "AutoencoderKL",
        lambda batch, length: (latents(batch, length),),
        [(0, 2)],
        **SMALL | LATENT_CHANNELS,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    ),
    "dit": maker(
        "DiTTransformer2DModel",
        lambda batch, length: (latents(batch, 1), steps(batch), steps(batch)),
        [(0,)] * 3,
        **LATENT_CHANNELS,
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=1,
        sample_size=8,
    ),
    "flux": maker(
        "FluxTransformer2DModel",
        lambda batch, length: (
            *(torch.randn(batch, 2 * length, 4), torch.randn(batch, length, 12), torch.randn(batch, 12)),
            *(torch.rand(batch), torch.rand(2 * length, 3), torch.rand(length, 3)),
        ),
        [(0, 1), (0, 1), (0,), (0,), (0,), (0,)],
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=12,
        axes_dims_rope=(4, 4, 8),
    ),
}
