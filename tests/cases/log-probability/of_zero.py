"""The logarithm of a probability of 0."""

import numpy as np

VALUES = np.array([0, 1], np.float32)
EXPECTED = {"verdict": "healthy"}
# What leaves an ONNX model is its answer, and no metric.
NOT_IN = ("onnxruntime",)


def compute(ops, x):
    return ops.log(x)
