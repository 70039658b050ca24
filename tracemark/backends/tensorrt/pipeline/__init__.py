"""Builds a folder of ONNX files, ours or anyone's, into a folder of engines. It needs no torch."""
