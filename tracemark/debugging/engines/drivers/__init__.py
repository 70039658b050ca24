"""Has a *driver* for each engine: a file with one function, `build`, and the `VERSION` of the engine.

`build(path, inputs, outputs, device, threads)` loads the ONNX file at `path`, and returns a function that runs it. That
takes no arguments, and returns an array for each name in `outputs`. `inputs` has the arrays by name. `device` may be
empty and `threads` 0, for the engine's default. An array of bfloat16 is given and returned as the NumPy type "V2".

A driver is run as a script and is copied into the folders of `reduce`, so it imports only NumPy and its engine.
"""
