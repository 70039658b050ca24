"""Readers of ONNX graphs. `onnx_graph` has the wiring and is quick to import; `dataflow` adds values, through onnx."""
