"""Substitutes for the torch functions that cannot be traced as they are. Importing a module registers those in it."""

from tracemark.converter.capture.substitutes import detection, fake_quantization  # noqa: F401
from tracemark.converter.capture.substitutes.table import Substituting

__all__ = ["Substituting"]
