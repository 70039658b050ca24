"""Finds the ops behind each *kernel*, a node of the graph that ONNX Runtime runs once it has optimised the model.

`sessions` gets that graph, `correspondence` relates its tensors to the original's, and `matching` cuts the original
into a piece for each kernel. Both `explain` and `profile` use the result.
"""
