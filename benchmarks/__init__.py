"""Measurements beside torch.onnx.export. Run each as `python -m benchmarks.NAME`."""
