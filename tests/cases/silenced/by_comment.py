"""The author has said that this line may do so."""

import numpy as np

VALUES = np.array([4, -1], np.float32)
EXPECTED = {"verdict": "healthy"}
# A node has no line of its own.
NOT_IN = ("onnxruntime",)


def compute(ops, x):
    return ops.sqrt(x)  # whynan: ignore
