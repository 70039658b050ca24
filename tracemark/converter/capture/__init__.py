"""Exports a module with its source ranges, and loads `.pt2` files."""
