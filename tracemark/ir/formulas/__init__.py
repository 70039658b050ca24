"""Elementwise functions that have no op of their own, written in terms of those that do."""
