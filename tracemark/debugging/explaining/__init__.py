"""Implements `explain`, which goes from a node, a kernel or an error to the source, and back.

`explain` searches the records, and `explanation` holds and prints the matches. `kernel_queries` is imported only for a
name that ONNX Runtime made up, since it has to load the model.
"""
