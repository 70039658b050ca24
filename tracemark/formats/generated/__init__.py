"""Bindings that `make schemas` generates from the .fbs files."""
