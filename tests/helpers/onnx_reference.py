"""A driver for ONNX's own evaluator."""

import numpy as np
import onnx.reference
import onnx.reference.ops

VERSION = onnx.__version__


def build(path, inputs, outputs, device, threads):
    evaluator = onnx.reference.ReferenceEvaluator(onnx.load(path))
    return np.errstate(all="ignore")(lambda: evaluator.run(outputs, inputs))
