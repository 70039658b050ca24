"""Internal: reads and writes the files that Tracemark stores. Nothing here needs torch or onnx."""
