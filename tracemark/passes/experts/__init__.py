"""Finds mixtures of experts that run every expert on every token, and runs each on its own tokens alone."""
