"""Substitutes for the torch functions that cannot be traced as they are. Importing a module registers those in it."""

from tracemark.converter.capture.substitutes import (  # noqa: F401
    block_masks,
    creation,
    detection,
    fake_quantization,
    jagged,
    layers,
    numpy,
    packed_weights,
    pooling,
    resizing,
    sequences,
    slicing,
    sparse,
    unique,
)
from tracemark.converter.capture.substitutes.table import Substituting

__all__ = ["Substituting"]
