"""The exponential of a large loss."""

import numpy as np

VALUES = np.array([60, 70], np.float32)
EXPECTED = {"verdict": "warning", "op": "exp", "cause": "exp-overflow"}
# What leaves an ONNX model is its answer, and no metric.
NOT_IN = ("onnxruntime",)


def compute(ops, x):
    return ops.exp(ops.sum(x))
