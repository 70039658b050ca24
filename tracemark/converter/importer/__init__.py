"""Stage 3, after capture and shapes: walks an exported FX graph and builds the IR that `optimization` works on.

Start at `entry_point`, which imports one program. `program_walker` and `walker` visit its nodes, and `dispatch` gives
each to a *lowering*, a function from `converter.lowerings` that builds the IR for one torch operator. Failing that,
`tracing` gets torch's decomposition. `aliasing`, `layouts`, `overlaps` and `states` deal with in-place writes.
"""
