"""Implements `diff`, which finds what changed between two artifacts, and can judge the change as a gate.

For each pair of entry points, `interfaces` compares the signatures, `pairing` matches the nodes, and `graphs` compares
those and their weights. `changes` holds and prints the result.

`gate` makes the checks that `verdicts` describes, with `jobs` to run each side, `sizes` for size and `race` for time.
`blaming` leads from a check that failed to its lines.
"""
