"""Implements `diff`, which finds what changed between two artifacts.

For each pair of entry points, `interfaces` compares the signatures, `pairing` matches the nodes, and `graphs` compares
those and their weights. `changes` holds and prints the result.
"""
