"""Runs a module on tensors without data, and writes what it does into an `ExportedProgram`.

`tracer` sees each operator. It asks `fakes` and their `shape_rules` for the result's shape, and `graphs` for a node.
`numbers` and `assumptions` follow symbolic sizes, `inputs` and `assembly` are the two ends of the program, and
`example_values` runs the graph so far when only data can answer a question. `plan` says what to do otherwise in
the next attempt.
"""
