"""Keeps a model's own `if`, `while`, `for` and `assert` in its graph, where they depend on data or on dynamic sizes.

When a trace meets such a statement, `rewriting` recompiles the function around it into calls of `statements`, and the
trace starts again. Those run each side or body in a region of its own, and `variables` tells what it changed in Python.
`branches` and `loops` then make one node of the regions. They also serve torch's own `operators`, such as `cond`.
"""
