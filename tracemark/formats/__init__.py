"""Internal: what Tracemark stores, with its readers and writers. Nothing here needs torch or onnx."""
