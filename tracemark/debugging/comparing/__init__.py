"""Implements `compare`, which finds the first op of an artifact that makes an error.

`compare` chooses a subject to check (a `Probe`, `simulated` or `on_engine`) and a `reference` to check it against
(`eager_reference`, built on `models` and `eager_run`, or `artifact_reference`). The reference lines up the values of
the two with `pairing`, and `checking` walks them side by side to make a `comparison`.
"""
