"""Stage 6, the last: checks what a `Program` is about to save against eager PyTorch.

`check` leads. It gets calls and eager's results from `trials`, and repeats them on the artifact through `running`.
`verdicts` measures the differences, and `blame` finds the source line behind one that is too large.
"""
