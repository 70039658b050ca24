"""Rewrites complex tensors, which no target computes with, as real ones with a trailing axis of 2."""
