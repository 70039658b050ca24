"""Implements `reduce`, which turns a fault in an artifact into a small folder that someone else can run.

`reduce` chooses the fault, which may be that of a user's `command`, and has `cutting` narrow it down. Then
`random_values` takes out what it can of the weights and inputs, and `folder` writes the rest with a `reduction` that
describes it and a copy of the script `reproduce`.
"""
