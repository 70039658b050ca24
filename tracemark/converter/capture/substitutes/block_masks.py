"""`create_block_mask`, whose division into blocks would hold a dynamic length to the example's number of blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import flex_attention
from torch.nn.attention.flex_attention import BlockMask

from tracemark.converter.capture.substitutes.table import patches

_BLOCK_SIZE = 1 << 29
"""Longer than any sequence, but not the size that makes `flex_attention` skip its check of the lengths."""


@patches(flex_attention, "create_block_mask")
def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    *blocking: Any,
    **more_blocking: Any,
) -> BlockMask:
    """Return the same mask as a single block, in all of which `mask_mod` decides."""
    shape = 1 if B is None else B, 1 if H is None else H, 1
    counts = torch.ones(shape, dtype=torch.int32, device=device)
    indices = torch.zeros(*shape, 1, dtype=torch.int32, device=device)
    return BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=_BLOCK_SIZE, mask_mod=mask_mod, seq_lengths=(Q_LEN, KV_LEN), compute_q_blocks=False
    )
