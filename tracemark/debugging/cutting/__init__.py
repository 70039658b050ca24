"""Finds the fewest ops of an artifact that show a fault, for `compare --engine` and for `reduce`.

`graph` cuts an ONNX graph down to some of its ops, which a `recording` of its tensors then feeds. A `bench` makes
recordings, and runs graphs on an engine. `faults` has the tests of whether a cut still shows a fault, and `search`
tries smaller and smaller cuts, going into the `regions` of control flow.
"""
